"""How a job differs from the one that last worked in its folder, in the user's words."""

from collections.abc import Iterator
from typing import Any

import msgspec

from dprep.formats.manifest import Recipe
from dprep.preprocess.runner.job import Job

# A recipe holds these as checksums, which would tell a user nothing.
_KNOWN_BY_CONTENT = {"tokenizer", "chat_template", "split_sentences", "vocab_from"}


def differences(old: Recipe, job: Job[Any], ignore_mtime: bool) -> Iterator[str]:
    new = job.recipe
    if old.job != new.job:
        yield f"it was written by `dprep {old.job}`, not `dprep {new.job}`"
        return
    if old.algorithm != new.algorithm:
        yield f"it was written by algorithm {old.algorithm}, and this dprep uses {new.algorithm}"
    for name in old.options | new.options:
        was, now = (msgspec.json.encode(r.options.get(name)).decode() for r in (old, new))
        if was != now:
            yield f"--{name.replace('_', '-')} {_change(name, was, now)}{job.hints.get(name, '')}"
    if len(old.inputs) != len(new.inputs):
        yield f"the number of input files was {len(old.inputs):,}, and is now {len(new.inputs):,}"
        before, after = ({file.path for file in recipe.inputs} for recipe in (old, new))
        yield from (f"{path} is new" for path in sorted(after - before))
        yield from (f"{path} is gone" for path in sorted(before - after))
        return
    for old_file, file in zip(old.inputs, new.inputs, strict=True):
        if (old_file.size, old_file.sample_checksum) != (file.size, file.sample_checksum):
            if old_file.path != file.path:
                yield f"{file.path} takes the place of {old_file.path}"
            elif old_file.size != file.size:
                yield f"{file.path} changed in size from {old_file.size:,} to {file.size:,} bytes"
            else:
                yield f"{file.path} changed in content"
        elif old_file.read_as != file.read_as:
            yield f"{file.path} was read as {old_file.read_as}, and is now {file.read_as}"
        elif old_file.mtime_ns != file.mtime_ns and not (ignore_mtime or file.wholly_sampled):
            yield f"{file.path} may have changed: it has another modification time"


def _change(option: str, was: str, now: str) -> str:
    """The values are JSON."""
    if option not in _KNOWN_BY_CONTENT:
        return f"was {was}, and is now {now}"
    if was == "null":
        return "was not used, and now is"
    return "was used, and now is not" if now == "null" else "is another one, or has changed"

"""The checks that NeMo's lines and Lhotse's cuts have in common."""

from collections import Counter
from functools import lru_cache
from typing import Any

from dprep.formats import storage
from dprep.formats.errors import InputError, excerpt
from dprep.formats.speech.audio import AudioCheck, Channel
from dprep.formats.speech.catalog import SpeechShard
from dprep.formats.speech.manifests import Entry, beside
from dprep.formats.speech.records import Record

MAX_SECONDS = 1_000_000


class Checker:
    """Its errors name no place: whoever reads the manifest adds that."""

    def __init__(self, shard: SpeechShard, channel: Channel | None = None) -> None:
        self.shard = shard
        self.audio = AudioCheck(shard.manifest.path, channel)
        self.doubts: Counter[str] = Counter()
        self.first_doubted: dict[str, int] = {}
        self.find_audio = lru_cache(1024)(self._find_audio)

    def check(self, line: int, entry: Entry) -> tuple[Record, float] | None:
        """The record and its duration, or None if the entry is marked to be left out."""
        raise NotImplementedError

    def pass_over(self) -> None:
        """In place of `check`, for an entry that could not be read."""

    def finish(self) -> None:
        """After the last entry."""

    def doubt(self, line: int, about: str) -> None:
        self.doubts[about] += 1
        self.first_doubted.setdefault(about, line)

    def is_left_out(self, custom: Entry) -> bool:
        if custom.get("alt_text") is not None:
            raise InputError("alt_text is not supported", "Give each translation its own line.")
        return bool(custom.get("validation_status", "pass") != "pass")

    def _find_audio(self, name: str) -> tuple[str, str]:
        """The name to record and the file: beside the manifest, else in the working directory."""
        path = beside(self.shard.manifest.path, name)
        if "\0" in name or "://" in name or not name:
            raise InputError(f"{excerpt(name)} is not a local path", "Copy or mount the audio.")
        if (size := storage.file_size(path)) is None:
            if (size := storage.file_size(name := storage.absolute(name))) is None:
                cure = "Restore it, or remove the line."
                if name != path:
                    cure += f" It is not at {name} either."
                raise InputError(f"the audio file {path} is missing", cure)
            path = name
        if not size:
            raise InputError(f"the audio file {path} is empty", "Restore it, or remove the line.")
        return name, path


def seconds(value: Any, key: str, *, may_be_zero: bool = False) -> float:
    if type(value) in (int, float) and (0 < value <= MAX_SECONDS or (may_be_zero and value == 0)):
        return float(value)
    found = excerpt(value) if isinstance(value, str) else "null" if value is None else value
    least = "from 0" if may_be_zero else "above 0 and up"
    raise InputError(
        f"{key}: expected a number of seconds {least} to {MAX_SECONDS:,}, found {found!s:.70}",
        "Mend or remove the line.",
    )

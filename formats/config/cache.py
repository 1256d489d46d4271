"""What blends and speech plans share: a folder that is named by its canonical config's MD5."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from dprep.formats import storage
from dprep.formats.errors import DprepError

Stored = TypeVar("Stored")

_DIFFERENCES_SHOWN = 8


def key_of(canonical: Mapping[str, Any]) -> str:
    text = json.dumps(canonical, sort_keys=True, separators=(",", ":"))
    return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


def cached(cache_dir: str, read: Callable[[str], Stored | None]) -> Iterator[Stored]:
    """What `read` finds in each of its folders."""
    for name in storage.list_folder(cache_dir):
        with suppress(DprepError):  # another folder's trouble is not this one's
            if stored := read(os.path.join(cache_dir, name)):
                yield stored


def since_nearest(noun: str, configs: Mapping[str, Any], wanted: Any) -> list[str]:
    """Lines that explain a miss, from the cached configs by key. None if nothing is cached."""
    if not (changes := {key: [*differences(old, wanted)] for key, old in configs.items()}):
        return []
    nearest = min(changes, key=lambda key: len(changes[key]))
    lines = [f"  {change}" for change in changes[nearest][:_DIFFERENCES_SHOWN]]
    if (more := len(changes[nearest]) - _DIFFERENCES_SHOWN) > 0:
        lines.append(f"  and {more:,} more")
    return [f"Since the nearest cached {noun}, {nearest}:", *lines]


def differences(old: Any, new: Any, name: str = "") -> Iterator[str]:
    """Each field in which two canonical configs differ."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))
    elif isinstance(old, dict) or isinstance(new, dict):
        flat = json.dumps(new if old is None else old).replace('"', "")
        detail = f": {flat}" if name.startswith(("continue", "phases")) and len(flat) < 300 else ""
        yield f"{name} is {'new' if old is None else 'gone'}{detail}"
    elif old != new and name.endswith(".data"):
        yield f"the data of {name.removesuffix('.data')} has changed"
    elif old != new:
        name = "samples (from steps, samples or tokens)" if name == "samples" else name
        was, now = ("not set" if v is None else _shortened(str(v)) for v in (old, new))
        yield f"{name} was {was}, and is now {now}"


def _shortened(text: str) -> str:
    return text if len(text) <= 200 else f"{text[:200]}..."

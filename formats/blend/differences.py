"""How two canonical configs differ, in words."""

import json
from collections.abc import Iterator
from typing import Any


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

"""The paths in a NeMo config: where they lead, and the shards that a pattern stands for."""

import os
import re

from dprep.formats import storage
from dprep.formats.speech.values import Setting

MAX_SHARDS = 100_000
_MOST_CHARACTERS = 1 << 25
"""Of all the names that one pattern stands for."""

# NeMo takes several spellings of a brace, since shells and Hydra each claim some.
_RANGE = re.compile(r"(?:_OP_|[{(\[<])(\d{1,9})\.\.(\d{1,9})(?:_CL_|[})\]>])")
_CHOICE = re.compile(r"(?:_OP_|\{)((?:(?!_OP_)[^{},])*,[^{}]*?)(?:_CL_|\})")
_NESTED = re.compile(r"(?:_OP_|\{)(?:(?!_CL_)[^}])*?(?:_OP_|[{(\[<])")
_BRACES = re.compile(r"_OP_(?:(?!_OP_).)*?_CL_|\{[^{}]*\}")


def local_path(node: Setting) -> str:
    if (name := node.text()).startswith("pipe:") or "://" in name:
        raise node.error("a pipe or a URL cannot be read at random", "Copy or mount the files.")
    return name


def candidate_paths(node: Setting, name: str) -> list[str]:
    """From the working directory, as in NeMo, and failing that from the config's folder."""
    places = [storage.absolute(name)]
    if node.file:
        places.append(storage.absolute(os.path.join(os.path.dirname(node.file), name)))
    return list(dict.fromkeys(places))


def locate(node: Setting, name: str | None = None) -> str:
    places = candidate_paths(node, name := name or local_path(node))
    if found := next(filter(storage.stat, places), None):
        return found
    cure = "Check the path." if os.path.isabs(name) else "It is relative to the working directory."
    if "*" in name:
        cure = "NeMo takes no globs: list the files, or write a range such as {0..511}."
    raise node.error(f"{places[0]} does not exist", cure)


def split_commas(node: Setting) -> Setting:
    """`a.json,b.json` as the list that it is to NeMo's ASR models, unless a file has that name."""
    if not isinstance(text := node.value, str) or "," not in _BRACES.sub("", text):
        return node
    if any(
        storage.stat(path) for name in _expand(node)[:1] for path in candidate_paths(node, name)
    ):
        return node
    masked = _BRACES.sub(lambda match: "_" * len(match[0]), text)
    parts = (text[slice(*match.span())].strip() for match in re.finditer("[^,]+", masked))
    return node.with_value([part for part in parts if part])


def locate_shards(node: Setting) -> list[str]:
    """The files of a path, a pattern such as `audio__OP_0..511_CL_.tar`, or a list of them."""
    items = node.items() if node.is_list else [node]
    return [locate(item, name) for item in items for name in _expand(item)]


def _expand(node: Setting) -> list[str]:
    names: list[str] = []
    waiting = [pattern := local_path(node)]
    most = min(MAX_SHARDS, _MOST_CHARACTERS // max(1, len(pattern)))
    while waiting:
        name = waiting.pop()
        if match := _RANGE.search(name):
            first, last = match.groups()
            width = len(first) if first.startswith("0") else 0
            if not 0 <= int(last) - int(first) < MAX_SHARDS:
                raise node.error(f"expected a rising range of up to {MAX_SHARDS:,} shards")
            parts = [f"{number:0{width}}" for number in range(int(first), int(last) + 1)]
        elif match := _CHOICE.search(name):
            parts = match[1].split(",")
        else:
            names.append(name)
            continue
        if len(names) + len(waiting) + len(parts) > most:
            raise node.error(f"the pattern stands for more than {most:,} files")
        waiting += [name[: match.start()] + part + name[match.end() :] for part in reversed(parts)]
    # Braces within braces are opened first, which repeats the choices beside them.
    return list(dict.fromkeys(names)) if _NESTED.search(pattern) else names

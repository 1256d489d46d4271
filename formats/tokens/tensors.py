"""Which of Fengshen's files are one shard's tensors. Both parts of `P_TENSOR` may hold `_`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from dprep.formats.errors import DamagedError, InputError
from dprep.formats.storage import npy
from dprep.formats.tokens.registry import format_of

Groups = dict[str, dict[str, str]]
"""By the prefix of a shard's tokens, the prefixes of its other tensors by name."""


def group_tensors(prefixes: Iterable[str], names: Sequence[str]) -> Groups:
    """`names` are the tensors that the user has named, the tokens first.

    A file belongs to the longest stem that has tokens. `P_decoder_input_ids` is a tensor of `P` if
    it is named or has as many rows, and `P_2_input_ids` is a shard of its own.
    """
    ending = f"_{names[0]}"
    groups: Groups = {}
    pairs = [prefix for prefix in prefixes if format_of(prefix).has_tensors]
    for prefix in sorted(pairs, key=lambda prefix: (not prefix.endswith(ending), len(prefix))):
        owner = next((stem for stem in _stems(prefix) if stem + ending in groups), None)
        name = prefix.removeprefix(f"{owner}_")
        is_tokens = prefix.endswith(ending) and name not in names[1:]
        if owner and (not is_tokens or _looks_like_tensor(owner + ending, prefix, name)):
            groups[owner + ending][name] = prefix
        elif prefix.endswith(ending):
            groups[prefix] = {}
    return groups


def only_tokens(prefixes: list[str], names: Sequence[str]) -> list[str]:
    """Keep only the tokens' files. Refuse to guess, since that could add or lose documents."""
    beside = set()
    for group in group_tensors(prefixes, names).values():
        for name, prefix in group.items():
            if name.endswith(f"_{names[0]}") and name not in names:
                stem = prefix.removesuffix(f"_{name}")
                raise InputError(
                    f"{prefix}.bin may be the tensor {name} of {stem}, or a shard of its own",
                    f"Give each shard's prefix, such as {stem}, and not a folder or a glob.",
                )
            beside.add(prefix)
    return [prefix for prefix in prefixes if prefix not in beside]


def no_such_tensor(place: str, prefixes: Iterable[str], wanted: str) -> InputError:
    """`place` is a folder or a stem that has Fengshen's files, but not the wanted ones."""
    found = [os.path.basename(prefix) + ".bin" for prefix in prefixes]
    return InputError(
        f"{place} has Fengshen files that are not of the tensor {wanted}: {', '.join(found[:6])}",
        "Name the tensors: as in `dprep convert --tensor NAME`, the tokens first. "
        "Elsewhere, name one tensor's files, as in '*_NAME.bin'.",
    )


def _stems(prefix: str) -> Iterator[str]:
    """What precedes each `_` in the name, the longest first."""
    start = len(os.path.dirname(prefix))
    while len(prefix := prefix.rpartition("_")[0]) > start:
        yield prefix


def _looks_like_tensor(tokens: str, prefix: str, name: str) -> bool:
    """It has as many rows as the tokens, and no digit, which would suggest a shard's number."""
    with suppress(DamagedError):  # opening it will say so
        shapes = {npy.read_layout(f"{each}.npy").shape for each in (tokens, prefix)}
        return len(shapes) == 1 and not any(map(str.isdigit, name))
    return False

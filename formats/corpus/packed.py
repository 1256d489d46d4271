"""Many texts in one buffer of UTF-8, as kernels take them, with no Python string for each."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt

from dprep.formats.base.instructions import WINDOW
from dprep.formats.base.simd import Text

END = 0xFF
"""It follows each text. UTF-8 never uses it."""
PADDING = 2 * WINDOW
"""This many more of them follow the last, so that kernels may read and write whole vectors."""


class PackedTexts(Sequence[str]):
    def __init__(self, text: Text, edges: npt.NDArray[np.int64]) -> None:
        """`edges` holds where each text starts, and then where the padding does."""
        self.text, self.edges = padded(text, int(edges[-1])), edges

    @classmethod
    def of(cls, texts: Sequence[str]) -> "PackedTexts":
        return texts if isinstance(texts, cls) else cls.of_bytes([t.encode() for t in texts])

    @classmethod
    def of_bytes(cls, texts: Sequence[bytes | bytearray]) -> "PackedTexts":
        text = np.frombuffer(bytearray([END]).join([*texts, bytes(PADDING)]), np.uint8)
        return cls(text, np.cumsum([0, *(len(each) + 1 for each in texts)], dtype=np.int64))

    def select(self, kept: Sequence[bool]) -> "PackedTexts":
        flags = np.frombuffer(bytes([False, *kept, False]), np.bool_)
        cuts = iter(self.edges[flags[1:] != flags[:-1]].tolist())
        runs = [self.text[start:end] for start, end in zip(cuts, cuts, strict=True)]
        sizes = (self.edges[1:] - self.edges[:-1])[flags[1:-1]]
        text = np.concatenate([*runs, self.text[-PADDING:]])
        return PackedTexts(text, np.concatenate([self.edges[:1], sizes.cumsum()]))

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, number: Any) -> Any:
        start, end = self.edges[number : number + 2]
        return str(self.text[start : end - 1].data, "utf-8")

    def __iter__(self) -> Iterator[str]:
        data = self.text.data
        return (str(data[start : end - 1], "utf-8") for start, end in pairwise(self.edges.tolist()))


def padded(buffer: Text, size: int) -> Text:
    buffer[size : size + PADDING] = END
    return buffer[: size + PADDING]


def joined(parts: Iterable[Sequence[str]]) -> Sequence[str]:
    """Packed if any part is."""
    if len(parts := list(parts)) == 1:
        return parts[0]
    if not any(isinstance(part, PackedTexts) for part in parts):
        return [text for part in parts for text in part]
    packed = list(map(PackedTexts.of, parts))
    text = np.concatenate([*(part.text[:-PADDING] for part in packed[:-1]), packed[-1].text])
    sizes = (part.edges[1:] - part.edges[:-1] for part in packed)
    return PackedTexts(text, np.cumsum(np.concatenate([[0], *sizes])))

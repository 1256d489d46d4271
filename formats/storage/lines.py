"""Finding lines in a stored file, without reading its records."""

from dprep.formats import storage
from dprep.formats.base.units import KIB


def next_line_start(path: str, offset: int) -> int:
    """The first place at or after `offset` (above 0) where a line starts or the file ends."""
    position = offset - 1
    for block in storage.read_blocks(path, 64 * KIB, position):
        if (found := block.find(b"\n")) >= 0:
            return position + found + 1
        position += len(block)
    return position


def count_lines(path: str, start: int, end: int) -> int:
    return sum(block.count(b"\n") for block in storage.read_blocks(path, 1024 * KIB, start, end))

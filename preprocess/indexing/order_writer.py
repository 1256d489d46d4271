"""Writing a split's order: for each sample, its stream and its position there."""

import numpy as np
import numpy.typing as npt

from dprep.formats.blend.catalog import BLEND_ARRAYS, tally_name, tally_stride
from dprep.formats.blend.config import Split
from dprep.formats.tokens.store import Counts
from dprep.preprocess.indexing.arrays import ArrayWriter, Layouts


def order_names(split: Split) -> tuple[str, ...]:
    return *(f"{split}-{name}" for name in BLEND_ARRAYS), tally_name(split)


def order_layouts(samples: int, streams: int) -> Layouts:
    tallies = samples // tally_stride(streams) + 1
    return [("<i2", (samples,)), ("<i8", (samples,)), ("<i8", (tallies, streams))]


class OrderWriter:
    """Fills the arrays of `order_layouts`. Megatron's own cache leaves out the tallies."""

    def __init__(self, arrays: list[ArrayWriter], streams: int) -> None:
        self.drawn = np.zeros(streams, np.int64)
        self._streams, self._numbers, *self._tallies = arrays
        self._written = 0
        self._write_tally()

    def append(self, streams: npt.NDArray[np.int16], numbers: Counts) -> None:
        self._streams.append(streams)
        self._numbers.append(numbers)
        stride = tally_stride(len(self.drawn))
        for part in np.split(streams, range(stride - self._written % stride, len(streams), stride)):
            self.drawn += np.bincount(part, minlength=len(self.drawn))
            self._written += len(part)
            if len(part) and self._written % stride == 0:
                self._write_tally()

    def _write_tally(self) -> None:
        for tallies in self._tallies:
            tallies.append(self.drawn[None])

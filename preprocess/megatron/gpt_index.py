"""The three arrays of a Megatron GPTDataset, with its bytes."""

import numpy as np
import numpy.typing as npt

from dprep.formats.blend.catalog import STREAM_ARRAYS
from dprep.formats.tokens.megatron import MegatronStore
from dprep.preprocess.indexing.arrays import ArrayTask, Layouts, index_type
from dprep.preprocess.indexing.sample_starts import SampleStarts
from dprep.preprocess.indexing.shuffle import shuffle
from dprep.preprocess.indexing.tasks import require_valid_index
from dprep.preprocess.runner.task import TaskContext

BLOCK_ROWS = 1 << 20
"""How much of the document index is worked through at a time."""
_SEPARATE_EPOCH_BELOW = 0.8


class GptIndexTask(ArrayTask[None], frozen=True):
    """Sequences `first` up to `last` of a shard, repeated until they give `asked` samples."""

    prefix: str
    first: int
    last: int
    tokens: int
    asked: int | None
    sequence_length: int
    seed: int

    @property
    def files(self) -> str:
        """What the names of its files start with."""
        return self.outputs[0].removesuffix(STREAM_ARRAYS[0])

    @property
    def epochs(self) -> int:
        return max(1, -(-((self.asked or 0) * self.sequence_length + 1) // self.tokens))

    def samples_in(self, epochs: int) -> int:
        return (epochs * self.tokens - 1) // self.sequence_length

    @property
    def samples(self) -> int:
        return self.samples_in(self.epochs)

    def layouts(self) -> Layouts:
        entries = self.epochs * (self.last - self.first)
        return [
            ("<i4", (entries,)),
            (index_type(entries), (self.samples + 1, 2)),
            ("<u4" if self.samples < 2**32 - 2 else "<i8", (self.samples,)),
        ]

    @property
    def memory(self) -> int:
        """The permutations have to be held whole, to equal NumPy's."""
        shuffle_width = np.dtype(self.layouts()[2][0]).itemsize
        return 4 * (self.epochs + 1) * (self.last - self.first) + shuffle_width * self.samples

    def run(self, context: TaskContext) -> None:
        store = MegatronStore(self.prefix)
        document_index, sample_index, shuffle_index = self.create_arrays(context)
        loading = context.threads.start(lambda: self._lengths(store))
        count, mixed = self.last - self.first, self._mixed_epochs()
        state = np.random.RandomState(self.seed)
        documents = np.empty((self.epochs, count), "<i4")
        for start in range(0, count, BLOCK_ROWS):
            end = min(start + BLOCK_ROWS, count)
            documents[:, start:end] = np.arange(self.first + start, self.first + end)
        for part in np.split(documents, [mixed]):
            shuffle(part.reshape(-1), state)

        def write_shuffle_index() -> int:
            order = np.arange(self.samples, dtype=shuffle_index.dtype)
            for part in np.split(order, [self.samples_in(mixed)]):
                shuffle(part, state)
            shuffle_index.file.write(order)
            return order.nbytes

        lengths, starts = loading.result(), SampleStarts(self.sequence_length, sample_index.dtype)
        shuffling = context.threads.start(write_shuffle_index)
        blocks = np.split(documents.reshape(-1), range(BLOCK_ROWS, documents.size, BLOCK_ROWS))
        found = context.threads.map(lambda block: lengths.take(block - self.first), blocks)
        for block, block_lengths in zip(blocks, found, strict=True):
            document_index.append(block)
            for rows in starts.rows(block_lengths):
                if len(rows) and not sample_index.length:
                    rows[0] = 0  # even when the first sequences are empty
                sample_index.append(rows)
        context.advance(shuffling.result())

    def _mixed_epochs(self) -> int:
        """How many epochs are shuffled together. A little-used last one is shuffled alone."""
        if self.epochs == 1 or self.asked is None:
            return self.epochs
        from_last = self.asked - self.samples_in(self.epochs - 1)
        return self.epochs - (from_last < int(_SEPARATE_EPOCH_BELOW * self.samples_in(1)))

    def _lengths(self, store: MegatronStore) -> npt.NDArray[np.int32]:
        require_valid_index(store)
        lengths, filled = np.empty(self.last - self.first, np.int32), 0
        for block in store.sequence_lengths(self.first, self.last):
            lengths[filled : (filled := filled + len(block))] = block
        return lengths

"""dlrm's sub-sampling: each row gets one draw, and an unclicked row goes if that is too low."""

from collections.abc import Mapping

import numpy as np

from dprep.formats.criteo.columns import LABEL, SLOTS, SPARSE
from dprep.preprocess.criteo.scratch import ParsedRows, hashes_file, numbers_file, spans
from dprep.preprocess.runner.task import TaskContext

SAMPLED = "sampled"
"""The kept rows of all parts are saved as one part of this name."""

_BLOCK_ROWS = 1 << 16


def sub_sample(
    context: TaskContext, part_rows: Mapping[str, int], edges: set[int], rate: float, seed: int
) -> tuple[dict[int, int], int]:
    """How many rows are kept before each of the `edges`, and the lower of -1 and their minimum."""
    parsed = ParsedRows(context.output, part_rows, contiguous=False)
    names = numbers_file(SAMPLED), *(hashes_file(SAMPLED, column) for column in range(SPARSE))
    files, state = list(map(context.create, names)), np.random.RandomState(seed)
    kept_before, start, minimum = {0: 0}, 0, -1
    for edge in sorted(edges - {0}):
        kept_before[edge] = kept_before[start]
        for rows in spans(range(start, edge), _BLOCK_ROWS):
            numbers, draws = parsed.numbers(rows), state.random_sample(len(rows))
            kept = np.flatnonzero((numbers[:, LABEL] != 0) | (draws >= rate))
            arrays = numbers[kept], *parsed.ids(rows).take(kept, axis=1)
            for file, array in zip(files, arrays, strict=True):
                file.write(array)
            kept_before[edge] += len(kept)
            minimum = int(arrays[0].min(initial=minimum))
            context.advance(len(rows) * 4 * SLOTS)
        start = edge
    return kept_before, minimum


def state_after(seed: int, draws: int) -> np.random.RandomState:
    """dlrm shuffles with the generator that it has sampled with."""
    state = np.random.RandomState(seed)
    for span in spans(range(draws), _BLOCK_ROWS):
        state.random_sample(len(span))
    return state

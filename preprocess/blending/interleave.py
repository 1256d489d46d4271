"""Megatron's order of datasets: step t takes the one most behind its share, `w * t - count`.

Megatron compares every dataset at every step. Here datasets of equal weight take turns as one
candidate, and for a few steps at a time only the candidates that can reach a threshold are
compared. If the winner falls short of it, the step is redone with a lower one, so the result is
the same to the bit. That needs a separate multiply and subtract: never let them be fused.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt
from numba import njit

from dprep.formats.tokens.store import Counts

Floats = npt.NDArray[np.float64]

_BLOCK = 1 << 19
_SPENT = 1e300


def interleave(
    weights: Sequence[float], size: int, quotas: Sequence[int] | None = None
) -> Iterator[tuple[npt.NDArray[np.int16], Counts]]:
    """Each step's dataset, and how many samples that had given before. In blocks.

    With `quotas`, which must follow the weights, a dataset drops out when it has given its own.
    """
    group_weights, group_of = np.unique(np.asarray(weights, np.float64), return_inverse=True)
    members = np.argsort(group_of, kind="stable")
    bounds = np.searchsorted(group_of[members], np.arange(len(group_weights) + 1))
    limits = np.full(len(group_weights), np.inf)
    if quotas is not None:
        limits[group_of] = quotas
    rounds = np.where(limits > 0, 0.0, _SPENT)
    turns = bounds[:-1].copy()
    for start in range(0, size, _BLOCK):
        datasets = np.empty(min(_BLOCK, size - start), np.int16)
        samples = np.empty(len(datasets), np.int64)
        _fill(group_weights, limits, members, bounds, rounds, turns, start, datasets, samples)
        yield datasets, samples


@njit(nogil=True, cache=True, fastmath={"nnan", "nsz"})
def _fill(
    weights: Floats,
    limits: Floats,
    members: Counts,
    bounds: Counts,
    rounds: Floats,
    turns: Counts,
    start: int,
    datasets: npt.NDArray[np.int16],
    samples: Counts,
) -> None:
    """Group g is `members[bounds[g]:bounds[g + 1]]`, and `members[turns[g]]` is next in it."""
    groups = len(weights)
    window = max(1, int(groups**0.5))
    margin = 0.5 / window
    near = np.empty(groups, np.uint32)
    near_weights, near_rounds = np.empty(groups), np.empty(groups)
    threshold, done = 0.0, 0
    while done < len(datasets):
        end = min(done + window, len(datasets)) if groups > 8 else len(datasets)
        horizon = max(1.0, float(start + end - 1))
        if groups <= 8:
            threshold = -_SPENT
        count = 0
        for group in range(groups):
            near[np.uint32(count)] = group
            count += weights[group] * horizon - rounds[group] >= threshold
        for slot in range(count):
            near_weights[slot], near_rounds[slot] = weights[near[slot]], rounds[near[slot]]
        lowest = _SPENT
        while done < end:
            step = max(1.0, float(start + done))
            best, second, winner = -_SPENT, -_SPENT, 0
            for slot in range(count):
                behind = near_weights[slot] * step - near_rounds[slot]
                second = max(second, min(best, behind))
                winner = slot if behind > best else winner
                best = max(best, behind)
            if best < threshold:
                lowest = best if count and best > threshold - 1 else threshold - 4 * margin
                break
            if second == best:  # a tie goes to the lowest dataset
                for slot in range(count):
                    tied = near_weights[slot] * step - near_rounds[slot] == best
                    if tied and members[turns[near[slot]]] < members[turns[near[winner]]]:
                        winner = slot
            group = near[np.uint32(winner)]
            datasets[np.uint64(done)] = members[np.uint64(turns[group])]
            samples[np.uint64(done)] = int(rounds[group])
            turns[group] += 1
            if turns[group] == bounds[group + 1]:
                turns[group] = bounds[group]
                rounds[group] = rounds[group] + 1 if rounds[group] + 1 < limits[group] else _SPENT
                near_rounds[np.uint32(winner)] = rounds[group]
            lowest = min(lowest, best)
            done += 1
        threshold = lowest - margin

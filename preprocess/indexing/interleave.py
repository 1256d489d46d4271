"""Megatron's order of datasets: step t takes the one most behind its share, `w * t - count`.

Megatron compares every dataset at every step. Here datasets of equal weight take turns as one
candidate, and for a few steps at a time only the candidates that can reach a threshold are
compared. If the winner falls short of it, the step is redone with a lower one, so the result is
the same to the bit. That needs a separate multiply and subtract: never let them be fused.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np
import numpy.typing as npt

from dprep.formats.base.jit import compiled, inlined
from dprep.formats.tokens.store import Counts

Floats = npt.NDArray[np.float64]

BLOCK_SAMPLES = 1 << 19
"""The steps that are worked out at a time, by default."""

_EXHAUSTED = 1e300  # as a count of rounds, it keeps a group from ever being behind
_PRUNE_ABOVE = 96
_LANES = 16
_SLOT_BITS = (1 << 16) - 1


def apportion(total: int, weights: Sequence[Fraction]) -> list[int]:
    """Counts that add up to `total`, each less than 1 from its exact share."""
    whole = sum(weights)
    exact = [total * weight / whole for weight in weights]
    counts = [int(share) for share in exact]
    by_remainder = sorted(range(len(weights)), key=lambda number: counts[number] - exact[number])
    for number in by_remainder[: total - sum(counts)]:
        counts[number] += 1
    return counts


def interleave(
    weights: Sequence[float], size: int, quotas: Sequence[int] | None = None, block: int = 0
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
    rounds = np.where(limits > 0, 0.0, _EXHAUSTED)
    turns, block = bounds[:-1].copy(), block or BLOCK_SAMPLES
    for start in range(0, size, block):
        datasets = np.empty(min(block, size - start), np.int16)
        samples = np.empty(len(datasets), np.int64)
        _fill(group_weights, limits, members, bounds, rounds, turns, start, datasets, samples)
        yield datasets, samples


@compiled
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
    pruning = groups > _PRUNE_ABOVE
    window = int(3 * groups**0.5) if pruning else len(datasets)
    margin = 1 / groups**0.5
    near = np.empty(groups, np.uint32)
    near_weights, near_rounds = np.zeros(groups + _LANES), np.empty(groups + _LANES)
    threshold, done = 0.0 if pruning else -_EXHAUSTED, 0
    while done < len(datasets):
        end = min(done + window, len(datasets))
        horizon = max(1.0, float(start + end - 1))
        count = 0
        for group in range(groups):
            near[np.uint32(count)] = group
            count += weights[group] * horizon - rounds[group] >= threshold
        for slot in range(count):
            near_weights[slot], near_rounds[slot] = weights[near[slot]], rounds[near[slot]]
        padded = -(-count // _LANES) * _LANES
        near_rounds[count:padded] = _EXHAUSTED
        lowest, finished = threshold - 4 * margin if count == 0 else _EXHAUSTED, -1
        while done < end and count:
            step = max(1.0, float(start + done))
            winner, clear = _most_behind(near_weights, near_rounds, padded, step, finished)
            best = near_weights[winner] * step - near_rounds[winner]
            for slot in range(0 if clear else count):  # a tie goes to the lowest dataset
                behind = near_weights[slot] * step - near_rounds[slot]
                lower = members[turns[near[slot]]] < members[turns[near[winner]]]
                if behind > best or (behind == best and lower):
                    best, winner = behind, np.uint32(slot)
            if best < threshold:
                lowest = threshold - margin
                break
            group, finished = near[winner], -1
            datasets[np.uint64(done)] = members[np.uint64(turns[group])]
            samples[np.uint64(done)] = int(rounds[group])
            turns[group] += 1
            if turns[group] == bounds[group + 1]:
                turns[group], finished = bounds[group], int(winner)
                rounds[group] += 1
                if rounds[group] >= limits[group]:
                    rounds[group] = near_rounds[winner] = _EXHAUSTED
            lowest = min(lowest, best)
            done += 1
        threshold = lowest - margin


@inlined
def _most_behind(
    weights: Floats, rounds: Floats, count: int, step: float, finished: int
) -> tuple[np.uint32, bool]:
    """Add a round to slot `finished`. Return the slot most behind, and whether none is close.

    Positive floats order as their bits do, and the slot rides in the lowest bits, so integer
    maxima find it and the loop vectorises. They disagree if two scores share their upper bits.
    """
    last = first = np.int64(-(2**63))
    for slot in range(count):
        rounds[slot] += 1.0 if slot == finished else 0.0
        score = np.float64(weights[slot] * step - rounds[slot] + 4).view(np.int64) & ~_SLOT_BITS
        last, first = max(last, score | slot), max(first, score | (_SLOT_BITS - slot))
    return np.uint32(last & _SLOT_BITS), bool(last ^ first == _SLOT_BITS)

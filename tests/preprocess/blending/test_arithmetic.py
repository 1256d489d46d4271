from contextlib import closing
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dprep.formats import storage
from dprep.preprocess.indexing import interleave, shuffle
from dprep.preprocess.indexing.interleave import apportion
from tests.support import megatron_formats

SMALL_NUMBERS = st.lists(st.integers(1, 12), min_size=1, max_size=60)


def megatrons_helpers():
    megatron_formats()
    from megatron.core.datasets import helpers

    return helpers


def assert_same_order(ours, build, size):
    datasets, samples = np.zeros(size, np.int16), np.zeros(size, np.int64)
    build(datasets, samples)
    found = [np.concatenate(parts) for parts in zip(*ours, strict=True)]
    assert (found[0] == datasets).all()
    assert (found[1] == samples).all()


@given(SMALL_NUMBERS | st.lists(st.floats(1e-7, 1), min_size=1, max_size=300), st.integers(1, 9000))
def test_the_order_of_datasets_is_megatrons(weights, size):
    weights = np.array(weights) / np.sum(weights)
    build = megatrons_helpers().build_blending_indices
    assert_same_order(
        interleave.interleave(weights, size, block=1000),
        lambda *arrays: build(*arrays, weights, len(weights), size, False),
        size,
    )


@pytest.mark.parametrize("weights", [[0.5, 0.3, 0.2], np.arange(1, 65) / 2080])
def test_a_long_order_full_of_near_ties_is_megatrons(weights):
    size, weights = 2_000_000, np.array(weights)
    build = megatrons_helpers().build_blending_indices
    assert_same_order(
        interleave.interleave(weights, size),
        lambda *arrays: build(*arrays, weights, len(weights), size, False),
        size,
    )


@given(SMALL_NUMBERS | st.lists(st.integers(1, 500), min_size=1, max_size=60))
def test_spent_datasets_drop_out_as_in_megatron(quotas):
    size, build = sum(quotas), megatrons_helpers().build_exhaustive_blending_indices
    assert_same_order(
        interleave.interleave([quota / size for quota in quotas], size, quotas, block=1000),
        lambda *arrays: build(*arrays, np.array(quotas), len(quotas)),
        size,
    )


@given(st.integers(0, 10**15), st.lists(st.fractions(0, 9), min_size=1).filter(any))
def test_shares_are_exact_to_within_one(total, weights):
    counts = apportion(total, weights)
    assert sum(counts) == total
    assert all(
        abs(n - total * Fraction(w, sum(weights))) < 1 for n, w in zip(counts, weights, strict=True)
    )


@pytest.mark.parametrize("count", [1, 5000, 4097, 300_000])
def test_a_spilled_shuffle_is_a_well_mixed_permutation(monkeypatch, count):
    monkeypatch.setattr(shuffle, "MIN_SPILLED_BLOCK", 1)
    with closing(storage.Spill()) as spill:
        state = np.random.RandomState(0)
        for _ in range(2):
            order = np.concatenate(list(shuffle.spilled_shuffle(np.arange, count, state, spill)))
            assert (np.sort(order) == np.arange(count)).all()
            if count > 1:
                assert abs(np.corrcoef(order, np.arange(count))[0, 1]) < 0.05
                assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05

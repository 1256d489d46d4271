import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dprep.formats.speech.catalog import Settings
from dprep.preprocess.speech.batching import Batcher, bucket_edges
from dprep.preprocess.speech.blend import filter_cuts

NOTHING = np.empty(0, np.int64)


def make_settings(**given):
    unset = dict.fromkeys(Settings.__struct_fields__)
    return Settings(**unset | {"shuffle": False, "num_buckets": 1} | given)


@settings(max_examples=300)
@given(
    durations=st.lists(st.integers(1, 100).map(lambda n: n / 10), min_size=1, max_size=80),
    world_size=st.integers(1, 9),
    size=st.none() | st.integers(1, 6),
    cap=st.none() | st.integers(20, 60),
    quadratic=st.none() | st.integers(10, 30),
    edges=st.sampled_from([[], [5.0], [1.0, 2.5, 7.0]]),
    shuffle=st.booleans(),
    training=st.booleans(),
)
def test_an_epoch_keeps_every_promise(
    durations, world_size, size, cap, quadratic, edges, shuffle, training
):
    if training and len(durations) < world_size:
        return
    limits = make_settings(
        batch_size=size, batch_duration=cap, quadratic_duration=quadratic, shuffle=shuffle
    )
    batcher = Batcher(np.array(durations), limits, edges, world_size, training)
    epoch = batcher.epoch(np.arange(len(durations)), NOTHING, np.random.RandomState(0))
    assert sorted([*epoch.cuts, *epoch.deferred]) == list(range(len(durations)))
    for batch in np.split(epoch.cuts, np.cumsum(epoch.sizes)[:-1]):
        lengths = [durations[cut] for cut in batch]
        longest = max(lengths) + (max(lengths) ** 2 / quadratic if quadratic else 0)
        assert 1 <= len(batch) <= (size or np.inf)
        assert len(batch) * longest <= (cap or np.inf)
        assert len({sum(edge < length for edge in edges) for length in lengths}) == 1
    uneven = len(epoch.sizes) % world_size
    assert not (uneven if training else len(epoch.deferred))
    if uneven or len(epoch.deferred):  # only if even batches of one could not fill the last step
        assert len(durations) < (len(epoch.sizes) // world_size + 1) * world_size
        assert len(epoch.deferred) < world_size


def test_the_fullest_batches_are_split_and_the_order_is_kept():
    batcher = Batcher(np.ones(9), make_settings(batch_size=4), [], 4, training=True)
    epoch = batcher.epoch(np.arange(9), NOTHING, np.random.RandomState(0))
    assert (epoch.cuts.tolist(), epoch.sizes.tolist()) == (list(range(9)), [4, 2, 2, 1])


def test_edges_share_out_the_weighted_duration():
    durations = np.random.default_rng(0).lognormal(2, 0.6, 20_000)
    weights = np.where(durations > 9, 3.0, 1.0)
    buckets = np.searchsorted(bucket_edges(durations, weights, 10), durations)
    totals = np.bincount(buckets, durations * weights)
    assert totals / totals.sum() == pytest.approx([0.1] * 10, abs=0.002)
    assert bucket_edges(np.full(50, 2.3), np.ones(50), 30) == [2.3]


def test_filters_include_their_ends():
    limits = make_settings(min_duration=1, max_duration=4, batch_duration=6, quadratic_duration=3)
    kept, dropped = filter_cuts(np.array([0.9, 1, 3, 3.1, 4, 4.1]), limits)
    assert kept.tolist() == [1, 2]
    assert dropped == {"min_duration": 1, "max_duration": 1, "batch_duration": 2}

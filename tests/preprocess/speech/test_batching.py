import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dprep.formats.speech.catalog import SetSettings
from dprep.preprocess.speech.batching import Batcher, bucket_edges, shared_cuts
from dprep.preprocess.speech.lengths import filter_cuts

NOTHING = np.empty(0, np.int64)


def make_settings(**given):
    unset = dict.fromkeys(SetSettings.__struct_fields__)
    return SetSettings(**unset | {"shuffle": False, "num_buckets": 1} | given)


@settings(max_examples=100)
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


def test_repeats_stay_on_one_rank_and_within_every_limit():
    random, apart = np.random.RandomState(0), 0
    for _ in range(300):
        world_size, size, count = random.randint(2, 9), random.randint(1, 6), random.randint(8, 90)
        durations = random.uniform(0.1, 10, count)
        repeats = np.where(random.rand(count) < 0.3, random.randint(2, 9), 1)
        cuts = random.permutation(np.repeat(np.arange(count), repeats))
        limits = make_settings(batch_size=size, batch_duration=25, shuffle=random.rand() < 0.5)
        batcher = Batcher(durations, limits, [2.0, 6.0][: random.randint(3)], world_size, True)
        epoch = batcher.epoch(cuts, NOTHING, random)
        assert sorted([*epoch.cuts, *epoch.deferred]) == sorted(cuts)
        assert len(epoch.deferred) < world_size
        assert len(epoch.sizes) % world_size == 0
        batches = np.split(epoch.cuts, np.cumsum(epoch.sizes)[:-1])
        assert all(0 < len(b) <= min(size, 25 / durations[b].max()) for b in batches)
        ranks = [np.unique(np.concatenate(batches[n::world_size])) for n in range(world_size)]
        shared = np.count_nonzero(np.bincount(np.concatenate(ranks)) > 1)
        assert shared == shared_cuts(epoch.cuts, epoch.sizes, world_size)
        if repeats.max() <= len(cuts) // world_size // 2:
            assert not shared
            apart += repeats.max() > 1
    assert apart > 100


def test_ranks_that_pack_their_own_cuts_still_finish_a_step_together():
    random = np.random.RandomState(0)
    durations = random.lognormal(2, 0.6, 20_000).clip(0.5, 40)
    cuts = random.permutation(np.r_[:20_000, :2000, :2000])
    edges = bucket_edges(durations, np.ones(20_000), 10)
    batcher = Batcher(durations, make_settings(batch_duration=600, shuffle=True), edges, 16, True)
    cuts, sizes, *_ = batcher.epoch(cuts, NOTHING, random)
    cost = (np.maximum.reduceat(durations[cuts], np.cumsum(sizes) - sizes) * sizes).reshape(-1, 16)
    assert cost.mean(1).sum() > 0.9 * cost.max(1).sum()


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

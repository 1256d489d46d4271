import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dprep.preprocess.indexing import shuffle


@given(
    st.lists(st.integers(0, 20_000) | st.sampled_from([1, 2, 1024, 1025]), min_size=1, max_size=3),
    st.integers(0, 2**32 - 1),
    st.sampled_from([np.int32, np.uint32, np.int64]),
)
def test_shuffles_in_a_row_equal_numpys(monkeypatch, sizes, seed, dtype):
    monkeypatch.setattr(shuffle, "KERNEL_SIZES", range(1 << 32))
    ours, theirs = np.random.RandomState(seed), np.random.RandomState(seed)
    for size in sizes:
        shuffle.shuffle(array := np.arange(size, dtype=dtype), ours)
        assert (array == theirs.permutation(size)).all()
    assert ours.random_sample() == theirs.random_sample()

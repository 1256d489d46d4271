import subprocess
import sys

import grain
import numpy as np
import pytest

from dprep.loaders import BlendDataset, open_blend
from dprep.preprocess import build_blend
from tests.support import blend_config, numbered_source


@pytest.fixture(params=["concat", "best-fit"])
def config(tmp_path, request):
    numbered_source(tmp_path / "a", [3, 10, 5] * 30, shards=3)
    build_blend(
        path := blend_config(tmp_path, samples=40, packing=request.param, sources={"a": "a"})
    )
    return path


def test_the_items_are_the_torch_datasets(config):
    options = {"eod_id": 1002, "eod_mask_loss": True, "reset_attention_mask": True}
    arrays, tensors = open_blend(config, **options), BlendDataset(config, **options)
    assert len(arrays) == len(list(arrays)) == 40
    for at in (0, np.int64(7), -1, [3, 1, 2]):
        assert arrays[at].keys() == tensors[at].keys()
        for key, array in arrays[at].items():
            np.testing.assert_array_equal(array, tensors[at][key].numpy(), strict=True)


def test_it_imports_no_torch(config):
    program = "import sys; from dprep.loaders import open_blend; open_blend(sys.argv[1])[0]; "
    subprocess.check_call(
        [sys.executable, "-c", program + "assert 'torch' not in sys.modules", config]
    )


def test_grain_gives_each_rank_its_batches_and_resumes(config):
    def batches(rank):
        return iter(grain.MapDataset.source(open_blend(config)).batch(4)[rank::2].to_iter_dataset())

    expected = open_blend(config)[list(range(40))]["tokens"].reshape(5, 2, 4, 8)
    for rank in range(2):
        assert np.array_equal([batch["tokens"] for batch in batches(rank)], expected[:, rank])
    next(first := batches(1))
    (resumed := batches(1)).set_state(first.get_state())
    assert np.array_equal(next(resumed)["tokens"], expected[1, 1])


def test_grains_loader_resumes_on_the_same_blend_only(config, tmp_path):
    def loader(path):
        sampler = grain.samplers.SequentialSampler(40, grain.sharding.NoSharding())
        return iter(grain.DataLoader(data_source=open_blend(path), sampler=sampler))

    next(first := loader(config))
    (resumed := loader(config)).set_state(first.get_state())
    assert np.array_equal(next(resumed)["tokens"], open_blend(config)[1]["tokens"])
    build_blend(other := blend_config(tmp_path, "b.yaml", samples=40, seed=1, sources={"a": "a"}))
    with pytest.raises(ValueError, match="DataSource in checkpoint does not match"):
        loader(other).set_state(first.get_state())

"""An export's reading of many samples, against the loaders' reading of each."""

import json
import random

import numpy as np
import pytest

from dprep.formats.blend.built import find_blend
from dprep.formats.blend.samples import SampleIndex
from dprep.formats.errors import DamagedError
from dprep.preprocess import build_blend, convert
from tests.support import blend_config, megatron_shard, numbered_source, write

SETTINGS = {
    "concat": {},
    "packed": {"packing": "best-fit"},
    "nanoset": {"order": "nanoset"},
    "megatron": {
        "megatron": {"version": "0.16", "tokenizer_type": "NullTokenizer", "vocab_size": 9}
    },
}


def index_of(config, **options):
    blend, sources = find_blend(str(config))
    return SampleIndex(blend, sources, "train", **options)


@pytest.mark.parametrize("kind", SETTINGS)
def test_many_samples_are_what_each_is(tmp_path, kind):
    rng = random.Random(kind)
    numbered_source(tmp_path / "wide", [rng.randint(0, 20) for _ in range(90)], shards=3)
    sentences = [[[n] * rng.randint(1, 6)] * rng.randint(1, 3) for n in range(1, 60)]
    megatron_shard(tmp_path / "narrow", sentences, np.uint16)
    sources = {"wide": "wide", "narrow": "narrow"}
    if kind in ("concat", "packed"):
        masks = [rng.choices([0, 1], k=rng.randint(2, 20)) for _ in range(40)]
        records = ({"input_ids": list(range(len(own))), "loss_mask": own} for own in masks)
        ids = write(tmp_path / "ids.jsonl", "\n".join(map(json.dumps, records)))
        for format in "npy", "fengshen":
            convert(ids, tmp_path / format, format=format, workers=1)
            sources[format] = format
    config = blend_config(
        tmp_path, samples=300, global_batch_size=4, sources=sources, **SETTINGS[kind]
    )
    build_blend(config, workers=1)
    for options in {}, {"use_mmap": False}, {"source": "narrow"}:
        index = index_of(config, **options)
        samples = rng.sample(range(len(index)), len(index))
        expected, found = index.read_with_masks(samples), index.read_inputs(samples, padded=True)
        assert found.tokens.tolist() == expected.tokens[:, :-1].ravel().tolist()
        assert found.offsets().tolist() == list(range(0, 8 * len(index) + 1, 8))
        if not index.all_trained:
            assert found.loss_mask.tolist() == expected.trained[:, :-1].ravel().tolist()
        if index.packed:
            positions = [at for length in found.sequence_lengths for at in range(length)]
            assert positions == expected.positions[:, :-1].ravel().tolist()


@pytest.mark.parametrize("use_mmap", [True, False])
def test_an_index_that_does_not_fit_is_refused(tmp_path, use_mmap):
    numbered_source(tmp_path / "a", [5] * 40)
    build_blend(config := blend_config(tmp_path, samples=20, sources={"a": "a"}), workers=1)
    index = index_of(config, use_mmap=use_mmap)
    arrays = (np.load(path, "r+") for path in tmp_path.rglob("*sample_index.npy"))
    next(array for array in arrays if array.ndim == 2)[1, 1] += 1
    with pytest.raises(DamagedError, match="do not fit"):
        index.read_inputs(range(20), padded=True)

import os
import pickle
import subprocess
import sys

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from dprep.formats.errors import DamagedError, DprepError, NotBuiltError
from dprep.formats.storage import random_access
from dprep.loaders import BlendDataset, RankSampler, build_dataloader
from dprep.preprocess import build_blend, tokenize
from tests.support import ROOT, blend_config, jsonl, numbered_source, prose, write


def make_config(folder, weight=3, **settings):
    sources = {"a": {"path": "a", "weight": weight}, "b": {"path": "b", "weight": 1}}
    return blend_config(folder, **{"samples": 50, "sources": sources} | settings)


@pytest.fixture
def config(tmp_path):
    numbered_source(tmp_path / "a", [10] * 100, shards=3)
    numbered_source(tmp_path / "b", [7] * 100, first=100)
    build_blend(path := make_config(tmp_path))
    return path


def everything(data):
    return data[list(range(len(data)))]["tokens"]


def test_items_and_batches_agree(config):
    data = BlendDataset(config)
    items = list(data)
    assert len(items) == 50
    kinds = {key: (value.dtype, value.shape) for key, value in items[0].items()}
    assert kinds == dict.fromkeys(["tokens", "labels", "position_ids"], (torch.int64, (8,))) | {
        "loss_mask": (torch.float32, (8,)),
        "dataset_id": (torch.int64, ()),
    }
    assert all(item["tokens"][1:].equal(item["labels"][:-1]) for item in items)
    assert all(item["dataset_id"] == (item["tokens"][0] >= 100_000) for item in items)
    assert data[-1]["tokens"].equal(items[49]["tokens"])
    for loader in (
        DataLoader(data, 5),
        build_dataloader(data, 5),
        build_dataloader(data, 5, collate_fn=torch.utils.data.default_collate),
    ):
        for key in kinds:
            assert torch.cat([batch[key] for batch in loader]).equal(
                torch.stack([i[key] for i in items])
            )


def test_a_miss_names_the_difference_and_builds_nothing(config, tmp_path):
    build_blend(make_config(tmp_path, weight=1, seed=5, samples=7))
    make_config(tmp_path, sequence_length=16)
    with pytest.raises(NotBuiltError) as miss:
        BlendDataset(config)
    assert str(miss.value).splitlines()[2:] == [
        "  sequence_length was 8, and is now 16",
        f"Run: dprep blend build {config}",
    ]
    assert len(os.listdir(tmp_path / "cache")) == 2


def test_what_cannot_be_given_is_refused(config):
    with pytest.raises(DprepError, match="no split 'valid'"):
        BlendDataset(config, "valid")
    with pytest.raises(DprepError, match="EOD of source a is not known"):
        BlendDataset(config, eod_mask_loss=True)


def test_the_eod_of_our_own_shards_is_known_and_padding_gets_no_loss(tmp_path):
    tokenize(write(tmp_path / "in.txt", "ab_\n" * 9), tmp_path / "a", tokenizer="bytes")
    build_blend(path := blend_config(tmp_path, samples=1, sources={"a": "a"}))
    item = BlendDataset(path, eod_mask_loss=True, reset_position_ids=True, pad_id=ord("_"))[0]
    assert item["tokens"].tolist() == [97, 98, 0, 256] * 2
    assert item["loss_mask"].tolist() == [1, 0, 1, 0] * 2
    assert item["position_ids"].tolist() == [0, 1, 2, 3] * 2


def test_an_edited_config_does_not_reach_an_open_dataset(config, tmp_path):
    build_blend(make_config(tmp_path, split="90,10"))
    data, valid = BlendDataset(config), everything(BlendDataset(config, "valid"))
    build_blend(make_config(tmp_path, split="10,90"))
    assert everything(data.with_split("valid")).equal(valid)
    assert everything(pickle.loads(pickle.dumps(data))).equal(everything(data))


def test_data_replaced_mid_run_is_refused(config, tmp_path):
    data = BlendDataset(config)
    numbered_source(tmp_path / "b", [7] * 100, first=200)
    with pytest.raises(DamagedError, match="changed while it was in use"):
        everything(data)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_after_the_parent_has_read(config, start):
    data = BlendDataset(config, mmap=start == "spawn")
    expected = everything(data)
    assert len(pickle.dumps(data)) < 1000
    workers = 2 if start == "fork" else 1
    loader = build_dataloader(data, 5, num_workers=workers, multiprocessing_context=start)
    assert torch.cat([batch["tokens"] for batch in loader]).equal(expected)


@pytest.mark.slow
def test_five_thousand_shards_with_few_open_files(tmp_path, monkeypatch):
    numbered_source(tmp_path / "a", [6] * 5000, shards=5000)
    build_blend(path := blend_config(tmp_path, samples=3749, sources={"a": "a"}))
    before, data = psutil.Process().num_fds(), BlendDataset(path)
    expected = everything(data)
    assert len(set((expected // 1000).flatten().tolist())) >= 4999
    assert psutil.Process().num_fds() <= before

    monkeypatch.setattr(random_access._libc, "mmap", lambda *arguments: -1)
    refused = BlendDataset(path)
    assert everything(refused).equal(expected)
    assert before < psutil.Process().num_fds() <= before + random_access.MAX_OPEN


@given(
    st.integers(0, 200),
    st.lists(st.tuples(*[st.integers(1, 4)] * 2, st.integers(0, 9)), min_size=1),
)
def test_any_chain_of_resumes_keeps_the_global_order(total, legs):
    seen = []
    for size, world, steps in legs:
        samplers = [RankSampler(total, size, rank, world, len(seen)) for rank in range(world)]
        rounds = list(zip(*samplers, strict=True))
        assert len(rounds) == len(samplers[0]) == (total - len(seen)) // (size * world)
        seen += [sample for batches in rounds[:steps] for batch in batches for sample in batch]
    assert seen == list(range(len(seen)))


def test_resuming_takes_no_time():
    assert next(iter(RankSampler(10**15, 2, 1, 4, 10**14))) == [10**14 + 2, 10**14 + 3]


@pytest.mark.parametrize("arguments", [(9, 0), (9, 1, 2, 2), (9, 1, 0, 1, 10), (9, 1, 0, 1, -1)])
def test_a_sampler_refuses_nonsense(arguments):
    with pytest.raises(DprepError):
        RankSampler(*arguments)


@pytest.mark.slow
def test_the_example_trains_on_two_ranks(tmp_path):
    tokenize(write(tmp_path / "in.jsonl", jsonl(prose(200))), tmp_path / "a", tokenizer="bytes")
    build_blend(path := blend_config(tmp_path, sequence_length=64, samples=122, sources={"a": "a"}))
    command = [sys.executable, ROOT / "examples/train_tiny.py", path, "--consumed-samples", "40"]
    lines = [
        line.split()
        for line in subprocess.check_output(command, text=True, timeout=120).splitlines()
    ]
    assert [int(line[1]) for line in lines] == list(range(44, 121, 4))
    assert float(lines[-1][3]) < float(lines[0][3]) / 2


def test_without_torch_the_extra_is_named():
    program = "import sys; sys.modules['torch'] = None; from dprep.loaders import BlendDataset"
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install '.[torch]'" in ran.stderr

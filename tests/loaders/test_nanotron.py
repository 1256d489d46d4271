import json
import multiprocessing
import os
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from dprep.formats.errors import UsageError
from dprep.loaders import BlendDataset
from dprep.loaders import nanotron as ours
from dprep.loaders.nanotron import build_nanoset_dataloader
from dprep.preprocess import build_blend
from tests.support import (
    ROOT,
    blend_config,
    nanotron_2024,
    numbered_source,
    recorded_nanoset_config,
)
from tests.token_support import datatrove_shard

POINTERS = "nanotron.parallel.pipeline_parallel.tensor_pointer"
ROWS = [[1, 2, 0], [3, 4, 5, 6, 7, 0], [8, 9, 0], [10, 11, 12, 13, 0]]


@pytest.fixture(scope="module", autouse=True)
def nanotrons_pointer():
    sys.modules["nanotron.logging"] = mock.MagicMock()  # release 0.4 imports it in a circle
    from nanotron.parallel.pipeline_parallel.tensor_pointer import TensorPointer

    return TensorPointer


def group(rank, size):
    return SimpleNamespace(rank=lambda: rank, size=lambda: size)


def loader(data, size=1, pp=(0, 1), dp=(0, 1), cp=None, workers=0, **options):
    context = SimpleNamespace(pp_pg=group(*pp), dp_pg=group(*dp), cp_pg=cp and group(*cp))
    length = data.index.catalog.sequence_length
    return build_nanoset_dataloader(data, length, context, 0, pp[1] - 1, size, workers, **options)


def plain(batch):
    return {k: v.tolist() if torch.is_tensor(v) else vars(v) for k, v in batch.items()}


def built(config, **options):
    build_blend(config, workers=1)
    return BlendDataset(config, **options)


def one_window(folder, masks=None, **settings):
    """The window `1 2 0 3 4`."""
    datatrove_shard(folder / "a/x.ds", [ROWS[0], ROWS[1][:2]], masks=masks)
    settings = {"order": "nanoset", "sequence_length": 4} | settings
    return built(blend_config(folder, samples=1, sources={"a": "a"}, **settings))


def test_the_batches_are_those_of_nanotrons_loader(tmp_path):
    recorded = nanotron_2024()
    data = {
        name: built(recorded_nanoset_config(tmp_path / name, recorded["orders"][name]))
        for name in {case["order"] for case in recorded["loaders"]}
    }
    for case in recorded["loaders"]:
        assert (case["input_pp_rank"], case["output_pp_rank"]) == (0, case["pp_size"] - 1)
        with mock.patch("warnings.warn") as warn:
            batches = loader(
                data[case["order"]],
                case["micro_batch_size"],
                (case["pp_rank"], case["pp_size"]),
                (case["dp_rank"], case["dp_size"]),
                consumed_train_samples=case["consumed_train_samples"],
                dataloader_drop_last=case["dataloader_drop_last"],
            )
        assert warn.called == bool(case["consumed_train_samples"] % case["dp_size"])
        assert (len(batches), list(map(plain, batches))) == (case["length"], case["batches"])
        for key, value in next(iter(batches)).items():
            assert not torch.is_tensor(value) or str(value.dtype) == recorded["dtypes"][key]


def test_a_middle_rank_reads_nothing_and_points_with_nanotrons_class(tmp_path, nanotrons_pointer):
    middle = loader(data := one_window(tmp_path), pp=(1, 3), workers=2, use_position_ids=True)
    assert (middle.num_workers, list(middle.dataset)) == (0, [{}])
    owners = {"input_ids": 0, "position_ids": 0, "label_ids": 2, "label_mask": 2}
    assert list(middle) == [{key: nanotrons_pointer(rank) for key, rank in owners.items()}]
    with mock.patch.dict(sys.modules, {POINTERS: None}), pytest.warns(match="cannot be imported"):
        assert next(iter(loader(data, pp=(1, 3))))["label_ids"] == ours.TensorPointer(2)


@pytest.mark.parametrize(
    ("options", "beside", "mask"),
    [
        ({}, {"input_mask": [[1, 1, 1, 1]]}, [1, 1, 1, 1]),
        ({"use_doc_masking": True}, {"input_mask": [[1, 1, 1, 1]]}, [1, 1, 0, 1]),
        ({"use_position_ids": True}, {"position_ids": [[0, 1, 2, 0]]}, [1, 1, 0, 1]),
        (
            {"use_position_ids": True, "use_doc_masking": False},
            {"position_ids": [[0, 1, 2, 3]]},
            [1] * 4,
        ),
    ],
)
def test_positions_and_label_masks(tmp_path, options, beside, mask):
    data, labels = one_window(tmp_path), {"label_ids": [[2, 0, 3, 4]], "label_mask": [mask]}
    [batch] = loader(data, **options)
    assert plain(batch) == {"input_ids": [[1, 2, 0, 3]], **beside, **labels}
    [last] = loader(data, pp=(1, 2), **options)
    assert plain(last) == {key: {"group_rank": 0} for key in ("input_ids", *beside)} | labels


@pytest.mark.parametrize(("masking", "positions"), [(False, [0, 1, 2, 3]), (True, [0, 1, 2, 0])])
def test_the_documented_patch_follows_the_models_document_masking(tmp_path, masking, positions):
    patch = (ROOT / "docs/nanotron.md").read_text().split("```python")[1].split("```")[0]
    trainer = SimpleNamespace(
        sequence_length=4,
        micro_batch_size=1,
        parallel_context=SimpleNamespace(pp_pg=group(0, 1), dp_pg=group(0, 1)),
        model_config=SimpleNamespace(_use_doc_masking=masking),
    )
    names = dict.fromkeys(["input_pp_rank", "output_pp_rank", "consumed_train_samples_stage"], 0)
    names |= {"trainer": trainer, "Qwen2Config": SimpleNamespace}
    exec(patch.replace("nanoset.yaml", str(one_window(tmp_path).path)), names)
    [batch] = map(plain, names["dataloader"])
    assert (batch["position_ids"], batch["label_mask"]) == ([positions], [[1, 1, not masking, 1]])


def test_a_context_rank_keeps_its_columns_and_all_positions(tmp_path):
    [batch] = loader(data := one_window(tmp_path), cp=(1, 2), use_position_ids=True)
    assert plain(batch) == {
        "input_ids": [[0, 3]],
        "position_ids": [[0, 1, 2, 0]],
        "label_ids": [[3, 4]],
        "label_mask": [[False, True]],
    }
    with pytest.raises(UsageError, match="3 context ranks"):
        loader(data, cp=(0, 3))


def test_positions_are_datatroves(tmp_path):
    from datatrove.utils.dataset import DatatroveFileDataset

    rng, token = random.Random(0), 0
    rows = [list(range(token, token := token + rng.choice([1, 2, 5, 19]))) for _ in range(60)]
    theirs = DatatroveFileDataset(str(datatrove_shard(tmp_path / "a/x.ds", rows)), 8, 2, True)
    data = built(blend_config(tmp_path, order="nanoset", samples=len(theirs), sources={"a": "a"}))
    [batch] = loader(data, len(data), use_position_ids=True)
    for ids, positions in zip(batch["input_ids"], batch["position_ids"], strict=True):
        window = theirs[int(ids[0]) // 9]
        assert (ids.tolist(), positions.tolist()) == tuple(t[:-1].tolist() for t in window.values())


def test_loss_masks_and_padding_reach_the_label_mask(tmp_path):
    [batch] = loader(one_window(tmp_path / "chat", masks=[[0, 0, 1], [1, 0]]))
    assert batch["label_mask"].tolist() == [[False, True, True, False]]
    [batch] = loader(
        one_window(tmp_path / "packed", order=None, packing="best-fit", sequence_length=6)
    )
    assert batch["label_ids"][batch["label_mask"]].tolist() == [2, 0, 4]


def test_consumption_follows_the_batches_handed_over_on_every_rank(tmp_path):
    sources = {name: {"path": name, "weight": weight} for name, weight in (("a", 3), ("b", 1))}
    for number, name in enumerate(sources):
        numbered_source(tmp_path / name, [30] * 20, first=100 * number)
    data = built(blend_config(tmp_path, samples=40, sources=sources))
    drawn = data[list(range(40))]["dataset_id"]
    for pp, workers in (((0, 3), 1), ((1, 3), 0)):
        batches = loader(data, 3, pp, (1, 2), workers=workers, consumed_train_samples=8)
        steps = iter(batches)
        for consumed in (8, 14, 20):
            assert batches.dataset.get_consumption_stats() == {
                str(tmp_path / name): {"tokens": 8 * int((drawn[:consumed] == number).sum())}
                for number, name in enumerate(sources)
            }
            next(steps)


def test_workers_are_seeded_as_in_nanotron(tmp_path):
    loader(one_window(tmp_path), dp=(1, 2), dataloader_drop_last=False).worker_init_fn(2)
    assert torch.initial_seed() == 72
    assert random.random() == random.Random(72).random()
    assert np.random.random() == np.random.RandomState(72).random()


def test_settings_that_would_be_ignored_are_refused(tmp_path):
    data, context = one_window(tmp_path), SimpleNamespace(pp_pg=group(0, 1), dp_pg=group(0, 1))
    with pytest.raises(UsageError, match="was built for 4"):
        build_nanoset_dataloader(data, 8, context, 0, 0, 1, 0)
    with pytest.raises(UsageError, match="eod_mask_loss has no effect"):
        loader(BlendDataset(data.path, eod_mask_loss=True, eod_id=0))
    with pytest.raises(UsageError, match="expected 0 to 1"):
        loader(data, consumed_train_samples=2)


def test_two_pipeline_by_two_data_ranks_see_every_sample_once_and_resume(tmp_path):
    numbered_source(tmp_path / "a", [9] * 24, shards=2)
    data = built(blend_config(tmp_path, order="nanoset", samples=24, sources={"a": "a"}))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, __file__, data.path], env=environment, check=True, timeout=200)
    shares = [json.loads((tmp_path / f"seen-{rank}").read_text()) for rank in range(2)]
    seen = [row for pair in zip(*shares, strict=True) for row in pair]
    assert seen == data.index.read(range(24))[0].tolist()
    assert sorted(seen) == [[1000 * document + at for at in range(9)] for document in range(24)]


def train(rank, config):
    """The last stage fetches what its pointers name from the first, as nanotron's pipeline does."""
    folder = Path(config).parent
    # Met through a file, so that no store is opened on the network.
    dist.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=4)
    pipelines = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    replicas = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    context = SimpleNamespace(pp_pg=pipelines[rank // 2], dp_pg=replicas[rank % 2])
    seen = []
    for consumed, steps in ((0, 2), (8, 99)):
        batches = build_nanoset_dataloader(BlendDataset(config), 8, context, 0, 1, 2, 0, consumed)
        for _, batch in zip(range(steps), batches, strict=False):
            if torch.is_tensor(inputs := batch["input_ids"]):
                dist.send(inputs, group=context.pp_pg, group_dst=batch["label_ids"].group_rank)
                continue
            fetched = torch.empty_like(batch["label_ids"])
            dist.recv(fetched, group=context.pp_pg, group_src=inputs.group_rank)
            assert torch.equal(fetched[:, 1:], batch["label_ids"][:, :-1])
            seen += torch.cat([fetched[:, :1], batch["label_ids"]], 1).tolist()
    if rank % 2:
        (folder / f"seen-{rank // 2}").write_text(json.dumps(seen))
    dist.barrier()


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=train, args=(n, sys.argv[1]), daemon=True) for n in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(150)
    sys.exit(any(process.exitcode != 0 for process in processes))

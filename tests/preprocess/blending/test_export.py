import numpy as np
import pyarrow.parquet as pq
import pytest

from dprep.loaders import open_blend
from dprep.preprocess import build_blend, export_blend, inspect, inspect_document
from dprep.preprocess.shards import blend_feed
from tests.formats.tokens.test_npy import olmo, olmo_dataset  # noqa: F401
from tests.support import blend_config, numbered_source, visible_files
from tests.trainer_support import KINDS, expected_labels, masked_blend


def parquet_rows(folder):
    return [row for f in sorted(folder.glob("*.parquet")) for row in pq.read_table(f).to_pylist()]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("split", ["train", "valid"])
def test_both_formats_hold_what_the_loader_gives(tmp_path, monkeypatch, kind, split):
    monkeypatch.setattr(blend_feed, "BLOCK_TOKENS", 50)
    data = open_blend(config := masked_blend(tmp_path, kind, split="80,20"), split)
    for format in "parquet", "npy":
        options = {"format": format, "split": split, "shard_size": 300, "workers": 1}
        report = export_blend(config, tmp_path / format, **options)
        assert (report.samples, report.masked) == (len(data), kind != "plain")
        assert report.shards > 1 or split == "valid"
        assert inspect(tmp_path / format, verify=True).verify.ok
    for number, (item, row) in enumerate(
        zip(data, parquet_rows(tmp_path / "parquet"), strict=True)
    ):
        tokens, labels = item["tokens"].tolist(), expected_labels(item)
        length = np.count_nonzero(tokens)  # only padding is 0
        assert (row["input_ids"], row["labels"]) == (tokens[:length], labels[:length])
        positions = [at for own in row["seq_lengths"] for at in range(own)]
        assert positions == item["position_ids"][:length].tolist()
        shown = inspect_document(tmp_path / "npy", number)
        assert shown.ids == tokens
        assert (shown.loss_mask or [1] * 16)[1:] == item["loss_mask"][:-1].tolist()


def test_olmo_core_reads_each_sample_as_an_instance_with_its_mask(tmp_path, olmo):  # noqa: F811
    data, out = open_blend(config := masked_blend(tmp_path, "packed")), tmp_path / "out"
    assert export_blend(config, out, format="npy", shard_size=500, workers=1).shards > 1
    options = {"sequence_length": 16, "label_mask_paths": [f"{out}/*.loss"]}
    instances = olmo_dataset(olmo, olmo.NumpyFSLDatasetConfig, out, "uint16", **options)
    for item, instance in zip(data, instances, strict=True):
        assert instance["input_ids"].tolist() == item["tokens"].tolist()
        labels = olmo.utils.get_labels(
            {key: instance[key][None] for key in ("input_ids", "label_mask")}
        )
        assert labels[0, :-1].tolist() == expected_labels(item)[1:]


def test_nanogpt_maps_one_shard(tmp_path, dprep):
    config, flags = masked_blend(tmp_path, "plain"), "--format npy --shard-size 1TB --dtype uint16"
    assert dprep("blend", "export", config, "-o", tmp_path / "out", *flags.split()).code == 0
    stored = np.memmap(tmp_path / "out/shard-00000.npy", np.uint16, "r")
    assert stored.tolist() == [t for item in open_blend(config) for t in item["tokens"]]


@pytest.mark.parametrize("format", ["parquet", "npy"])
def test_parts_and_workers_give_the_same_bytes(tmp_path, dprep, format):
    command = "blend", "export", masked_blend(tmp_path, "packed"), "--format", format
    command += "--shard-size", 500, "--json"
    assert not dprep(*command, "-o", tmp_path / "whole", "--dry-run").json["complete"]
    assert dprep(*command, "-o", tmp_path / "whole", "--workers", 2).json["built"]
    assert not dprep(*command, "-o", tmp_path / "whole").json["built"]
    parts = [
        dprep(*command, "-o", tmp_path / "parts", "--workers=1", "--part", p)
        for p in ("1/2", "0/2")
    ]
    assert [part.json["complete"] for part in parts] == [False, True]
    assert visible_files(tmp_path / "parts") == visible_files(tmp_path / "whole")


def test_what_would_be_wrong_is_refused(tmp_path, dprep):
    numbered_source(tmp_path / "a", [10] * 100)
    config = blend_config(tmp_path, samples=50, split="90,10", sources={"a": "a"})

    def error(*flags, to="out"):
        ran = dprep("blend", "export", config, "-o", tmp_path / to, *flags)
        assert ran.code
        return ran.err

    assert "dprep blend build" in error()
    folder = build_blend(config).path
    assert "does not fit" in error("--format=npy", "--dtype=uint16", to="narrow")
    assert "does not apply" in error("--dtype=uint16")
    assert "no split 'test'" in error("--split=test")
    for inside in "a", folder:
        assert "Choose another output" in error("--overwrite", to=inside)
    assert export_blend(folder, tmp_path / "wide", format="npy").dtype == "uint32"
    export_blend(config, tmp_path / "out")
    assert "split" in error("--split=valid")
    build_blend(blend_config(tmp_path, samples=50, seed=1, sources={"a": "a"}))
    assert "--overwrite" in error()


def test_damage_to_parquet_is_found(tmp_path, dprep):
    export_blend(masked_blend(tmp_path, "plain"), out := tmp_path / "out")
    assert "train split of blend" in dprep("inspect", out, "--verify").out
    content = bytearray((shard := out / "shard-00000.parquet").read_bytes())
    content[200] ^= 1
    shard.write_bytes(content)
    assert dprep("inspect", out, "--verify").code == 1

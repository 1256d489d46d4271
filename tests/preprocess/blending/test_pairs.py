"""A preference pair stays together through conversions, blends, loaders and exports."""

import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from dprep import preprocess as jobs
from dprep.formats.errors import DprepError
from dprep.loaders import BlendDataset, build_dataloader, open_blend
from tests import chat_support as chat
from tests.chat_support import as_lines, assistant, user
from tests.support import blend_config, read_ids, write

COUNT = 23


@pytest.fixture
def pairs(tmp_path):
    """Pair n is `n:`, and then n + 1 times `c` or 30 - n times `r`."""
    records = [
        {"prompt": f"{n:02}:", "chosen": "c" * (n + 1), "rejected": "r" * (30 - n)}
        for n in range(COUNT)
    ]
    source = write(tmp_path / "in.jsonl", as_lines(records))
    jobs.tokenize(source, tmp_path / "a", tokenizer="bytes", pairs=True, shard_size=700, workers=1)
    return tmp_path / "a"


def config(folder, **settings):
    usual = {"sequence_length": 40, "epochs": 1, "packing": "none", "sources": {"a": "a"}}
    return blend_config(folder, **usual | settings)


def number_of(chosen, rejected):
    """Checks that they are the two sides of one pair."""
    chosen, rejected = (
        bytes(t for t in side if 0 < t < 256).decode() for side in (chosen, rejected)
    )
    assert (chosen[:4], rejected[:4]) == (f"{chosen[:2]}:c", f"{chosen[:2]}:r")
    return int(chosen[:2])


def numbers_in(path, split="train"):
    items = open_blend(path, split)
    return [number_of(item["chosen_tokens"], item["rejected_tokens"]) for item in items]


@pytest.mark.parametrize("shuffle", [False, True])
def test_converting_keeps_pairs(pairs, tmp_path, monkeypatch, shuffle):
    monkeypatch.setattr("dprep.preprocess.shards.shard_feed.ENTRIES", 3)
    out = tmp_path / "b"
    report = jobs.convert(pairs, out, shuffle=shuffle, shard_size=130, workers=1)
    found = read_ids(out)
    order = list(map(number_of, found[::2], found[1::2]))
    assert sorted(order) == list(range(COUNT))
    assert (order != sorted(order)) == shuffle
    assert report.shards > 5
    assert all(jobs.inspect(shard).documents % 2 == 0 for shard in out.glob("*.idx"))
    jobs.merge_datasets(out, tmp_path / "merged")
    jobs.build_blend(path := config(tmp_path, sources={"a": "merged"}))
    assert sorted(numbers_in(path)) == list(range(COUNT))


@pytest.mark.parametrize("rule", [{"split": "50,27,23"}, {"holdout": "30%"}])
def test_splits_keep_pairs(pairs, tmp_path, rule):
    report = jobs.build_blend(path := config(tmp_path, **rule))
    found = [number for split in report.splits for number in numbers_in(path, split)]
    assert len(report.splits) > 1
    assert sorted(found) == list(range(COUNT))
    assert jobs.inspect(report.path, verify=True).verify.ok


def test_excluding_one_side_excludes_the_pair(pairs, tmp_path):
    exclude = [{"source": "a", "documents": [3, 8]}, "in.jsonl:7"]
    jobs.build_blend(path := config(tmp_path, exclude=exclude))
    assert set(range(COUNT)) - set(numbers_in(path)) == {1, 4, 6}


def test_a_loader_gives_both_sides_with_their_masks(pairs, tmp_path):
    jobs.build_blend(path := config(tmp_path, global_batch_size=1))
    for batch in build_dataloader(BlendDataset(path), 4):
        numbers = list(
            map(number_of, *(batch[f"{s}_tokens"].tolist() for s in ("chosen", "rejected")))
        )
        for side, letter, counts in (
            ("chosen", 99, np.add(numbers, 1)),
            ("rejected", 114, np.subtract(30, numbers)),
        ):
            for labels, mask, count in zip(
                batch[f"{side}_labels"], batch[f"{side}_loss_mask"], counts, strict=True
            ):
                assert labels[mask == 1].tolist() == [letter] * count + [256]
    [sample] = jobs.inspect_steps(path, 1).samples
    assert [part.line for part in sample.documents] == [numbers_in(path)[0] + 1] * 2


def test_long_pairs_are_cut_or_dropped_whole(pairs, tmp_path):
    with pytest.raises(DprepError, match="Set long_documents to truncate or drop"):
        jobs.build_blend(config(tmp_path, sequence_length=24))
    jobs.build_blend(path := config(tmp_path, sequence_length=24, long_documents="drop"))
    assert sorted(numbers_in(path)) == list(range(10, 20))
    report = jobs.build_blend(
        path := config(tmp_path, sequence_length=24, long_documents="truncate")
    )
    assert sorted(numbers_in(path)) == list(range(COUNT))
    assert report.splits["train"].sources[0].packing.lost_trained_tokens == 55 + 6


def test_what_would_part_a_pair_is_refused(pairs, tmp_path):
    jobs.tokenize(tmp_path / "in.jsonl", tmp_path / "b", tokenizer="bytes", text_key="prompt")
    for settings in (
        {"packing": "concat"},
        {"packing": "best-fit"},
        {"sources": {"a": "a", "b": "b"}},
    ):
        with pytest.raises(DprepError, match="preference pairs"):
            jobs.build_blend(config(tmp_path, **settings))
    with pytest.raises(DprepError, match="preference pairs"):
        jobs.convert([pairs, tmp_path / "b"], tmp_path / "c")
    jobs.build_blend(path := config(tmp_path))
    with pytest.raises(DprepError, match="preference pairs"):
        jobs.export_blend(path, tmp_path / "c", format="npy")
    assert "only the ids are written" in jobs.export_blend(path, tmp_path / "c").warnings[0]


def test_dpo_trainer_takes_an_export_as_it_takes_the_records(tmp_path):
    tokenizer = chat.saved_tokenizer(tmp_path / "model", chat_template=chat.stock("chatml"))
    records = [
        {
            "prompt": talk["messages"] + [user(str(n))],
            "chosen": [assistant("\n日本")],
            "rejected": [assistant("no")],
        }
        for n, talk in enumerate(chat.conversations(12, tools=False))
    ]
    source = write(tmp_path / "in.jsonl", as_lines(records))
    jobs.tokenize(source, tmp_path / "a", tokenizer=tokenizer, pairs=True)
    jobs.build_blend(path := config(tmp_path, sequence_length=2000))
    assert not jobs.export_blend(path, tmp_path / "out", workers=1).warnings
    exported = pq.read_table(tmp_path / "out/shard-00000.parquet").to_pylist()

    def ids(rows):
        return sorted(
            [row[f"{part}_ids"] for part in ("prompt", "chosen", "rejected")] for row in rows
        )

    expected = ids(chat.trl_rows("DPO", tokenizer, records))
    assert ids(exported) == expected
    assert ids(chat.trl_rows("DPO", tokenizer, exported)) == expected


def test_stored_pairs_still_open(tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "stored/chat/pairs-1.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    assert sorted(numbers_in(tmp_path / "blend.yaml")) == [0, 1, 2]
    assert not jobs.build_blend(tmp_path / "blend.yaml").built

import numpy as np
import pytest

from dprep.preprocess import inspect, inspect_document, merge_datasets, tokenize
from tests.support import jsonl, megatron_formats, megatron_shard, prose, read_texts, write

PARTS = {"p2": [[[1, 2], [3]], []], "p10": [[[4]]], "P": [[[5, 6, 7]], [[8]]]}


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.float32])
@pytest.mark.parametrize(("has_modes", "multimodal"), [(False, False), (True, True), (True, False)])
def test_the_bytes_are_megatrons(tmp_path, dprep, monkeypatch, dtype, has_modes, multimodal):
    monkeypatch.setattr("gc.collect", lambda: 0)  # which Megatron calls for each shard, at length
    (folder := tmp_path / "in").mkdir()
    builder = megatron_formats().IndexedDatasetBuilder(f"{tmp_path}/theirs.bin", dtype, multimodal)
    for mode, name in enumerate(sorted(PARTS)):
        prefix = megatron_shard(folder / name, PARTS[name], dtype, has_modes)
        if has_modes:
            write(index := prefix.with_suffix(".idx"), index.read_bytes()[:-1] + bytes([mode + 1]))
        builder.add_index(str(prefix))
    builder.finalize(f"{tmp_path}/theirs.idx")
    flags = "--input", folder, "--output-prefix", folder / "ours", *["--multimodal"] * multimodal
    for title in ("Wrote", "Already finished"):
        ran = dprep("megatron", "merge-datasets", *flags)
        assert (title in ran.out, "modes are left out" in ran.err) == (True, has_modes > multimodal)
    for suffix in (".bin", ".idx"):
        assert (folder / f"ours{suffix}").read_bytes() == (
            tmp_path / f"theirs{suffix}"
        ).read_bytes()


def test_a_tokenized_folder_keeps_its_tokenizer_and_lines(tmp_path, sentencepiece_model):
    corpus = write(tmp_path / "in.jsonl", jsonl(texts := prose(50)))
    for name, tokenizer in (("a", "bytes"), ("b", sentencepiece_model)):
        tokenize(corpus, tmp_path / name, tokenizer=tokenizer, shard_size="2kB", workers=1)
        merge_datasets(tmp_path / name, merged := tmp_path / f"{name}-merged/all")
        assert inspect(merged, verify=True).verify.ok
        shown = inspect_document(merged, 44)
        assert (shown.line, shown.text) == (45, inspect_document(tmp_path / name, 44).text)
    assert read_texts(tmp_path / "a-merged") == texts


@pytest.mark.parametrize(
    ("spoil", "flag", "message"),
    [
        (lambda f: megatron_shard(f / "b", [[[1]]], np.int32), "--quiet", "holds int32"),
        (lambda f: write(f / "b.bin", b""), "--quiet", "b.idx is missing"),
        (lambda f: write(f / "b.ds", b""), "--quiet", "not Megatron's"),
        (lambda f: write(f.parent / "out.bin", b"mine"), "--quiet", "is in the way"),
        (lambda f: None, "--multimodal", "has no modes"),
    ],
)
def test_what_cannot_be_merged_is_refused(tmp_path, dprep, spoil, flag, message):
    (folder := tmp_path / "in").mkdir()
    megatron_shard(folder / "a", [[[1]]], np.uint16)
    spoil(folder)
    ran = dprep(
        "megatron", "merge-datasets", flag, "--input", folder, "--output-prefix", tmp_path / "out"
    )
    assert (ran.code, message in ran.err) == (1, True)

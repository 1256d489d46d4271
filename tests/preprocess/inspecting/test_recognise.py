import gzip
import json
import os
import pickle
import shutil
import zipfile

import numpy as np
import pytest

from dprep.formats.blend.megatron_cache import cached_datasets
from dprep.formats.errors import ConfigError, DprepError
from dprep.formats.tokens.registry import FORMATS
from dprep.preprocess import inspect, inspect_document, tokenize
from dprep.preprocess.inspecting import recognise
from tests.damage_support import EOS, SHARDS, findings, framed
from tests.support import jsonl, megatron_shard, shared, write


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("kind", SHARDS)
def test_shards(specimen, kind):
    report = inspect(specimen(kind))
    named = "megatron" if kind in ("sentences", "multimodal") else kind.removesuffix("-lazy")
    assert (report.kind, report.documents, report.eos_id) == (named, 40, EOS)
    assert (report.tokens, report.other_files) == (sum(map(len, framed())), [])
    assert (report.sentence_level, report.multimodal) == (kind == "sentences", kind == "multimodal")


def test_megatrons_cache_names_its_datasets_and_finds_their_shards(specimen):
    report = inspect(folder := specimen("megatron-cache"))
    blend, *children = (each for each in report.datasets if each.split == "train")
    assert (report.kind, blend.samples, blend.weights) == ("megatron-cache", 150, [0.3, 0.7])
    paths = {child.key: (child.dataset_path, child.shard) for child in children}
    assert [paths[key] for key in blend.datasets] == [
        (p, f"{folder.parent}/{p}") for p in ("a/s", "b/s")
    ]
    assert cached_datasets(str(folder))[1].gpt().sequences(40) == range(32)
    (folder.parent / "a/s.idx").unlink()
    assert "the shard a/s was not found" in inspect(folder, verify=True).warnings[0]


def test_a_folder_of_everything(specimen, tmp_path, dprep):
    for kind in ("fairseq", "ours", "criteo", "speech", "blend", "megatron-cache"):
        specimen(kind)
    write(tmp_path / "model.bin", pickle.dumps(Trap(tmp_path / "sprung")))
    (tmp_path / "loop").symlink_to(tmp_path)

    def leaves(report):
        return [leaf for child in report.get("children", ()) for leaf in leaves(child)] or [report]

    report = dprep("inspect", tmp_path, "--verify", "--json").json
    assert (report["kind"], report["documents"], report["verify"]["findings"]) == (
        "folder",
        230,
        [],
    )
    assert {leaf["kind"] for leaf in leaves(report)} == {
        *("fairseq", "megatron", "criteo", "speech", "blend", "megatron-cache", "corpus", "other")
    }
    assert "model.bin is a pickle" in dprep("inspect", tmp_path).out
    os.truncate(tmp_path / "fairseq/s.bin", 8)
    assert "fairseq/s.bin: its size is 8 bytes" in dprep("inspect", tmp_path).err
    assert dprep("inspect", tmp_path, "--verify").code == 1


def test_an_unfinished_job_says_how_far_it_got(specimen, dprep):
    (folder := specimen("ours")).joinpath("manifest.json").unlink()
    size = sum(path.stat().st_size for path in folder.glob("shard*"))
    ran = dprep("inspect", folder, "--json")
    assert (ran.code, ran.json["kind"], ran.json["job"]) == (1, "unfinished", "tokenize")
    assert (ran.json["tasks_done"], ran.json["tasks"], ran.json["bytes_done"]) == (1, 1, size)
    os.truncate(folder / "shard-00000.bin", 2)
    assert "its size is 2 bytes" in dprep("inspect", folder, "--verify").err
    assert inspect(folder.parent).children[0].kind == "unfinished"


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("name", ["data.pkl", "data.bin", "data.idx", "data.jsonl", "data.npy"])
def test_a_pickle_is_named_and_never_loaded(tmp_path, name, protocol):
    path = write(
        tmp_path / name,
        pickle.dumps([Trap(tmp_path / "sprung"), *range(protocol % 2 * 9999)], protocol),
    )
    for place in (path, tmp_path):
        with pytest.raises(DprepError, match="is a pickle"):
            inspect(place, verify=True)
    assert not (tmp_path / "sprung").exists()


def test_other_files_are_named_and_refused(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([Trap(tmp_path / "sprung")]))
    np.save(tmp_path / "floats.npy", np.zeros(3))
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", b"")
    write(tmp_path / "noise", np.random.default_rng(0).bytes(999))
    write(tmp_path / "old_input_ids.npy", np.arange(9, dtype=np.uint16).tobytes())
    os.mkfifo(tmp_path / "pipe")
    write(tmp_path / "a.yaml", pickle.dumps(Trap(tmp_path / "sprung")))
    names = {"a.yaml": "pickle"}
    names |= {"objects.npy": "pickle", "floats.npy": "NumPy array", "model.pt": "PyTorch"}
    for name, what in (
        names | {"noise": "binary data", "pipe": "a pipe", "old_input_ids.npy": "nanotron"}
    ).items():
        with pytest.raises(DprepError, match=f"{name} is .*{what}"):
            inspect(tmp_path / name)
    assert not (tmp_path / "sprung").exists()


RECORD = {"id": "7", "body": "Hello, wide world"}


@pytest.mark.parametrize(
    ("content", "format"),
    [
        (json.dumps(RECORD) + "\n", "jsonl"),
        (gzip.compress(json.dumps(RECORD).encode()), "jsonl"),
        (json.dumps([RECORD], indent=1), "json"),
        ('id,body\r\n7,"Hello, wide world"\r\n'.encode("utf-16"), "csv"),
        ("id\tbody\n7\tHello, wide world\n", "tsv"),
    ],
)
def test_a_raw_corpus_whatever_its_name(tmp_path, content, format):
    report = inspect(write(tmp_path / "data", content), verify=True)
    assert (report.kind, report.format, report.keys) == ("corpus", format, ["id", "body"])
    assert (report.sample, report.text_key, report.records) == (RECORD, "body", 1)


@pytest.mark.parametrize("name", ["a.bin", "a.idx", "a.ds", "a.npy"])
def test_a_corpus_that_is_named_like_half_a_shard(tmp_path, name):
    assert inspect(write(tmp_path / name, jsonl(["a"])), verify=True).kind == "corpus"
    assert inspect(tmp_path, verify=True).verify.ok


def test_an_array_beside_a_compressed_table_is_no_shard(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(3))
    write(tmp_path / "a.csv.gz", gzip.compress(b"id,text\n1,Hello\n"))
    assert [child.kind for child in inspect(tmp_path, verify=True).children] == ["corpus", "other"]


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_a_shard_that_has_lost_its_data_is_damaged(tmp_path, format):
    source, out = write(tmp_path / "in.jsonl", jsonl(["a"])), tmp_path / "out"
    tokenize(source, out, tokenizer="bytes", format=format.name, workers=1)
    (out / "manifest.json").unlink()
    shutil.rmtree(out / ".dprep")
    data = out / (format.prefix("shard-00000", "input_ids") + format.suffixes[0])
    data.unlink()
    assert [finding.file for finding in findings(inspect(out, verify=True), "missing")] == [
        str(data)
    ]


def test_nothing_is_left_out_in_silence(specimen, tmp_path, monkeypatch):
    folder = specimen("ours")
    shutil.copytree(folder, tmp_path / "copy")
    inner = (tmp_path / "copy").rename(folder / "valid")
    assert inspect(folder).warnings == [f"{inner} is another job's, and was left out"]
    monkeypatch.setattr(recognise, "MAX_DEPTH", 1)
    assert "was not looked into" in inspect(folder.parent, verify=True).verify.findings[0]


def test_a_raw_corpus_is_verified_line_by_line(tmp_path):
    path = write(
        tmp_path / "a.jsonl", jsonl(["x" * 999]) + b'{"text": \n{"txt": 1}\n' + jsonl(["b"])
    )
    report = inspect(path, verify=True)
    assert (report.records, report.sample) == (2, {"text": "x" * 400 + "..."})
    assert not inspect(write(tmp_path / "c", jsonl([None, "b"])), verify=True).verify.ok
    assert "has none" in inspect(write(tmp_path / "b", jsonl(["b"])), deep=True).warnings[0]
    assert [place.position for place in report.verify.details[0].places] == [2, 3]


def test_public_corpora():
    reports = inspect(shared("corpora/same_rows_4_formats"), verify=True).children
    assert [report.format for report in reports] == ["csv", "jsonl", "parquet", "tsv"]
    assert (
        len({(report.sample["text"], report.records, report.text_key) for report in reports}) == 1
    )


def test_other_text_in_a_folder_is_no_corpus(tmp_path):
    others = {"page.html": "<p>a,b</p>\n" * 9, "run.sh": "ls\n", "README.md": "Hello\n"}
    corpora = {
        "a.txt": "Hi\n",
        "b": "Hi\n",
        "c.log": jsonl(["a"]),
        "d.en.gz": gzip.compress(b"Hi\n"),
    }
    for name, content in (others | corpora).items():
        write(tmp_path / name, content)
    kinds = {os.path.basename(c.path): c.kind for c in inspect(tmp_path, verify=True).children}
    assert kinds == dict.fromkeys(others, "other") | dict.fromkeys(corpora, "corpus")
    assert inspect(tmp_path / "page.html").kind == "corpus"  # as tokenize would read it


@pytest.mark.parametrize(
    "text",
    [
        "name: ci\non: push\n",
        "model: {layers: 2}\ntokens:\n  sequence_length: 8\n",
        "- a\n- b\n",
        "kind: Pod\n---\nkind: Job\n",
        "{{ template }}: [\n",
    ],
)
def test_another_programs_yaml_is_not_recognised(tmp_path, dprep, text):
    path = write(tmp_path / "a.yaml", text)
    for place in (path, tmp_path):
        assert "a.yaml is YAML that is not recognised" in dprep("inspect", place).err
    assert "has no steps to show" in dprep("inspect", path, "--step=1").err


@pytest.mark.parametrize("text", ["sources:\n\ta: 1\n", "{sequence_length: 8, stesp: 1}"])
def test_a_config_with_a_mistake_is_still_a_config(tmp_path, text):
    with pytest.raises(ConfigError, match=r"a\.yaml, line"):
        inspect(write(tmp_path / "a.yaml", text))


def test_documents_count_through_a_folder_of_folders(tmp_path):
    top = tmp_path / "top"
    for name, texts in {"day10": "de", "day2/x": "bc"}.items():
        tokenize(write(tmp_path / "in.jsonl", jsonl(texts)), top / name, tokenizer="bytes")
    megatron_shard(top / "own", [[[ord("a")]]], np.uint16)
    (top / "own").mkdir()  # where Megatron keeps its cache
    (top / "day3").symlink_to(top)
    write(top / "day1/model.bin", pickle.dumps([*range(9)]))
    assert inspect(top).documents == 5
    assert bytes(inspect_document(top, n).ids[0] for n in range(5)) == b"abcde"
    assert inspect_document(top / "day2", 1).text == "c<eos>"
    with pytest.raises(DprepError, match="there are 5,"):
        inspect_document(top, 5)


def test_shards_of_two_tokenizers_are_not_described_as_one_set_in_silence(tmp_path):
    vocabulary = {"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}}
    words, text = write(tmp_path / "w.json", json.dumps(vocabulary)), write(tmp_path / "t", "a")
    for number, tokenizer in enumerate(["bytes", words]):
        tokenize(text, tmp_path / f"out{number}", tokenizer=tokenizer, eos=False)
    assert "come from different tokenizers: bytes, " in inspect(tmp_path / "out*").warnings[0]

import csv
import gzip
import io
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from dprep.formats.base.compression import zstd
from dprep.formats.errors import InputError, UsageError
from dprep.preprocess import inspect, inspect_document, tokenize
from tests.support import GPT2, jsonl, prose, read_ids, read_texts, shared, visible_files, write

BAD = b'{"text": oops}\n'


def test_the_golden_pair_is_reproduced(tmp_path):
    pair = [shared(f"binidx/bigscience/gpt2-tiny-{name}") for name in ("vocab.json", "merges.txt")]
    source = shared("binidx/bigscience_t0/ag_news_classify_question_first.json")
    report = tokenize(source, tmp_path, tokenizer="{},{}".format(*pair), special_tokens="text")
    for suffix in ("bin", "idx"):
        golden = shared(f"binidx/bigscience_t0/ag_news_prompt_text_document.{suffix}")
        assert (tmp_path / f"shard-00000.{suffix}").read_bytes() == golden.read_bytes()
    assert (report.engine, report.special_tokens) == ("numba", {"<|endoftext|>": 100})


def read_independently(path):
    data = path.read_bytes()
    if path.suffix == ".parquet":
        return pq.read_table(io.BytesIO(data)).to_pylist()
    if path.suffix in (".csv", ".tsv"):
        return csv.DictReader(io.StringIO(data.decode()), delimiter=",\t"[path.suffix == ".tsv"])
    unpack = {".gz": gzip.decompress, ".zst": zstd.decompress}.get(path.suffix, bytes)
    return map(json.loads, unpack(data).splitlines())


def test_every_public_corpus(tmp_path):
    keys = {"test": "message", "pq01": "contents", "dpv08_cc01": "contents"}
    reference = Tokenizer.from_pretrained(GPT2)
    paths = sorted(shared("corpora").glob("*/*"))
    assert len(paths) >= 12
    for path in paths:
        key = keys.get(path.name.split(".")[0], "text")
        report = tokenize(path, tmp_path / path.name, tokenizer=GPT2, text_key=key)
        expected = [[*reference.encode(row[key]).ids, 50256] for row in read_independently(path)]
        assert read_ids(tmp_path / path.name) == expected
        assert report.read == report.documents == len(expected)
        assert inspect(tmp_path / path.name, verify=True).verify.ok


RECORDS = st.lists(st.sampled_from(["good", "good", "good", "empty", "bad", "blank"]), max_size=25)


@given(
    st.lists(
        st.tuples(RECORDS, st.sampled_from(["jsonl", "gz", "parquet"])), min_size=1, max_size=3
    ),
    st.integers(30, 1500),
    st.none() | st.integers(1, 30),
)
def test_every_record_is_accounted_for_at_any_shard_size(tmp_path, files, shard_size, limit):
    shutil.rmtree(tmp_path)
    records = []
    for number, (kinds, container) in enumerate(files):
        path = tmp_path / f"in/{number}.{container}"
        kinds = ["good", *(k for k in kinds if k != "blank" or container != "parquet")]
        texts = [{"good": f"{number}/{n}", "empty": ""}.get(k) for n, k in enumerate(kinds)]
        lines = [b"\n" if k == "blank" else jsonl([t]) for k, t in zip(kinds, texts, strict=True)]
        write(path, (gzip.compress if container == "gz" else bytes)(b"".join(lines)))
        if container == "parquet":
            pq.write_table(pa.table({"text": texts}), path, row_group_size=3)
        records += [(k, texts[n], str(path), n + 1) for n, k in enumerate(kinds) if k != "blank"]
    by_kind = {k: [r[1:] for r in records[:limit] if r[0] == k] for k in ("good", "empty", "bad")}
    options = {"tokenizer": "bytes", "shard_size": shard_size, "limit": limit, "workers": 2}
    out = tmp_path / "out"

    if by_kind["bad"]:
        _, file, line = by_kind["bad"][0]
        with pytest.raises(InputError, match=rf"{file}, (line|row) {line}: .*null"):
            tokenize(tmp_path / "in", out, **options)
    report = tokenize(tmp_path / "in", out, on_error="skip", **options)

    assert [report.documents, report.empty, report.rejected] == list(map(len, by_kind.values()))
    assert report.read == len(records[:limit])
    assert read_texts(out) == [text for text, _, _ in by_kind["good"]]
    traced = [inspect_document(out, number) for number in range(report.documents)]
    assert [(d.file, d.line) for d in traced] == [entry[1:] for entry in by_kind["good"]]
    rejects = (out / "rejects.jsonl").read_text().splitlines() if by_kind["bad"] else []
    saved = [(reject["file"], reject["line"]) for reject in map(json.loads, rejects)]
    assert saved == [entry[1:] for entry in by_kind["bad"]]


def test_workers_and_memory_change_no_byte(tmp_path):
    texts = prose(30_000)
    source = write(tmp_path / "in.jsonl", jsonl(texts))
    outputs = []
    for number, options in enumerate([{"workers": 1}, {"workers": 9}, {"memory": "1GB"}]):
        out = tmp_path / str(number)
        assert tokenize(source, out, tokenizer="bytes", shard_size="1.5MB", **options).shards == 3
        outputs.append(visible_files(out))
    assert outputs[0] == outputs[1] == outputs[2]
    assert read_texts(tmp_path / "1") == texts
    assert inspect_document(tmp_path / "1", 29_999).line == 30_000


def test_a_worker_process_names_the_true_line(tmp_path):
    source = write(tmp_path / "in.jsonl", jsonl(prose(999)) + BAD)
    with pytest.raises(InputError, match=r"in\.jsonl, line 1000: invalid JSON"):
        tokenize(source, tmp_path / "out", tokenizer="bytes", shard_size="9kB", workers=8)


def test_a_compressed_file_is_never_split(tmp_path):
    source = write(tmp_path / "in.gz", gzip.compress(jsonl(prose(500))))
    assert tokenize(source, tmp_path / "out", tokenizer="bytes", shard_size=100).shards == 1


def test_a_truncated_archive_stops_the_job_or_is_reported(tmp_path):
    archive = gzip.compress(jsonl(texts := prose(3000)))
    source = write(tmp_path / "in.jsonl.gz", archive[: len(archive) // 2])
    with pytest.raises(InputError, match=r"in\.jsonl\.gz, line \d{4}: the gzip data is truncated"):
        tokenize(source, tmp_path / "out", tokenizer="bytes")
    report = tokenize(source, tmp_path / "out", tokenizer="bytes", on_error="skip")
    assert read_texts(tmp_path / "out") == texts[: report.documents]
    assert report.rejected == 1
    assert any("records are lost" in warning for warning in report.warnings)


@pytest.mark.parametrize("shard_size", [40, 4000])
def test_max_errors_covers_the_whole_job(tmp_path, shard_size):
    source = write(tmp_path / "in.jsonl", (jsonl(["a good record"]) + BAD) * 4)
    options = {"tokenizer": "bytes", "shard_size": shard_size}
    with pytest.raises(InputError, match="--max-errors 3"):
        tokenize(source, tmp_path / "out", on_error="skip", max_errors=3, **options)
    assert not (tmp_path / "out/manifest.json").exists()
    assert (
        tokenize(source, tmp_path / "out", on_error="skip", max_errors=4, **options).rejected == 4
    )
    saved = (tmp_path / "out/rejects.jsonl").read_text().splitlines()
    assert [json.loads(line)["record"] for line in saved] == [BAD.decode().strip()] * 4
    with pytest.raises(InputError, match="--on-error fail"):
        tokenize(source, tmp_path / "out", **options)


def test_skipping_everything_is_a_failure(tmp_path):
    source = write(tmp_path / "in.jsonl", jsonl("abc", key="body"))
    with pytest.raises(InputError, match=r"(?s)every record was rejected.*'body'"):
        tokenize(source, tmp_path / "out", tokenizer="bytes", on_error="skip")


@pytest.mark.parametrize(("mode", "fate"), [("parse", "became those"), ("text", "stayed text")])
def test_special_token_text_is_counted(tmp_path, mode, fate):
    source = write(tmp_path / "in.jsonl", jsonl(["a [SEP] b [SEP]", "🙂 is unknown", "[UNK]"]))
    report = tokenize(
        source, tmp_path / "out", tokenizer="google-bert/bert-base-uncased", special_tokens=mode
    )
    assert report.special_tokens == {"[SEP]": 2, "[UNK]": 1}
    assert fate in report.warnings[0]


def test_a_dataset_folder_is_read_without_its_notes_or_our_output(tmp_path):
    write(tmp_path / "data/train.jsonl", jsonl("ab"))
    write(tmp_path / "README.md", "# About this data")
    write(tmp_path / "extra.txt", "c")
    for built in (True, False):
        report = tokenize(tmp_path, tmp_path / "out", tokenizer="bytes")
        assert (report.built, read_texts(tmp_path / "out")) == (built, ["a", "b", "c"])
    assert "README.md" in report.warnings[0]
    assert "extra.txt" in report.warnings[1]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_dry_run_estimates_the_disk_and_writes_nothing(tmp_path, pack):
    source = write(tmp_path / "in", pack(jsonl(prose(40_000))))
    plan = tokenize(source, tmp_path / "out", tokenizer="bytes", dry_run=True).plan
    assert not (tmp_path / "out").exists()
    report = tokenize(source, tmp_path / "out", tokenizer="bytes")
    assert plan.disk_needed == pytest.approx(report.output_bytes, rel=0.2)
    assert plan.estimated_tokens == pytest.approx(report.tokens, rel=0.2)
    assert tokenize(source, tmp_path / "out", tokenizer="bytes", dry_run=True).plan.disk_needed == 0


@pytest.mark.parametrize(
    "options",
    [{"on_error": "ignore"}, {"dtype": "float32"}, {"limit": 0}, {"workers": 0}, {"max_errors": 1}],
)
def test_python_callers_are_held_to_the_flags_values(tmp_path, options):
    with pytest.raises(UsageError):
        tokenize(write(tmp_path / "in.txt", "a"), tmp_path / "out", tokenizer="bytes", **options)

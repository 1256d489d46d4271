"""Inputs and outputs on a real S3 server that fails some requests."""

import gzip
import io
import json
import os
import random
import subprocess
import traceback
from types import SimpleNamespace

import pytest

from tests import isolation

if not isolation.is_inside():
    pytest.skip("test_isolated.py runs this in a namespace", allow_module_level=True)

import pyarrow as pa
import pyarrow.parquet as pq

from dprep.formats import storage
from dprep.formats.blend.built import find_blend
from dprep.formats.errors import InputError, OutputError, StorageError
from dprep.formats.storage import remote, requests
from dprep.formats.storage.inputs import expand
from dprep.formats.storage.random_access import RandomAccess
from dprep.preprocess import Progress, build_blend, convert, convert_criteo, inspect, tokenize
from tests.clusters.s3_server import Server
from tests.criteo_support import write_days
from tests.support import DPREP, blend_config, jsonl, prose, visible_files, write

OPTIONS = {"tokenizer": "bytes", "shard_size": "40kB", "on_error": "skip", "workers": 2}


@pytest.fixture(scope="module")
def server():
    server = Server()
    # One attempt from botocore, so that it is dprep's retries that are tested.
    os.environ.update(AWS_ENDPOINT_URL=server.endpoint, AWS_MAX_ATTEMPTS="1")
    yield server
    server.close()


@pytest.fixture
def s3(server, monkeypatch):
    monkeypatch.setattr(requests, "WAITS", (0.001,) * len(requests.WAITS))
    server.fault, server.requests = lambda request: None, []
    server.failed.clear()
    return server


def data_of(files):
    """Less the two files that name the inputs."""
    return {n: data for n, data in files.items() if n not in ("manifest.json", "rejects.jsonl")}


def parquet(texts, **options):
    pq.write_table(
        pa.table({"text": texts, "n": range(len(texts))}), out := io.BytesIO(), **options
    )
    return out.getvalue()


@pytest.fixture(scope="module")
def corpus(server, tmp_path_factory):
    """The same files on disk and in the bucket, and the shards that one process makes of them."""
    folder = tmp_path_factory.mktemp("corpus")
    files = {
        "2.jsonl": jsonl(prose(500)) + b"{bad\n" + jsonl(prose(100, 1)),
        "10.jsonl.gz": gzip.compress(jsonl(prose(200, 2))),
        "a b/é+1.parquet": parquet(prose(600, 3), row_group_size=100, compression="none"),
        "empty.jsonl": b"",
    }
    for name, content in files.items():
        write(folder / "in" / name, content)
        server.put(f"corpus/{name}", content)
    server.put("corpus/", b"")
    server.put("corpus/_SUCCESS", b"")
    assert tokenize(folder / "in", folder / "tokens", **OPTIONS).shards > 2
    return folder


@pytest.fixture(scope="module")
def tokens(server, corpus):
    assert tokenize(corpus / "in", corpus / "two", **OPTIONS | {"shard_size": "100kB"}).shards == 2
    for name, content in visible_files(corpus / "two").items():
        server.put(f"tokens/{name}", content)
    return "s3://bucket/tokens"


def test_tokenizing_through_failures_gives_the_same_bytes(s3, corpus):
    s3.fail_some(every=9)
    report = tokenize("s3://bucket/corpus/", "s3://bucket/out", **OPTIONS)
    assert (report.documents, report.rejected, len(s3.failed)) == (1400, 1, 3)
    written = s3.visible_files("out")
    assert data_of(written) == data_of(visible_files(corpus / "tokens"))
    reject = json.loads(written["rejects.jsonl"])
    assert (reject["file"], reject["line"]) == ("s3://bucket/corpus/2.jsonl", 501)
    assert [r.key for r in s3.requests if r.method == "PUT"][-1] == "out/manifest.json"
    assert all(r.range for r in s3.requests if r.method == "GET" and not r.query)
    assert not s3.objects("out/.dprep/scratch")
    assert not any(b"dummy-" in content for content in s3.objects("out").values())


def test_a_failed_upload_publishes_nothing_and_the_bucket_alone_resumes(s3, corpus, tmp_path):
    doomed = "PUT", "resumed/shard-00002.bin"
    s3.fault = lambda request: "500 InternalError" if request[:2] == doomed else None
    with pytest.raises(StorageError, match=r"(?s)cannot write .*shard-00002.bin.*it resumes"):
        tokenize("s3://bucket/corpus", "s3://bucket/resumed", **OPTIONS)
    assert s3.failed.total() == 1 + len(requests.WAITS)
    assert max(s3.visible_files("resumed")) == "shard-00001.origins"
    with pytest.raises(OutputError, match=r"2 of \d tasks are done"):
        inspect("s3://bucket/resumed")

    s3.fault = lambda request: None
    flags = ["--tokenizer", "bytes", "--shard-size", "40kB", "--on-error", "skip", "--json"]
    ran = subprocess.run(
        [*DPREP, "tokenize", "s3://bucket/corpus", "-o", "s3://bucket/resumed", *flags],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        cwd=tmp_path,
        capture_output=True,
        check=True,
    )
    report = json.loads(ran.stdout)
    assert report["tasks_run"] == report["shards"] - 2
    assert data_of(s3.visible_files("resumed")) == data_of(visible_files(corpus / "tokens"))
    assert not os.listdir(tmp_path)


def test_parts_and_replacing_in_a_bucket(s3, tmp_path):
    source, out = s3.put("one/in.jsonl", jsonl(prose(400))), "s3://bucket/parts"
    done = [tokenize(source, out, part=part, **OPTIONS).complete for part in ("1/2", "0/2")]
    assert done == [False, True]
    s3.put("one/in.jsonl", jsonl(prose(400)))
    assert not tokenize(source, out, **OPTIONS).built
    s3.put("one/in.jsonl", jsonl(prose(400)).replace(b"fox", b"cat", 1))
    with pytest.raises(OutputError, match="changed in content"):
        tokenize(source, out, **OPTIONS)
    s3.put("parts/notes.txt", b"mine")
    tokenize(source, out, tokenizer="bytes", overwrite=True)
    shard = {f"shard-00000.{suffix}" for suffix in ("bin", "idx", "origins")}
    assert s3.visible_files("parts").keys() == shard | {"manifest.json", "notes.txt"}


def test_an_object_that_is_replaced_mid_run_is_not_published(s3, tmp_path):
    class Meddler(Progress):
        def advance(self, amount):
            s3.put("moving.jsonl", jsonl(["cat"]))

    with pytest.raises(InputError, match="changed while it was being read"):
        tokenize(s3.put("moving.jsonl", jsonl(["fox"])), tmp_path, progress=Meddler(), **OPTIONS)


def test_an_outage_is_never_taken_for_bad_data(s3, tmp_path):
    source = s3.put("outage.parquet", parquet(prose(3000), compression="none"))
    s3.fault = lambda r: "500 InternalError" if r.range and r.range[:8] != "bytes=0-" else None
    with pytest.raises(StorageError, match=r"cannot read s3://bucket/outage\.parquet"):
        tokenize(source, tmp_path, tokenizer="bytes", on_error="skip")


def test_more_keys_than_one_listing_holds(s3, tmp_path):
    for number in range(1010):
        content = jsonl([f"file {number}"]) if number % 250 == 9 else b""
        s3.put(f"many/{number}.{'jsonl' if content else 'txt'}", content)
        if content:
            write(tmp_path / f"in/{number}.jsonl", content)
    s3.fail_some(every=2)
    names = [os.path.basename(file.path).split(".")[0] for file in expand(["s3://bucket/many"])]
    assert names == list(map(str, range(1010)))
    assert len(s3.requests) < 20
    s3.fail_some(every=7)
    assert tokenize("s3://bucket/many/*.jsonl", tmp_path / "remote", **OPTIONS).documents == 5
    tokenize(tmp_path / "in", tmp_path / "local", **OPTIONS)
    assert data_of(visible_files(tmp_path / "remote")) == data_of(visible_files(tmp_path / "local"))


def test_globs_match_as_on_a_disk(s3, tmp_path):
    for name in (
        "a/1.txt",
        "a/b/10.txt",
        "a/b/9.txt",
        "a/.h.txt",
        ".h/2.txt",
        "[c]/3.txt",
        "4.txt",
    ):
        write(tmp_path / name, b"x")
        s3.put(f"tree/{name}", b"x")
    s3.put("tree/a", b"")
    patterns = "*", "**", "**/*.txt", "a/**", "*/b/?.txt", "a/.*", "[c]/*", "[a-b]/*/*", "./a//b/"
    for pattern in patterns:
        local, found = (
            [file.path.removeprefix(root) for file in expand([f"{root}/{pattern}"])]
            for root in (str(tmp_path), "s3://bucket/tree")
        )
        assert found == local, pattern
    for missing in ("s3://bucket/tree/*.csv", "s3://bucket/tre", "s3://absent/*"):
        with pytest.raises(InputError, match="matches none"):
            expand([missing])


@pytest.mark.parametrize(("key", "problem"), [("/2.txt", "doubled slash"), ("1.txt/2.txt", "name")])
def test_objects_that_no_path_leads_to_are_not_passed_over(s3, key, problem):
    folder = os.path.dirname(s3.put(f"odd-{problem}/1.txt", b"x"))
    s3.put(f"odd-{problem}/{key}", b"x")
    for inputs in (folder, f"{folder}/**/*.txt"):
        with pytest.raises(StorageError, match=f"objects under {folder}/.*that folder.*{problem}"):
            expand([inputs])
    assert len(expand([f"{folder}/1.txt"])) == 1


def test_a_request_that_fails_after_a_long_time_is_tried_again(s3, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 600 * len(s3.requests), sleep=lambda seconds: None)
    monkeypatch.setattr(requests, "time", clock)
    s3.fault = lambda request: "500 InternalError"
    with pytest.raises(StorageError, match="it resumes"):
        storage.read("s3://bucket/slow")
    assert len(s3.requests) == 2


def test_reads_from_anywhere_give_the_objects_bytes(s3, monkeypatch):
    for name, size in (
        ("MIN_FETCH", 512),
        ("READ_AHEAD_FROM", 8192),
        ("MAX_FETCH", 32768),
    ):
        monkeypatch.setattr(remote, name, size)
    rng = random.Random(0)
    url = s3.put("random", data := rng.randbytes(100_000))
    assert list(storage.read_blocks(url, 1000, 500)) == [
        data[at : at + 1000] for at in range(500, len(data), 1000)
    ]
    assert len(s3.requests) < 10
    assert storage.read(url, len(data), 10) == storage.read(url, 5, 0) == b""
    assert RandomAccess().read(url, 7, 9) == data[7:16]
    with storage.open_read(url) as file:
        for _ in range(40):
            start = max(0, file.tell() + rng.choice([0, 0, 900, 20_000, -30_000])) % 101_000
            size = rng.choice([1, 700, 9000, 40_000])
            file.seek(start)
            assert file.read(size) == data[start : start + size]


def test_a_large_file_goes_up_in_parts(s3, monkeypatch):
    monkeypatch.setattr(remote, "UPLOAD_PART", 5 << 20)
    s3.fault = lambda r: (
        "500 InternalError" if "partNumber=2" in r.query and not s3.failed else None
    )
    file = storage.StagedFile("s3://bucket/large/file", "s3://bucket/large/staging")
    file.write(data := random.Random(0).randbytes(11 << 20))
    assert not s3.objects("large")
    file.commit()
    assert s3.failed
    assert s3.objects("large") == {"file": data}


def test_criteo_through_failures_gives_the_same_bytes(s3, dprep, tmp_path):
    days = write_days(tmp_path, [300, 100])
    options = {"ids": "raw", "shuffle": True, "workers": 1}
    for day in days:
        s3.put(f"logs/{day.name}", day.read_bytes())
    convert_criteo(days, tmp_path / "out", **options)
    s3.fail_some(every=40)
    convert_criteo("s3://bucket/logs/day_*", "s3://bucket/arrays", **options)
    arrays = {str(p.relative_to(tmp_path / "out")): p.read_bytes() for p in tmp_path.rglob("*.npy")}
    assert {n: data for n, data in s3.objects("arrays").items() if n.endswith(".npy")} == arrays
    assert not s3.objects("arrays/.dprep/scratch")
    here, there = (
        dprep("inspect", p, "--json").json for p in (tmp_path / "out", "s3://bucket/arrays")
    )
    assert there | {"path": ""} == here | {"path": ""}


def test_converting_in_a_bucket(s3, corpus, tokens, tmp_path):
    convert(corpus / "two/shard-00001", tmp_path, format="nanotron", workers=1)
    convert(f"{tokens}/shard-00001", "s3://bucket/converted", format="nanotron", workers=1)
    assert data_of(s3.visible_files("converted")) == data_of(visible_files(tmp_path))


def test_verifying_asks_once_and_then_forgets(s3, tokens, monkeypatch):
    assert inspect(tokens, verify=True).verify.ok
    assert sum(r.method == "GET" and r.key.endswith("00000.idx") for r in s3.requests) <= 2
    monkeypatch.setattr(remote, "PAGE", 64)
    monkeypatch.setattr(remote, "SMALL_READ", 16)
    url = s3.put("pages", data := bytes(range(128)))
    with storage.cached_reads():
        assert all(storage.read(url, at, 15) == data[at : at + 15] for at in range(140))
    s3.put("pages", b"new")
    assert (storage.read(url, 0, 15), storage.file_size(url)) == (b"new", 3)


def test_inspect_reads_a_bucket(s3, dprep, corpus, tokens):
    for flags in (["--verify"], ["--doc", "700"]):
        here, there = (dprep("inspect", p, *flags, "--json") for p in (corpus / "two", tokens))
        assert there.code == 0
        assert there.out.replace(tokens, str(corpus / "two")) == here.out
    ran = dprep(
        "tokenize",
        "s3://bucket/corpus/2.jsonl",
        "-o",
        tokens + "2",
        "--tokenizer=bytes",
        "--dry-run",
        "--on-error=skip",
    )
    assert "needed in the bucket" in ran.out
    assert not s3.objects("tokens2")


def test_a_blend_of_remote_shards_is_that_of_local_ones(s3, corpus, tokens, tmp_path):
    def build(folder, path):
        sources = {"web": {"path": path}}
        return build_blend(blend_config(folder, global_batch_size=4, steps=9, sources=sources))

    here, there = (
        build(tmp_path / "here", str(corpus / "two")),
        build(tmp_path / "there", tokens),
    )
    assert there.key == here.key
    assert not any(r.method == "GET" and r.key.endswith(".bin") for r in s3.requests)
    arrays = [
        {p.name: p.read_bytes() for p in tmp_path.glob(f"{side}/**/*.npy")}
        for side in ("here", "there")
    ]
    assert arrays[0] == arrays[1] != {}
    [source] = find_blend(there.path)[0].current_sources()
    assert source.shards[0].prefix == f"{tokens}/shard-00000"


def test_a_refusal_is_not_retried_and_repeats_no_credentials(s3, tmp_path):
    s3.message = "dummy-key-id with dummy-secret-key may not, X-Amz-Signature=0123abcd"
    s3.fault = lambda request: "403 AccessDenied"
    with pytest.raises(StorageError, match="Check the credentials") as refusal:
        storage.read("s3://bucket/corpus/2.jsonl")
    told = "".join(traceback.format_exception(refusal.value))
    assert "may not" in told
    assert "dummy-" not in told
    assert "0123abcd" not in told
    assert len(s3.requests) == 1


def test_an_output_in_a_bucket_that_does_not_exist(s3, corpus):
    with pytest.raises(StorageError, match="that its bucket exists"):
        tokenize(corpus / "in", "s3://absent/out", **OPTIONS)

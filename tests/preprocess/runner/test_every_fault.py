"""A kill, a full disk and an I/O error at the writes, fsyncs and renames of every job.

Each fault strikes at a few points, spread over the job. With FULL_SWEEP=1 it strikes at all.
"""

import errno
import os
import shutil
import tempfile
from contextlib import suppress
from functools import partial
from itertools import count

import pytest

from dprep import preprocess as jobs
from dprep.formats.blend.built import find_blend
from dprep.formats.criteo import folder as criteo
from dprep.formats.errors import DprepError, StorageError
from dprep.formats.speech import built as speech
from dprep.formats.storage import staged
from dprep.formats.tokens.collection import ShardCollection
from tests.chat_support import as_lines, assistant, stock, user
from tests.criteo_support import write_days
from tests.speech_support import speech_config, stated
from tests.support import blend_config, jsonl, prose, write

pytestmark = pytest.mark.slow

POINTS = 10**9 if os.environ.get("FULL_SWEEP") else 6
JOBS = {}


def job(prepare):
    """Given a folder for its inputs and one for its output, it returns the job and its reader."""
    JOBS[prepare.__name__] = prepare


def corpus(folder):
    return write(folder / "in.jsonl", jsonl(prose(8)) + b"{broken\n" + jsonl(prose(8, seed=1)))


def tokenizing(folder, out, path=None, **options):
    options = {"tokenizer": "bytes", "shard_size": "1kB", "on_error": "skip"} | options
    return partial(jobs.tokenize, path or corpus(folder), out, **options, workers=1)


def shards(folder):
    return tokenizing(folder, folder / "shards")().path


def only_entry(cache):
    return next(cache.glob("*/"), cache / "none")


@job
def tokenize(folder, out):
    return tokenizing(folder, out), partial(ShardCollection.at, out)


@job
def tokenize_selected_and_shaped(folder, out):
    code = write(folder / "same.py", "def same(record):\n    return record\n")
    options = {"where": "text > 'b'", "text_template": "<{text}>", "map": f"{code}:same"}
    return tokenizing(folder, out, format="npy", **options), partial(ShardCollection.at, out)


@job
def tokenize_conversations(folder, out):
    template = write(folder / "t.jinja", stock("chatml"))
    records = [{"messages": [user(text), assistant(text)]} for text in prose(4)]
    path = write(folder / "chats.jsonl", as_lines([*records, {"messages": []}]))
    options = {"chat": True, "chat_template": template, "stop_token": "<|im_end|>"}
    return tokenizing(folder, out, path, **options), partial(ShardCollection.at, out)


def tokenizing_pairs(folder, out):
    pairs = ({"prompt": text, "chosen": "yes", "rejected": "no"} for text in prose(9, longest=3))
    path = write(folder / "pairs.jsonl", as_lines(pairs))
    return tokenizing(folder, out, path, pairs=True, shard_size=300)


@job
def tokenize_pairs(folder, out):
    return tokenizing_pairs(folder, out), partial(ShardCollection.at, out)


@job
def convert(folder, out):
    options = {"format": "nanotron", "shuffle": True, "shard_size": "2kB", "workers": 1}
    return partial(jobs.convert, shards(folder), out, **options), partial(ShardCollection.at, out)


@job
def import_ids(folder, out):
    path = write(folder / "ids.jsonl", '{"input_ids": [1], "loss_mask": [1], "labels": [-100]}\n')
    run = partial(jobs.convert, path, out, format="fengshen", workers=1)
    return run, partial(ShardCollection.at, out)


@job
def merge_datasets(folder, out):
    run = partial(jobs.merge_datasets, shards(folder), out / "all", workers=1)
    return run, partial(ShardCollection.at, out / "all")


@job
def preprocess_data(folder, out):
    path = write(folder / "in.jsonl", jsonl(["1 2", "3", "4 5 6"]))
    tokenizer = jobs.MegatronTokenizer(tokenizer_type="NullTokenizer", vocab_size=9)
    options = {"tokenizer": tokenizer, "megatron_version": "0.16", "partitions": 2, "workers": 1}
    run = partial(jobs.preprocess_data, path, out / "x", **options)
    return run, partial(ShardCollection.at, out / "x_text_document")


@job
def prepare_cache(folder, out):
    flags = "--seq-length 8 --split 1,0,0 --global-batch-size 2 --train-iters 9 --eval-iters 0"
    flags += " --tokenizer-type NullTokenizer --vocab-size 256 --data-path"
    flags = [*flags.split(), f"{shards(folder)}/shard-00000", "--data-cache-path", str(out)]
    # Megatron takes whichever of its files are there, so only their being whole protects it.
    return partial(jobs.prepare_cache, flags, megatron_version="0.16", workers=1), None


def blending(folder, out, **settings):
    config = blend_config(folder, cache_dir=str(out), **settings)
    return partial(jobs.build_blend, config, workers=1), partial(find_blend, config)


@job
def blend(folder, out):
    return blending(folder, out, samples=300, sources={"a": shards(folder)})


@job
def recipe_with_holdout(folder, out):
    sources = {
        "a": {"path": f"{out}/a", "tokenize": str(corpus(folder)), "epochs": 1},
        "b": {"valid": f"{out}/b", "tokenize": str(write(folder / "b.txt", "only evaluated\n"))},
    }
    tokenize = {"tokenizer": "bytes", "on_error": "skip"}
    return blending(folder, out, tokenize=tokenize, holdout="30%", sources=sources)


@job
def blend_continued_with_a_ramp(folder, out):
    usual = {"global_batch_size": 2, "sources": {"a": shards(folder)}}
    first = jobs.build_blend(blend_config(folder, "first.yaml", steps=9, **usual), workers=1)
    usual["continue"] = {"from": first.path, "after_step": 3, "skip_steps": [4]}
    phases = [{"until_step": 6}, {"global_batch_size": 4}]
    exclude = [{"source": "a", "documents": "3"}]
    return blending(folder, out, steps=12, phases=phases, exclude=exclude, **usual)


def pairs_blend(folder):
    source = tokenizing_pairs(folder, folder / "pairs")().path
    return {"sequence_length": 64, "epochs": 1, "packing": "none", "sources": {"a": source}}


@job
def blend_of_pairs(folder, out):
    return blending(folder, out, **pairs_blend(folder))


def exporting(folder, out, **options):
    config = blend_config(folder, samples=40, packing="best-fit", sources={"a": shards(folder)})
    jobs.build_blend(config, workers=1)
    return partial(jobs.export_blend, config, out, **options, workers=1)


@job
def export_npy(folder, out):
    return exporting(folder, out, format="npy", shard_size=500), partial(ShardCollection.at, out)


@job
def export_parquet(folder, out):
    return exporting(folder, out, shard_size=1500), None


@job
def export_pairs(folder, out):
    jobs.build_blend(config := blend_config(folder, **pairs_blend(folder)), workers=1)
    return partial(jobs.export_blend, config, out, shard_size=2000, workers=1), None


def converting_days(folder, out, **options):
    run = partial(jobs.convert_criteo, write_days(folder, [6, 4]), out, **options, workers=1)
    return run, partial(criteo.open_any_format, out)


@job
def criteo_days(folder, out):
    sizes = {"table_sizes": [9] * 26, "multi_hot_sizes": [2] * 26}
    return converting_days(folder, out, shuffle=True, **sizes)


@job
def criteo_raw(folder, out):
    return converting_days(folder, out, ids="raw")


@job
def criteo_split(folder, out):
    return converting_days(folder, out, split="6,2,2", shuffle=True)


@job
def criteo_extended_vocabulary(folder, out):
    first = jobs.convert_criteo(write_days(folder / "old", [3]), folder / "first", workers=1)
    return converting_days(folder, out, extend_vocab=first.path)


@job
def criteo_dlrm(folder, out):
    return converting_days(folder, out, format="dlrm", shuffle=True, sub_sample=0.1)


@job
def criteo_dlrm_binaries(folder, out):
    return converting_days(folder, out, format="dlrm-bin", max_ind_range=9)


@job
def speech_plan(folder, out):
    train = {"manifest_filepath": stated(folder, [1, 2, 3, 4]), "batch_size": 2}
    config = speech_config(folder, dprep={"cache_dir": str(out)}, train_ds=train)
    run = partial(jobs.build_speech, config, 2, workers=1)
    return run, lambda: speech.open_folder(only_entry(out))


@job
def speech_plan_continued_with_tokens_and_rejects(folder, out):
    train = {"manifest_filepath": stated(folder, [1, 2, 0, 3, 4]), "batch_size": 2, "max_tps": 99}
    config = speech_config(folder, dprep={"tokenizer": "bytes"}, train_ds=train)
    build = partial(jobs.build_speech, config, on_error="skip", workers=1)
    continuing = f"+data.dprep.continue={{from:{build(1).path},after_step:1}}"
    run = partial(build, 2, [continuing, f"data.dprep.cache_dir={out}"])
    return run, lambda: speech.open_folder(only_entry(out))


class Disk:
    """Calls `before` with the number of each write, fsync and rename."""

    def __init__(self, monkeypatch):
        self.watch(None)
        for owner, name, opener in (
            (staged, "open", open),
            (tempfile, "TemporaryFile", tempfile.TemporaryFile),
        ):
            monkeypatch.setattr(owner, name, self._opening(opener), raising=False)
        monkeypatch.setattr(os, "replace", self._guarded(os.replace))
        monkeypatch.setattr(os, "fsync", self._guarded(lambda descriptor: None))

    def watch(self, before):
        self._before, self._numbers = before, count()

    def _guarded(self, action):
        def guarded(*arguments):
            if self._before:
                self._before(next(self._numbers))
            return action(*arguments)

        return guarded

    def _opening(self, opener):
        def opened(*arguments, **options):
            file = opener(*arguments, **options)
            file.write = self._guarded(file.write)
            return file

        return opened


def results(out):
    files = (path for path in out.rglob("*") if path.is_file())
    return {
        name: path.read_bytes()
        for path in files
        if ".dprep" not in (name := str(path.relative_to(out)))
    }


def fail_at(point, code, number):
    # A full disk stays full, and an I/O error may strike only once.
    if number == point or (number > point and code == errno.ENOSPC):
        raise OSError(code, os.strerror(code))


@pytest.mark.parametrize("name", JOBS)
def test_no_fault_leaves_a_partial_output_or_changes_the_result(tmp_path, monkeypatch, name):
    out = tmp_path / "out"
    run, read = JOBS[name](tmp_path, out)
    run()  # which also fills numba's cache, before there is a disk to count its files
    expected, disk, manifests = results(out), Disk(monkeypatch), []

    def run_afresh(before):
        shutil.rmtree(out)
        out.mkdir()  # to be copied, even before the job has written there
        disk.watch(before)
        run()

    run_afresh(lambda point: manifests.append(len([*out.rglob("manifest.json")])))
    points = range(len(manifests))
    assert len(points) > 10
    stride = -(-len(points) // POINTS)
    kills, full, broken = (points[::-1][third * stride // 3 :: stride] for third in range(3))

    def recover():
        disk.watch(None)
        left = results(out)
        assert left.items() <= expected.items()
        if read and left != expected:
            with pytest.raises(DprepError):
                read()
        run()
        assert results(out) == expected

    # A copy of the folder, made at that moment, is what a kill would leave.
    run_afresh(lambda point: point in kills and shutil.copytree(out, tmp_path / f"kill-{point}"))
    for point in kills:
        shutil.rmtree(out)
        (tmp_path / f"kill-{point}").rename(out)
        recover()
    for code, chosen in ((errno.ENOSPC, full), (errno.EIO, broken)):
        for point in chosen:
            try:
                run_afresh(partial(fail_at, point, code))
            except StorageError as error:
                assert os.strerror(code) in error.message  # noqa: PT017
            else:  # the fault struck just after a manifest got its name
                assert manifests[point] > manifests[point - 1]
                assert results(out) == expected
            recover()
    if read:
        read()


def test_no_fault_in_an_append_harms_the_old_output(tmp_path, monkeypatch):
    out, before = tmp_path / "out", tmp_path / "before"
    (first := tokenizing(tmp_path, out))()
    shutil.copytree(out, before)
    more = write(tmp_path / "more.jsonl", jsonl(prose(9, seed=2)) + b"{broken\n")
    run = partial(jobs.tokenize, [*first.args[:1], more], out, **first.keywords, append=True)
    run()
    old, expected, disk, points = results(before), results(out), Disk(monkeypatch), []

    def run_afresh(fault):
        shutil.rmtree(out)
        shutil.copytree(before, out)
        disk.watch(fault)
        with suppress(StorageError):
            run()
        disk.watch(None)

    def recover():
        left = results(out)
        assert left == expected or old.items() <= left.items()
        assert jobs.inspect(out, verify=True).verify.ok
        run()
        assert results(out) == expected

    run_afresh(points.append)
    chosen = points[:: -(len(points) // POINTS) or 1]
    run_afresh(lambda point: point in chosen and shutil.copytree(out, tmp_path / f"kill-{point}"))
    for point in chosen:
        shutil.rmtree(out)
        (tmp_path / f"kill-{point}").rename(out)
        recover()
        for code in errno.ENOSPC, errno.EIO:
            run_afresh(partial(fail_at, point, code))
            recover()

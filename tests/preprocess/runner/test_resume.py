"""The same command resumes, and any other is refused."""

import os
import shutil

import pytest

from dprep.formats.errors import InputError, OutputError
from dprep.preprocess import Progress, convert, inspect, tokenize
from tests.support import GPT2, jsonl, prose, read_texts, stamps, visible_files, write

TEXTS = prose(1500)


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in.jsonl", jsonl(TEXTS))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(source, out):
    return lambda **options: tokenize(
        source, out, **{"tokenizer": "bytes", "shard_size": "50kB", "workers": 2} | options
    )


def test_a_finished_job_is_not_touched(run, out):
    first, before = run(), stamps(out)
    again = run(workers=1, memory="1GB")
    assert (first.built, again.built, again.tokens) == (True, False, first.tokens)
    assert stamps(out) == before


def test_only_a_missing_or_cut_shard_is_made_again(run, out):
    run()
    expected = visible_files(out)
    (out / "shard-00001.idx").unlink()
    os.truncate(out / "shard-00002.bin", 10)
    assert run().tasks_run == 2
    assert visible_files(out) == expected


def test_other_options_are_named_and_overwrite_spares_other_files(run, out):
    run()
    write(out / "notes.txt", "mine")
    write(out / "shard-99999.txt", "mine too")
    before = visible_files(out)
    with pytest.raises(OutputError, match=r"(?s)--eos was \[256\].*--shard-size was 50000"):
        run(shard_size="1GB", eos=False)
    assert visible_files(out) == before
    run(shard_size="1GB", overwrite=True)
    shard = {f"shard-00000.{suffix}" for suffix in ("bin", "idx", "origins")}
    assert visible_files(out).keys() == shard | {"manifest.json", "notes.txt", "shard-99999.txt"}


def test_another_tokenizer_is_named_without_its_checksum(run):
    run()
    with pytest.raises(OutputError, match="--tokenizer is another one, or has changed"):
        run(tokenizer=GPT2)


@pytest.mark.parametrize("name", ["shard-00000.bin", "manifest.json"])
def test_somebody_elses_file_is_never_replaced(run, out, name):
    write(out / name, '{"mine": true}')
    with pytest.raises(OutputError, match=name):
        run(overwrite=True)
    assert visible_files(out) == {name: b'{"mine": true}'}


def test_a_changed_input_is_named(run, source):
    run()
    write(source, jsonl(TEXTS[1:]))
    with pytest.raises(OutputError, match=r"in\.jsonl changed in size"):
        run()
    write(source, jsonl(TEXTS[::-1]))
    with pytest.raises(OutputError, match=r"in\.jsonl changed in content"):
        run()


def test_an_edit_between_the_samples_is_noticed_by_its_time(run, source):
    run()
    data = source.read_bytes()
    write(source, data[:12_000] + data[12_000:].replace(b"fox", b"cat", 1))
    with pytest.raises(OutputError, match=r"(?s)modification time.*--ignore-mtime"):
        run()
    assert not run(ignore_mtime=True).built


def test_an_input_that_changes_mid_run_is_not_published(run, source, out):
    class Meddler(Progress):
        def advance(self, amount):
            os.utime(source, ns=(1, 1))

    with pytest.raises(InputError, match="changed while it was being read"):
        run(progress=Meddler())
    assert not visible_files(out)


def test_mending_the_input_needs_no_overwrite_when_nothing_was_finished(run, source, out):
    write(source, b"{broken\n" + jsonl(TEXTS))
    with pytest.raises(InputError):
        run()
    write(source, jsonl(TEXTS))
    run()
    assert read_texts(out) == TEXTS


def test_the_visible_files_alone_are_a_whole_output(run, out, tmp_path):
    run()
    shutil.rmtree(out / ".dprep")
    assert not run().built
    assert inspect(shutil.copytree(out, tmp_path / "moved"), verify=True).verify.ok
    assert run(shard_size="1GB", overwrite=True).shards == len(list(out.glob("*.bin"))) == 1


def test_a_newer_format_is_refused(run, out):
    run()
    manifest = out / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 2'))
    for action in (run, lambda: inspect(out)):
        with pytest.raises(OutputError, match="Upgrade dprep"):
            action()


def test_the_output_may_be_the_input_folder(source, tmp_path):
    for built in (True, False):
        for inputs in (tmp_path, tmp_path / "*"):
            report = tokenize(inputs, tmp_path, tokenizer="bytes")
            assert (report.files, report.built) == (1, built and inputs == tmp_path)


def test_a_job_never_removes_its_own_input(run, source, out):
    write(source, jsonl("a") + b"{bad\n")
    run(on_error="skip")
    with pytest.raises(OutputError, match="is an input"):
        tokenize(out / "rejects.jsonl", out, tokenizer="bytes", text_key="record", overwrite=True)
    assert (out / "rejects.jsonl").exists()


def test_overwrite_never_removes_an_input_that_has_another_name(run, out, tmp_path):
    run(shard_size="1GB")
    convert(out, text := tmp_path / "text", format="jsonl")
    (folder_link := tmp_path / "link").symlink_to(out)
    (file_link := tmp_path / "link.jsonl").symlink_to(text / "shard-00000.jsonl")
    before = visible_files(out), visible_files(text)
    for attempt in (
        lambda: convert(out, folder_link, shuffle=True, overwrite=True),
        lambda: convert(folder_link, out, shuffle=True, overwrite=True),
        lambda: tokenize(file_link, text, tokenizer="bytes", overwrite=True),
    ):
        with pytest.raises(OutputError, match="is an input, and the job would replace it"):
            attempt()
    assert (visible_files(out), visible_files(text)) == before

"""A conversion as a job: bad rows, resuming, limits, and the command line."""

import gzip
import json
import re
import shlex
import shutil
import subprocess
import threading

import pytest

from dprep.formats import storage
from dprep.formats.errors import InputError, OutputError, StorageError
from dprep.preprocess import Progress, convert_criteo, inspect
from dprep.preprocess.criteo import convert, job, needs, plan, shuffle, survey
from tests.criteo_support import (
    HEADER,
    MULTI_HOT_SIZES,
    TABLE_SIZES,
    click_rows,
    data_files,
    load,
    text_of,
    write_days,
)
from tests.support import write

EVERYTHING = {
    "min_count": 2,
    "shuffle": True,
    "table_sizes": TABLE_SIZES,
    "multi_hot_sizes": MULTI_HOT_SIZES,
}
STAGES = ["parse", "tally", "vocabulary", "permute", "scatter", "write", "draw", "multi-hot"]


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    return write_days(tmp_path_factory.mktemp("days"), [1100, 700, 90])


@pytest.fixture(scope="module")
def finished(days, tmp_path_factory):
    convert_criteo(days, folder := tmp_path_factory.mktemp("finished"), **EVERYTHING)
    return folder


class Interrupter(Progress):
    """Stops a job in the middle of a stage."""

    def __init__(self, stage=None):
        self.stage, self.started = stage, []

    def start(self, stage, total, done):
        self.started.append(stage)
        self.left, self.half = total - done, total // 2
        self.advance(0)

    def advance(self, amount):
        self.left -= amount
        if self.started[-1] == self.stage and self.left <= self.half:
            raise KeyboardInterrupt


def test_every_stage_resumes_under_another_cap_to_the_same_bytes(days, finished, tmp_path):
    for number, stage in enumerate([*STAGES, None]):
        options = {"memory": ["50KB", "4GB"][number % 2], "workers": 1 + number % 3}
        progress = Interrupter(stage)
        if stage:
            with pytest.raises(KeyboardInterrupt):
                convert_criteo(days, tmp_path, progress=progress, **options, **EVERYTHING)
            with pytest.raises(OutputError, match="unfinished"):
                inspect(tmp_path)
        else:
            convert_criteo(days, tmp_path, progress=progress, **options, **EVERYTHING)
        assert progress.started == STAGES[max(0, number - 1) : number + 1]
    assert data_files(tmp_path) == data_files(finished)
    assert not (tmp_path / ".dprep/scratch").exists()
    assert not convert_criteo(days, tmp_path, **EVERYTHING).built


def test_worker_processes_and_small_parts_give_the_same_bytes(
    days, finished, tmp_path, monkeypatch
):
    monkeypatch.setattr(job, "MIN_ROWS_FOR_PROCESSES", 0)
    monkeypatch.setattr(plan, "PART_BYTES", 100_000)
    options = {"workers": 5, "memory": "4GB", **EVERYTHING}
    monkeypatch.setattr(job, "VOCABULARY_MEMORY", 2_000_000_000)
    stages = convert_criteo(days, tmp_path, dry_run=True, **options).plan.stages
    assert [stage.processes for stage in stages] == [2, 1, 2, 1, 2, 2, 1, 2]
    convert_criteo(days, tmp_path, **options)
    assert data_files(tmp_path) == data_files(finished)


def test_columns_on_threads_stop_and_resume_to_the_same_bytes(
    days, finished, tmp_path, monkeypatch
):
    monkeypatch.setattr(job, "MIN_ROWS_FOR_PROCESSES", 0)
    creators, create = set(), storage.StagedFile
    monkeypatch.setattr(
        storage, "StagedFile", lambda *a: creators.add(threading.get_ident()) or create(*a)
    )
    with pytest.raises(KeyboardInterrupt):
        convert_criteo(days, tmp_path, workers=3, progress=Interrupter("vocabulary"), **EVERYTHING)
    assert len(creators) > 2
    assert not list(tmp_path.glob(".dprep/staging/*"))
    convert_criteo(days, tmp_path, workers=2, **EVERYTHING)
    assert data_files(tmp_path) == data_files(finished)


@pytest.mark.parametrize(
    ("fields", "lowest", "read_back"),
    [
        ({}, -1, False),
        ({3: "-10"}, -10, False),
        ({13: '"-2.0"'}, -2, False),
        ({3: " -1e1 "}, -10, False),
        ({3: "-7", 20: "nothex"}, -1, True),
        (dict.fromkeys(range(40), ""), -1, True),
    ],
)
@pytest.mark.parametrize("minus_one", ["-1", "-1.0"])
def test_raw_text_is_written_in_one_pass_as_an_archive_is_in_two(
    tmp_path, monkeypatch, fields, lowest, read_back, minus_one
):
    monkeypatch.setattr(survey, "_THREAD_BYTES", 50_000)
    rows = [[row[0], minus_one, *row[2:]] for row in click_rows(300)]
    rows[250] = [fields.get(column, field) for column, field in enumerate(rows[250])]
    texts = text_of([HEADER, *rows[:99]]), text_of(rows)[:-1]
    packed = [
        write(tmp_path / f"day_{n}.gz", gzip.compress(t.encode())) for n, t in enumerate(texts)
    ]
    convert_criteo(packed, tmp_path / "two", ids="raw", on_error="skip")
    if not read_back:
        monkeypatch.delattr(storage.StagedFile, "rewrite_start")
    plain, progress = [write(tmp_path / f"day_{n}", t) for n, t in enumerate(texts)], Interrupter()
    report = convert_criteo(plain, tmp_path / "one", ids="raw", on_error="skip", progress=progress)
    assert (progress.started, report.dense_minimum) == (["survey", "parse", "tally"], lowest)
    assert data_files(tmp_path / "one") == data_files(tmp_path / "two")
    assert inspect(tmp_path / "one", verify=True).verify.ok


def test_a_deleted_file_is_made_again_and_other_options_are_refused(days, finished, tmp_path):
    convert_criteo(days, tmp_path, **EVERYTHING)
    (tmp_path / "day_1_sparse.npy").unlink()
    convert_criteo(days, tmp_path, memory="50KB", **EVERYTHING)
    assert data_files(tmp_path) == data_files(finished)
    with pytest.raises(OutputError, match="--seed was 0, and is now 5"):
        convert_criteo(days, tmp_path, seed=5, **EVERYTHING)
    convert_criteo(days[2], tmp_path, ids="raw", overwrite=True)
    assert sorted(data_files(tmp_path)) == [f"day_2_{p}.npy" for p in ("dense", "labels", "sparse")]


def test_the_output_may_be_the_inputs_folder(days, tmp_path):
    write(tmp_path / "day_2", days[2].read_bytes())
    assert [convert_criteo(tmp_path, tmp_path).built for _ in range(2)] == [True, False]


def test_a_file_that_is_read_twice_is_a_warning(days, tmp_path):
    folder = write(tmp_path / "day=1/part", days[2].read_bytes()).parent
    report = convert_criteo([folder, folder], tmp_path / "out", dry_run=True)
    assert report.warnings == [f"read more than once, so their data repeats: {folder}/part"]


@pytest.fixture
def flawed(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "PART_BYTES", 20_000)
    rows = click_rows(300)
    rows[249][5], rows[290][20] = "x", "nothex"
    return write(tmp_path / "day_0", "\n" + text_of(rows))


def test_a_bad_row_stops_the_job_with_its_file_line_and_column(flawed, tmp_path, dprep):
    ran = dprep("criteo", "convert", flawed, "-o", tmp_path / "out")
    assert ran.code == 1
    assert f"{flawed}, line 251, column 6 (I5): expected an integer, found 'x'" in ran.err
    assert "--on-error skip" in ran.err
    assert not data_files(tmp_path / "out")


def test_skipped_rows_are_counted_and_saved_and_leave_no_trace(flawed, tmp_path):
    with pytest.raises(InputError, match="--max-errors 1"):
        convert_criteo(flawed, tmp_path / "out", on_error="skip", max_errors=1)
    report = convert_criteo(flawed, tmp_path / "out", on_error="skip")
    assert (report.rows, report.rejected) == (298, 2)
    saved = list(map(json.loads, (tmp_path / "out/rejects.jsonl").read_text().splitlines()))
    lines = flawed.read_text().split("\n")
    expected = [(str(flawed), line, lines[line - 1]) for line in (251, 292)]
    assert [(r["file"], r["line"], r["record"]) for r in saved] == expected
    del lines[291], lines[250]
    convert_criteo(write(tmp_path / "clean/day_0", "\n".join(lines)), tmp_path / "expected")
    assert data_files(tmp_path / "out") == data_files(tmp_path / "expected")
    with pytest.raises(InputError, match="--on-error fail"):
        convert_criteo(flawed, tmp_path / "out")


def test_a_truncated_archive_never_passes_for_a_whole_one(days, tmp_path):
    cut = write(tmp_path / "day_0.gz", gzip.compress(days[0].read_bytes())[:-9000])
    with pytest.raises(InputError, match=r"day_0\.gz, line \d+: the gzip data is trunc") as stop:
        convert_criteo(cut, tmp_path / "out")
    report = convert_criteo(cut, tmp_path / "out", on_error="skip")
    assert report.rows == len(load(tmp_path / "out", "day_0").labels)
    assert f"line {report.rows + 1}:" in stop.value.message
    assert f"so records are lost: {cut}" in report.warnings[0]


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_a_downloaded_archive_gets_the_command_that_unpacks_it(days, tmp_path, kind):
    folder = tmp_path / "my downloads"
    archive = shutil.make_archive(folder / "dac", kind, days[2].parent, days[2].name)
    with pytest.raises(InputError, match="Unpack it") as refusal:
        convert_criteo(archive, tmp_path / "out")
    command = shlex.split(refusal.value.cure.splitlines()[-1])
    if kind == "zip":
        assert command == ["unzip", archive, "-d", str(folder)]
    else:
        subprocess.run(command, check=True)
        assert (folder / "day_2").read_bytes() == days[2].read_bytes()


AVAZU = (
    "id click hour C1 banner_pos site_id site_domain site_category app_id app_domain app_category"
)
AVAZU += (
    " device_id device_ip device_model device_type device_conn_type C14 C15 C16 C17 C18 C19 C20 C21"
)
AVAZU_ROW = ["1" * 19, "0", "14102100", "1005", "0", *["1fbe01fe"] * 9, *["320"] * 10]


@pytest.mark.parametrize(
    "rows",
    [
        [AVAZU.split(), *[AVAZU_ROW] * 5],
        [AVAZU_ROW] * 5,
        [["user", "item", "rating"], ["1", "2", "3"]],
        [HEADER, *[["1", *["0.25"] * 13, *["14"] * 26]] * 5],
    ],
    ids=["avazu", "headless", "narrow", "scaled"],
)
@pytest.mark.parametrize("on_error", ["fail", "skip"])
def test_another_table_is_told_so(tmp_path, rows, on_error):
    table = write(tmp_path / "train.csv", text_of(rows, ","))
    with pytest.raises(InputError, match=r"train\.csv: this is not a Criteo click log") as refusal:
        convert_criteo(table, tmp_path / "out", on_error=on_error)
    assert "Mend" not in str(refusal.value)


def test_a_day_with_nothing_left_is_refused(tmp_path):
    day = write(tmp_path / "day_0", text_of(["7", *row[1:]] for row in click_rows(5)))
    with pytest.raises(InputError, match=r"every row of day_0 was rejected(?s:.*)line 1, column 1"):
        convert_criteo(day, tmp_path / "out", on_error="skip")


def test_the_disk_is_checked_before_anything_is_written(days, tmp_path, monkeypatch):
    class Meter(Progress):
        peak = 0

        def finish(self):
            sizes = (f.stat().st_size for f in tmp_path.rglob("*") if f.is_file())
            self.peak = max(self.peak, sum(sizes))

    monkeypatch.setattr(storage, "free_bytes", lambda folder: 100_000)
    with pytest.raises(StorageError, match=r"needs about [\d.]+ MB more disk .* 100\.0 kB is free"):
        convert_criteo(days, tmp_path, **EVERYTHING)
    needed = convert_criteo(days, tmp_path, dry_run=True, **EVERYTHING).plan.disk_needed
    assert not list(tmp_path.iterdir())
    convert_criteo(days, tmp_path, ignore_space=True, progress=(meter := Meter()), **EVERYTHING)
    assert meter.peak < needed < 1.5 * meter.peak
    assert convert_criteo(days, tmp_path, **EVERYTHING).complete


@pytest.mark.parametrize(
    ("module", "name", "value", "message"),
    [
        (needs, "machine_memory", lambda: 1000, "the permutation needs about 7.2 kB"),
        (shuffle, "MAX_ROWS", 1000, "takes up to 1,000 rows"),
        (shuffle, "MAX_ROWS", 1799, "takes up to 1,799 rows"),
    ],
)
def test_a_permutation_past_the_limits_is_refused(
    days, tmp_path, monkeypatch, dprep, module, name, value, message
):
    monkeypatch.setattr(module, name, value)
    ran = dprep("criteo", "convert", *days, "-o", tmp_path, "--shuffle", "--ids", "raw")
    assert (ran.code, message in ran.err) == (1, True)


def test_only_a_large_permutation_is_announced(days, tmp_path, monkeypatch, dprep):
    command = "criteo", "convert", *days, "--shuffle", "--ids", "raw", "-o"
    assert "permutation" not in dprep(*command, tmp_path / "small").err
    monkeypatch.setattr(convert, "LARGE_PERMUTATION_BYTES", 7000)
    assert "the permutation will take about 7.2 kB" in dprep(*command, tmp_path / "large").err


def test_saved_vocabularies_are_named_without_their_checksum(days, tmp_path):
    convert_criteo(days, saved := tmp_path / "saved")
    convert_criteo(days, plain := tmp_path / "plain")
    with pytest.raises(OutputError, match="--vocab-from was not used, and now is"):
        convert_criteo(days, plain, vocab_from=saved)
    convert_criteo(days, plain, vocab_from=saved, overwrite=True)
    with pytest.raises(OutputError, match="--vocab-from was used, and now is not"):
        convert_criteo(days, plain)


def test_one_table_size_serves_all(days, tmp_path, dprep):
    ran = dprep("criteo", "convert", days[2], "-o", tmp_path, "--table-sizes", "1M", "--json")
    assert ran.json["table_sizes"] == [10**6] * 26
    assert not convert_criteo(days[2], tmp_path, table_sizes=10**6).built


def test_the_table_sizes_are_printed_ready_to_paste(days, tmp_path, dprep):
    command = "criteo", "convert", days[2], "-o", tmp_path
    assert "Would write" in dprep(*command, "--dry-run").out
    printed = re.search(r"^--num_embeddings_per_feature (\S+)$", dprep(*command).out, re.M)
    report = dprep(*command, "--json").json
    assert printed[1] == ",".join(map(str, report["table_sizes"]))
    assert (report["rows"], report["rejected"], report["complete"]) == (90, 0, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ids raw --min-count 3", "--ids raw builds none"),
        ("--seed 3", "--seed needs --shuffle"),
        ("--shuffle --seed 4294967296", "expected 0 to 4294967295"),
        ("--multi-hot-sizes 1", "needs --table-sizes"),
        ("--multi-hot-distribution pareto", "needs --multi-hot-sizes"),
        ("--table-sizes 1,2", "found 2 of them"),
        ("--table-sizes 1.5", "found '1.5'"),
        ("--table-sizes 40M,1e3,1_000,3B" + ",1" * 22, "found 3000000000"),
        ("--table-sizes 0" + ",1" * 25, "found 0"),
        ("--split 8,1", "the shares of train, valid and test"),
        ("--split 0,1,1", "with train's above 0"),
        ("--split 80%,1,1", "all three alike"),
        ("--ids raw --fit-on train", "--ids raw builds none"),
        ("--vocab-from a --extend-vocab b", "one of the two"),
        ("--sub-sample 1.5", "expected 0 to 1"),
        ("--sub-sample nan", "expected 0 to 1"),
        ("--memory-map", "needs --format dlrm"),
        ("--format dlrm --min-count 2", "--min-count does not go with --format dlrm"),
        ("--format dlrm-bin --split 8,1,1", "--split does not go with"),
        ("--memory lots", "expected a positive size"),
    ],
)
def test_flags_that_make_no_sense_are_bad_usage(days, tmp_path, dprep, flags, message):
    ran = dprep("criteo", "convert", *days, "-o", tmp_path, *flags.split())
    assert (ran.code, message in ran.err) == (2, True)

import gzip
import json
from pathlib import Path

import pytest

from dprep.formats.errors import DprepError
from dprep.formats.speech.built import open_folder
from dprep.loaders.speech import SpeechPlan
from dprep.preprocess import build_speech, inspect
from tests.speech_support import (
    flat,
    lhotse_cuts,
    planned_texts,
    recorded,
    speech_config,
    write_lines,
    write_tar,
)
from tests.support import write


def rejects_of(report):
    lines = Path(report.path, "rejects.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


@pytest.fixture
def config(tmp_path):
    lines = [json.dumps(line) for line in recorded(tmp_path / "a", 7)]
    lines[1], lines[5] = "{broken", lines[5].replace("duration", "length")
    (tmp_path / "a/a3.wav").rename(tmp_path / "a3.wav")
    path = write(tmp_path / "a/m.json", "\n".join(lines))
    return speech_config(tmp_path, train_ds={"manifest_filepath": str(path), "batch_size": 2})


def test_bad_lines_and_missing_audio_are_saved(config, tmp_path, dprep):
    command = "speech", "build", config, "--world-size", 1
    assert "pass --on-error skip" in dprep(*command).err
    assert "--max-errors 2" in dprep(*command, "--on-error", "skip", "--max-errors", 2).err
    assert dprep(*command, "--on-error", "skip", "--dry-run").code == 0
    report = build_speech(config, 1, on_error="skip")
    assert flat(planned_texts(report.path)) == ["a0", "a2", "a4", "a6"]
    broken, missing, _ = saved = rejects_of(report)
    assert [(each["file"], each["line"]) for each in saved] == [
        (str(tmp_path / "a/m.json"), line) for line in (2, 4, 6)
    ]
    assert (broken["record"], json.loads(missing["record"])["text"]) == ("{broken", "a3")
    assert missing["reason"].endswith("a3.wav is missing")
    assert (report.rejected, report.sets["train_ds"].sources[0].dropped) == (3, {"rejected": 3})
    assert inspect(report.path, verify=True).verify.ok
    assert "rejected 3 lines" in dprep(*command).err
    with pytest.raises(DprepError, match="line 2"):
        build_speech(config, 2)


def test_restored_audio_is_used_except_by_a_plan_that_continues(config, tmp_path):
    first = build_speech(config, 1, on_error="skip")
    (tmp_path / "a3.wav").rename(tmp_path / "a/a3.wav")
    continuing = f"+data.dprep.continue={{from:{first.path},after_step:1}}"
    rest = build_speech(config, 2, [continuing], on_error="skip")
    assert flat(planned_texts(rest.path)) == ["a4", "a6"]
    longer = build_speech(config, 1, ["+data.dprep.epochs=2"], on_error="skip")
    assert longer.rejected == 2
    assert open_folder(longer.path).catalog.order() != open_folder(first.path).catalog.order()
    assert build_speech(config, 1, on_error="skip", overwrite=True).rejected == 2


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_set_with_nothing_good_still_fails(tmp_path, dry_run):
    train = {"manifest_filepath": str(write(tmp_path / "m.json", "{}\n{}\n")), "batch_size": 1}
    with pytest.raises(DprepError, match="is missing" if dry_run else "2 by rejected"):
        build_speech(speech_config(tmp_path, train_ds=train), 1, on_error="skip", dry_run=dry_run)


def test_shar_stays_in_step_with_its_tars_and_is_told_to_shuffle(tmp_path):
    (shar := tmp_path / "shar").mkdir()
    lhotse_cuts(tmp_path / "a", recorded(tmp_path / "a", 5)).to_shar(shar, {"recording": "wav"})
    lines = gzip.decompress((cuts := shar / "cuts.000000.jsonl.gz").read_bytes()).splitlines()
    lines[1], lines[3] = b"[1]", b"{}"
    write(cuts, gzip.compress(b"\n".join(lines)))
    config = speech_config(tmp_path, train_ds={"shar_path": str(shar), "batch_size": 9})
    report = build_speech(config, 1, on_error="skip")
    (batch,) = SpeechPlan(report.path).batches(0)
    assert [(cut.id, cut.recording.id) for cut in batch] == [(f"a{n}",) * 2 for n in (0, 2, 4)]
    assert "Shar data comes in its stored order" in report.warnings[0]
    shuffled = build_speech(config, 1, report.warnings[0].split()[-1:], on_error="skip")
    assert shuffled.warnings[0].startswith("rejected 2 lines")


def test_a_damaged_tar_or_manifest_costs_only_its_own_lines(tmp_path):
    lines = recorded(tmp_path, 4)
    for shard, own in enumerate((lines[:2], lines[2:])):
        write_lines(tmp_path / f"m_{shard}.gz", own)
        write_tar(tmp_path / f"t_{shard}.tar", [tmp_path / line["audio_filepath"] for line in own])
    write(tmp_path / "t_0.tar", (tmp_path / "t_0.tar").read_bytes()[:3000])
    write(tmp_path / "m_1.gz", (tmp_path / "m_1.gz").read_bytes() + gzip.compress(b"{}\n")[:12])
    train = {"manifest_filepath": f"{tmp_path}/m_{{0..1}}.gz", "batch_size": 1}
    train["tarred_audio_filepaths"] = f"{tmp_path}/t_{{0..1}}.tar"
    report = build_speech(speech_config(tmp_path, train_ds=train), 1, on_error="skip")
    assert flat(planned_texts(report.path)) == [line["text"] for line in lines[2:]]
    assert [each["line"] for each in rejects_of(report)] == [1, 2, 3]
    assert "m_1.gz is damaged" in report.warnings[0]

from pathlib import Path

import numpy as np
import pytest

from dprep.preprocess import build_speech
from dprep.preprocess.inspecting import speech
from tests.speech_support import speech_config, stated


@pytest.fixture
def plan(tmp_path):
    train = {"manifest_filepath": stated(tmp_path, range(1, 9)), "batch_size": 2}
    return Path(build_speech(speech_config(tmp_path, train_ds=train), 2).path)


def test_a_plan_is_described_by_its_folder_or_its_config(plan, tmp_path, dprep):
    config = tmp_path / "speech.yaml"
    report = dprep("inspect", plan, "--verify", "--json").json
    assert (report["kind"], report["steps"], report["verify"]["ok"]) == ("speech", 2, True)
    assert "train_ds: 2 steps, 1 epoch, 10.0% padding" in dprep("inspect", config).out
    build_speech(config, 4)
    assert f"{plan} (world size 2)" in dprep("inspect", config).err
    stated(tmp_path, [1])
    assert f"dprep speech build {config} --world-size N" in dprep("inspect", config).err


def test_steps_show_their_cuts(plan, tmp_path, dprep):
    samples = dprep("inspect", plan, "--step", 2, "--json").json["samples"]
    assert [(cut["rank"], cut["duration"]) for cut in samples] == [(0, 5), (0, 6), (1, 7), (1, 8)]
    assert samples[0]["text"] == "a.json 4"
    assert samples[0]["documents"] == [{"file": str(tmp_path / "a.json"), "line": 5}]
    assert dprep("inspect", plan, "--step", "1:2").out.count("Step ") == 4
    for step, code in {"0": 1, "1:3": 1, "2:1": 2, "one": 2}.items():
        assert dprep("inspect", plan, "--step", step).code == code


@pytest.mark.parametrize(
    ("damage", "finding"),
    [
        (lambda folder: (folder / "any.wav").unlink(), "a.json, line 1: the audio file"),
        (lambda folder: stated(folder, [1]), "a.json has changed"),
        (lambda folder: next(folder.rglob("*.records")).write_text(""), "its size is 0 bytes"),
    ],
)
def test_verify_finds_damage(plan, tmp_path, dprep, damage, finding):
    damage(tmp_path)
    ran = dprep("inspect", plan, "--verify")
    assert ran.code == 1
    assert finding in ran.err


def test_verify_holds_the_batches_to_the_rules_whatever_the_checksums(plan, dprep, monkeypatch):
    monkeypatch.setattr(speech, "check_file", lambda *_: [])
    np.save(plan / "train_ds-batches.npy", np.array([0, 2, 3, 6, 8]))
    np.save(plan / "train_ds-cuts.npy", np.array([0, 0, 2, 3, 4, 5, 6, 7], np.uint32))
    assert dprep("inspect", plan, "--verify", "--json").json["verify"]["findings"] == [
        "train_ds: the batch of rank 0 at step 2 is over its limit",
        "train_ds: a cut comes twice in one epoch",
    ]


def test_steps_of_one_rank(plan, tmp_path, dprep):
    build_speech(config := tmp_path / "speech.yaml", 4)
    samples = dprep("inspect", config, "--step", 2, "--rank", 1, "--world-size", 2, "--json").json
    assert [(cut["rank"], cut["duration"]) for cut in samples["samples"]] == [(1, 7), (1, 8)]
    assert "no rank 2" in dprep("inspect", plan, "--step", 1, "--rank", 2).err
    assert "for world size 2, not 4" in dprep("inspect", plan, "--step", 1, "--world-size", 4).err

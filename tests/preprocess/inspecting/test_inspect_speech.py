from pathlib import Path

import numpy as np
import pytest

from dprep.formats.speech import batches
from dprep.preprocess import build_speech, inspect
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
        (lambda folder: (folder / "any.wav").unlink(), "a.json: line 1 has the audio file"),
        (lambda folder: stated(folder, [1]), "a.json has changed"),
        (lambda folder: next(folder.rglob("*.records")).write_text(""), "its size is 0 bytes"),
    ],
)
def test_verify_finds_damage(plan, tmp_path, dprep, damage, finding):
    damage(tmp_path)
    ran = dprep("inspect", plan, "--verify")
    assert ran.code == 1
    assert finding in ran.err


def places(plan, rule, **options):
    details = inspect(plan, verify=True, **options).verify.details
    return [(p.position, p.found) for f in details if f.rule == rule for p in f.places]


def test_the_rules_hold_in_any_memory_whatever_the_checksums(plan, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "_ROWS_AT_ONCE", 3)
    np.save(plan / "train_ds-batches.npy", np.array([0, 2, 2, 5, 8]))
    np.save(plan / "train_ds-cuts.npy", np.array([0, 0, 2, 3, 4, 7, 0, 7], np.uint32))
    (tmp_path / "any.wav").unlink()
    for memory in 100, 10**6:
        assert places(plan, "batch-limit", memory=memory) == [(2, 3), (3, 3)]
        assert places(plan, "offsets", memory=memory) == [(1, None)]
        assert places(plan, "permutation", memory=memory) == [(1, 0), (6, 0), (7, 7)]
    assert [line for line, _ in places(plan, "missing")] == [*range(1, 9)]


def test_a_mix_keeps_a_cut_to_one_rank_and_a_batch_to_its_seconds(tmp_path):
    manifests = [[stated(tmp_path, [1] * 4, "a")], [stated(tmp_path, [1, 1, 1, 2], "b")]]
    train = {"manifest_filepath": manifests, "batch_duration": 2}
    plan = Path(build_speech(speech_config(tmp_path, train_ds=train), 2).path)
    count = len(np.load(plan / "train_ds-batches.npy")) - 1
    np.save(plan / "train_ds-batches.npy", np.arange(count + 1) * 2)
    cuts = [0, 0, 0, 7, *(1 + np.arange(4, 2 * count) // 2 % 2)]
    np.save(plan / "train_ds-cuts.npy", np.array(cuts))
    assert places(plan, "permutation") == [(2, 0)]
    assert places(plan, "batch-limit") == [(1, 2)]


def test_steps_of_one_rank(plan, tmp_path, dprep):
    build_speech(config := tmp_path / "speech.yaml", 4)
    samples = dprep("inspect", config, "--step", 2, "--rank", 1, "--world-size", 2, "--json").json
    assert [(cut["rank"], cut["duration"]) for cut in samples["samples"]] == [(1, 7), (1, 8)]
    assert "no rank 2" in dprep("inspect", plan, "--step", 1, "--rank", 2).err
    assert "for world size 2, not 4" in dprep("inspect", plan, "--step", 1, "--world-size", 4).err

"""The cuts that a plan gives, beside those that Lhotse makes of the same data."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from lhotse import CutSet, Recording
from lhotse.dataset import AudioSamples

from dprep.formats.errors import DprepError
from dprep.loaders.speech import SpeechPlan
from dprep.preprocess import build_speech, inspect, inspect_steps
from tests.speech_support import (
    lhotse_cuts,
    recorded,
    speech_config,
    stated,
    write_audio,
    write_lines,
    write_tar,
)
from tests.support import shared

pytestmark = pytest.mark.filterwarnings("ignore")


def planned(folder, tokenizer=None, **train):
    report = build_speech(speech_config(folder, train_ds={"batch_size": 3} | train), 1)
    assert inspect(report.path, verify=True).verify.ok
    cuts = [cut for cuts in SpeechPlan(report.path, tokenizer=tokenizer).batches(0) for cut in cuts]
    shown = inspect_steps(report.path, 1, report.steps).samples
    assert [cut.duration for cut in shown] == [cut.duration for cut in cuts]
    return cuts


def assert_same_audio(ours, theirs, rate=16000):
    for cut, expected in zip(ours, (cut.resample(rate) for cut in theirs), strict=True):
        assert (cut.duration, cut.sampling_rate) == (expected.duration, rate)
        assert type(cut) is type(expected)
        np.testing.assert_array_equal(cut.load_audio(), expected.load_audio())


def test_nemo_lines_become_the_cuts_that_lhotse_would_make(tmp_path):
    lines = recorded(tmp_path / "w", 2) + recorded(tmp_path / "w", 2, "flac", 22050, seed=5)
    long = write_audio(tmp_path / "long.wav", 2, 44100, channels=2)
    spans = [(0, 1), (0.123456, 0.7654321), (1.5, 0.8)]
    segments = [{"audio_filepath": str(long), "offset": at, "duration": d} for at, d in spans]
    theirs = [*lhotse_cuts(tmp_path / "w", lines)]
    theirs += [
        Recording.from_file(long).to_cut().truncate(offset=at, duration=d) for at, d in spans
    ]
    lines[0] |= {"speaker": 7, "duration": 0.13}
    lines[1] |= {"sampling_rate": 16000}
    path = str(write_lines(tmp_path / "w/m.json.gz", lines + segments))
    source = {"type": "nemo", "manifest_filepath": path, "tags": {"task": "asr"}}
    cuts = planned(tmp_path, lambda text: list(text.encode()), input_cfg=[source])
    assert_same_audio(cuts, theirs)
    (said,) = cuts[0].supervisions
    assert (cuts[0].id, cuts[0].speaker, cuts[0].task, said.language) == ("w0", 7, "asr", "en")
    assert (said.text, said.tokens.tolist(), said.duration) == ("w0", list(b"w0"), 0.1)
    assert cuts[5].id == "long-000012-000077"
    right = planned(tmp_path, manifest_filepath=path, channel_selector=0, sample_rate=8000)
    assert_same_audio(right[4:], [cut.with_channels(0) for cut in theirs[4:]], 8000)


@pytest.mark.parametrize("sharded", [True, False])
def test_tarred_audio_equals_the_files(tmp_path, sharded):
    lines = recorded(tmp_path, 2) + recorded(tmp_path, 2, "flac", 8000, seed=5)
    write_audio(tmp_path / "long.wav", 2)
    lines.append({"audio_filepath": "long.wav", "duration": 2})
    theirs = [*lhotse_cuts(tmp_path, lines)]
    theirs.append(theirs[-1].truncate(offset=0.5, duration=1))
    for cut in theirs:
        cut.recording = cut.recording.move_to_memory()
    shards = [lines[:2], [*lines[2:], {"audio_filepath": "long-sub1.wav", "offset": 0.5}]]
    shards[1][-1]["duration"] = 1
    for number, shard in enumerate(shards):
        files = [path for line in shard if (path := tmp_path / line["audio_filepath"]).exists()]
        write_tar(tmp_path / f"audio_{number}.tar", reversed(files))
        write_lines(tmp_path / f"manifest_{number}.json", shard)
        for path in files:
            path.unlink()
    everything = [line | {"shard_id": n} for n, shard in enumerate(shards) for line in shard]
    write_lines(tmp_path / "all.json", everything)
    cuts = planned(
        tmp_path,
        manifest_filepath="manifest__OP_0..1_CL_.json" if sharded else "all.json",
        tarred_audio_filepaths="audio__OP_0..1_CL_.tar",
    )
    assert_same_audio(cuts, theirs)
    assert len({cut.id for cut in cuts}) == 6
    write_tar(tmp_path / "audio_0.tar", [tmp_path / "all.json"])
    with pytest.raises(DprepError, match=r"audio_0\.tar has changed"):
        next(SpeechPlan(next(tmp_path.glob("cache/*"))).batches(0))


def test_lhotse_cuts_of_every_kind_come_back(tmp_path):
    a, b = lhotse_cuts(tmp_path, recorded(tmp_path, 2, "flac", 22050))
    stereo = Recording.from_file(write_audio(tmp_path / "two.wav", 1, channels=2)).to_cut()
    theirs = [a, b.truncate(offset=0.05), a.mix(b, 0.05, snr=10), b.pad(1), stereo]
    CutSet(theirs).to_file(path := tmp_path / "cuts.jsonl")
    path.write_text(path.read_text().replace(f"{tmp_path}/", ""))
    tokenizer = SimpleNamespace(text_to_ids=lambda text: [len(text)])
    cuts = planned(tmp_path, tokenizer, cuts_path=str(path))
    assert_same_audio(cuts, theirs)
    assert [cut.id for cut in cuts] == [cut.id for cut in theirs]
    assert [s.tokens.tolist() for s in cuts[2].supervisions] == [[len(a.id)], [len(b.id)]]


def test_shar_gives_what_lhotse_reads_from_it(tmp_path):
    originals = lhotse_cuts(tmp_path, recorded(tmp_path, 5, rate=24000))
    for number, cut in enumerate(originals):
        cut.speaker = f"s{number}"
        if number != 3:
            cut.target_audio = originals[4 - number].recording
    fields = {"recording": "flac", "target_audio": "wav", "speaker": "jsonl"}
    (shar := tmp_path / "shar").mkdir()
    originals.to_shar(shar, fields, shard_size=2)
    theirs = list(CutSet.from_shar(in_dir=shar))
    for name in ("recording.000000.tar.idx", "cuts.000000.jsonl.idx", "recording.000001.tar.md5"):
        (shar / name).write_text("beside the shards")
    by_field = {
        name: f"shar/{name}.{{000000..000002}}.tar" for name in ("recording", "target_audio")
    }
    for shar_path in (str(shar), by_field | {"cuts": "shar/cuts.{000000..000002}.jsonl.gz"}):
        cuts = planned(tmp_path, shar_path=shar_path)
        assert_same_audio(cuts, theirs)
        assert [cut.speaker for cut in cuts] == [f"s{number}" for number in range(5)]
        assert not cuts[3].has_custom("target_audio")
        np.testing.assert_array_equal(
            cuts[0].target_audio.load_audio(), theirs[0].target_audio.load_audio()
        )


@pytest.mark.parametrize(
    "name",
    [
        "cuts.jsonl",
        "test/fixtures/ami/cuts.json",
        "test/fixtures/libri/cuts_no_feats.json",
        "test/fixtures/mix_cut_test/overlayed_audio_cut_manifest.json",
    ],
)
def test_lhotses_own_fixtures(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shared("speech"))
    assert_same_audio(planned(tmp_path, cuts_path=name), CutSet.from_file(name))


def test_real_speech_in_a_nemo_manifest_collates(tmp_path):
    cuts = planned(tmp_path, manifest_filepath=str(shared("speech/nemo_manifest.json")))
    assert AudioSamples()(CutSet(cuts))[1].tolist() == [21760, 16000, 24634, 25563, 186560]
    assert cuts[1].supervisions[0].text == "YOU CAN CALL ME ABBIE"


def test_every_step_can_be_resumed_from_in_any_process(tmp_path):
    train = {"manifest_filepath": stated(tmp_path, range(1, 30)), "batch_duration": 60}
    plan = SpeechPlan(build_speech(speech_config(tmp_path, train_ds=train), 2).path)
    whole = [cuts.cuts for cuts in plan.batches(1)]
    assert len(whole) == len(plan)
    copied = pickle.loads(pickle.dumps(plan))
    for step in range(len(plan) + 1):
        assert [cuts.cuts for cuts in copied.batches(1, step)] == whole[step:]
    for arguments in ((2,), (-1,), (0, len(plan) + 1), (0, -1)):
        with pytest.raises(DprepError):
            plan.batches(*arguments)


def test_tokenizers_by_language_and_those_that_give_no_ids(tmp_path):
    path = str(write_lines(tmp_path / "m.json", recorded(tmp_path, 1)))
    aggregate = SimpleNamespace(tokenizers_dict={}, text_to_ids=lambda _, lang: [ord(lang[0])])
    (cut,) = planned(tmp_path, aggregate, manifest_filepath=path)
    assert cut.supervisions[0].tokens.tolist() == [ord("e")]
    with pytest.raises(DprepError, match="does not turn text into a list of ids"):
        planned(tmp_path, lambda text: {"input_ids": [1]}, manifest_filepath=path)

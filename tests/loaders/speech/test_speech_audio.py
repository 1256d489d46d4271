"""What builds and verifies also loads, and gives the samples that its line names."""

import json
import re
import tarfile
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import soundfile
from lhotse import CutSet, Recording
from lhotse.audio.backend import AudioBackend, audio_backend

from dprep.formats.errors import InputError
from dprep.formats.speech.built import find_plan
from dprep.formats.speech.config import load_config
from dprep.loaders.speech import SpeechPlan
from dprep.preprocess import build_speech, inspect
from tests.speech_support import speech_config, write_audio, write_lines, write_tar

pytestmark = pytest.mark.filterwarnings("ignore")

RATE = 16000
SEGMENTS = [(None, 3), (None, 1), (0, 3), (0, 1), (0.0005, 1), (1, 1), (2, 1), (2.5, 0.75)]
"""Offsets and durations in a file of 3 s. The last ends after it, but within the tolerance."""


def talk(path, rate=RATE, channels=1):
    return samples_of(write_audio(path, 3, rate, channels))


def samples_of(path):
    return soundfile.read(path, dtype="float32", always_2d=True)[0].T


def line(offset, duration, rate=None, name="talk.wav"):
    keys = {"offset": offset, "duration": duration, "sampling_rate": rate}
    return {"audio_filepath": name, "text": "a"} | {k: v for k, v in keys.items() if v is not None}


def build(folder, **train):
    train = {key: str(v) if isinstance(v, Path) else v for key, v in train.items()}
    return build_speech(speech_config(folder, train_ds={"batch_size": 4} | train), 1)


def loaded(plan, name="train_ds"):
    assert inspect(plan, verify=True).verify.ok
    return [cut.load_audio() for cuts in SpeechPlan(plan, name).batches(0) for cut in cuts]


def assert_segments(found, audio, segments):
    for samples, (offset, duration) in zip(found, segments, strict=True):
        start, count = round((offset or 0) * RATE), round(duration * RATE)
        assert samples.shape == (len(audio), count)
        np.testing.assert_array_equal(samples, audio[:, start : start + count])


@pytest.mark.parametrize(
    ("tarred", "rate", "channels", "name"),
    [*product([False, True], [None, RATE, 8000], [1, 2], ["talk.wav"]), (False, RATE, 1, "a.flac")],
)
def test_nemo_lines(tmp_path, tarred, rate, channels, name):
    audio = talk(tmp_path / name, channels=channels)
    lines = [line(*segment, rate, name) for segment in SEGMENTS]
    tars = write_tar(tmp_path / "audio.tar", [tmp_path / name]) if tarred else None
    manifest = write_lines(tmp_path / "m.json", lines)
    report = build(tmp_path, manifest_filepath=manifest, tarred_audio_filepaths=tars)
    found, expected = loaded(report.path), SEGMENTS.copy()
    if tarred or not rate:
        expected[-1] = 2.5, 0.5
    else:  # Lhotse pads it to the stated duration
        assert found[-1].shape == (channels, 12000)
        found[-1], expected[-1] = found[-1][:, :8000], (2.5, 0.5)
    if not tarred and not rate:  # as in NeMo
        expected[1] = None, 3
    assert_segments(found, audio, expected)
    told = any("a sampling_rate that is not the audio's" in each for each in report.warnings)
    assert told == (rate == 8000 and not tarred)


@pytest.mark.parametrize("rate", [None, 44100, RATE])
def test_a_segment_is_resampled_from_the_files_own_rate(tmp_path, rate):
    talk(tmp_path / "talk.wav", 44100, channels=2)
    manifest = write_lines(tmp_path / "m.json", [line(0, 1, rate), line(1, 1, rate)])
    found = loaded(build(tmp_path, manifest_filepath=manifest, channel_selector=1).path)
    whole = Recording.from_file(tmp_path / "talk.wav").to_cut()
    for offset, samples in zip((0, 1), found, strict=True):
        expected = whole.truncate(offset=offset, duration=1).with_channels(1).resample(RATE)
        assert samples.shape == (1, RATE)
        np.testing.assert_array_equal(samples, expected.load_audio())


def test_audio_that_only_another_decoder_reads(tmp_path):
    class Arrays(AudioBackend):
        def read_audio(self, path_or_fd, offset=0.0, duration=None, force_opus_sampling_rate=None):
            rest = np.load(path_or_fd)[:, round(offset * RATE) :]
            return rest[:, : duration and round(duration * RATE)], RATE

    np.save(tmp_path / "talk.npy", audio := talk(tmp_path / "talk.wav"))
    lines = [line(*segment, RATE, "talk.npy") for segment in SEGMENTS[:-1]]
    report = build(tmp_path, manifest_filepath=write_lines(tmp_path / "m.json", lines))
    (warning,) = report.warnings
    assert "7 cuts with audio that libsndfile cannot read, which is taken on trust" in warning
    with audio_backend(Arrays()):
        assert_segments(loaded(report.path), audio, SEGMENTS[:-1])


@pytest.mark.parametrize(("shar", "channels"), [*product([False, True], [1, 2])])
def test_lhotse_cuts(tmp_path, shar, channels):
    audio, segments = talk(tmp_path / "talk.wav", channels=channels), SEGMENTS[2:-1]
    whole = Recording.from_file(tmp_path / "talk.wav").to_cut()
    cuts = CutSet([whole.truncate(offset=offset, duration=d) for offset, d in segments])
    if shar:
        (folder := tmp_path / "shar").mkdir()
        cuts.to_shar(folder, {"recording": "flac"}, shard_size=2)
        report = build(tmp_path, shar_path=folder)
    else:
        cuts.to_file(tmp_path / "cuts.jsonl")
        report = build(tmp_path, cuts_path=tmp_path / "cuts.jsonl")
    assert_segments(loaded(report.path), audio, segments)


def test_a_transformed_recording_need_not_match_its_file(tmp_path):
    talk(tmp_path / "talk.wav", 8000)
    cut = Recording.from_file(tmp_path / "talk.wav").to_cut().resample(RATE)
    CutSet([cut]).to_file(path := tmp_path / "cuts.jsonl")
    (samples,) = loaded(build(tmp_path, cuts_path=path).path)
    np.testing.assert_array_equal(samples, cut.load_audio())


@pytest.mark.parametrize("rate", [None, RATE])
@pytest.mark.parametrize(
    ("segment", "selector", "message"),
    [
        ((2, 2), None, "its duration takes it to 4.00 s, but the audio ends at 3.00 s"),
        ((None, 4), None, "its duration takes it to 4.00 s"),
        ((3.1, 0.2), None, "the cut holds no samples"),
        ((0, 1), 1, "channel_selector 1 names none of its 1 channel"),
        ((0, 1), "mic", "channel_selector mic names none"),
    ],
)
def test_a_line_that_would_not_load_is_refused(tmp_path, rate, segment, selector, message):
    talk(tmp_path / "talk.wav")
    manifest = write_lines(tmp_path / "m.json", [line(*segment, rate)])
    if selector:  # an index that was checked for no channel is not adopted
        build(tmp_path, manifest_filepath=manifest)
    with pytest.raises(InputError, match=f"m.json, line 1: {message}"):
        build(tmp_path, manifest_filepath=manifest, channel_selector=selector)


def test_a_field_or_a_tag_selects_the_channel(tmp_path):
    audio = talk(tmp_path / "talk.wav", channels=2)
    manifest = write_lines(tmp_path / "m.json", [line(0, 1, RATE) | {"mic": 1}])
    for tags, channel in [({}, 1), ({"mic": 0}, 0), ({"side": 1}, 1)]:
        source = {"type": "nemo", "manifest_filepath": str(manifest), "tags": tags}
        report = build(tmp_path, input_cfg=[source], channel_selector=next(iter(tags), "mic"))
        assert_segments(loaded(report.path), audio[[channel]], [(0, 1)])


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ((3, 8000, 1), {}, "its recording is 1-channel at 16000 Hz, but .* at 8000 Hz"),
        ((3, RATE, 2), {}, "its recording is 1-channel .* is 2-channel"),
        ((5, RATE, 1), {}, "its recording lasts 3.00 s, but .* lasts 5.00 s"),
        ((1, RATE, 1), {}, "its duration takes it to 3.00 s, but the audio ends at 1.00 s"),
        ((3, RATE, 1), {"start": 3.1, "duration": 0.2}, "the cut holds no samples"),
        ((3, RATE, 1), {"channel": 1}, r"its channel is \[1\], but its recording has \[0\]"),
    ],
)
def test_a_lhotse_cut_that_belies_its_file_is_refused(tmp_path, file, change, message):
    cut = Recording.from_file(write_audio(tmp_path / "talk.wav", 3)).to_cut().to_dict()
    write_audio(tmp_path / "talk.wav", *file)
    with pytest.raises(InputError, match=f"cuts.jsonl, line 1: {message}"):
        build(tmp_path, cuts_path=write_lines(tmp_path / "cuts.jsonl", [cut | change]))


def test_no_channel_is_selected_of_a_stereo_mix(tmp_path):
    cut = Recording.from_file(write_audio(tmp_path / "talk.wav", 1, channels=2)).to_cut()
    CutSet([cut.pad(2)]).to_file(path := tmp_path / "cuts.jsonl")
    with pytest.raises(InputError, match="line 1: Lhotse cannot select a channel of a mixed cut"):
        build(tmp_path, cuts_path=path, channel_selector=0)


@pytest.mark.parametrize(("rate", "now"), [(None, (3, 8000)), (None, (1,)), (RATE, (1,))])
def test_verify_finds_audio_that_no_longer_fits(tmp_path, rate, now):
    talk(tmp_path / "talk.wav")
    manifest = write_lines(tmp_path / "m.json", [line(2, 1, rate)])
    plan = build(tmp_path, manifest_filepath=manifest).path
    write_audio(tmp_path / "talk.wav", *now)
    (finding,) = inspect(plan, verify=True).verify.details
    assert (finding.rule, finding.file, finding.position) == ("audio", str(manifest), 1)


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Two configs with the plans that format version 1's first release built. Never rewrite it."""
    with tarfile.open(Path(__file__).with_name("stated-rates.tar.xz")) as tar:
        tar.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return lambda config: find_plan(load_config(config), 1).output.folder


def test_a_released_plan_keeps_its_key_and_loads_as_it_is(released):
    plan = released("speech.yaml")
    for name, manifest in [("train_ds", "segments.json"), ("test_ds", "stereo.json")]:
        lines = [*map(json.loads, Path(manifest).read_text().splitlines())]
        segments = [(each.get("offset"), each["duration"]) for each in lines]
        assert segments == [(0, 1), (1, 1), (None, 1)]
        assert_segments(loaded(plan, name), samples_of(lines[0]["audio_filepath"]), segments)


def test_a_released_plan_that_cannot_load_neither_verifies_nor_lends_its_index(released):
    (finding,) = inspect(released("past.yaml"), verify=True).verify.details
    assert re.search("past.json: line 1 would not load .* ends at 3.00 s", finding.message)
    with pytest.raises(InputError, match=r"line 1: its duration takes it to 6\.00 s"):
        build_speech("past.yaml", 2)

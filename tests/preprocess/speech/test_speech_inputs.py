"""Manifests as people save them, and what is said about those that are wrong."""

import gzip
import json
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import soundfile
from typer.main import get_command

from dprep.cli import speech
from dprep.formats.errors import InputError
from dprep.formats.speech.archives import audio_header, tar_members
from dprep.formats.speech.manifests import SpeechManifest
from dprep.formats.storage.inputs import identify
from dprep.preprocess import build_speech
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

FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]+")


@cache
def flags_of_build():
    command = get_command(speech.app)
    return {flag for parameter in command.params for flag in parameter.opts}


def build(folder, *, dry_run=False, **source):
    train = {key: str(value) for key, value in source.items()} | {"batch_size": 2}
    return build_speech(speech_config(folder, train_ds=train), 1, dry_run=dry_run)


def refused(folder, message, **source):
    """By the run and its dry run alike, with a cure whose flags the command takes."""
    for dry_run in (True, False):
        with pytest.raises(InputError, match=message) as raised:
            build(folder, dry_run=dry_run, **source)
        assert {*FLAG.findall(raised.value.cure)} <= flags_of_build()
    assert not list(folder.glob("cache/*/manifest.json"))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\r").encode() + b"\n",
        lambda text: text.replace("\n", "\n \n").strip().encode("utf-16"),
        lambda text: gzip.compress(text.replace('"lang"', '"wer": NaN, "lang"').encode()),
        lambda text: json.dumps(list(map(json.loads, text.splitlines())), indent=2),
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(tmp_path, save):
    lines = [line | {"text": f"naïve {n}"} for n, line in enumerate(recorded(tmp_path, 3))]
    text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
    report = build(tmp_path, manifest_filepath=write(tmp_path / "m.json", save(text)))
    assert flat(planned_texts(report.path)) == ["naïve 0", "naïve 1", "naïve 2"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({"duration": d}, "duration: expected") for d in (0, -1, "1.5", None, True, 1e12)),
        ({"duration": float("nan")}, "duration: expected .* found nan"),
        ({"duration": 240}, "its duration takes it to 240.00 s, but the audio ends at 0.24 s"),
        ({"offset": -1}, "offset: expected"),
        ({"offset": 0.3}, "the cut holds no samples"),
        ({"audio_filepath": "gone.wav"}, r"the audio file .*gone\.wav is missing"),
        ({"audio_filepath": "gone.wav", "sampling_rate": 8000}, "the audio file .* is missing"),
        ({"audio_filepath": "m.json"}, "cannot read the audio"),
        ({"audio_filepath": ["a.wav"]}, "audio_filepath: expected a path"),
        ({"sampling_rate": "16k"}, "sampling_rate: expected"),
        ({"text": 5}, "text: expected text"),
        ({"alt_text": {}}, "alt_text is not supported"),
        ({"count": 2**70}, "cannot be stored"),
        (b'{"duration": 1}', "the key 'audio_filepath' is missing"),
        (b'{"duration": 1', "invalid JSON"),
        (b"7", "expected a JSON object"),
        (b'{"text": "\xe9"}', "expected UTF-8, found the byte 0xe9"),
    ],
)
def test_a_bad_line_is_named(tmp_path, change, message):
    first, second = recorded(tmp_path, 2)
    bad = change if isinstance(change, bytes) else json.dumps(second | change).encode()
    path = write(tmp_path / "m.json", json.dumps(first).encode() + b"\n\n" + bad)
    refused(tmp_path, f"{re.escape(str(path))}, line 3: {message}", manifest_filepath=path)


def test_the_command_takes_every_flag_that_speech_names():
    root = Path(speech.__file__).parents[1]
    files = [path for path in root.glob("*/speech/*.py") if path.name != "report.py"]
    named = {flag for path in files for flag in FLAG.findall(path.read_text())}
    assert {"--overwrite"} <= named <= flags_of_build()


def test_a_dry_run_reads_every_source_and_writes_nothing(tmp_path, dprep):
    first, second = recorded(tmp_path, 2)
    (tmp_path / second["audio_filepath"]).unlink()
    good, bad = (write_lines(tmp_path / f"{n}.json", [e]) for n, e in enumerate([first, second]))
    config = speech_config(
        tmp_path,
        train_ds={"manifest_filepath": str(good), "batch_size": 1},
        test_ds={"manifest_filepath": f"{tmp_path}/{{0,1}}.json", "batch_size": 1},
    )
    ran = dprep("speech", "build", config, "--world-size", 1, "--dry-run")
    assert ran.code == 1
    assert f"{bad}, line 1: the audio file" in ran.err
    assert not (tmp_path / "cache").exists()


def test_a_plan_survives_an_overwrite_that_fails_on_its_first_records(tmp_path):
    lines = recorded(tmp_path, 2)
    plan = build(tmp_path, manifest_filepath=write_lines(tmp_path / "m.json", lines)).path
    (tmp_path / lines[1]["audio_filepath"]).unlink()
    with pytest.raises(InputError, match="line 2: the audio file"):
        build_speech(tmp_path / "speech.yaml", 1, overwrite=True)
    assert flat(planned_texts(plan)) == [line["text"] for line in lines]


def test_marked_lines_are_counted_and_odd_ones_are_told(tmp_path):
    a, b, c = recorded(tmp_path, 3)
    del c["text"]
    lines = [{"_skipme": "noise"}, a | {"_skipme": 0}, b | {"validation_status": "fail"}, c]
    report = build(tmp_path, manifest_filepath=(path := write_lines(tmp_path / "m.json", lines)))
    (use,) = report.sets["train_ds"].sources
    assert (use.cuts, use.dropped) == (2, {"marked": 2})
    assert report.warnings == [
        f"train_ds: 1 cut with no 'text', so no transcript. The first is at {path}, line 4"
    ]


def test_a_key_that_would_go_unread_is_told(tmp_path):
    lines = [line | {"Offset ": 0} for line in recorded(tmp_path, 2)]
    (warning,) = build(tmp_path, manifest_filepath=write_lines(tmp_path / "m.json", lines)).warnings
    assert "2 cuts with the key 'Offset ', which is not read as 'offset'" in warning


def test_an_array_is_read_across_blocks_and_its_mistakes_are_placed(tmp_path):
    items = [{"text": "é" * (n % 700), "n": n * 1e9} for n in range(2000)]
    text = json.dumps(items, indent=0, ensure_ascii=False)
    path = str(write(tmp_path / "m.json", text))
    assert [*SpeechManifest(identify(path)).entries()] == [*enumerate(items, 1)]
    for bad, message in [
        (b"}, x]", "8001: in item 2001, invalid JSON .* near 'x'"),
        (b"\xe9}]", "7998: in item 2000, expected UTF-8"),
        (b"},", "8001: the JSON is truncated"),
    ]:
        write(tmp_path / "m.json", text.encode().removesuffix(b"}\n]") + bad)
        with pytest.raises(InputError, match=f"line {message}"):
            [*SpeechManifest(identify(path)).entries()]


def test_utf16_without_a_mark_is_named(tmp_path):
    text = json.dumps(recorded(tmp_path, 1)[0])
    path = write(tmp_path / "m.json", text.encode("utf-16-le"))
    refused(tmp_path, r"m\.json: .* without a byte order mark\n.*iconv", manifest_filepath=path)


def test_a_cut_archive_and_the_wrong_kind_of_manifest_are_named(tmp_path):
    lines = recorded(tmp_path, 3)
    path = write_lines(tmp_path / "m.json.gz", lines)
    refused(tmp_path, "line 1: this is not a Lhotse cut.*\nThis is a NeMo manifest", cuts_path=path)
    write(path, path.read_bytes()[:-9])
    refused(tmp_path, r"m\.json\.gz, line \d: the gzip data is truncated", manifest_filepath=path)


def test_tars_must_hold_the_audio_whole_and_uncompressed(tmp_path):
    lines = recorded(tmp_path, 3)
    files = [tmp_path / line["audio_filepath"] for line in lines]
    tar = tmp_path / "audio_0.tar"
    source = {"manifest_filepath": write_lines(tmp_path / "m.json", lines)}
    source["tarred_audio_filepaths"] = write_tar(tar, files[:2])
    refused(tmp_path, r"m\.json, line 3: the audio .* is not in .*audio_0\.tar", **source)
    whole = tar.read_bytes()
    write(tar, whole[:9000])
    refused(tmp_path, "is not a whole tar", **source)
    write(tar, gzip.compress(whole))
    refused(tmp_path, "compressed with gzip", **source)


def test_bad_lhotse_cuts_and_shards_are_named(tmp_path):
    cuts = lhotse_cuts(tmp_path, recorded(tmp_path, 2))
    first, second = (cut.to_dict() for cut in cuts)
    path = tmp_path / "cuts.jsonl"
    for change, message in [
        ({"duration": -2}, "duration: expected"),
        ({"start": 9}, "its duration takes it to 9.24 s"),
        ({"speaker": "me"}, "Lhotse has no field 'speaker'"),
        ({"supervisions": [second["supervisions"][0] | {"wer": 1}]}, "Lhotse has no field 'wer'"),
        (
            {"recording": json.loads(json.dumps(second["recording"]).replace('"file"', '"File"'))},
            "this is not a Lhotse cut: .*'File'",
        ),
        ({"tracks": [], "snr_reference": {"id": 1}}, "this is not a Lhotse cut"),
        ({"recording": None}, "the cut has no recording"),
        ({"supervisions": [{"id": "x"}]}, "this is not a Lhotse cut"),
    ]:
        write_lines(path, [first, second | change])
        refused(tmp_path, f"cuts.jsonl, line 2: {message}", cuts_path=path)
    (shar := tmp_path / "shar").mkdir()
    cuts.to_shar(shar, {"recording": "wav"}, shard_size=2)
    (tmp_path / f"{second['id']}.wav").unlink()
    refused(tmp_path, "line 2: the audio file", cuts_path=write_lines(path, [first, second]))
    shard = shar / "cuts.000000.jsonl.gz"
    refused(tmp_path, "line 1: the cut's audio is in a Shar tar", cuts_path=shard)
    write_lines(shard, [second, first])
    refused(tmp_path, "line 1: the cut is .* in its place", shar_path=shar)
    write_lines(shard, [first])
    refused(tmp_path, "after the last cut", shar_path=shar)


@pytest.mark.parametrize("format", ["WAV", "WAVEX", "RF64", "FLAC"])
def test_a_header_is_what_libsndfile_reads(tmp_path, format):
    random, path = np.random.RandomState(0), str(tmp_path / "audio")
    for subtype in {"PCM_16", "PCM_24", "FLOAT", "ULAW"} & {*soundfile.available_subtypes(format)}:
        for channels, rate, title in ((1, 16000, ""), (2, 44100, "a dataset"), (7, 96000, "x")):
            with soundfile.SoundFile(path, "w", rate, channels, subtype, format=format) as sound:
                if title:
                    sound.title = title
                sound.write(random.rand(random.randint(300, 999), channels) - 0.5)
            whole = (tmp_path / "audio").read_bytes()
            for data in (whole, whole[:-100], whole + bytes(100)):
                (tmp_path / "audio").write_bytes(data)
                info = soundfile.info(path)
                (member,) = tar_members(tar := write_tar(tmp_path / "tar", [tmp_path / "audio"]))
                expected = info.samplerate, info.frames, info.channels
                assert audio_header(path) == audio_header(tar, member) == expected

"""Speech data for tests. Lhotse's formats are written by Lhotse itself."""

import gzip
import json
import tarfile

import numpy as np
import soundfile
import yaml

from dprep.formats.speech.batches import Batches
from dprep.formats.speech.built import open_folder
from tests.support import write


def write_lines(path, entries):
    text = "".join(json.dumps(entry) + "\n" for entry in entries).encode()
    return write(path, gzip.compress(text) if path.suffix == ".gz" else text)


def write_audio(path, seconds, rate=16000, channels=1, seed=0):
    noise = np.random.default_rng(seed).uniform(-0.5, 0.5, (round(seconds * rate), channels))
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, noise, rate)
    return path


def write_tar(path, files):
    with tarfile.open(path, "w") as tar:
        for file in files:
            tar.add(file, file.name)
    return str(path)


def recorded(folder, count, suffix="wav", rate=16000, seed=0):
    """The lines of a NeMo manifest in `folder`, with real audio of 0.1 to 0.4 s."""
    lines = []
    for number in range(count):
        name, seconds = f"{folder.name}{number}", 0.1 + 0.02 * (number * 7 % 16)
        write_audio(folder / f"{name}.{suffix}", seconds, rate, seed=seed + number)
        line = {"audio_filepath": f"{name}.{suffix}", "duration": round(seconds, 2)}
        lines.append(line | {"text": name, "lang": "en"})
    return lines


def stated(folder, durations, name="a.json"):
    """A NeMo manifest that states its sampling rate, so that its one file need not be audio."""
    write(folder / "any.wav", "audio")
    line = {"audio_filepath": "any.wav", "sampling_rate": 16000}
    lines = [line | {"duration": float(d), "text": f"{name} {n}"} for n, d in enumerate(durations)]
    return str(write_lines(folder / name, lines))


def lhotse_cuts(folder, lines):
    from lhotse import CutSet, Recording, SupervisionSegment

    cuts = [Recording.from_file(folder / line["audio_filepath"]).to_cut() for line in lines]
    for cut in cuts:
        cut.supervisions = [SupervisionSegment(cut.id, cut.id, 0, cut.duration, text=cut.id)]
    return CutSet(cuts)


def speech_config(folder, name="speech.yaml", dprep=None, **sections):
    data = sections | {"dprep": {"cache_dir": str(folder / "cache")} | (dprep or {})}
    return write(folder / name, yaml.safe_dump({"data": data}, sort_keys=False))


def planned_texts(folder, name="train_ds"):
    """For each step, for each rank that has a batch, the texts of a NeMo manifest's lines."""
    batches = Batches(open_folder(folder), name)
    return [
        [
            [batches.record(number).record.entry["text"] for number in batches.numbers(step, rank)]
            for rank in range(batches.world_size)
            if step < batches.steps_of(rank)
        ]
        for step in range(batches.first_step, batches.steps)
    ]


def flat(steps):
    return [text for step in steps for batch in step for text in batch]


_AUDIO = {"type": "file", "channels": [0], "source": "a.wav"}
_RECORDING = {"id": "a", "sources": [_AUDIO], "sampling_rate": 8, "num_samples": 16, "duration": 2}
MONO_CUT = {"id": "a", "type": "MonoCut", "start": 0, "duration": 1.5, "channel": 0}
MONO_CUT |= {"recording": _RECORDING, "custom": {"noise": _RECORDING}}
MONO_CUT |= {"supervisions": [{"id": "a", "recording_id": "a", "start": 0, "duration": 1}]}
MIXED_CUT = {"id": "b", "type": "MixedCut"}
MIXED_CUT |= {"tracks": [{"type": "MonoCut", "offset": 0.5, "cut": MONO_CUT}]}

OVERRIDDEN = {"a": 1, "empty": None, "unset": "???", "items": [{"b": 1}, 2], "map": {"c": 1}}
OVERRIDES = {
    **{f"a={text}": {"a": text} for text in ("", "no", "010", "1:30", "/x/y_1.json", "${map.c}")},
    "a=1e3": {"a": 1000.0},
    "a=-1_000": {"a": -1000},
    "a=True": {"a": True},
    "a=null": {"a": None},
    "a='x,y.json'": {"a": "x,y.json"},
    'a="${map.c} and 2"': {"a": "${map.c} and 2"},
    "a=${oc.env:A,b}/c": {"a": "${oc.env:A,b}/c"},
    "unset=[[1.5, 2],[x,${a}]]": {"unset": [[1.5, 2], ["x", "${a}"]]},
    "items.0.b=two words": {"items": [{"b": "two words"}, 2]},
    "items.1={d:1}": {"items": [{"b": 1}, {"d": 1}]},
    "items=[3]": {"items": [3]},
    "+map={d:{e:2}}": {"map": {"c": 1, "d": {"e": 2}}},
    "+new.deep=1": {"new": {"deep": 1}},
    "+empty=1": {"empty": 1},
    "+unset=1": {"unset": 1},
    "++a=2": {"a": 2},
    "~map.c": {"map": {}},
    "~map.c=1": {"map": {}},
}
REFUSED_OVERRIDES = {
    "map.d=1": r"has no map.d\nTo add it, write \+map.d=",
    "items.2=1": "has no items.2",
    "a.b=1": "has no a.b",
    "+a=2": "already has a",
    "~gone": "has no gone",
    "~a=2": "a is '1'",
    "a=[1": "the override 'a=\\[1'",
    "a": "is not an override",
    "items[0].b=1": "is not an override",
}

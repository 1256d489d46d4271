"""NeMo's and Lhotse's manifests, down to the check of each entry, and tars."""

import gzip
import io
import json
import tarfile

import numpy as np
import soundfile

from dprep.formats.speech.archives import audio_header, tar_members
from dprep.formats.speech.catalog import SpeechShard
from dprep.formats.speech.manifests import SpeechManifest
from dprep.formats.storage.inputs import identify
from dprep.preprocess.speech.index import checked_records
from dprep.preprocess.speech.lhotse_cuts import LhotseChecker
from dprep.preprocess.speech.nemo_lines import NemoChecker
from tests.fuzz.target import saved, target
from tests.speech_support import MIXED_CUT, MONO_CUT

WORDS = "null", "NaN", "1e999", "-0.0", "true", "[]", "{}", '""', "\\u0000", "\\ud800", "9" * 25
KEYS = '"offset":', '"custom":', '"tracks":', '"snr_reference":', '"sources":', '"recording":'
LINE = {"audio_filepath": "a.wav", "duration": 1.5, "offset": 0, "sampling_rate": 8000, "text": "é"}


def check(data, checker):
    saved(b"audio", "a.wav")
    shard = SpeechShard(identify(saved(data)), {}, "")
    for _ in checked_records(SpeechManifest(shard.manifest), checker(shard)):
        pass


def nemo_manifests():
    text = f"{json.dumps(LINE)}\n" * 2
    return text, text.encode("utf-16"), gzip.compress(text.encode()), json.dumps([LINE], indent=1)


@target(nemo_manifests, words=[*WORDS, *KEYS], max_size=512)
def nemo_manifest(data):
    check(data, lambda shard: NemoChecker(shard, "text"))


@target(lambda: map(json.dumps, [MONO_CUT, MIXED_CUT]), words=[*WORDS, *KEYS], max_size=1500)
def lhotse_manifest(data):
    check(data, LhotseChecker)


@target(lambda: [json.dumps([LINE, {"a": [1e9, "\\"]}], indent=1), "[]"], words=WORDS, max_size=256)
def json_items(data):
    """Any array of objects that the standard library reads."""
    try:
        items = json.loads(data.decode())
    except ValueError:
        return
    if isinstance(items, list) and all(isinstance(item, dict) for item in items):
        entries = SpeechManifest(identify(saved(data))).entries()
        assert repr([entry for _, entry in entries]) == repr(items)


def audio_files():
    for format in ("WAV", "FLAC"):
        soundfile.write(file := io.BytesIO(), np.zeros((9, 2)), 8000, format=format)
        yield file.getvalue()


@target(audio_files, words=["data", "LIST", "\0\0"], max_size=512)
def audio(data):
    assert audio_header(saved(data)).duration >= 0


def tars():
    for format in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as tar:
            for name in ("a.wav", "é" * 60):
                (info := tarfile.TarInfo(name)).size = 5
                tar.addfile(info, io.BytesIO(b"audio"))
        yield file.getvalue()[:3584]


def with_checksums(data):
    """Or else hardly a mutation would get past a header."""
    for at in range(0, len(data), 512):
        if (block := data[at : at + 512])[257:262] == b"ustar":
            total = sum(block[:148] + b" " * 8 + block[156:])
            block = block[:148] + b"%06o\0 " % total + block[156:]
        yield block


TAR_WORDS = "13 size=-512\n", "GNU.sparse.map=", "GNU.sparse.major=1", "7" * 11, b"\xff" * 11, "S"


@target(tars, words=TAR_WORDS)
def tar(data):
    end = 0
    for member in tar_members(saved(b"".join(with_checksums(data)))):
        assert end < member.offset <= member.offset + member.size <= len(data)
        end = member.offset + member.size

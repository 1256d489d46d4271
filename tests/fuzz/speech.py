"""NeMo's and Lhotse's manifests, down to the check of each entry, and tars."""

import gzip
import io
import json
import tarfile

from dprep.formats.speech.archives import tar_members
from dprep.formats.speech.catalog import SpeechShard
from dprep.formats.speech.json_items import JsonItems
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
    shard = SpeechShard(identify(path := saved(data)), {}, "")
    for _ in checked_records(SpeechManifest(path), checker(shard)):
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


@target(lambda: [json.dumps([LINE, [1e9, "\\"], 25], indent=1), "[]"], words=WORDS, max_size=256)
def json_items(data):
    """Beside the standard library, with blocks that end anywhere."""

    def outcome(read):
        try:
            return repr(items) if isinstance(items := read(), list) else None
        except ValueError:
            return None

    step = 1 + len(data) % 7
    blocks = (data[at : at + step] for at in range(0, len(data), step))
    assert outcome(lambda: [*JsonItems(blocks, 999)]) == outcome(lambda: json.loads(data.decode()))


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

"""Past each limit of a config, a manifest or an index, the refusal takes little memory.

Run as a module, it prints each refusal with its seconds, under the cap.
"""

import gzip
import json
import os
import re
import resource
import struct
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import pytest

from dprep.formats.blend.config import load_config as blend_config
from dprep.formats.errors import DprepError
from dprep.formats.speech.archives import tar_members
from dprep.formats.speech.config import load_config as speech_config
from dprep.formats.speech.manifests import SpeechManifest
from dprep.formats.storage import npy
from dprep.formats.storage.inputs import identify
from dprep.formats.tokens import fairseq, origins, registry
from tests.support import ROOT, write

ROOM = 128 << 20
HANG_SECONDS = 60
HUGE = 1 << 40
TRAIN = "train_ds: {batch_size: 1, %s}\n"


def laughs(level):
    return "n0: &n0 {a: 1}\n" + "".join(
        f"n{n}: &n{n} {level % ', '.join([f'*n{n - 1}'] * 9)}\n" for n in range(1, 12)
    )


def includes(path):
    for n in range(9):
        inner = f"group, input_cfg: {n + 1}.yaml" if n < 8 else "nemo, manifest_filepath: 8.yaml"
        write(path.with_name(f"{n}.yaml"), f"- {{type: {inner}}}\n" * 9)
    return speech_config(path)


def entries(path):
    return list(SpeechManifest(identify(path)).entries())


def endless(start):
    """Unpacks to a gigabyte."""
    return gzip.compress(start) + gzip.compress(b"a" * (1 << 20)) * 1000


def tar_header(kind, size):
    info = tarfile.TarInfo("a")
    info.type, info.size = kind, size
    return tarfile.TarInfo("first").tobuf() + info.tobuf(tarfile.GNU_FORMAT) + bytes(1024)


def members(path):
    return list(tar_members(path))


def shard(path):
    write(Path(path).with_suffix(".bin"), "")
    return fairseq.open_index(path[:-4]) or registry.open_store(path[:-4])


def cases():
    """A file's name, its content, what reads it, and what the refusal says."""
    aliases = "1,000,000 keys and values"
    yield "size.yaml", "#" * (8 << 20) + "\n", blend_config, "over 8 MiB"
    yield "device.yaml", "", lambda _: blend_config("/dev/zero"), "over 8 MiB"
    yield "nesting.yaml", "- " * (1 << 20), blend_config, "nested more than 20"
    yield "values.yaml", "[" + "1," * (1 << 21) + "]", blend_config, aliases
    yield "aliases.yaml", laughs("[%s]"), blend_config, aliases
    yield "merges.yaml", laughs("{<<: [%s]}"), speech_config, "500,000 keys and values"
    yield "texts.yaml", f"a: &a {'x' * 99999}\nb: [{'*a,' * 9999}]", blend_config, aliases
    yield "circle.yaml", "a: &a {<<: *a}", blend_config, aliases
    yield "includes.yaml", TRAIN % "input_cfg: 0.yaml", lambda p: includes(Path(p)), "32,767"
    yield "range.yaml", TRAIN % f"cuts_path: '{'x' * 9999}{{0..99998}}'", speech_config, "files"
    yield "line.gz", endless(b'{"text": "'), entries, "line 1: it is over 16 MiB"
    yield "item.gz", endless(b'[{}, {"text": "'), entries, "item 2: it is over 16 MiB"
    yield "nesting.json", '{"a":' * 99999, entries, "line 1: the record is nested too deeply"
    yield "name.tar", tar_header(tarfile.GNUTYPE_LONGNAME, HUGE), members, "a header claims"
    yield "size.tar", tar_header(tarfile.REGTYPE, HUGE), members, "does not fit"
    yield "circle.tar", tar_header(tarfile.REGTYPE, -512), members, "not a whole tar"
    yield "rows.npy", npy.header("i8", (HUGE, 2)), npy.read_layout, "its size is"
    yield "empty.npy", npy.header("i8", (0, 2**70)), npy.read_layout, "expected plain numbers"
    megatrons = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, HUGE, 2)
    yield "megatron.idx", megatrons + b"\1" * 99, shard, "its size is"
    yield "lazy.idx", b"TNTIDX\0\0" + struct.pack("<5Q", 1, 8, 2, HUGE, HUGE), shard, "its size is"
    block = b"DPREPORG" + struct.pack("<IIBqq", 1, 2**32 - 1, 0, 1, 1)
    yield "a.origins", block, lambda path: list(origins.read_lines(path)), "is damaged"


def refuse_all(folder):
    entries(str(write(folder / "warm.json", "[]")))  # loading numba is not what the cap is for
    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (used + ROOM,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (HANG_SECONDS,) * 2)
    for name, content, read, message in cases():
        path, start = str(write(folder / name, content)), time.process_time()
        with pytest.raises(DprepError, match=message):
            read(path)
        print(json.dumps({"case": name, "seconds": round(time.process_time() - start, 3)}))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
def test_every_limit_refuses_under_a_memory_cap():
    command = [sys.executable, "-m", "tests.formats.config.test_config_limits"]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    ran = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert len(ran.stdout.splitlines()) == len(list(cases()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        refuse_all(Path(scratch))

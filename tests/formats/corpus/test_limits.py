"""Each stated limit refuses, in a process with less memory than going past it would take."""

import bz2
import gzip
import json
import lzma
import os
import subprocess
import sys

import pyarrow as pa
import pytest

from dprep.formats.base.compression import zstd
from dprep.formats.base.units import MIB
from tests.corpus_support import arrow, parquet
from tests.support import write

CAPPED = """
import contextlib, io, json, resource, sys
from dprep.cli.main import run

resource.setrlimit(resource.RLIMIT_DATA, (1500 << 20, 1500 << 20))
for arguments in json.load(sys.stdin):
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        print(json.dumps([run(arguments), printed.getvalue()]))
"""
LARGE = "larger than the limit"


def endless(start, peer):
    """A record that takes minutes to unpack to its end."""
    return peer.compress(start) + peer.compress(b"x" * MIB) * 20_000


def shared_text(text, rows):
    column = pa.DictionaryArray.from_arrays(pa.array([0] * rows), [text])
    return pa.table({"text": column})


def corpora():
    """A file's name and content, and the words of its refusal."""
    for peer in gzip, zstd, bz2, lzma:
        yield f"{peer.__name__}.jsonl", endless(b'{"text": "', peer), LARGE
    yield "array.json", endless(b'[{"text": "', zstd), LARGE
    yield "table.csv", endless(b'id,text\n1,a\n2,"', zstd), LARGE
    yield "prose.txt", endless(b"prose", zstd), LARGE
    yield "deep.jsonl", b'{"a": ' + b"[" * MIB, "nested too deeply"
    yield "deep.json", b'[{"a": ' + b"[" * 400_000 + b"]" * 400_000 + b"}]", "nested too deeply"
    yield "window.zst", b"\x28\xb5\x2f\xfd\x00\xb0\x09\0\0a", "needs a window"
    huge = pa.table({"text": ["x" * 130 * MIB]})
    yield (
        "page.parquet",
        parquet(huge, compression="zstd", use_dictionary=False, write_statistics=False),
        "would unpack",
    )
    for new in pa.ipc.new_file, pa.ipc.new_stream:
        yield f"{new.__name__}.arrow", arrow(huge, new, compression="zstd"), "would unpack"
    legacy = arrow(huge, pa.ipc.new_stream, compression="zstd", use_legacy_format=True)
    yield "legacy.arrow", legacy, "would unpack"
    yield "endless.parquet.gz", endless(b"PAR1\x15", gzip), "limit of 500.0 MB"
    yield "endless.arrow.zst", endless(b"ARROW1\0\0", zstd), "limit of 500.0 MB"
    shared = shared_text("x" * 20 * MIB, 20_000)
    yield "shared.arrow", arrow(shared, rows=None, compression="zstd"), LARGE
    yield "shared.parquet", parquet(shared, store_schema=False, write_statistics=False), LARGE
    yield "nulls.arrow", arrow(pa.table({"text": pa.nulls(10**9)}), rows=None), "found null"


def templates():
    for start, step, words in ("'a'", "n.x ~ n.x", "long"), ("3", "n.x * n.x", "repeats"):
        loop = "{% for i in range(40) %}{% set n.x = " + step + " %}{% endfor %}"
        yield "{% set n = namespace(x=" + start + ") %}" + loop, words
    yield "{{ 'a' * 9000000000 }}", "repeats"
    yield "{{ 'a' | center(9000000000) }}", "repeats"
    yield "{{ 'a'.ljust(9000000000) }}", "repeats"
    yield "{{ [1] | tojson(indent=9000000000) }}", "repeats"
    yield "{{ " + "(" * 5000 + " }}", "not valid Jinja"
    yield "{{ " + "9" * 5000 + " }}", "not valid Jinja"
    yield "a" * (MIB + 1), "too large for a template"


def cases(folder):
    for name, content, words in corpora():
        yield [write(folder / name, content), "--max-record-size", "2MB"], words
    chat = write(
        folder / "chat.jsonl", json.dumps({"messages": [{"role": "user", "content": "a"}] * 10_001})
    )
    for number, (template, words) in enumerate(templates()):
        yield [chat, "--chat-template", write(folder / f"{number}.jinja", template)], words
    plain = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    yield [chat, "--chat-template", write(folder / "plain.jinja", plain)], "10,000 messages"


@pytest.mark.slow
def test_each_limit_refuses_under_a_cap_on_memory(tmp_path):
    flags, expected = zip(*cases(tmp_path), strict=True)
    usual = ["--tokenizer=bytes", "--workers=1", "--overwrite", f"-o{tmp_path}/out"]
    commands = [["tokenize", *map(str, own), *usual] for own in flags]
    ran = subprocess.run(
        [sys.executable, "-c", CAPPED],
        input=json.dumps(commands),
        # Threads' stacks count against the cap, and these start one for each core.
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
        timeout=120,
        check=True,
    )
    for own, words, line in zip(flags, expected, ran.stdout.splitlines(), strict=True):
        code, printed = json.loads(line)
        assert (code, words in printed) == (1, True), (own, printed)

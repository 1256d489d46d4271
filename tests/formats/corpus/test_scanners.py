"""The kernels that read packed texts give what the plain parsers give, or leave a block to them."""

import json
import random

import pyarrow as pa
import pytest

from dprep.formats.corpus.packed import PackedTexts, joined
from dprep.formats.corpus.scanners import scan_json_lines, scan_text_lines, scan_whole_text
from tests.corpus_support import arrow, read
from tests.support import jsonl, prose, write

TEXTS = [
    "",
    "a",
    'a "b" \\ / \b\f\n\r\t\0\x7f',
    "é日🙂\u07ff\u0800\uffff\U0010ffff",
    "x" * 63 + '"' + "é" * 70,
]
VALUES = [
    0,
    -1.5e-30,
    10**30,
    True,
    False,
    None,
    [],
    {},
    [[1, {"text": 2}], "}"],
    {"text": "inner"},
]
DAMAGE = [
    *(bytes([byte]) for byte in b'"\\{}[],: \t\r\n\0-0.eEu\x80\xc0\xc3\xe0\xed\xf0\xf4\xff'),
    *(
        b"",
        b"\\ud83d",
        b"\\ude00",
        b"\\u12",
        b"NaN",
        b"\xef\xbb\xbf",
        b"\xed\xa0\x80",
        b',"text":"again"',
    ),
    *("\u3000\u2028\x85\x1c".encode(), b"\xf4\x90\x80\x80", b"\xe0\x9f\xbf", b"\xf0\x8f\xbf\xbf"),
]


def random_record(rng):
    members = [
        ("text", rng.choice(TEXTS)),
        *((key, rng.choice(VALUES)) for key in ("id", "textual")),
    ]
    separators = rng.choice([(",", ":"), (", ", ": "), ("\t,", " :")])
    record = dict(rng.sample(members, 3))
    return json.dumps(record, ensure_ascii=rng.random() < 0.5, separators=separators).encode()


def test_ordinary_lines_need_no_parser():
    rng = random.Random(0)
    lines = [random_record(rng) + rng.choice([b"\n", b"\r\n", b" \n\n"]) for _ in range(500)]
    records = scan_json_lines("text", block := b"".join(lines))
    assert isinstance(records.texts, PackedTexts)
    expected = [
        (n, json.loads(line)["text"])
        for n, line in enumerate(block.split(b"\n"), 1)
        if line.strip()
    ]
    assert (records.values(), records.span) == (expected, block.count(b"\n"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "scan"),
    [
        ({"input_format": "jsonl"}, lambda block: scan_json_lines("text", block)),
        ({"input_format": "text"}, scan_text_lines),
        ({"input_format": "text", "text_unit": "file"}, scan_whole_text),
    ],
)
def test_damaged_lines_are_read_as_the_parser_reads_them(tmp_path, options, scan):
    rng, scanned = random.Random(1), 0
    for _ in range(800):
        line = bytearray(random_record(rng) if rng.random() < 0.9 else b"")
        for _ in range(rng.randint(1, 2)):
            at = rng.randint(0, len(line))
            line[at : at + rng.randint(0, 1)] = rng.choice(DAMAGE)
        path = write(tmp_path / "in", data := b'{"text": "first"}\n' + bytes(line) + b"\n")
        scanned += scan(data) is not None
        assert read(path, packed=True, **options) == read(path, **options), data
    assert 50 < scanned < 750


@pytest.mark.parametrize("block_size", [7, 100, 1000])
@pytest.mark.parametrize("limit", [150, 1 << 20])
def test_blocks_that_threads_read_hold_each_line_once(tmp_path, block_size, limit):
    path = write(tmp_path / "in.jsonl", "\ufeff".encode() + jsonl(prose(200)).rstrip())
    good, bad = read(path, block_size, packed=True, max_record_size=limit)
    lines = enumerate(jsonl(prose(200)).splitlines(), 1)
    assert good == [(n, json.loads(line)["text"]) for n, line in lines if len(line) <= limit]
    assert len(good) + len(bad) == 200


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string()])
@pytest.mark.parametrize(
    "cells", [[t.encode() for t in TEXTS], [b""], [b"a", b"\xc3", b"\xa9"], [b"a", None]]
)
def test_arrows_strings_are_packed_unless_one_is_bad(tmp_path, kind, cells):
    column = pa.array(cells, pa.binary() if kind == pa.string() else pa.large_binary()).view(kind)
    path = write(tmp_path / "in.arrow", arrow(pa.table({"text": column})))
    assert read(path, packed=True) == read(path)
    assert read(path, packed=True, max_record_size=100) == read(path, max_record_size=100)


def test_packed_and_plain_texts_join_in_order():
    assert list(joined([PackedTexts.of(TEXTS), [], ["plain"], PackedTexts.of([])])) == [
        *TEXTS,
        "plain",
    ]

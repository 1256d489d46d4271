"""Click logs: the compiled scanner beside a plain parser, and the sniffing of their layout."""

import csv
import gzip
import io
import re
from decimal import Decimal

import numpy as np

from dprep.formats.corpus.source import CorpusFile, Dialect
from dprep.formats.criteo import dlrm
from dprep.formats.criteo.columns import ClickFile
from dprep.formats.criteo.reader import read_piece
from dprep.formats.criteo.sniff import sniff
from dprep.formats.criteo.text import parse_lines, parse_lowest
from dprep.formats.storage.inputs import InputFile, identify
from tests.criteo_support import HEADER, click_rows, text_of
from tests.fuzz.target import saved, target

WORDS = ["\t", "\r\n", '"', ".0", "-", "2147483647", "2147483648", "ffffffff", "0x", "NaN", "e2"]
SOURCE = CorpusFile(InputFile("", 0, 0, ""), "text", dialect=Dialect("\t"))
TABLE = ClickFile(SOURCE, tuple(range(40)), 0, least_fields=40)
[ROW] = click_rows(1)


def logs():
    rows = click_rows(3)
    yield from (text_of(rows), text_of([row[1:] for row in rows]), text_of(rows, ";", "\r\n"))
    yield text_of([["A title"], HEADER, *rows], ",")
    yield text_of([["", *HEADER], *([str(n), *row] for n, row in enumerate(rows))], ",")
    yield text_of([["", *map(str, range(40))], *([str(n), *row] for n, row in enumerate(rows))])
    yield from (gzip.compress(text_of(rows).encode()), text_of(rows[:1]).encode("utf-16"))


def plainly(line):
    """A line's 40 values, or None."""
    split = csv.reader([line.replace("\r", " ")], delimiter="\t", skipinitialspace=True)
    fields = [field.strip() for field in next(split)]
    fields[0] = {"false": "0", "true": "1"}.get(fields[0].lower(), fields[0])
    fields = ["" if re.fullmatch(r"(?i)n/?a|<na>|nan|null|none|\\n", f) else f for f in fields]
    try:
        numbers = [Decimal(fields[0]), *(Decimal(field or 0) for field in fields[1:14])]
        ids = [int(field or "0", 16) for field in fields[14:]]
        fit = all(-(2**31) <= n < 2**31 and n == int(n) for n in numbers) and numbers[0] in (0, 1)
    except (ArithmeticError, ValueError):
        return None
    return [*map(int, numbers), *ids] if fit and len(ids) == 26 else None


def compare(lines):
    """What is accepted has the right values, and what is plainly right is accepted."""
    rows = parse_lines(TABLE, block := b"".join(line + b"\n" for line in lines))
    lowest = parse_lowest(TABLE, block)
    assert (lowest.span, lowest.numbers.min(initial=-1)) == (
        rows.span,
        rows.numbers.min(initial=-1),
    )
    rejected = {reject.line for reject in rows.rejects}
    found = iter(np.hstack([rows.numbers, rows.ids.T.astype(np.int64)]).tolist())
    for number, line in enumerate(lines, 1):
        text = line.decode(errors="replace").removeprefix("\ufeff").rstrip("\r")
        if number in rejected:
            usual = re.fullmatch(r"[01](\t(-?[0-9]{1,9})?){13}(\t[0-9a-f]{,8}){26}", text)
            assert not usual
        elif re.sub(r'[\s"]', "", text):
            assert next(found) == plainly(text)
    assert next(found, None) is None


@target(
    lambda: [text_of(click_rows(2, seed)) for seed in range(3)],
    words=WORDS,
    compiled=True,
    max_size=700,
)
def lines(data):
    compare(data.split(b"\n"))


@target(lambda: [b"\x01-12", b"\x0fab", b"\x001.0"], words=WORDS, compiled=True, max_size=16)
def fields(data):
    """The first byte says which field the others are. The block's last row takes a slower path."""
    row = [field.encode() for field in ROW]
    row[data[0] % 40 if data else 0] = data[1:].replace(b"\n", b"")
    compare(["\t".join(ROW).encode()] * (31 if len(data) == 9 else 1) + [b"\t".join(row)] * 2)


def archives():
    ids = np.asfortranarray(np.ones((2, 26)))
    arrays = {"y": np.ones(2, "i4"), "X_int": np.ones((2, 13), "i4"), "X_cat": ids}
    for save, changes in ((np.savez, {"X_cat": ids.copy("C")}), (np.savez_compressed, {})):
        save(file := io.BytesIO(), **arrays | changes)
        yield file.getvalue()


@target(archives, max_size=2000)
def dlrm_archive(data):
    for array in dlrm.read_rows(saved(data)):
        assert array.read(0, 5).shape == (min(5, array.rows), array.width)


@target(logs, words=[*WORDS, "label", "I1", "C1", "int_0", ",", ";"], compiled=True, max_size=1200)
def sniffing(data):
    table = sniff(identify(saved(data)))
    for chunk, _ in read_piece(table, table.whole(0)):
        rows = chunk.parse()
        assert len(rows) + len(rows.rejects) <= rows.span
        assert set(rows.numbers[:, 0].tolist()) <= ({0, 1} if table.labelled else {-1})

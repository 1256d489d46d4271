"""The corpus readers, beside Python's json and csv, and pyarrow."""

import csv
import gzip
import io
import json
import re

import pyarrow as pa

from dprep.formats.base.text import detect_encoding, may_be_unmarked_utf16
from dprep.formats.corpus.records import Records
from dprep.formats.corpus.where import Where
from dprep.formats.storage import signatures
from dprep.preprocess.shards.shaping import template_parts
from tests.corpus_support import arrow, delimited, parquet, read
from tests.fuzz.target import saved, target

TEXTS = ["plain", 'a "quoted", word', "two\nlines", "tab\there", "日本語 🙂 [{\\"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSON_WORDS = ['"text"', '"meta"', "\\u", "\\ud83d", "NaN", "null", "\ufeff", "\r\n", '\\"', "1e999"]
TABLE_WORDS = ["text", "Text", '""', "\r\n", ", ", "sep=;\n", "\ufeff", "\t", ";"]
EXTENSIONS = ["", ".jsonl", ".json", ".csv", ".tsv", ".parquet"]


def json_lines_seeds():
    yield "".join(json.dumps(row) + "\n" for row in ROWS)
    yield '{"meta": {"text": "é", "n": [1.5, true]}, "text": "a"}\r\n\r\n{"text": null}'


def json_array_seeds():
    return [json.dumps(value, indent=indent) for value in (ROWS, TEXTS) for indent in (None, 1)]


def table_seeds():
    yield from (delimited(ROWS, delimiter) for delimiter in ",;\t")
    yield from ("A title\n\nId;Text\n1;a\n", 'id, text\n1, "a, b"\n', "text\nalone\n")


def columnar_seeds():
    for kind in pa.string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string()):
        table = pa.table({"text": pa.array(TEXTS, kind)})
        yield parquet(table, compression=None, store_schema=False, write_statistics=False)
        yield from (arrow(table), arrow(table, pa.ipc.new_stream, compression="zstd"))
        yield arrow(table, pa.ipc.new_stream, use_legacy_format=True)


def every_seed():
    for seed in (*json_lines_seeds(), *json_array_seeds(), *table_seeds(), "One.\nTwo.\n"):
        yield from (seed, seed.encode("utf-16"), gzip.compress(seed.encode()))


def read_twice(data, name="input", **options):
    """Where the blocks end must not matter."""
    good, bad = read(path := saved(data, name), **options)
    again, bad_again = read(path, 1 + len(data) % 61, **options)
    if not any("corrupt" in why or "not valid" in why for _, why in bad):  # which lose a block
        assert (good, bad) == (again, bad_again)
    return good, bad


def plain_lines(data):
    """None unless it is UTF-8 or damaged UTF-8, in which only LF and CRLF end lines."""
    odd = detect_encoding(data) != "utf-8" or re.search(rb"\r(?!\n)|\A(\x1f\x8b|BZh|\xfd7z)", data)
    zstd = re.match(rb"\(\xb5/\xfd|.\*M\x18", data)
    if odd or zstd or may_be_unmarked_utf16(data):
        return None
    return data.removeprefix(b"\xef\xbb\xbf").split(b"\n")


def text_at(value, key):
    for step in key.split("."):
        value = value.get(step) if isinstance(value, dict) else None
    return value if isinstance(value, str) and not re.search("[\ud800-\udfff]", value) else None


def loaded(data):
    try:
        return json.loads(data.decode(errors="surrogateescape").removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        return None


@target(every_seed, words=JSON_WORDS + TABLE_WORDS, max_size=600)
def sniffing(data):
    name = "input" + EXTENSIONS[len(data) % len(EXTENSIONS)]
    read_twice(data, name)
    read(saved(data, name), record_keys=("text", "id"), max_record_size=50)
    signatures.name_of(saved(data))


@target(json_lines_seeds, words=JSON_WORDS, max_size=400)
def json_lines(data):
    key = "meta.text" if len(data) % 2 else "text"
    good, bad = read_twice(data, input_format="jsonl", text_key=key)
    if (lines := plain_lines(data)) is None or b"meta.text" in data:
        return
    filled = {n: line.removeprefix(b"\xef\xbb\xbf").strip() for n, line in enumerate(lines, 1)}
    assert sorted(n for n, _ in good + bad) == [n for n, line in filled.items() if line]
    for number, text in good:
        assert text == text_at(loaded(filled[number]), key)
    for number, reason in bad:
        assert "UTF-8" in reason or text_at(loaded(filled[number]), key) is None


@target(json_lines_seeds, words=JSON_WORDS, max_size=400, compiled=True)
def scanners(data):
    for options in {"input_format": "jsonl"}, {"input_format": "text"}, {"text_unit": "file"}:
        assert read(path := saved(data), packed=True, **options) == read(path, **options)


@target(json_array_seeds, words=JSON_WORDS, max_size=400)
def json_array(data):
    good, bad = read_twice(data, input_format="json")
    if plain_lines(data) and isinstance(items := loaded(data), list):
        texts = [text_at({"text": i} if isinstance(i, str) else i, "text") for i in items]
        assert len(good) + len(bad) == len(items)
        if not any("UTF-8" in reason for _, reason in bad):
            assert [text for _, text in good] == [text for text in texts if text is not None]


@target(table_seeds, words=TABLE_WORDS, max_size=300)
def tables(data):
    """Whatever cells Python's csv writes must come back, unless the file is refused."""
    read_twice(data, "input.csv")
    cells = (
        data.decode(errors="ignore")
        .replace("\r", "")
        .replace("\0", "")
        .replace("\ufeff", "")
        .split("~")
    )
    delimiter, extension = [(",", "csv"), (";", "csv"), ("\t", "tsv")][len(data) % 3]
    header = [["id", "text"], ["text", "id"], ["", "text"], ["text"]][len(data) % 4]
    delimiter = "," if (header, delimiter) == (["text"], ";") else delimiter
    rows = [[cell if name == "text" else n for name in header] for n, cell in enumerate(cells)]
    end = "\r\n" if len(data) % 5 else "\n"
    csv.writer(out := io.StringIO(), delimiter=delimiter, lineterminator=end).writerows(
        [header, *rows]
    )
    good, bad = read(saved(out.getvalue().encode(), f"input.{extension}"))
    if not any(re.search("could each be a row|the file is ", reason) for _, reason in bad):
        assert not bad
        assert [text for _, text in good if text.strip()] == [c for c in cells if c.strip()]


@target(lambda: ["One.\r\n\r\n \nTwo é\n", "\ufeffa\n\ufeffb"], words=["\ufeff"], max_size=200)
def text(data):
    good, bad = read_twice(data, input_format="text")
    read_twice(data, input_format="text", text_unit="file")
    if (lines := plain_lines(data)) is not None:
        texts = [line.decode(errors="surrogateescape").rstrip("\r") for line in lines]
        filled = {
            n: t for n, each in enumerate(texts, 1) if (t := each.removeprefix("\ufeff")).strip()
        }
        assert sorted(number for number, _ in good + bad) == list(filled)
        assert all(filled[number] == text for number, text in good)


@target(columnar_seeds, max_size=1500)
def columnar(data):
    """A known failure: pyarrow 27 aborts on a footer whose level histogram has the wrong size."""
    read(saved(data))
    read(saved(data), record_keys=("text",))


def where_seeds():
    yield "score >= 3 and meta.lang in [\"en\", 'de'] or not (`a b` is null)"
    yield from ("1 < id <= 2.5e0", "'a' in text and id not in (1, 2,)", "id <> score", "spam")


@target(where_seeds, words=[" not ", " in ", "null", "true", "\\u00e9", "1e999", "`"], max_size=200)
def where(data):
    """Its own spelling must mean the same, and statistics must never hide a match."""
    test = Where(data.decode(errors="replace"))
    again = Where(test.text)
    assert again.text == test.text
    for value in None, True, 0, 2.5, float("nan"), "", "3", "en", ["a"], {"a": 1}:
        record = dict.fromkeys(test.keys, value)
        admitted = test.admits(Records(), 1, record)
        assert admitted == again.admits(Records(), 1, record)
        assert test.left_out({key: [value] for key in record}) in (None, [1] * (not admitted))
        if admitted and type(value) in (int, float, str) and value == value:
            assert test.may_admit(dict.fromkeys(test.keys, (value, value)))


@target(json_lines_seeds, words=[*JSON_WORDS, '"id"', "}\n{"], max_size=400)
def where_on_json_lines(data):
    """The filter decodes a block at once, and must keep what a test of each line would."""
    every, _ = read(saved(data), input_format="jsonl")
    kept, _ = read_twice(data, input_format="jsonl", where="id >= 2")
    if (lines := plain_lines(data)) is not None:
        ids = {n: loaded(lines[n - 1].strip()).get("id") for n, _ in every}
        assert kept == [(n, t) for n, t in every if type(ids[n]) in (int, float) and ids[n] >= 2]


@target(lambda: [r"{title}\n\n{ meta.text } {{a}} \\"], words=["{", "}", "{{", "\\"], max_size=60)
def text_template(data):
    """Its parts, written out again, must give the same parts."""
    parts = template_parts(data.decode(errors="replace"))
    texts = (re.sub(r"[{}\\]", r"\g<0>\g<0>", text) for text in parts[::2])
    keys = (f"{{ {key} }}" for key in parts[1::2])
    assert template_parts(next(texts) + "".join(map(str.__add__, keys, texts))) == parts

"""Every format gives the same documents, each with the line that it came from."""

import bz2
import gzip
import json
import lzma
import pickle
import tracemalloc

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dprep.formats.base.compression import zstd
from dprep.formats.corpus.reader import PieceReader
from dprep.formats.corpus.records import ReadOptions
from dprep.formats.corpus.sniff import doubts, sniff
from dprep.formats.corpus.source import Piece
from dprep.formats.errors import reword
from dprep.formats.storage.inputs import identify
from tests.corpus_support import arrow, delimited, parquet, read, texts_of
from tests.support import jsonl, prose, write

TEXTS = ["plain", 'a "quoted", word', "two\nlines", "tab\there", "日本語 🙂 [{\\", *prose(20)]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]


TEXT_FORMATS = {
    "jsonl": jsonl(TEXTS).decode(),
    "minified array": json.dumps(ROWS),
    "pretty array": json.dumps(ROWS, indent=2, ensure_ascii=False) + "\n",
    "array of strings": json.dumps(TEXTS, indent=1),
    "pretty objects": "\n".join(json.dumps(row, indent=2) for row in ROWS) + "\n",
    "csv": delimited(ROWS),
    "semicolons": delimited(ROWS, ";"),
    "tsv": delimited(ROWS, "\t"),
}
TABLE = pa.Table.from_pylist(ROWS)
FORMATS = {name: text.encode() for name, text in TEXT_FORMATS.items()} | {
    "parquet": parquet(TABLE, row_group_size=6),
    "arrow file": arrow(TABLE),
    "arrow stream": arrow(TABLE, pa.ipc.new_stream),
    "legacy arrow stream": arrow(TABLE, pa.ipc.new_stream, use_legacy_format=True),
}
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16, crlf, gzip": lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-16")),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "blank lines around": lambda text: f"\n\n{text}\n \n".encode(),
}


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zstd.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("name", FORMATS)
def test_content_decides_the_format_and_the_compression(tmp_path, name, pack):
    for file in ("data", "data.txt", "data.jsonl.gz", "data.csv", "data.parquet"):
        assert texts_of(write(tmp_path / file, pack(FORMATS[name]))) == TEXTS


def doubts_of(*paths, **options):
    options = ReadOptions(**options)
    return doubts([sniff(identify(str(path)), options) for path in paths], options)


@pytest.mark.parametrize(
    ("name", "found", "quiet"),
    [
        ("jsonl", "jsonl", "|.dat|.jsonl|.ndjson|.json"),
        ("pretty array", "json", "|.dat|.json"),
        ("csv", "csv", ".csv"),
        ("semicolons", "csv", ".csv"),
        ("tsv", "tsv", ".tsv"),
        ("unquoted", "tsv-raw", ".tsv"),
        ("parquet", "parquet", "|.dat|.parquet"),
        ("arrow stream", "arrow", "|.dat|.arrow|.feather"),
        ("prose", "plain text", "|.dat|.txt|.md"),
    ],
)
def test_no_format_is_guessed_against_the_extension_in_silence(tmp_path, name, found, quiet):
    contents = FORMATS | {"unquoted": b'id\ttext\n1\t"a" b\n', "prose": b"One of us.\nTwo.\n"}
    said = f"read as {found}, which may not be meant"
    extensions = "|.dat|.txt|.md|.jsonl|.ndjson|.json|.csv|.tsv|.parquet|.arrow|.feather"
    for extension in extensions.split("|"):
        plain = write(tmp_path / f"a{extension}", contents[name])
        packed = write(tmp_path / f"A{extension.upper()}.gz", gzip.compress(contents[name]))
        expected = {} if extension in quiet.split("|") else {said: [str(plain), str(packed)]}
        assert doubts_of(plain, packed) == expected, extension
        assert not doubts_of(plain, input_format=found.split()[-1])


def test_plain_text_is_doubted_among_other_formats(tmp_path):
    text, empty = write(tmp_path / "a.txt", "One.\n"), write(tmp_path / "b.csv", "")
    [paths] = doubts_of(text, empty, write(tmp_path / "c.jsonl", jsonl("a"))).values()
    assert paths == [str(text)]


@pytest.mark.parametrize("name", ["p.txt", "p"])
def test_prose_with_commas_is_no_table_or_is_doubted(tmp_path, name):
    lines = ["We support images, text, and audio.", "One, two, and three.", "Red, green, blue."]
    path = write(tmp_path / name, "\n".join(lines))
    assert texts_of(path) == lines
    assert not doubts_of(path)
    [doubt] = doubts_of(write(path, "images, text, audio\nred, green, blue\n"))
    assert "read as csv" in doubt


@pytest.mark.parametrize("delimiter", ",;|")
@pytest.mark.parametrize(
    "content",
    [
        'id,text\n1,"starts\n2,5 feet 3"\n3,last\n',
        'id,text\ndoc-1,"starts\n\ndoc-2,middle\ndoc-3, ends"\ndoc-4,last\n',
        'text,score,n\n"starts,,1\nends",0.5,2\nlast,1,3\n',
        'name,text\nann,"starts\nbob,ends"\ncy,last\n',
        'id, text\n1, "starts\n2, ends"\n3, last\n',
    ],
)
def test_a_stray_quote_does_not_join_rows_of_csv(tmp_path, content, delimiter):
    path = write(tmp_path / "a.csv", content.replace(",", delimiter))
    [(_, text)], [(line, reason)] = read(path)
    assert (text, line) == ("last", 2)
    assert "lines that could each be a row" in reason
    assert texts_of(path, input_format="csv")[0].startswith("starts")


@pytest.mark.parametrize("other", [7, "doc-7", "ann"])
@pytest.mark.parametrize(
    "text",
    ["Hello\nworld, again", "Dear Sir,\nbye", "On May 2, 1990\nit rained", "a\n\nb, c\nd, e"],
)
def test_honest_lines_with_a_comma_each_are_one_cell(tmp_path, text, other):
    for row in {"id": other, "text": text}, {"text": text, "id": other}:
        assert texts_of(write(tmp_path / "a.csv", delimited([row]))) == [text]


@pytest.mark.parametrize("legacy", [False, True])
def test_an_arrow_stream_may_end_between_messages_and_nowhere_else(tmp_path, legacy):
    def stream(rows):
        table = pa.table({"text": list("abc")})[:rows]
        return arrow(table, pa.ipc.new_stream, rows=2, use_legacy_format=legacy)

    whole, marker = stream(3), 4 if legacy else 8
    ends = {len(stream(rows)) - marker: list("abc")[:rows] for rows in (2, 3)}
    for size in range(len(stream(0)) - marker + 1, len(whole)):
        path = write(tmp_path / "a", whole[:size])
        if size in ends:
            assert texts_of(path) == ends[size]
            [doubt] = doubts_of(path)
            assert "without an end marker" in doubt
        else:
            [(_, reason)] = read(path)[1]
            assert "truncated or corrupt" in reason
    assert not doubts_of(write(tmp_path / "a", whole))


@pytest.mark.parametrize("save", [parquet, arrow])
def test_a_map_is_an_object(tmp_path, save):
    kind = pa.map_(pa.string(), pa.string())
    maps = pa.array([[("lang", "en"), ("text", "a")], [("lang", "fr")]], kind)
    columns = {
        "m": maps,
        "turns": pa.ListArray.from_arrays([0, 1, 2], maps),
        "numbered": pa.array([[(1, "a")], [(2, "b")]], pa.map_(pa.int32(), pa.string())),
    }
    path = write(tmp_path / "a", save(pa.table(columns)))
    for key in "m.text", "turns.0.text", "numbered.1":
        good, [(line, reason)] = read(path, text_key=key)
        assert (good, line) == ([(1, "a")], 2)
        assert f"there is no key '{key}'" in reason
    assert json.loads(texts_of(path, record_keys=("turns",))[1]) == {"turns": [{"lang": "fr"}]}


def test_an_archive_may_unpack_far_if_it_packs_as_data_does(tmp_path, monkeypatch):
    monkeypatch.setattr("dprep.formats.corpus.columnar.ALWAYS_UNPACKED", 100)
    assert texts_of(write(tmp_path / "a.gz", gzip.compress(FORMATS["parquet"]))) == TEXTS


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", [*TEXT_FORMATS, "text"])
def test_the_way_a_file_was_saved_changes_nothing(tmp_path, name, saved_as):
    texts = prose(20) if name == "text" else TEXTS
    content = TEXT_FORMATS.get(name) or "\n".join(texts) + "\n"
    assert texts_of(write(tmp_path / "data", SAVED_AS[saved_as](content))) == texts


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("forced", [None, "text"])
@pytest.mark.parametrize("content", [*TEXT_FORMATS.values(), "Hi\n"], ids=[*TEXT_FORMATS, "text"])
def test_utf16_without_a_mark_is_refused(tmp_path, content, forced, encoding):
    good, [(_, reason)] = read(write(tmp_path / "a", content.encode(encoding)), input_format=forced)
    assert not good
    assert "UTF-16 without a byte order mark" in reason


@given(st.lists(st.text(), min_size=1), st.sampled_from([None, 0, 2]), st.integers(1, 50))
def test_an_array_does_not_depend_on_block_edges(tmp_path, texts, indent, block_size):
    rows = [{"meta": [{"x": text}], "text": text} for text in texts]
    path = write(tmp_path / "a.json", json.dumps(rows, indent=indent, ensure_ascii=False))
    step, first = (1, 1) if indent is None else (8, 2)
    expected = [(first + step * number, text) for number, text in enumerate(texts)]
    assert read(path, block_size) == (expected, [])


def test_rows_may_end_in_cr_while_cells_break_with_lf(tmp_path):
    path = write(tmp_path / "a.csv", 'id,text\r1,"a\nb\nc\nd"\r2,"e\nf\ng"\r')
    assert texts_of(path) == ["a\nb\nc\nd", "e\nf\ng"]


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r")), min_size=1))
def test_any_text_survives_csv(tmp_path, texts):
    path = write(tmp_path / "a.csv", delimited([{"id": 1, "text": text} for text in texts]))
    assert texts_of(path, input_format="csv") == texts


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a", '\n{"text": "a"}\n\n\n{"text": "b"}', [(2, "a"), (5, "b")]),
        ("a", 'id,text\n1,"a\nb"\n\n2,c\n', [(2, "a\nb"), (5, "c")]),
        ("a", "one\n\n  \ntwo\n", [(1, "one"), (4, "two")]),
        ("a", '{"text": "a", "score": NaN}\n\ufeff{"text": "b"}\n', [(1, "a"), (2, "b")]),
        ("a.csv", "Export of May\n\nId; Text \n1;a\n", [(4, "a")]),
        ("a.csv", "sep=;\nid;text\n1;a\n", [(3, "a")]),
        ("a.csv", 'id,text\n1,"a\r\nb"\n', [(2, "a\r\nb")]),
        ("a.tsv", 'id\ttext\n1\t"Hi" he said\n2\t"b\n', [(2, '"Hi" he said'), (3, '"b')]),
        # One word over one column: only the extension can tell a header from prose.
        ("a.csv", "text\nhello\n", [(2, "hello")]),
        ("a.txt", "text\nhello\n", [(1, "text"), (2, "hello")]),
        ("a.txt", "[1] A note\n{braces}\n", [(1, "[1] A note"), (2, "{braces}")]),
        ("a.txt", '["Help"] is a song\n', [(1, '["Help"] is a song')]),
        ("a.txt", "Hello, world\nBye, now\n", [(1, "Hello, world"), (2, "Bye, now")]),
        ("a.jsonl", "Only prose.\nHere.\n", [(1, "Only prose."), (2, "Here.")]),
        ("a.txt", "Hi\nA, text, b\nC, d, e\n", [(1, "Hi"), (2, "A, text, b"), (3, "C, d, e")]),
        ("a.txt", "\tone\n\ttwo\n", [(1, "\tone"), (2, "\ttwo")]),
        ("a.csv", "text\nsome|text\nb|c\n", [(2, "some|text"), (3, "b|c")]),
        ("a.csv", ",text\n0,a\n", [(2, "a")]),
        ("a.csv", 'id,text\r1,"a\nb"\r2,c\r', [(2, "a\nb"), (4, "c")]),
        ("a.txt", "PAR1 is a protein\n", [(1, "PAR1 is a protein")]),
        ("a.txt", "GIF89a is a format\n", [(1, "GIF89a is a format")]),
        ("a.txt", "a" * 256 + "gustar y", [(1, "a" * 256 + "gustar y")]),
        # The header says whether a space after the separator belongs to the text.
        ("a", 'id, text\n1, a\n2, "b, c"\n3, " d"\n', [(2, "a"), (3, "b, c"), (4, " d")]),
        ("a.csv", '"id"; "text"\n1; a\n', [(2, "a")]),
        ("a.csv", "id,text\n1, a\n", [(2, " a")]),
        ("a.txt", "sep=;\nid;text\n1;a, b\n", [(3, "a, b")]),
        ("a.csv", "sep=;\ntext\na, b\n", [(3, "a, b")]),
        ("a.csv", "Notes, May, 2024\nid,text\n1,a\n", [(3, "a")]),
        ("a.csv", "Details,,Values\nid,text,n\n1,a,2\n", [(3, "a")]),
        ("a.csv", 'Export of May\n""\ntext\n"a, b"\n', [(4, "a, b")]),
        ("a.csv", "text,\na,\n", [(2, "a")]),
        ("a.csv", 'id;text\n1;"a\nid\ttext\nb"\n', [(2, "a\nid\ttext\nb")]),
        ("a.csv", ",text\n0,a\n,text\n0,text\n", [(2, "a"), (4, "text")]),
        ("a.csv", '\ufeff"id","text"\n1,a\n' * 2, [(2, "a"), (4, "a")]),
        ("a.csv", "\ufeffid,text\n1,a\n" * 2 + "\ufeff\n", [(2, "a"), (4, "a")]),
        # What starts a text is part of it, in the first column as in any other.
        ("a.csv", "text,id\n\ufeffa,1\n", [(2, "\ufeffa")]),
        ("a.csv", 'text, id\n  a, 1\n "b, c", 2\n" d", 3\n', [(2, "  a"), (3, "b, c"), (4, " d")]),
        ("a.csv", "Reviews, May\nid;text\n1;a, b\n2;c, d\n", [(3, "a, b"), (4, "c, d")]),
        ("a.json", "[]", []),
        ("a.jsonl", "", []),
    ],
)
def test_documents_and_their_lines(tmp_path, name, content, expected):
    assert read(write(tmp_path / name, content)) == (expected, [])


@pytest.mark.parametrize("delimiter", ",\t")
def test_a_first_row_longer_than_what_is_sniffed(tmp_path, delimiter):
    for texts in (["long\n" * 9000, "b"], ["a", "x" * 40_000 + "\nend"]):
        content = delimited([{"id": 1, "text": text} for text in texts], delimiter)
        assert texts_of(write(tmp_path / "a.dat", content)) == texts


@pytest.mark.parametrize("content", ['{"a": 1}\n{"a": 2}\n', "a\tb\n1\t2\n"])
def test_whole_files_are_text_whatever_they_start_with(tmp_path, content):
    assert texts_of(write(tmp_path / "a.py", content), text_unit="file") == [content]


def test_an_array_on_each_line_is_a_record(tmp_path):
    path = write(tmp_path / "a.jsonl", '["id1", "hello"]\n["id2", "world"]\n')
    assert texts_of(path, text_key="1") == ["hello", "world"]
    assert [line for line, _ in read(path)[1]] == [1, 2]


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.parquet", "<html>\n403 Forbidden\n</html>", "named as parquet"),
        ("a.jsonl.gz", "Entry not found", "named as jsonl"),
        ("a.json", '// notes\n[\n {\n  "text": "a"\n }\n]', "named as json"),
        ("a.csv", "id,body,kind\n1,a,image\n2,b,text\n3,c,video\n", "no column 'text'"),
        ("a.csv", "Export of May\nid,body\n1,a\n", "no column 'text'"),
        ("a.csv", "who?,,why?\na+,b,c\n", "no column 'text'"),
        ("a.csv", "id, body\n1, a\n", "The columns are: 'id', 'body'"),
        ("a.txt", b"SQLite format 3\0", "an SQLite database"),
        ("a.tsv", 'id\ttext\n1\t"starts\n2\t5 feet 3"\n3\tlast\n', "could each be a row"),
        ("a.json", '[\n{"text": "a},\n{"text": "b"},\n{"text": "c}\n]', "never closed"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, name, content, reason):
    good, [(_, found)] = read(write(tmp_path / name, content))
    assert not good
    assert reason in found


@pytest.mark.parametrize(
    ("name", "content", "cure"),
    [
        ("a.json", '{"id": {"0": 1}, "text": {"0": "a"}}', "to_json(orient='records')"),
        ("a.json", '{"version": 1, "data": [{"text": "a"}]}', "the items of 'data'"),
        ("a.jsonl", "{'text': 'a'}\n", "json.dumps"),
        ("a.csv", "text\na, b\n", "--input-format tsv"),
    ],
)
def test_an_export_in_another_shape_is_told_its_cure(tmp_path, dprep, name, content, cure):
    path = write(tmp_path / name, content)
    assert cure in dprep("tokenize", path, "-o", tmp_path / "out", "--tokenizer", "bytes").err


@pytest.mark.parametrize(
    ("name", "content", "start"),
    [
        ("a.csv", 'id,text\n1,"starts\n2,5 feet 3"\n', "If they are separate rows, quote"),
        ("a.tsv", 'id\ttext\n1\t"starts\n2\t5 feet 3"\n', "If they are separate rows, quote"),
        ("a.jsonl", jsonl(["x" * 999]), "Split it."),
        ("a.zip", b"PK\x03\x04", "Unpack or convert the file"),
    ],
    ids=range(4),
)
def test_a_cure_stands_without_its_flag(tmp_path, name, content, start):
    options = ReadOptions(max_record_size=100)
    source = sniff(identify(str(write(tmp_path / name, content))), options)
    chunks = PieceReader(Piece(source, 0, 0, source.file.size), options)
    [reject] = [reject for chunk in chunks for reject in chunk.parse().rejects]
    assert start in reword(reject.cure, {"--input-format": None, "--max-record-size": None})


@pytest.mark.parametrize("place", [b"\xff\xff\xff\xff", b"\x28\xb5\x2f\xfd"])
def test_a_damaged_length_in_arrow_is_not_allocated(tmp_path, place):
    """Any field of the batch's header, or the size that leads a compressed buffer."""
    content = arrow(TABLE[:3], pa.ipc.new_stream, compression="zstd")
    first = content.index(place, 8) - 8
    for at in range(first, first + 200, 8):
        damaged = content[:at] + (1 << 50).to_bytes(8, "little") + content[at + 8 :]
        good, bad = read(write(tmp_path / "a", damaged))
        assert bad or len(good) == 3


def test_a_damaged_length_is_named_in_arrows_old_framing_too(tmp_path):
    content = arrow(TABLE[:3], pa.ipc.new_stream, compression="zstd", use_legacy_format=True)
    at = content.index(b"\x28\xb5\x2f\xfd")
    damaged = content[: at - 8] + (1 << 50).to_bytes(8, "little") + content[at:]
    _, [(_, reason)] = read(write(tmp_path / "a", damaged))
    assert "would unpack" in reason


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_repetitive_parquet_is_refused_only_for_a_page(tmp_path, monkeypatch, version):
    monkeypatch.setattr("dprep.formats.corpus.expansion.ALWAYS_ALLOWED", limit := 200_000)
    monkeypatch.setattr("dprep.formats.corpus.expansion.MAX_RATIO", 3)
    texts = [f"{'Be helpful. ' * 300}{number % 2}" for number in range(600)]
    options = {"compression": "zstd", "use_dictionary": False, "data_page_version": version}
    options |= {"data_page_size": limit // 2, "write_page_checksum": True}

    def saved(rows):
        content = parquet(pa.table({"text": texts}), write_batch_size=rows, **options)
        return write(tmp_path / "a", content)

    assert texts_of(saved(10), max_record_size=limit) == texts
    good, [(_, reason)] = read(saved(600), max_record_size=limit)
    assert not good
    assert "would unpack" in reason


def test_parquet_page_checksums_are_checked(tmp_path):
    content = parquet(pa.table({"text": ["hello"]}), compression=None, write_page_checksum=True)
    _, [(_, reason)] = read(write(tmp_path / "a", content.replace(b"hello", b"XXXXX")))
    assert "checksum" in reason


def test_a_named_format_overrides_the_content(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"text": "a"}\r\n\r\n{"text": "b"}\r\n')
    assert texts_of(path, input_format="text") == ['{"text": "a"}', '{"text": "b"}']
    whole = texts_of(path, input_format="text", text_unit="file")
    assert whole == ['{"text": "a"}\n\n{"text": "b"}\n']


NESTED = [{"meta": {"body": "a", "n": 1}, "turns": [{"say": "b"}], "flat.key": "c", 'q"': "d"}]


@pytest.mark.parametrize(
    ("key", "text"), [("meta.body", "a"), ("turns.0.say", "b"), ("flat.key", "c"), ('q"', "d")]
)
@pytest.mark.parametrize(
    "content",
    [
        json.dumps(NESTED[0]),
        json.dumps(NESTED),
        parquet(pa.Table.from_pylist(NESTED)),
        arrow(pa.Table.from_pylist(NESTED)),
    ],
    ids=["jsonl", "json", "parquet", "arrow"],
)
def test_dotted_keys(tmp_path, content, key, text):
    assert texts_of(write(tmp_path / "a", content), text_key=key) == [text]


@pytest.mark.parametrize(
    "kind",
    [
        *(pa.large_string(), pa.binary(), pa.string_view(), pa.binary_view()),
        pa.dictionary(pa.int8(), pa.string()),
    ],
)
@pytest.mark.parametrize("save", [parquet, arrow])
def test_every_arrow_type_of_text(tmp_path, kind, save):
    table = pa.table({"text": pa.array(TEXTS, kind)})
    assert texts_of(write(tmp_path / "a", save(table))) == TEXTS


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (b'{"text": "cut', "invalid JSON at column 10"),
        (b'{"text": "a"} {"text": "b"}', "Extra data"),
        (b'{"Text": "a", "id": 1}', "The keys are: 'Text', 'id' (did you mean 'Text'?)"),
        (b'{"text": null}', "expected a string at 'text', found null"),
        (b'{"text": 7}', "found the value '7'"),
        (b'{"text": ["a"]}', "found a list"),
        (b"[1]", "expected an object"),
        (b'{"text": "caf\xe9"}', "expected UTF-8, found the byte 0xe9"),
        (b'{"text": "\\ud83d"}', "half of a character"),
        (b'{"a": ' + b"[" * 100_000, "nested too deeply"),
    ],
    ids=range(10),
)
@pytest.mark.parametrize("position", [0, 1])
def test_a_bad_json_line_costs_only_itself(tmp_path, record, reason, position):
    lines = [b'{"text": "x"}'] * 3
    lines[position] = record
    good, [(line, found)] = read(write(tmp_path / "a.jsonl", b"\n".join(lines)))
    assert (len(good), line) == (2, position + 1)
    assert reason in found


@pytest.mark.parametrize(
    ("content", "documents", "line", "reason"),
    [
        (b"id,text\n1,a\n2,b,c\n3,d\n", 2, 3, "expected 2 fields, as in the header, found 3"),
        (b"id,text\n1,a\n2,caf\xe9\n3,d\n", 2, 3, "0xe9"),
        (b'id,text\n1,a\n2,"b"c\n3,d\n', 2, 3, "quoting is broken"),
        (b'id,text\n1,a\n3,d\n2,"never closed\n4,e\n', 2, 4, "quoting is broken"),
        (b"id,body\n1,a\n", 0, 1, "The columns are: 'id', 'body'"),
        (b"text,text\na,b\n", 0, 1, "columns 1 and 2"),
        (b"fine\ncaf\xe9\nfine\n", 2, 2, "0xe9"),
        (b'[\n{"text": "a"},\n{"text": nope},\n{"text": "b"}]', 2, 3, "in record 2, invalid JSON"),
        (b'[\n{"text": "a"},\n{"text": "b', 1, 3, "truncated"),
        (b'[\n{"text": "a"},\n', 1, 3, "truncated"),
        (parquet(pa.table({"text": ["a", None, "b"]})), 2, 2, "found null"),
        (parquet(pa.table({"body": ["a"]})), 0, 1, "The columns are: 'body'"),
        (FORMATS["parquet"][:-9], 0, 1, "truncated or corrupt"),
        (FORMATS["arrow file"][:-9], 0, 1, "truncated or corrupt"),
        (FORMATS["arrow stream"][:-4], len(TEXTS), len(TEXTS) + 1, "truncated or corrupt"),
        (FORMATS["arrow stream"] * 2, len(TEXTS), len(TEXTS) + 1, "more data follows"),
        (gzip.compress(jsonl("abc"))[:-4], 3, 4, "gzip data is truncated"),
        (pickle.dumps(TEXTS), 0, 1, "a pickle"),
        (b"PK\x03\x04 and so on", 0, 1, "zip"),
        (bytes(range(1, 256)) * 4, 0, 1, "binary"),
        (b"version https://git-lfs.github.com/spec/v1\n", 0, 1, "Git LFS pointer"),
    ],
    ids=range(21),
)
def test_damage_is_named_with_its_line(tmp_path, content, documents, line, reason):
    good, [(found_line, found)] = read(write(tmp_path / "a", content))
    assert (len(good), found_line) == (documents, line)
    assert reason in found


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (jsonl(["a", "x" * 999, "b"]), 2),
        ("a\n" + "x" * 999 + "\nb", 2),
        (json.dumps([{"text": text} for text in ("a", "x" * 999, "b")], indent=0), 5),
        (json.dumps([{"text": text} for text in ("a", "x" * 120, "b")]), 2),
        (parquet(pa.table({"text": ["a", "x" * 999, "b"]})), 2),
    ],
    ids=range(5),
)
def test_a_record_over_the_limit_costs_only_itself(tmp_path, content, line):
    good, [(found_line, reason)] = read(write(tmp_path / "a", content), max_record_size=100)
    assert ([text for _, text in good], found_line) == (["a", "b"], line)
    assert "limit of 100 B" in reason


@pytest.mark.parametrize("start", [b'{"text": "', b'[{"text": "', b'id,text\n1,a\n2,"', b"prose "])
def test_a_huge_record_is_never_held(tmp_path, start):
    read(write(tmp_path / "warm", start))
    path = write(tmp_path / "a.csv", zstd.compress(start + b"x" * (100 << 20)))
    tracemalloc.start()
    _, bad = read(path, 1 << 16, max_record_size=1 << 20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "larger than the limit" in bad[0][1]
    assert peak < 10 << 20

"""Every spelling of a click log gives the same rows, and a bad row is named."""

import bz2
import gzip
import io
import lzma
import random
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dprep.formats.criteo import text
from dprep.formats.criteo.columns import IGNORED
from dprep.formats.criteo.reader import read_piece
from dprep.formats.criteo.rows import ClickRows, parse_field
from dprep.formats.criteo.scanner import scan_lines
from dprep.formats.criteo.sniff import sniff
from dprep.formats.errors import InputError
from dprep.formats.storage.inputs import identify
from tests.criteo_support import HEADER, click_rows, text_of
from tests.support import write

ROWS = click_rows(120)
TSV = text_of(ROWS)
HUB_NAMES = [
    "label",
    *(f"integer_feature_{n}" for n in range(1, 14)),
    *(f"categorical_feature_{n}" for n in range(1, 27)),
]


def values_of(rows):
    return [[int(f or "0", 10 if n < 14 else 16) for n, f in enumerate(row)] for row in rows]


def listed(rows):
    return np.hstack([rows.numbers, rows.ids.T]).tolist()


def read(path):
    table, values, rejects, lines = sniff(identify(str(path))), [], [], 0
    for chunk, _ in read_piece(table, table.whole(0)):
        rows = chunk.parse()
        values += listed(rows)
        rejects += [(lines + reject.line, reject.reason) for reject in rows.rejects]
        lines += rows.span
    return values, rejects


def parquet(rows, number=pa.int32(), hashes=pa.string(), **replaced):  # noqa: B008
    columns = {
        name: pa.array([f or None for f in fields], pa.string()).cast(number if n < 14 else hashes)
        for n, (name, fields) in enumerate(zip(HUB_NAMES, zip(*rows, strict=True), strict=True))
    }
    pq.write_table(pa.table(columns | replaced), file := io.BytesIO(), row_group_size=50)
    return file.getvalue()


def respelt(change):
    return [[change(n, field) for n, field in enumerate(row)] for row in ROWS]


def stripped(rows):
    return "\n".join("\t".join(row).rstrip("\t") for row in rows)


def with_header(names, rows=ROWS, delimiter=","):
    return text_of([names, *rows], delimiter)


def indexed(first):
    return [[str(n), *row] for n, row in enumerate(ROWS, first)]


def renamed(content, names):
    pq.write_table(pq.read_table(io.BytesIO(content)).rename_columns(names), file := io.BytesIO())
    return file.getvalue()


NUMBERS = list(map(str, range(40)))
SPELLINGS = {
    "plain": TSV,
    "no last newline": TSV[:-1],
    "crlf": text_of(ROWS, end="\r\n"),
    "cr": text_of(ROWS, end="\r"),
    "bom": "\ufeff" + TSV,
    "utf-16": with_header(HEADER, delimiter="\t").encode("utf-16"),
    "blank lines": "\n" + text_of(ROWS, end="\n \n") + "\t" * 39 + "\n",
    "stripped tabs": stripped(ROWS),
    "a delimiter too many": text_of([HEADER, *ROWS], ",", ",\n"),
    "commas": text_of(ROWS, ","),
    "semicolons": with_header(HEADER, delimiter=";"),
    "spaces after commas": with_header(HEADER, delimiter=", "),
    "header in capitals": with_header([name.upper() for name in HEADER]),
    "torchrec's names": with_header(
        ["label", *(f"int_{n}" for n in range(13)), *(f"cat_{n}" for n in range(26))]
    ),
    "title": "Clicks of Monday\n\n" + with_header(HEADER),
    "joined files": with_header(HEADER, ROWS[:50]) + "\ufeff" + with_header(HEADER, ROWS[50:]),
    "id column": with_header(["Id", *HEADER], [[f"{10**7 + n}", *r] for n, r in enumerate(ROWS)]),
    "pandas index": with_header(["", *HEADER], [[f"r{n}", *row] for n, row in enumerate(ROWS)]),
    "pandas' numbers": with_header(NUMBERS),
    "pandas' numbers, appended to": with_header(NUMBERS, ROWS[:50])
    + with_header(NUMBERS, ROWS[50:]),
    "pandas' numbers and index": with_header(["", *NUMBERS], indexed(7)),
    "pandas' index alone": text_of(indexed(0), ","),
    "pandas' numbers in parquet": renamed(parquet(ROWS), NUMBERS),
    "pandas' numbers and index in parquet": renamed(
        parquet(ROWS, index=pa.array(range(120))), [*NUMBERS, "__index_level_0__"]
    ),
    "numbers from 1": with_header([*NUMBERS[1:], "40"]),
    "numbers and a delimiter too many": text_of([NUMBERS, *ROWS], ",", ",\n"),
    "R's names, with none for its index": with_header([f"V{n + 1}" for n in range(40)], indexed(1)),
    "pandas' <NA>": text_of(respelt(lambda n, f: f or "<NA>")),
    "Spark's names": with_header([f"_c{n}" for n in range(40)]),
    "R's names": with_header(['""', *(f'"V{n + 1}"' for n in range(40))], indexed(1)),
    "Excel's hint": "sep=;\r\n" + text_of(ROWS, ";", "\r\n"),
    "true and false": text_of(respelt(lambda n, f: f if n else str(f == "1"))),
    "another column": with_header([*HEADER, "Remarks"], [[*r, '"a, b"'] for r in ROWS]),
    "reversed columns": with_header(HEADER[::-1], [row[::-1] for row in ROWS]),
    "quoted": with_header([f'"{name}"' for name in HEADER], respelt(lambda n, f: f'"{f}"')),
    "floats": text_of(respelt(lambda n, f: f"{f}.0" if f and n < 14 else f)),
    "exponents": text_of(respelt(lambda n, f: f"{int(f):.9e}" if f and n < 14 else f)),
    "nan": text_of(respelt(lambda n, f: f or "NaN")),
    "capital ids": TSV.upper(),
    "ids with 0x": text_of(respelt(lambda n, f: hex(int(f, 16)) if f and n >= 14 else f)),
    "gzip": gzip.compress(TSV[:999].encode()) + gzip.compress(TSV[999:].encode()),
    "bzip2": bz2.compress(TSV.encode()),
    "xz": lzma.compress(TSV.encode()),
    "parquet": parquet(ROWS),
    "parquet of floats": parquet(ROWS, pa.float64(), pa.large_string()),
    "parquet of strings": parquet(ROWS, pa.string(), pa.dictionary(pa.int32(), pa.string())),
    "parquet in gzip": gzip.compress(parquet(ROWS, pa.int64(), pa.binary())),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_rows_whatever_the_name(tmp_path, spelling):
    path = write(tmp_path / "test.parquet.gz", SPELLINGS[spelling])
    assert read(path) == (values_of(ROWS), [])


@pytest.mark.parametrize(
    "spell",
    [text_of, stripped, partial(with_header, HEADER[1:]), partial(with_header, NUMBERS[1:])],
)
def test_rows_without_a_label_are_known_by_their_content(tmp_path, spell):
    rows = [["1", *row[2:]] for row in ROWS]  # the first integer looks like a label
    values, _ = read(write(tmp_path / "train.txt", spell(rows)))
    assert values == values_of([["-1", *row] for row in rows])


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_blocks_that_any_thread_reads_give_the_same_rows(tmp_path, monkeypatch, end):
    rows = [["\ufeffA title"], HEADER, *ROWS[:90], ["2", *ROWS[0][1:]], *ROWS[90:]]
    path = write(tmp_path / "day", text_of(rows, ",", end).encode()[: -len(end)])
    monkeypatch.setattr(text, "BLOCK_BYTES", 4000)
    table = sniff(identify(str(path)))
    assert len(list(read_piece(table, table.whole(0)))) > 5
    values, [(line, _)] = read(path)
    assert (values, line) == (values_of(ROWS), 93)


def test_an_id_that_a_spreadsheet_took_for_a_number_is_told_so(tmp_path, dprep):
    path = write(tmp_path / "day", text_of(respelt(lambda n, f: "1.23E+45" if n == 20 else f)))
    assert "read the ids as text" in dprep("criteo", "convert", path, "-o", tmp_path / "out").err


def test_a_row_group_that_would_unpack_far_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("dprep.formats.corpus.expansion.MAX_RATIO", 2)
    monkeypatch.setattr("dprep.formats.corpus.expansion.ALWAYS_ALLOWED", 1000)
    content = parquet(ROWS, notes=pa.array(["x" * 9999] * len(ROWS)))
    values, [(_, reason)] = read(write(tmp_path / "day", content))
    assert not values
    assert "would unpack" in reason


def test_a_constant_column_in_small_pages_is_not_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("dprep.formats.corpus.expansion.MAX_RATIO", 2)
    monkeypatch.setattr("dprep.formats.corpus.expansion.ALWAYS_ALLOWED", 5000)
    table = pq.read_table(io.BytesIO(parquet(ROWS, notes=pa.array(["x" * 999] * len(ROWS)))))
    pages = {"data_page_size": 2000, "write_batch_size": 1, "write_statistics": False}
    pq.write_table(table, path := tmp_path / "day", use_dictionary=False, **pages)
    assert read(path) == (values_of(ROWS), [])


def test_labelled_rows_that_all_lost_their_last_tab_stay_labelled(tmp_path):
    rows = [[*row[:38], "0badf00d", ""] for row in ROWS]
    assert read(write(tmp_path / "day", stripped(rows))) == (values_of(rows), [])


@pytest.mark.parametrize(
    ("column", "field", "reason"),
    [
        (0, "2", "column 1 (label): expected 0 or 1, found '2'"),
        (0, "", "column 1 (label): expected 0 or 1, found ''"),
        (3, "2.5", "column 4 (I3): expected an integer, found '2.5'"),
        (3, "2.000", "column 4 (I3): expected an integer whose point cannot be a thousands"),
        (3, "-", "column 4 (I3): expected an integer, found '-'"),
        (3, "1_000", "column 4 (I3): expected an integer"),
        (13, "2147483648", "column 14 (I13): expected an integer in the range"),
        (13, "-2147483649", "column 14 (I13): expected an integer in the range"),
        (13, str(2**64 + 1), "column 14 (I13): expected an integer in the range"),
        (14, "123456789", "column 15 (C1): expected an id of up to 8 hexadecimal digits"),
        (39, "1234567g", "column 40 (C26): expected an id"),
        (39, "1.23E+45", "column 40 (C26): expected an id"),
    ],
)
@pytest.mark.parametrize("spell", [text_of, lambda rows: parquet(rows, pa.string())])
def test_a_bad_field_is_named_and_its_neighbours_kept(tmp_path, spell, column, field, reason):
    rows = [list(row) for row in ROWS]
    rows[76][column] = field
    values, [(line, found)] = read(write(tmp_path / "day", spell(rows)))
    assert (line, found[: len(reason)]) == (77, reason)
    assert values == values_of(ROWS[:76] + ROWS[77:])


@pytest.mark.parametrize("value", [2.5, 2.0**31, float("inf")])
def test_a_parquet_number_that_int32_cannot_hold_is_named(tmp_path, value):
    content = parquet(ROWS[:3], integer_feature_2=pa.array([1, value, None]))
    values, [(row, reason)] = read(write(tmp_path / "day", content))
    assert (len(values), row) == (2, 2)
    assert reason.startswith("column 3 (I2): expected an integer")


def with_few_ids(ids):
    """Uncompressed, and with a first id column that is read as a dictionary."""
    table = pq.read_table(io.BytesIO(parquet(ROWS))).set_column(14, HUB_NAMES[14], [ids])
    pq.write_table(table, file := io.BytesIO(), compression=None, use_dictionary=[HUB_NAMES[14]])
    return file.getvalue()


def test_ids_that_parquet_stores_once_are_read_like_any_others(tmp_path):
    ids = [["0badf00d", None, "0X1F", " NaN "][n % 4] for n in range(119)] + ["1234567g"]
    values, [(row, reason)] = read(write(tmp_path / "day", with_few_ids(ids)))
    assert [value[14] for value in values] == ([0xBADF00D, 0, 0x1F, 0] * 30)[:119]
    assert (row, reason[-16:]) == (120, "found '1234567g'")


def test_an_index_past_its_parquet_dictionary_is_damage(tmp_path):
    content = with_few_ids(["0badf00d"] * 40 + ["0badf00e"] * 40 + ["0badf00f"] * 40)
    runs = bytes([2, 80, 0, 80, 1, 80])  # a width of 2 bits, then three runs of 40
    assert content.count(runs + b"\2") == 1
    values, [(_, reason)] = read(
        write(tmp_path / "day", content.replace(runs + b"\2", runs + b"\3"))
    )
    assert not values
    assert "truncated or corrupt" in reason


WHOLE = [[*row[:36], *["0badf00d"] * 4] for row in ROWS]


@pytest.mark.parametrize(
    ("content", "line", "reason"),
    [
        (TSV + text_of([WHOLE[0][:39]]), 121, "column 40: expected 40 fields, found 39"),
        (text_of([*WHOLE, WHOLE[0][:20]]), 121, "column 21: expected 40 fields, found 20"),
        (text_of([WHOLE[0][:5], *WHOLE]), 1, "column 6: expected 40 fields, found 5"),
        (TSV + text_of([[*WHOLE[0], "7"]]), 121, "column 41: expected 40 fields, found 41"),
        (text_of(WHOLE)[:-4], 120, "column 40: the file ends in the middle of the id '0badf'"),
        (text_of(WHOLE)[:-13], 120, "column 40: expected 40 fields, found 39"),
        (TSV + "x" * (9 << 20) + "\n", 121, "the line is longer than 4 MiB"),
    ],
    ids=range(7),
)
def test_a_row_of_the_wrong_length_is_not_taken_for_a_stripped_one(tmp_path, content, line, reason):
    assert read(write(tmp_path / "day", content))[1] == [(line, reason)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no rows"),
        ("some words\nand more\n", "expected Criteo's 40 fields"),
        (b"PK\x03\x04" + bytes(100), "a zip archive"),
        (with_header([*HEADER[:-1], "C25"]), "column 40 repeats C25"),
        (with_header(HEADER[:-1]), "no column for C26"),
        (with_header(["bought", *HEADER[1:]]), "unknown name 'bought'"),
        (text_of([["1", *[""] * 13, *["12345678"] * 25]]), "cannot tell whether the first field"),
        (parquet(ROWS)[:-9], "truncated or corrupt"),
        (parquet(ROWS, categorical_feature_2=pa.array(range(120))), "not hexadecimal strings"),
    ],
    ids=range(9),
)
def test_a_file_that_cannot_be_read_for_certain_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message) as refusal:
        read(write(tmp_path / "day", content))
    assert str(tmp_path / "day") in refusal.value.message


ODD_FIELDS = st.one_of(
    st.text('0123456789abfgAF-+.x" \r\t/:@`\0é', max_size=11),
    st.integers(-(2**33), 2**33).map(str),
    st.sampled_from([2**31 - 1, 2**31, -(2**31), 10**7, 10**8, "-0", "1.0", "1.", "1.05"]).map(str),
)
ODD_ROWS = st.tuples(
    st.dictionaries(st.integers(0, 39), ODD_FIELDS, max_size=2),
    st.sampled_from([40] * 5 + [38, 15]),
)


@pytest.fixture(scope="module")
def stripped_table(tmp_path_factory):
    return sniff(identify(str(write(tmp_path_factory.mktemp("table") / "day", stripped(ROWS)))))


@given(st.lists(ODD_ROWS, min_size=20, max_size=40))
def test_the_scanner_agrees_with_the_plain_parser(stripped_table, changes):
    lines = [
        "\t".join(changed.get(n, field) for n, field in enumerate(row[:length]))
        for row, (changed, length) in zip(ROWS, changes, strict=False)
    ]
    fast = text.parse_lines(stripped_table, "".join(f"{line}\n" for line in lines).encode())
    plain = ClickRows.allocate(len(lines))
    plain.parse_in_python(
        enumerate(line.rstrip("\r") for line in lines),
        lambda line: text.checked_fields(stripped_table, line),
        stripped_table.slots,
    )
    assert (listed(fast), fast.rejects, fast.padded) == (listed(plain), plain.rejects, plain.padded)


WHOLE_ROWS = [[*row[:-1], "0badcafe"] for row in ROWS]


@pytest.mark.parametrize(
    ("rows", "damaged", "found"),
    [
        (ROWS, [*ROWS[5][:2], "", *ROWS[5][2:-1], ""], 41),
        (WHOLE_ROWS, [*WHOLE_ROWS[5][:16], *WHOLE_ROWS[5][17:]], 39),
        ([[*row, ""] for row in ROWS], [*ROWS[5][:2], "", *ROWS[5][2:-1], "", ""], 42),
    ],
    ids=["a stray tab", "a lost id", "a stray tab where all rows end in one"],
)
def test_a_shifted_row_is_never_accepted(tmp_path, rows, damaged, found):
    values, [(line, reason)] = read(
        write(tmp_path / "day", text_of([*rows[:5], damaged, *rows[5:]]))
    )
    assert (values, line) == (values_of(row[:40] for row in rows), 6)
    assert f"expected 40 fields, found {found}" in reason


@pytest.mark.parametrize("first", [0, 1], ids=["labelled", "unlabelled"])
def test_numbered_columns_and_bare_separators_are_no_rows(tmp_path, first):
    rows = [row[first:] for row in ROWS]
    clean = read(write(tmp_path / "clean", text_of(rows)))
    padded = [list(map(str, range(40 - first))), *rows, [""] * (40 - first)]
    assert read(write(tmp_path / "day", "".join(",".join(row) + "\n" for row in padded))) == clean


def test_parquet_that_unpacks_without_bound_is_refused(tmp_path):
    content = gzip.compress(b"PAR1") + gzip.compress(bytes(1 << 20)) * 2000
    with pytest.raises(InputError, match=r"day\.parquet\.gz: .* limit of 500.0 MB"):
        read(write(tmp_path / "day.parquet.gz", content))


@pytest.mark.parametrize("seed", range(20))
def test_the_scanner_agrees_with_the_plain_parser_in_any_layout(seed):
    rng = random.Random(seed)
    slots = [*range(seed % 2, 40), *[IGNORED] * rng.choice([0, 1, 9])]
    if seed % 4 > 1:
        rng.shuffle(slots)
    odd = ["", "-3", '"7"', "260.0", "123456789", "Ab", "fffffffff", "g", "1/", "1:", "@", "`", "é"]

    def line(row):
        fields = [rng.choice(odd) if rng.random() < 0.02 else row[slot] for slot in slots]
        return [] if rng.random() < 0.05 else fields

    lines = list(map(line, click_rows(150, seed)))
    block = text_of(lines, ",", rng.choice(["\n", "\r\n"])).encode()
    rows, scanned = scan_lines(block, ",", tuple(slots), len(slots))
    for number, fields in enumerate(lines):
        found = [*rows.numbers[number], *rows.ids[:, number]]
        pairs = [(f.strip('"'), slot) for f, slot in zip(fields, slots, strict=False) if slot >= 0]
        try:
            same = fields and all([found[slot] == parse_field(f, slot) for f, slot in pairs])  # noqa: C419
        except ValueError:
            same = []
        assert (scanned.unknown[number], same) in ((False, True), (True, []))

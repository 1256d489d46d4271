"""`--where`, `--text-template` and `--map`."""

import csv
import io
import json
import random
import runpy
import sqlite3
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dprep.formats.corpus.keys import value_at
from dprep.formats.corpus.records import Records
from dprep.formats.corpus.where import Where
from dprep.formats.errors import DprepError, UsageError
from dprep.preprocess import inspect_document, tokenize
from tests.support import GPT2, ROOT, jsonl, prose, read_ids, read_texts, write

pytestmark = pytest.mark.slow

FORMATS = "jsonl", "json", "parquet", "arrow", "csv"
NOON = datetime(2024, 2, 1, 12, tzinfo=UTC)


def saved(folder, rows, format, **options):
    """Each record is on line n + 1, or n + 2 below a header or a bracket."""
    path, lines = folder / f"in.{format}", [json.dumps(row) for row in rows]
    if format == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, **{"row_group_size": 7} | options)
    elif format == "arrow":
        with pa.ipc.new_file(path, (table := pa.Table.from_pylist(rows)).schema) as file:
            file.write_table(table, max_chunksize=9)
    elif format == "csv":
        flat = pa.Table.from_pylist(rows).flatten().to_pylist()
        (writer := csv.DictWriter(text := io.StringIO(), flat[0])).writeheader()
        writer.writerows(flat)
        write(path, text.getvalue())
    else:
        write(path, "\n".join(lines) if format == "jsonl" else "[\n" + ",\n".join(lines) + "\n]")
    return path


@pytest.fixture
def run(tmp_path):
    def run(path, **options):
        report = tokenize(path, tmp_path / "out", **{"tokenizer": "bytes", "workers": 1} | options)
        assert report.read == report.documents + report.empty + report.rejected + report.filtered
        return report

    return run


def random_test(rng, depth=0):
    """In the part of the language that SQL shares."""
    if depth < 3 and rng.random() < 0.5:
        parts = [f"({random_test(rng, depth + 1)})" for _ in range(2)]
        return rng.choice([" and ".join(parts), " OR ".join(parts), f"not {parts[0]}"])
    key, values = rng.choice([("score", [0, 1, 2.5, 3, 9]), ("meta.lang", ["'de'", "'en'", "'f'"])])
    listed = ", ".join(map(str, rng.sample(values, 2)))
    sign = rng.choice(["==", "=", "!=", "<>", "<", "<=", ">", ">="])
    return rng.choice(
        [
            *[f"{key} {sign} {rng.choice(values)}", f"{rng.choice(values)} {sign} {key}"] * 2,
            *(f"{key} in ({listed})", f"{key} not in ({listed})", f"score {sign} other"),
            *(f"{key} is null", f"{key} is not null"),
        ]
    )


@pytest.mark.parametrize("format", FORMATS)
def test_it_keeps_what_sqlite_selects(tmp_path, run, format):
    rng, rows = random.Random(format), []
    for n in range(60):  # nearly sorted, so that some row groups can be skipped
        score, lang = (
            rng.choice([n // 15, n // 15, None]),
            rng.choice(["en", "de" if n < 30 else "en", None]),
        )
        rows.append({"text": f"é {n}", "score": score, "other": n % 4, "meta": {"lang": lang}})
    (database := sqlite3.connect(":memory:")).execute("create table meta (n, score, other, lang)")
    values = [(n, r["score"], r["other"], r["meta"]["lang"]) for n, r in enumerate(rows)]
    database.executemany("insert into meta values (?, ?, ?, ?)", values)
    path = saved(tmp_path, rows, format)
    for where in (random_test(rng) for _ in range(15)):
        kept = [n for (n,) in database.execute(f"select n from meta where {where}")]
        report = run(path, where=where, overwrite=True, shard_size=rng.choice([2000, "1MB"]))
        assert read_texts(tmp_path / "out") == [f"é {n}" for n in kept], where
        assert (report.filtered, report.rejected) == (60 - len(kept), 0)
        for document in range(len(kept))[-1:]:
            line = kept[document] + 1 + (format in ("json", "csv"))
            assert inspect_document(tmp_path / "out", document).line == line
        assert Where(text := Where(where).text).text == text
    database.close()


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_a_fast_engine_gives_the_same_as_a_filtered_file(tmp_path, format):
    rows = [{"text": text, "n": n} for n, text in enumerate(prose(300))]
    where = "n < 100 or n in [150, 152] or n > 250"
    write(
        tmp_path / "kept",
        jsonl(r["text"] for r in rows if not 100 <= r["n"] <= 250 or r["n"] in (150, 152)),
    )
    tokenize(tmp_path / "kept", tmp_path / "a", tokenizer=GPT2)
    tokenize(saved(tmp_path, rows, format), tmp_path / "b", tokenizer=GPT2, where=where)
    assert read_ids(tmp_path / "a") == read_ids(tmp_path / "b")


@pytest.mark.parametrize(
    ("where", "record", "outcome"),
    [
        ("1 < a <= 2", {"a": 2}, True),
        ("a >= 3", {"a": " 10 "}, True),
        ("a != 3", {"a": float("nan")}, False),
        ("not a", {}, False),
        ("not spam", {"spam": "False"}, True),
        ("a == 1", {"a": True}, True),
        ("a in []", {"a": 1}, False),
        ("a not in []", {"a": 1}, True),
        ("a == 9007199254740993", {"a": 9007199254740992}, False),
        ("'x' in tags and \"it's\" in a", {"tags": ["x"], "a": "so it's"}, True),
        ("a.1.b == 'é\\n'", {"a": [0, {"b": "é\n"}]}, True),
        ("a.b == 1 and `in` > 0 and int-score > 0", {"a.b": 1, "in": 1, "int-score": 1}, True),
        ("at >= '2024-02-01 13:00'", {"at": datetime(2024, 2, 1, 12)}, False),
        ("at <= '2024-02-01' and at in ['2024-02-01']", {"at": datetime(2024, 2, 1)}, True),
        ("at == '2024-02-01T14:00+02:00'", {"at": NOON}, True),
        ("day >= '2024-02-01 00:00:00'", {"day": date(2024, 2, 1)}, True),
        ("day >= '2024-02' and a < 1", {"day": date(2024, 2, 1), "a": Decimal("0.5")}, True),
        ("day >= '03/01/2024'", {"day": date(2024, 2, 1)}, "rejected"),
        ("day == at", {"day": date(2024, 2, 1), "at": datetime(2024, 2, 1)}, True),
        ("a < b", {"a": datetime.fromisoformat("2024-02-01T13:00+02:00"), "b": NOON}, True),
        ("kind == 'n' and a > 1", {"kind": "s", "a": "high"}, False),
        ("a > 1", {"a": "high"}, "rejected"),
        ("a == '3'", {"a": 3}, "rejected"),
        ("a == 3", {"a": [3]}, "rejected"),
    ],
)
def test_values_of_every_kind(where, record, outcome):
    admitted = Where(where).admits(records := Records(), 1, record)
    assert ("rejected" if records.rejects else admitted) == outcome
    at_once = Where(where).left_out({key: [value_at(record, key)] for key in Where(where).keys})
    assert at_once in (None, {True: [], False: [1]}.get(outcome))


def test_nanoseconds_are_cut_so_that_pandas_is_not_needed(tmp_path, run):
    stamp = pa.timestamp("ns", "UTC")
    times = [int(NOON.timestamp()) * 10**9 + 1_999, 5]
    edits = pa.array([[{"at": at}] for at in times], pa.list_(pa.struct({"at": stamp})))
    table = pa.table({"at": pa.array(times, stamp), "edits": edits})
    pq.write_table(table, path := tmp_path / "in.parquet")
    run(path, where="at == '2024-02-01 12:00:00.000001'", text_template="{edits.0.at}")
    assert read_texts(tmp_path / "out") == ["2024-02-01 12:00:00.000001+00:00"]


@pytest.mark.parametrize("options", [{"where": "at > '1970-01-01'"}, {"map": dict}])
def test_a_date_beyond_pythons_rejects_only_its_row(tmp_path, run, options):
    table = pa.table({"text": ["a", "b"], "at": pa.array([2**55, 5], pa.timestamp("ms"))})
    pq.write_table(table, path := tmp_path / "in.parquet")
    report = run(path, on_error="skip", **options)
    assert (read_texts(tmp_path / "out"), report.rejected) == (["b"], 1)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("", "column 1: expected a key"),
        ("a >", "found the end"),
        ("a > 1 && b", "column 7: expected `and`"),
        ("a in [en]", "a list may not hold en"),
        ("a == 'x", "column 6"),
        ("1 < 2", "two constants"),
        ("a < null", "does not apply"),
        ("len(text) > 3", "column 4"),
        ("__import__('os').system('true')", "column 11"),
        ("(" * 99 + "a" + ")" * 99, "nested more than 50"),
    ],
)
def test_a_mistake_in_it_is_placed(where, message):
    with pytest.raises(UsageError, match=message):
        Where(where)


@pytest.mark.parametrize("format", FORMATS)
def test_a_key_that_no_record_has_is_refused_before_any_work(tmp_path, run, format):
    path = saved(tmp_path, [{"text": "a", "score": 1, "meta": {"lang": "en"}}] * 3, format)
    for where, key in (
        ("scor > 0", "scor"),
        ("score > 0 or meta.lang == en", "en"),
        ("meta.x", "meta.x"),
    ):
        with pytest.raises(DprepError, match=f"no record has the key '{key}'.*'(score|meta.lang)'"):
            run(path, where=where)
    assert not (tmp_path / "out").exists()
    other = write(tmp_path / "other.jsonl", '{"text": "b"}\n{"text": "c", "late": 1}\n')
    assert run([path, other], where="late == 1").documents == 1


def test_parquet_is_read_only_where_it_may_match(tmp_path, run):
    rows = [{"text": f"t{n}", "meta": {"score": n / 10, "url": f"u{n}"}} for n in range(21)]
    narrow = pa.struct({"score": pa.float32(), "url": pa.string()})
    schema = pa.schema({"text": pa.string(), "meta": narrow})
    pq.write_table(pa.Table.from_pylist(rows, schema), path := tmp_path / "in.parquet", 7)
    data, groups = bytearray(path.read_bytes()), pq.read_metadata(path)
    for group, column in [(0, 0), (0, 1), (0, 2), (1, 2), (2, 0), (2, 1), (2, 2)]:
        chunk = groups.row_group(group).column(column)
        start, size = chunk.dictionary_page_offset, chunk.total_compressed_size
        data[start : start + size] = b"\xff" * size
    report = run(write(path, bytes(data)), where="0.7 <= meta.score <= 1.3")
    assert read_texts(tmp_path / "out") == [f"t{n}" for n in range(7, 14)]
    assert (report.filtered, inspect_document(tmp_path / "out", 0).line) == (14, 8)
    assert run(path, where="meta.score > 0.65", limit=9, overwrite=True).documents == 2


def test_every_record_is_accounted_for(tmp_path, run, dprep):
    lines = [
        '{"s": 1}',
        '{"s": 5}',
        "{broken",
        "",
        '{"s": "x", "text": "a"}',
        '{"s": 5, "text": ""}',
    ]
    lines += ['\ufeff{"s": 1, "text": "b"}', '{"s": NaN, "text": "c"}', '{"s": 5, "text": "d"}']
    path = write(tmp_path / "in.jsonl", "\r\n".join(lines))
    report = run(path, where="s>=3", on_error="skip")
    assert (report.documents, report.empty, report.rejected, report.filtered) == (1, 1, 3, 3)
    rejects = (tmp_path / "out/rejects.jsonl").read_text().splitlines()
    assert [json.loads(reject)["line"] for reject in rejects] == [2, 3, 5]
    flags = "tokenize", path, "-o", tmp_path / "out", "--tokenizer", "bytes", "--on-error", "skip"
    assert "3 filtered" in dprep(*flags, "--where", "(s >= 3)").out
    assert '--where was "s >= 3", and is now "s >= 4"' in dprep(*flags, "--where", "s >= 4").err


def test_broken_lines_do_not_shift_what_is_filtered(tmp_path, run):
    lines = ['{"s": 1} {"s": 1}', '{"s": 5, "text": "a"}', '{"s": 1, "text": "b"}', '{"s":', "5}"]
    run(write(tmp_path / "in.jsonl", "\n".join(lines)), where="s > 3", on_error="skip")
    assert read_texts(tmp_path / "out") == ["a"]


def test_a_template_of_empty_fields_is_an_empty_record(tmp_path, run):
    report = run(write(tmp_path / "in.csv", "id,a,b\n1,,\n2,x,\n,,\n"), text_template="{a}: {b}")
    assert (read_texts(tmp_path / "out"), report.empty) == (["x: "], 2)


def test_an_estimate_samples_more_than_the_start_of_a_file(tmp_path, run):
    path = saved(tmp_path, [{"text": "x" * 999, "n": n} for n in range(4000)], "jsonl")
    estimate = run(path, where="n >= 2000", dry_run=True).plan.estimated_tokens
    assert estimate == pytest.approx(2_000_000, rel=0.02)


def test_plain_text_has_only_its_text(tmp_path, run):
    path = write(tmp_path / "in.txt", "a cat\na dog\nno cat\n")
    run(path, where="'cat' in text", text_template="<{text}>")
    assert read_texts(tmp_path / "out") == ["<a cat>", "<no cat>"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_template_joins_fields(tmp_path, run, format):
    rows = [{"title": f"T{n}", "body": "{x}\\n", "meta": {"n": n}} for n in range(4)]
    path = saved(tmp_path, rows, format)
    run(path, text_template=r"{title}\n\n{body} {{{meta.n}}}", where="meta.n != 1")
    assert read_texts(tmp_path / "out") == [f"T{n}\n\n{{x}}\\n {{{n}}}" for n in (0, 2, 3)]
    assert not run(path, text_template="{title}\n\n{body} {{{meta.n}}}", where="meta.n != 1").built
    with pytest.raises(DprepError, match="there is no (key|column) 'titel'"):  # noqa: RUF043
        run(path, text_template="{titel}", overwrite=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text_template": "{title}"}, "line 1: expected text at 'title', found null"),
        ({"text_template": "{text"}, "encloses no key"),
        ({"text_template": "text"}, "names no key"),
        ({"text_template": "{text}", "chat": True}, "contradicts --chat"),
        ({"map": "f.py"}, "expected FILE.py:FUNCTION"),
        ({"map": "none.py:f"}, "not a local file"),
        ({"map": lambda record: record["text"]}, "returned the string 'a'"),
        ({"map": lambda record: {}}, "there is no key 'text'"),
        (
            {"map": lambda record: 1 / 0},
            r"line 1: <lambda> raised ZeroDivisionError at .*, line \d+",
        ),
        ({"map": dict, "engine": "ray"}, "cannot be sent"),
    ],
)
def test_refusals(tmp_path, run, options, message):
    with pytest.raises(DprepError, match=message):
        run(write(tmp_path / "in.jsonl", '{"text": "a", "title": null}'), **options)


SHOUT = """
def shout(record):
    if record["n"] % 3:
        return {"text": record["body"].upper() + str(record["meta"]["none"] or "")}
"""


@pytest.mark.parametrize("format", ["jsonl", "json", "parquet", "arrow"])
def test_a_function_from_a_file(tmp_path, run, format):
    rows = [{"body": f"t{n}", "n": n, "meta": {"none": None}} for n in range(30)]
    path, file = saved(tmp_path, rows, format), write(tmp_path / "own.py", SHOUT)
    workers = 1 + (format == "jsonl")
    run = partial(run, path, map=f"{file}:shout", where="n > 1", shard_size=900, workers=workers)
    assert run().filtered == 11
    assert read_texts(tmp_path / "out") == [f"T{n}" for n in range(2, 30) if n % 3]
    assert inspect_document(tmp_path / "out", 1).line == 5 + (format == "json")
    assert not run().built
    write(file, SHOUT.replace("upper", "lower"))
    with pytest.raises(DprepError, match="--map is another one, or has changed"):
        run()


def test_a_callable_is_known_by_its_code_and_its_constants(tmp_path, run):
    path, seen = write(tmp_path / "in.jsonl", jsonl("abcdef")), []

    def ending(end):
        return lambda record: seen.append(record) or {"text": record["text"] + end}

    def repeat(record, times):
        return {"text": record["text"] * times}

    run(path, map=ending("!"), shard_size=20, workers=2)
    assert (read_texts(tmp_path / "out")[5], len(seen)) == ("f!", 6)
    assert not run(path, map=ending("!"), shard_size=20).built
    for other in ending("?"), partial(repeat, times=2), partial(repeat, times=3), lambda r: r:
        with pytest.raises(DprepError, match="--map is another one"):
            run(path, map=other, shard_size=20)
        run(path, map=other, shard_size=20, overwrite=True)


@pytest.mark.parametrize("format", ["jsonl", "parquet", "csv"])
def test_conversations_are_selected_and_shaped_too(tmp_path, run, format):
    path = saved(tmp_path, [{"q": f"{n}?", "a": f"{n}!", "n": n} for n in range(4)], format)
    run(path, prompt_key="q", answer_key="a", where="n >= 2")
    assert read_texts(tmp_path / "out") == ["2?2!", "3?3!"]

    def swap(record):
        return {"prompt": record["a"], "completion": record["q"]}

    run(path, chat=True, map=swap, where="n == 1", overwrite=True)
    assert read_texts(tmp_path / "out") == ["1!1?"]


def test_the_example_fills_in_the_middle(tmp_path, run):
    example, texts = ROOT / "examples/fill_in_the_middle.py", prose(100)
    run(write(tmp_path / "in.jsonl", jsonl(texts)), map=f"{example}:fill_in_the_middle")
    marks, moved = runpy.run_path(example), 0
    for text, made in zip(texts, read_texts(tmp_path / "out"), strict=True):
        prefix, _, rest = made.removeprefix(marks["PREFIX"]).partition(marks["SUFFIX"])
        suffix, mark, middle = rest.partition(marks["MIDDLE"])
        assert prefix + middle + suffix == text
        moved += bool(mark)
    assert 35 < moved < 65

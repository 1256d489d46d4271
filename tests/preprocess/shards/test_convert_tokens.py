import gzip
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dprep.formats.errors import DamagedError, DprepError, InputError, OutputError
from dprep.formats.tokens.collection import ShardCollection
from dprep.preprocess import convert, inspect, inspect_document, tokenize
from tests.support import GPT2, jsonl, megatron_shard, prose, read_ids, visible_files, write
from tests.token_support import datatrove_shard, fengshen_rows, fengshen_shard

FORMATS = ["megatron", "nanotron", "fengshen", "npy"]
ROWS = [[1, 2, 0], [3, 4, 5, 6, 7, 0], [8, 9, 0]]


def stored(folder):
    """Each document's ids and mask."""
    shards = ShardCollection.at(folder)
    return [
        (one.tokens.tolist(), one.loss_mask.tolist() if store.has_mask else None)
        for store in map(shards.open, shards.shards)
        for one in (store.read(n, n + 1) for n in range(store.documents))
    ]


def data_files(folder):
    own = (".origins", "manifest.json")
    return {name: data for name, data in visible_files(folder).items() if not name.endswith(own)}


def tokenized(folder, texts, name="tok", tokenizer="bytes", **options):
    tokenize(
        write(folder / f"{name}.jsonl", jsonl(texts)), folder / name, tokenizer=tokenizer, **options
    )
    return folder / name


def records(path, *rows):
    return write(path, "".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FORMATS, FORMATS)))
def test_converting_gives_the_bytes_of_tokenizing(tmp_path, source, target):
    texts = prose(80)
    shards = tokenized(tmp_path, texts, format=source, shard_size="2kB", workers=1)
    report = convert(shards, out := tmp_path / "out", format=target)
    assert data_files(out) == data_files(tokenized(tmp_path, texts, "direct", format=target))
    assert (report.documents, inspect(out, verify=True).verify.ok) == (80, True)
    shown = inspect_document(out, 61)
    assert (shown.text, Path(shown.file).name, shown.line) == (texts[61] + "<eos>", "tok.jsonl", 62)


def test_foreign_shards_of_all_formats_merge_in_the_order_given(tmp_path, dprep):
    inputs = [
        fengshen_shard(tmp_path / "f", input_ids=ROWS[:1]),
        datatrove_shard(tmp_path / "n.ds", ROWS[1:], masks=[[0, 0, 1, 1, 1, 1], [1, 0, 1]]),
        megatron_shard(tmp_path / "m", [[[1], [2, 3]]], np.uint16),
    ]
    ran = dprep("convert", *inputs, "-o", out := tmp_path / "out", "--format=fengshen", "--json")
    assert (ran.json["documents"], ran.json["tokens"]) == (4, 15)
    assert "are joined" in ran.err
    assert "nothing says which tokenizer" in ran.err
    assert fengshen_rows(out) == [*ROWS, [1, 2, 3]]
    assert fengshen_rows(out, "loss_mask") == [[1] * 3, [0, 0, 1, 1, 1, 1], [1, 0, 1], [1] * 3]


def test_datatroves_files_survive_a_round_trip(tmp_path):
    masks = [[token % 2 for token in row] for row in ROWS]
    theirs = place = datatrove_shard(tmp_path / "theirs/shard-00000.ds", ROWS, masks=masks).parent
    for format in ("megatron", "fengshen", "nanotron"):
        dtype = "uint16" if format == "nanotron" else None
        place = convert(place, tmp_path / format, format=format, dtype=dtype).path
    assert data_files(Path(place)) == data_files(theirs)


@settings(max_examples=25)
@given(
    documents=st.lists(st.lists(st.lists(st.integers(0, 99), min_size=1, max_size=4), max_size=3)),
    shard_size=st.integers(8, 200),
    shuffle=st.booleans(),
)
def test_every_document_and_sentence_is_kept_once(documents, shard_size, shuffle):
    documents = [*documents, [[1]]]
    with tempfile.TemporaryDirectory() as name:
        prefix, out = megatron_shard(Path(name, "in"), documents, np.uint16), Path(name, "out")
        convert(prefix, out, shard_size=shard_size, shuffle=shuffle, workers=1)
        found, shards = [], ShardCollection.at(out)
        for batch in (b for prefix in shards.shards for b in shards.open(prefix).batches()):
            sentences = iter(np.split(batch.tokens, np.cumsum(batch.sequence_lengths)))
            found += [[next(sentences).tolist() for _ in range(n)] for n in batch.sequence_counts]
    assert sorted(found) == sorted(documents) if shuffle else found == documents


def test_a_shuffle_crosses_shards_and_depends_on_the_seed_alone(tmp_path):
    lengths = np.random.RandomState(0).randint(1, 900, 6000)
    rows = [[number] * length for number, length in enumerate(lengths)]
    labels = [[-number] for number in range(len(rows))]
    source = fengshen_shard(tmp_path / "in", input_ids=rows, labels=labels)

    def shuffled(name, **options):
        options = {"format": "fengshen", "shuffle": True, "shard_size": "8MB"} | options
        assert convert(source, tmp_path / name, **options).shards == 3
        return tmp_path / name

    roomy, tight = shuffled("a", seed=5, workers=2), shuffled("b", seed=5, memory="1MB")
    assert visible_files(roomy) == visible_files(tight)
    order = [-label for [label] in fengshen_rows(tight, "labels")]
    assert fengshen_rows(tight) == [rows[number] for number in order]
    assert sorted(order) == list(range(len(rows)))
    assert abs(np.corrcoef(order, range(len(rows)))[0, 1]) < 0.05
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05
    other = shuffled("c", seed=6, workers=1)
    assert fengshen_rows(other, "labels") != fengshen_rows(tight, "labels")
    assert not (tight / ".dprep/scratch").exists()


def test_a_shuffled_document_keeps_its_source_line_and_its_order_is_pinned(tmp_path):
    texts = {"a": [f"a{n}" for n in range(5)], "b": [f"b{n}" for n in range(4)]}
    inputs = [tokenized(tmp_path, own, name) for name, own in texts.items()]
    convert(inputs, tmp_path / "once", shuffle=True, format="nanotron")
    convert([tmp_path / "once"], out := tmp_path / "twice", shuffle=True, seed=1)
    shown = [inspect_document(out, number) for number in range(9)]
    assert [d.text for d in shown] == [f"{Path(d.file).stem}{d.line - 1}<eos>" for d in shown]
    assert " ".join(d.text[:2] for d in shown) == "a1 b1 a4 a0 a3 b0 b2 b3 a2"


@pytest.mark.parametrize("format", FORMATS)
def test_decoded_text_tokenizes_to_the_same_shards(tmp_path, format):
    shards = tokenized(tmp_path, texts := prose(40), tokenizer=GPT2, format=format, bos=True)
    text = tmp_path / "text"
    assert convert(shards, text, format="jsonl").documents == 40
    lines = (text / "shard-00000.jsonl").read_text().splitlines()
    assert [json.loads(line) for line in lines] == [{"text": text} for text in texts]
    tokenize(text, again := tmp_path / "again", tokenizer=GPT2, format=format, bos=True)
    assert data_files(again) == data_files(shards)
    (text / "manifest.json").unlink()
    with pytest.raises(OutputError, match="unfinished"):
        tokenize(text, tmp_path / "early", tokenizer="bytes")


def test_foreign_shards_are_decoded_with_the_tokenizer_that_is_named(tmp_path):
    hello = [[15496, 50256]]
    prefix = megatron_shard(tmp_path / "m", [hello], np.uint16)
    with pytest.raises(InputError, match="Pass --tokenizer"):
        convert(prefix, tmp_path / "a", format="jsonl")
    convert(prefix, tmp_path / "a", format="jsonl", tokenizer=GPT2)
    convert(datatrove_shard(tmp_path / "n.ds", hello, 2, GPT2), tmp_path / "b", format="jsonl")
    for name in "ab":
        assert (tmp_path / name / "shard-00000.jsonl").read_text() == '{"text":"Hello"}\n'


def test_tokenized_records_become_fengshens_files(tmp_path, dprep):
    tensors = {"labels": [[-100, 6], [], [2**40]], "input_ids": ROWS, "target_ids": [[], [1], [2]]}
    rows = [dict(zip(tensors, row, strict=True)) for row in zip(*tensors.values(), strict=True)]
    plain = records(tmp_path / "in/a.jsonl", rows[0] | {"id": "x", "tags": []}, rows[1])
    write(tmp_path / "in/b.json.gz", gzip.compress(json.dumps(rows[2:], indent=1).encode()))
    ran = dprep("convert", plain.parent, "-o", out := tmp_path / "out", "--format=fengshen")
    assert data_files(out) == data_files(
        fengshen_shard(tmp_path / "f/shard-00000", **tensors).parent
    )
    assert "left out, as not lists of integers: id, tags" in ran.err
    assert (inspect_document(out, 1).file, inspect_document(out, 1).line) == (str(plain), 2)

    assert "no place for labels, target_ids" in dprep("convert", out, "-o", tmp_path / "m").err
    assert dprep("convert", out, "-o", tmp_path / "m", "--tensor=input_ids").code == 0
    assert read_ids(tmp_path / "m") == ROWS
    convert(out, tmp_path / "t", tensors=["target_ids", "labels"], format="fengshen")
    assert fengshen_rows(tmp_path / "t", "labels") == tensors["labels"]
    assert inspect(tmp_path / "t", verify=True).tokens == 2


@pytest.mark.parametrize("format", FORMATS)
def test_an_imported_loss_mask_is_the_shards_mask(tmp_path, format):
    path = records(tmp_path / "in.jsonl", {"input_ids": [5, 6], "loss_mask": [False, 1]})
    convert(path, out := tmp_path / "out", format=format, shuffle=True)
    assert stored(out) == [([5, 6], [False, True])]


def test_a_table_of_ids_needs_its_columns_named(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"input_ids": ROWS, "labels": ROWS}), path := tmp_path / "in.parquet")
    with pytest.raises(InputError, match="--tensor"):
        convert(path, tmp_path / "out")
    convert(path, tmp_path / "out", tensors=["input_ids"])
    assert read_ids(tmp_path / "out") == ROWS


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ('{"input_ids": [1, -100]}', "the id -100 does not fit"),
        ('{"input_ids": [257]}', "ids run from 0 to 256"),
        ('{"input_ids": [1, 2.5]}', "found the value .2.5. inside it"),
        ('{"input_ids": [[1]]}', "found a list inside it"),
        ('{"input_ids": [99999999999999999999]}', "64-bit integers"),
        ('{"input_ids": "1 2"}', "found the string '1 2'"),
        ('{"input_id": [1]}', "did you mean 'input_id'"),
        ('{"input_ids": [1], "labels": [1]}', "unlike the first record"),
        ('{"input_ids": [1', "invalid JSON"),
        ("[1, 2]", "expected an object"),
    ],
)
def test_a_bad_record_is_named_or_set_aside(tmp_path, record, message):
    path = write(tmp_path / "in.jsonl", f'{{"input_ids": [7]}}\n\n{record}\n{{"input_ids": [8]}}')
    with pytest.raises(InputError, match=f"in.jsonl, line 3: .*{message}"):
        convert(path, out := tmp_path / "out", tokenizer="bytes")
    assert convert(path, out, tokenizer="bytes", on_error="skip").rejected == 1
    assert read_ids(out) == [[7], [8]]
    saved = json.loads((out / "rejects.jsonl").read_text())
    assert (saved["line"], saved["record"]) == (3, record)


def test_a_tensor_named_like_the_tokens_is_neither_lost_nor_a_shard(tmp_path):
    tensors = {"input_ids": ROWS, "decoder_input_ids": ROWS[::-1], "decoder_mask": [[1]] * 3}
    stem = fengshen_shard(tmp_path / "in/d", **tensors)
    with pytest.raises(InputError, match=r"may be the tensor decoder_input_ids of .* or a shard"):
        convert(stem.parent, tmp_path / "out", format="fengshen")
    convert(stem, tmp_path / "a", format="fengshen")
    convert(stem.parent, tmp_path / "b", format="fengshen", tensors=list(tensors))
    for out in "ab":
        assert {name: fengshen_rows(tmp_path / out, name) for name in tensors} == tensors
    convert([stem, f"{stem}_decoder"], tmp_path / "c", tensors=["input_ids"])
    assert read_ids(tmp_path / "c") == ROWS + ROWS[::-1]


def test_the_tensors_that_are_there_are_listed(tmp_path):
    stem = fengshen_shard(tmp_path / "in/d", source=ROWS, target=ROWS)
    for place in (stem, stem.parent, f"{stem}_source.bin"):
        with pytest.raises(InputError, match=r"d_source\.bin.*\n.*--tensor"):
            convert(place, tmp_path / "out", format="fengshen")


@pytest.mark.parametrize("width", [2, 4])
def test_a_shuffle_gives_one_order_in_every_format(tmp_path, width):
    source = datatrove_shard(
        tmp_path / "in.ds", ROWS * 3, width, masks=[[1, 0, 1], [0] * 6, [1] * 3] * 3
    )
    outs = [convert(source, tmp_path / f, format=f, shuffle=True).path for f in FORMATS]
    assert stored(outs[0]) == stored(outs[1]) == stored(outs[2])


def test_an_odd_first_record_does_not_decide_the_tensors(tmp_path):
    rows = {"input_ids": [1], "labels": [None]}, {"input_ids": [2.0], "labels": [-100.0]}
    path, out = records(tmp_path / "in.jsonl", *rows), tmp_path / "out"
    assert convert(path, out, format="fengshen", on_error="skip").rejected == 1
    assert (fengshen_rows(out), fengshen_rows(out, "labels")) == ([[2]], [[-100]])


def test_mixed_tokenizers_are_refused(tmp_path):
    ours = tokenized(tmp_path, ["a"], "a"), tokenized(tmp_path, ["b"], "b", GPT2)
    theirs = [datatrove_shard(tmp_path / f"{name}.ds", ROWS, 2, name) for name in ("x", "y")]
    vocabulary = {"model": {"type": "WordLevel", "vocab": {"a": 70_000}, "unk_token": "a"}}
    wide = write(tmp_path / "wide.json", json.dumps(vocabulary))
    for inputs, options in [
        (theirs, {"tokenizer": wide}),
        (ours, {}),
        (theirs, {}),
        ([ours[0], theirs[0]], {}),
        (ours[1], {"tokenizer": "bytes"}),
    ]:
        with pytest.raises(InputError, match="different tokenizers"):
            convert(inputs, tmp_path / "out", **options)
    assert (
        "x, which is taken to be bytes"
        in convert(theirs, tmp_path / "out", tokenizer="bytes").warnings[0]
    )


@pytest.mark.parametrize(
    ("token", "options"),
    [
        (70_000, {"format": "nanotron", "dtype": "uint16"}),
        (-100, {"format": "nanotron"}),
        (2**31, {"format": "megatron"}),
        (300, {"format": "fengshen", "tokenizer": "bytes"}),
        (300, {"format": "jsonl", "tokenizer": "bytes"}),
    ],
)
def test_an_id_that_does_not_fit_is_refused(tmp_path, token, options):
    prefix = fengshen_shard(tmp_path / "in", input_ids=[[1], [], [2, token]])
    with pytest.raises(InputError, match=f"document 2: the id {token:,} does not fit"):
        convert(prefix, tmp_path / "out", **options)
    assert not visible_files(tmp_path / "out")


@pytest.mark.parametrize("shard_size", ["1GB", "1kB"])
def test_a_damaged_input_gets_no_new_checksum(tmp_path, shard_size):
    data = tokenized(tmp_path, prose(40)) / "shard-00000.bin"
    data.write_bytes(data.read_bytes()[:-4] + b"\1\0\0\1")
    with pytest.raises(DamagedError, match="checksum"):
        convert(data.parent, tmp_path / "out", shard_size=shard_size, workers=1)


def test_it_resumes_previews_and_runs_in_parts(tmp_path, dprep):
    flags = (
        "convert",
        tokenized(tmp_path, prose(90)),
        "--shuffle",
        "--shard-size=5kB",
        "--workers=1",
    )
    assert "sort " in dprep(*flags, "-o", tmp_path / "a", "--dry-run").out
    assert not (tmp_path / "a").exists()
    assert dprep(*flags, "-o", tmp_path / "a", "--json").json["shards"] > 2
    assert "Already finished" in dprep(*flags, "-o", tmp_path / "a").out
    assert "--seed was 0, and is now 1" in dprep(*flags, "-o", tmp_path / "a", "--seed=1").err
    expected = visible_files(tmp_path / "a")
    (tmp_path / "a/shard-00001.bin").unlink()
    assert dprep(*flags, "-o", tmp_path / "a").code == 0
    for part in ("0/2", "1/2", "0/2", "1/2"):
        assert dprep(*flags, "-o", tmp_path / "b", "--part", part).code == 0
    assert visible_files(tmp_path / "a") == visible_files(tmp_path / "b") == expected


@pytest.mark.parametrize(
    ("inputs", "output", "message"),
    [
        (["tok"], "tok", "lies in the output"),
        (["tok", "typo"], "out", "typo does not exist"),
        (["typo"], "out", "typo is not a file"),
        (["tok", "tok.jsonl"], "out", "holds no shards, unlike the other inputs"),
        (["tok.jsonl"], "out", "run `dprep tokenize`"),
    ],
)
def test_inputs_that_make_no_sense(tmp_path, inputs, output, message):
    tokenized(tmp_path, ["a"])
    with pytest.raises(DprepError, match=message):
        convert([tmp_path / name for name in inputs], tmp_path / output)


@pytest.mark.parametrize("ours", [False, True])
def test_a_mask_is_never_replaced_by_ones(tmp_path, ours):
    place = fengshen_shard(
        tmp_path / "in/d", input_ids=[[1, 2]], labels=[[3, 4]], loss_mask=[[0, 1]]
    )
    if ours:
        place = convert(place, tmp_path / "ours", format="fengshen").path
    with pytest.raises(InputError, match="cannot mask labels"):
        convert(place, tmp_path / "out", tensors=["labels", "loss_mask"])


def test_a_chosen_tensor_keeps_its_source_lines_and_is_held_to_its_checksum(tmp_path):
    path = records(tmp_path / "in.jsonl", *({"input_ids": [1], "labels": row} for row in ROWS))
    convert(path, ours := tmp_path / "ours", format="fengshen")
    convert(ours, out := tmp_path / "out", tensors=["labels"])
    assert (read_ids(out), inspect_document(out, 2).line) == (ROWS, 3)
    data = ours / "shard-00000_labels.bin"
    data.write_bytes(b"\7" + data.read_bytes()[1:])
    with pytest.raises(OutputError, match=r"labels\.bin changed"):
        convert(ours, out, tensors=["labels"])
    with pytest.raises(DamagedError, match="checksum"):
        convert(ours, tmp_path / "again", tensors=["labels"])

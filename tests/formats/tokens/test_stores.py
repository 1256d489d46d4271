"""What holds for all token formats, and the bytes of nanotron's and Fengshen's."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dprep.formats import storage
from dprep.formats.errors import DamagedError, InputError
from dprep.formats.storage.random_access import RandomAccess
from dprep.formats.tokens import nanotron, registry
from dprep.formats.tokens.collection import ShardFinder
from dprep.formats.tokens.format import ShardLayout
from dprep.formats.tokens.registry import open_store
from dprep.formats.tokens.store import Documents
from tests.support import (
    EOS,
    GPT2,
    blend_config,
    jsonl,
    megatron_shard,
    prose,
    visible_files,
    write,
)
from tests.token_support import datatrove_shard, fengshen_rows, fengshen_shard

FORMATS = ["megatron", "nanotron", "fengshen", "npy"]
ROWS = [[1, 2, 0], [3, 4, 5, 6, 7, 0], [], [8, 9, 0]]


class Folder:
    def __init__(self, path):
        self.path, self.files, self.spills = path, [], []

    def create(self, name):
        self.files.append(storage.StagedFile(f"{self.path}/{name}", str(self.path)))
        return self.files[-1]

    def spill(self):
        self.spills.append(storage.Spill())
        return self.spills[-1]

    def write(self, layout, *batches):
        format = registry.FORMATS[layout.format]
        writer = format.writer(self, prefix := format.prefix("x", "input_ids"), layout)
        for rows, masks in batches:
            flat, lengths = [i for row in rows for i in row], [len(row) for row in rows]
            mask = np.array([m for row in masks for m in row], bool) if layout.masked else None
            writer.append(Documents.whole(np.array(flat, int), np.array(lengths, int), mask))
        writer.finish()
        for file in self.files:
            file.commit()
        for spill in self.spills:
            spill.close()
        assert sorted(f.path for f in self.files) == sorted(
            format.outputs(f"{self.path}/{prefix}", masked=layout.masked)
        )
        return f"{self.path}/{prefix}"


@pytest.mark.parametrize("format", FORMATS)
@given(
    documents=st.lists(st.lists(st.tuples(st.integers(0, 70_000), st.booleans()), max_size=6)),
    cut=st.integers(0, 5),
    masked=st.booleans(),
)
def test_what_is_written_is_read_back_in_every_way(format, documents, cut, masked):
    documents = [*documents, [(7, True)]]
    rows, masks = ([[pair[side] for pair in row] for row in documents] for side in (0, 1))
    layout = ShardLayout(format, registry.FORMATS[format].choose_dtype(70_000), masked)
    with tempfile.TemporaryDirectory() as folder:
        halves = (rows[:cut], masks[:cut]), (rows[cut:], masks[cut:])
        store = open_store(Folder(folder).write(layout, *halves))
        assert (store.kind, store.has_mask, list(store.check_index())) == (format, masked, [])
        lookup = store.lookup(RandomAccess(use_mmap=bool(cut % 2)))
        extents = np.transpose(lookup.extents(np.arange(len(rows)))).tolist()
        assert extents == [list(lookup.extent(number)) for number in range(len(rows))]
        for number, row in enumerate(rows):
            start, end = lookup.extent(number)
            assert store.read(number, number + 1).tokens.tolist() == row
            assert np.frombuffer(lookup.tokens[start:end], lookup.dtype).tolist() == row
            assert store.tokens_before(number) == start
            if masked:
                assert store.read(number, number + 1).loss_mask.tolist() == masks[number]
                assert lookup.loss_mask(start, end).tolist() == masks[number]
        assert store.tokens_before(len(rows)) == store.tokens == sum(map(len, rows))
        assert np.concatenate(list(store.document_lengths())).tolist() == [len(r) for r in rows]
        assert [t for b in store.batches() for t in b.tokens] == [t for row in rows for t in row]


@pytest.mark.parametrize(("width", "tokenizer"), [(2, "someone/tokenizer"), (4, None)])
def test_nanotrons_files_are_datatroves(tmp_path, width, tokenizer):
    masks = [[token % 2 for token in row] for row in ROWS]
    theirs = datatrove_shard(tmp_path / "theirs/x.ds", ROWS, width, tokenizer, masks)
    (ours := tmp_path / "ours").mkdir()
    Folder(ours).write(ShardLayout("nanotron", f"uint{8 * width}", True, tokenizer), (ROWS, masks))
    assert visible_files(ours) == visible_files(theirs.parent)
    assert open_store(str(theirs)).tokenizer_name == tokenizer


@given(st.integers(0, 17), st.integers(0, 10_000), st.integers(-1, 1))
def test_the_readable_count_is_datatroves(power, digits, nudge):
    import humanize

    for leading in (digits, 9995, 9994, 1005):
        count = max(0, leading * 10**power // 1000 + nudge)
        assert nanotron.si_count(count) == humanize.metric(count, unit="T")


def test_tokenize_writes_what_datatrove_writes_and_reads(tmp_path, dprep):
    from datatrove.data import Document
    from datatrove.pipeline.tokens import DocumentTokenizer
    from datatrove.utils.dataset import DatatroveFolderDataset

    corpus = write(tmp_path / "in.jsonl", jsonl(texts := prose(200)))
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    assert not dprep("tokenize", corpus, "-o", ours, "--tokenizer", GPT2, "--format=nanotron").err
    step = DocumentTokenizer(str(theirs), GPT2, eos_token="<|endoftext|>", shuffle_documents=False)
    step.run([Document(text, str(number)) for number, text in enumerate(texts)])
    for suffix in (".ds", ".ds.index", ".ds.metadata"):
        expected = (theirs / f"00000_unshuffled{suffix}").read_bytes()
        assert (ours / f"shard-00000{suffix}").read_bytes() == expected
    tokens = np.fromfile(ours / "shard-00000.ds", np.uint16)
    data = DatatroveFolderDataset(str(ours), 15, filename_pattern="*.ds")
    assert len(data) == len(tokens) // 16
    assert data[3]["input_ids"].tolist() == tokens[48:64].tolist()


def test_datatrove_drops_a_bos_that_dprep_keeps_with_a_warning(tmp_path, dprep):
    from datatrove.data import Document
    from datatrove.pipeline.tokens import DocumentTokenizer

    name, corpus = "FacebookAI/roberta-base", write(tmp_path / "in.txt", "Hello there\n")
    step = DocumentTokenizer(f"{tmp_path}/theirs", name, eos_token="</s>", shuffle_documents=False)
    step.run([Document("Hello there", "0")])
    flags = "tokenize", corpus, "--tokenizer", name, "--eos-token=</s>", "--format=nanotron"
    assert "pass --no-bos" in dprep(*flags, "-o", tmp_path / "a").err
    assert not dprep(*flags, "-o", tmp_path / "b", "--no-bos").err
    expected = (tmp_path / "theirs/00000_unshuffled.ds").read_bytes()
    assert (tmp_path / "b/shard-00000.ds").read_bytes() == expected
    for command in (flags, ("convert", tmp_path / "b", "--format=nanotron")):
        assert "nanotron would read it along" in dprep(*command, "-o", tmp_path / "theirs").err


def test_the_metadata_names_a_tokenizer_that_transformers_loads(tmp_path, dprep):
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(GPT2).save_pretrained(tmp_path / "saved")
    corpus, file = write(tmp_path / "in.txt", "Hello\n"), tmp_path / "saved/tokenizer.json"
    flags = "tokenize", corpus, "--format=nanotron", "--no-eos", "--tokenizer"
    assert not dprep(*flags, file, "-o", tmp_path / "a").err
    name = (tmp_path / "a/shard-00000.ds.metadata").read_text().split("|")[0]
    assert AutoTokenizer.from_pretrained(name).encode("Hello") == [15496]
    bare = file.rename(tmp_path / "saved/bare.json")
    assert "nanotron will not be able to load" in dprep(*flags, bare, "-o", tmp_path / "b").err


def test_tokenize_writes_fengshens_files(tmp_path, dprep):
    corpus, ours = write(tmp_path / "in.jsonl", jsonl(texts := prose(50))), tmp_path / "ours"
    assert dprep("tokenize", corpus, "-o", ours, "--tokenizer=bytes", "--format=fengshen").code == 0
    rows = [[*text.encode(), EOS] for text in texts]
    theirs = fengshen_shard(tmp_path / "theirs/shard-00000", input_ids=rows).parent
    assert visible_files(theirs).items() <= visible_files(ours).items()
    assert fengshen_rows(ours) == rows


@pytest.mark.parametrize("format", FORMATS)
def test_inspect_knows_every_format(tmp_path, dprep, format):
    corpus, out = write(tmp_path / "in.jsonl", jsonl(texts := prose(60))), tmp_path / "out"
    flags = "--tokenizer=bytes", f"--format={format}", "--shard-size=2kB"
    dprep("tokenize", corpus, "-o", out, *flags)
    report = dprep("inspect", out, "--verify", "--json").json
    assert (report["kind"], report["documents"], report["warnings"]) == (format, 60, [])
    assert report["verify"]["ok"]
    shown = dprep("inspect", out, "--doc", 41, "--json").json
    assert (shown["text"], shown["line"]) == (texts[41] + "<eos>", 42)


@pytest.mark.parametrize(
    ("format", "dtype"), [("nanotron", "int64"), ("fengshen", "uint16"), ("npy", "int32")]
)
def test_a_dtype_that_the_trainer_would_misread_is_refused(tmp_path, dprep, format, dtype):
    flags = "--tokenizer=bytes", f"--format={format}", f"--dtype={dtype}"
    ran = dprep("tokenize", write(tmp_path / "in.txt", "a\n"), "-o", tmp_path / "out", *flags)
    assert (ran.code, f"{format}'s files hold" in ran.err) == (2, True)


def test_a_blend_doubts_mixed_dtypes_only_if_a_tokenizer_is_unknown(tmp_path, dprep):
    corpus = write(tmp_path / "in.jsonl", jsonl(prose(9)))
    for format in FORMATS:
        dprep("tokenize", corpus, "-o", tmp_path / format, "--tokenizer=bytes", "--format", format)
    config = blend_config(tmp_path, samples=9, sources={format: format for format in FORMATS})
    assert dprep("blend", "plan", config, "--json").json["warnings"] == []
    (tmp_path / "nanotron/manifest.json").unlink()
    (tmp_path / "nanotron/.dprep/plan.json").unlink()
    assert "differ in dtype" in dprep("blend", "plan", config).err


def test_a_blend_refuses_datatroves_files_of_two_tokenizers(tmp_path, dprep):
    for name in "ab":
        datatrove_shard(tmp_path / name / "x.ds", ROWS, tokenizer=f"tokenizer-{name}")
    config = blend_config(tmp_path, samples=2, sources={"a": "a", "b": "b"})
    assert "source b names tokenizer-b" in dprep("blend", "build", config).err
    blend_config(tmp_path, samples=2, sources={"a": "a", "b": {"path": "b", "tokenizer": "bytes"}})
    assert "source a names tokenizer-a" in dprep("blend", "build", config).err
    blend_config(tmp_path, samples=2, sources={n: {"path": n, "tokenizer": "bytes"} for n in "ab"})
    assert dprep("blend", "build", config).code == 0


def patch(path, at, value):
    with open(path, "r+b") as file:
        file.seek(at, 2 * (at < 0))
        file.write(np.int64(value).tobytes())


def halve(path):
    Path(path).write_bytes(Path(path).read_bytes()[: Path(path).stat().st_size // 2])


@pytest.mark.parametrize(
    ("format", "damage", "message"),
    [
        ("nanotron", halve, "its size is 24 bytes, but its index describes 48"),
        ("nanotron", lambda p: Path(f"{p}.index").unlink(), "x.ds.index is missing"),
        ("nanotron", lambda p: Path(f"{p}.index").write_bytes(b"123"), "not a multiple of 8"),
        ("nanotron", lambda p: patch(f"{p}.index", 0, 10), "runs from token 10 to 9"),
        ("nanotron", lambda p: patch(f"{p}.index", -8, -1), "runs from token 9 to -1"),
        ("nanotron", lambda p: Path(f"{p}.metadata").write_text("a|3\n12"), "expected TOKENIZER"),
        ("nanotron", lambda p: halve(f"{p}.loss"), "one for each of the 12 tokens"),
        ("megatron", lambda p: halve(f"{p}.loss"), "one for each of the 12 tokens"),
        ("npy", lambda p: halve(f"{p}.loss"), "one for each of the 12 tokens"),
        ("npy", lambda p: halve(f"{p}.npy"), "its size is 24 bytes, but its index describes 48"),
        ("npy", lambda p: patch(f"{p}.ends", 0, 10), "ends at token 10, but the csv gives 3"),
        ("fengshen", lambda p: np.zeros(12, "u2").tofile(f"{p}.bin"), "write them as int64"),
        ("fengshen", lambda p: patch(f"{p}.npy", 128 + 16, 4), "row 1 must run on from 3"),
        ("fengshen", lambda p: np.save(f"{p}.npy", np.zeros(4)), r"of shape \(rows, 2\)"),
        ("fengshen", lambda p: np.save(f"{p}.npy", np.array([{}])), "expected plain numbers"),
    ],
)
def test_damage_is_named(tmp_path, format, damage, message):
    layout = ShardLayout(format, registry.FORMATS[format].choose_dtype(70_000), masked=True)
    damage(prefix := Folder(tmp_path).write(layout, (ROWS, ROWS)))
    with pytest.raises(DamagedError, match=message):
        list(open_store(prefix).batches())


@pytest.mark.parametrize(
    "metadata",
    [None, b"gpt2\n12\n12.0 T", b"\xef\xbb\xbfgpt2|2\r\n12\r\n", "\ngpt2|2 \n12 ".encode("utf-16")],
)
def test_older_and_resaved_metadata_is_read(tmp_path, metadata):
    shard = datatrove_shard(tmp_path / "x.ds", ROWS)
    (tmp_path / "x.ds.metadata").unlink()
    if metadata:
        write(tmp_path / "x.ds.metadata", metadata)
    store = open_store(str(shard))
    assert (store.dtype, store.tokenizer_name) == (np.uint16, metadata and "gpt2")


def test_shards_are_found_by_any_of_their_names(tmp_path):
    for stem in ("train", "train_2"):
        fengshen_shard(tmp_path / f"f/{stem}", input_ids=ROWS, label_ids=ROWS)
    datatrove_shard(tmp_path / "n/a.ds", ROWS)
    write(tmp_path / "n/total.ds.metadata", "datatrove's merger leaves this")
    megatron_shard(tmp_path / "n/b", [ROWS], np.uint16)

    def found(place, **options):
        return [Path(p).name for p in ShardFinder(**options).prefixes(f"{tmp_path}/{place}")]

    assert found("f") == found("f/*.bin") == ["train_2_input_ids", "train_input_ids"]
    assert found("f/train") == found("f/train_input_ids.npy") == ["train_input_ids"]
    assert found("f", tensor="label_ids") == found("f/*_label_ids.bin")
    assert found("n") == ["a.ds", "b"]
    assert found("n/a") == found("n/a.ds") == found("n/a.ds.index") == found("n/*.ds") == ["a.ds"]
    with pytest.raises(InputError, match="not of the tensor tokens"):
        found("f", tensor="tokens")


@pytest.mark.parametrize("format", FORMATS)
def test_a_mask_that_is_cut_short_is_refused(tmp_path, format):
    layout = ShardLayout(format, registry.FORMATS[format].dtypes[0], masked=True)
    prefix = Folder(tmp_path).write(layout, ([[1, 2, 3]], [[0, 1, 1]]))
    mask = Path(registry.FORMATS[format].mask_file(prefix))
    mask.write_bytes(mask.read_bytes()[:-1])
    with pytest.raises(DamagedError, match=mask.name):
        open_store(prefix)

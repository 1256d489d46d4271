"""Ids are exactly those of `tokenizers`, whichever engine does the work."""

import functools
import json
import random

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from benchmarks.tokenizer_structures import STRUCTURES, byte_level, split
from dprep.formats.corpus.packed import PackedTexts
from dprep.formats.errors import TokenizerError
from dprep.preprocess import tokenize
from dprep.preprocess.tokenizer import engines
from dprep.preprocess.tokenizer.engines import AWKWARD
from dprep.preprocess.tokenizer.kernels import pipeline
from dprep.preprocess.tokenizer.load import from_json, load_tokenizer
from dprep.preprocess.tokenizer.ranks import PATTERNS
from dprep.preprocess.tokenizer.structure import Structure
from tests.support import GPT2, jsonl, prose, read_ids, shared, write
from tests.tokenizer_support import (
    SWEEP_SEED,
    assert_same_ids,
    awkward_texts,
    rows_of,
    unicode_sweep,
)

PYTHIA, SMOL = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"
# Name, engine, dtype, BOS, EOS.
PUBLISHED = [
    (GPT2, "numba", "uint16", [], 50256),
    (PYTHIA, "numba", "uint16", [], 0),
    (SMOL, "numba", "uint16", [], 0),
    ("FacebookAI/roberta-base", "numba", "uint16", [0], 2),
    ("google-bert/bert-base-uncased", "numba", "uint16", [101], 102),
    ("google-t5/t5-small", "numba", "uint16", [], 1),
    ("FacebookAI/xlm-roberta-base", "numba", "int32", [0], 2),
]


@pytest.mark.slow
@pytest.mark.parametrize("special_tokens", ["parse", "text"])
@pytest.mark.parametrize(("name", "engine", "dtype", "bos", "eos"), PUBLISHED)
def test_published_tokenizers(tmp_path, name, engine, dtype, bos, eos, special_tokens):
    texts = awkward_texts()
    source = write(tmp_path / "in.jsonl", jsonl(texts))
    report = tokenize(source, tmp_path / "out", tokenizer=name, special_tokens=special_tokens)

    reference = Tokenizer.from_pretrained(name)
    reference.encode_special_tokens = special_tokens == "text"
    bare = [reference.encode(text, add_special_tokens=False).ids for text in texts]
    assert read_ids(tmp_path / "out") == [[*bos, *ids, eos] for ids in bare if ids]
    assert (report.engine, report.dtype, report.empty) == (engine, dtype, bare.count([]))


@functools.cache
def saved(name):
    return load_tokenizer(name).content.decode()


def edited(name, **changes):
    return json.dumps(json.loads(saved(name)) | changes)


def revealing(name=GPT2, **changes):
    """Every pair of bytes merges, so a word cut in another place soon gives other ids."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [[left, right] for left in alphabet for right in alphabet]
    random.Random(SWEEP_SEED).shuffle(merges)
    vocab = {token: n for n, token in enumerate([*alphabet, *map("".join, merges)])}
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    return edited(name, **{"model": model} | changes)


def split_by(regex):
    return {"type": "Sequence", "pretokenizers": [split(regex), byte_level(use_regex=False)]}


@functools.cache
def llama_2_like(byte_fallback=True):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=byte_fallback))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator([*prose(200), *AWKWARD], trainer)
    fields = json.loads(tokenizer.to_str())
    return json.dumps(fields | {"pre_tokenizer": None, "added_tokens": fields["added_tokens"][:3]})


def whole_words_first():
    model = json.loads(saved(GPT2))["model"]
    return model | {"ignore_merges": True, "merges": model["merges"][:20_000]}


def with_structure(name):
    steps = dict(STRUCTURES[name])
    settings = steps.pop("model")
    fields = json.loads(llama_2_like() if settings.get("byte_fallback") else revealing())
    return json.dumps(fields | steps | {"model": fields["model"] | settings})


LLAMA_3 = split_by(PATTERNS["llama3"])
# Of structures that are the same, one.
DISTINCT = {json.dumps(structure): name for name, structure in STRUCTURES.items()}.values()
ADMITTED = {
    **{name: functools.partial(with_structure, name) for name in DISTINCT},
    "byte level": revealing,
    "prefix space": lambda: revealing(pre_tokenizer=byte_level(add_prefix_space=True)),
    "wordpiece": lambda: saved("google-bert/bert-base-uncased"),
    "unigram": lambda: saved("google-t5/t5-small"),
    "missing bytes": lambda: edited(SMOL, pre_tokenizer=LLAMA_3),
    "whole words": lambda: edited(GPT2, pre_tokenizer=LLAMA_3, model=whole_words_first()),
}


@pytest.mark.slow
@pytest.mark.parametrize("structure", ADMITTED)
def test_admitted_structures_are_exact_across_unicode(structure):
    model = from_json(structure, ADMITTED[structure]())
    fast = engines.choose_engine(model, parse_special=True, fast=True)
    reference = engines.choose_engine(model, parse_special=True, fast=False)
    assert (fast.name, reference.name) == ("numba", "tokenizers"), fast.note
    texts = [*awkward_texts(2000), "İſ'ſDON'T", *unicode_sweep()]
    assert_same_ids(fast, texts, lambda batch: rows_of(reference.encode(batch)))


def test_the_structures_are_those_that_were_published():
    def steps(fields):
        own = {name: fields[name] for name in ("normalizer", "pre_tokenizer")}
        found = Structure.of(json.dumps(own | {"model": {"type": "BPE"}, "added_tokens": []}))
        return found.normalizers, found.pre_tokenizers

    published = json.loads(shared("tokenizer-families.json").read_text())
    assert published.keys() == STRUCTURES.keys()
    for name, fields in published.items():
        assert steps(fields) == steps(STRUCTURES[name]), name
        for flag in "ignore_merges", "byte_fallback":
            assert fields["model_flags"].get(flag, False) == STRUCTURES[name]["model"].get(
                flag, False
            )


def added(*tokens):
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "special": False}
    return [plain | {"id": 60_000 + n} | token for n, token in enumerate(tokens)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "engine"),
    [
        (
            lambda: edited(
                GPT2,
                added_tokens=added(
                    {"content": "a<x", "normalized": True}, {"content": "<x>", "normalized": False}
                ),
            ),
            "numba",
        ),
        (
            lambda: edited(
                GPT2,
                added_tokens=added({"content": "<x>", "normalized": False, "single_word": True}),
            ),
            "numba",
        ),
        (lambda: edited(GPT2, pre_tokenizer=None), "numba"),
        (lambda: edited(GPT2, normalizer={"type": "NFKC"}), "numba"),
        (lambda: edited(GPT2, pre_tokenizer=split_by(r"\w+")), "numba"),
        (lambda: edited(GPT2, pre_tokenizer=split_by(r"(\w)\1")), "tokenizers"),
        (lambda: llama_2_like(byte_fallback=False), "numba"),
        # Saving again through `tokenizers` cures ids that are out of sequence or already taken.
        (
            lambda: edited(
                GPT2,
                added_tokens=added(
                    {"content": "<x>", "normalized": False}, {"content": "the", "normalized": False}
                ),
            ),
            "numba",
        ),
    ],
)
def test_edited_tokenizers_keep_their_ids(tmp_path, make, engine):
    path, texts = write(tmp_path / "edited.json", make()), ["a<x> other", "a\nb ﬁ", "日本 <x>"]
    source = write(tmp_path / "in.jsonl", jsonl(texts))
    report = tokenize(source, tmp_path / "out", tokenizer=path, eos=False)
    reference = Tokenizer.from_file(str(path))
    assert read_ids(tmp_path / "out") == [reference.encode(text).ids for text in texts]
    assert report.engine == engine
    assert bool(report.engine_note) == (engine == "tokenizers")


@pytest.mark.parametrize("normalized", [True, False])
@pytest.mark.parametrize("parse_special", [True, False])
def test_a_token_listed_twice_stays_special(tmp_path, normalized, parse_special):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip"], False) | {"normalized": normalized}
    twice = [{"id": 2, "content": "<x>", "special": special, **flags} for special in (True, False)]
    saved = {
        "added_tokens": twice,
        "normalizer": {"type": "Lowercase"},
        "model": {"type": "BPE", "vocab": {"a": 0, "x": 1}, "merges": []},
    }
    model = load_tokenizer(path := write(tmp_path / "twice.json", json.dumps(saved)))
    reference = Tokenizer.from_file(str(path))
    reference.encode_special_tokens = not parse_special
    engine = engines.choose_engine(model, parse_special=parse_special, fast=False)
    assert engine.encode(["a<x>a<X>"]).ids.tolist() == reference.encode("a<x>a<X>").ids
    assert model.special_tokens == (("<x>", 2),)


def in_an_old_layout(merges):
    """As GPT-2 is published: merges are strings, and later settings are absent."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocab = {token: n for n, token in enumerate([*alphabet, "ab", "bc", "abc"])}
    splits = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"vocab": vocab, "merges": merges}
    return edited(GPT2, model=model, pre_tokenizer=splits, added_tokens=[])


@pytest.mark.parametrize("merges", [["b c", "a b", "ab c"], ["a b", "b c", "ab c", "a b"]])
def test_a_file_that_tokenizers_completes_or_corrects_keeps_its_ids(tmp_path, merges):
    path = write(tmp_path / "old.json", in_an_old_layout(merges))
    engine = engines.choose_engine(load_tokenizer(path), parse_special=True, fast=True)
    expected = Tokenizer.from_file(str(path)).encode("abc").ids
    assert (engine.name, engine.encode(["abc"]).ids.tolist()) == ("numba", expected)
    assert len(expected) == 2  # the whole word is in the vocabulary, and must not be taken


BPE_AND_WORDPIECE = pytest.mark.parametrize("name", [GPT2, "google-bert/bert-base-uncased"])


def sabotage(monkeypatch, trigger):
    """Make the fast engine wrong on texts that hold `trigger`."""

    def build(*arguments, honest=pipeline.build):
        encode = honest(*arguments)
        return lambda texts: encode(PackedTexts.of([text.replace(trigger, "?") for text in texts]))

    monkeypatch.setattr(pipeline, "build", build)


@BPE_AND_WORDPIECE
def test_a_failed_probe_hands_the_work_to_tokenizers(monkeypatch, name):
    sabotage(monkeypatch, "日本語")
    engine = engines.choose_engine(load_tokenizer(name), parse_special=True, fast=True)
    assert engine.name == "tokenizers"
    assert "probe" in engine.note


@BPE_AND_WORDPIECE
@pytest.mark.parametrize("repeats", [1, 5000])
def test_a_failed_sample_stops_the_job(tmp_path, monkeypatch, name, repeats):
    sabotage(monkeypatch, "zebra")
    source = write(tmp_path / "in.jsonl", jsonl(["a zebra " * repeats] * 5))
    with pytest.raises(TokenizerError, match="--no-fast"):
        tokenize(source, tmp_path / "out", tokenizer=name)
    assert not list((tmp_path / "out").glob("[!.]*"))
    assert tokenize(source, tmp_path / "out", tokenizer=name, fast=False).engine == "tokenizers"

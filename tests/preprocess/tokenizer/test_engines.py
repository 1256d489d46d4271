"""Ids are exactly those of `tokenizers`, whichever engine does the work."""

import functools
import json
import random
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from dprep.formats.errors import TokenizerError
from dprep.preprocess import tokenize
from dprep.preprocess.tokenizer import engines
from dprep.preprocess.tokenizer.engines import AWKWARD
from dprep.preprocess.tokenizer.fast_loading import load_fastokens, start_preload
from dprep.preprocess.tokenizer.kernels.pipeline import Pipeline
from dprep.preprocess.tokenizer.load import from_json, load_tokenizer
from dprep.preprocess.tokenizer.structure import SPLIT_PATTERNS
from tests.support import GPT2, jsonl, prose, read_ids, write
from tests.tokenizer_support import SWEEP_SEED, byte_level, swept_characters

PYTHIA, SMOL = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"
# Name, engine, dtype, BOS, EOS.
PUBLISHED = [
    (GPT2, "fastokens", "uint16", [], 50256),
    (PYTHIA, "fastokens", "uint16", [], 0),
    (SMOL, "numba", "uint16", [], 0),
    ("FacebookAI/roberta-base", "fastokens", "uint16", [0], 2),
    ("google-bert/bert-base-uncased", "numba", "uint16", [101], 102),
    ("google-t5/t5-small", "numba", "uint16", [], 1),
    ("FacebookAI/xlm-roberta-base", "numba", "int32", [0], 2),
]
PIECES = [
    *(word for text in AWKWARD[:-1] for word in text.split(" ") if len(word) < 40),
    *" \t\n\r\0'.0aZé\u0301\u200d",
    *("  ", "'s", "<s>", "</s>", "<mask>", "[SEP]", "[UNK]", "<|endoftext|>", "<extra_id_0>"),
]


def awkward_texts(count=600):
    rng = random.Random(0)
    mixes = ["".join(rng.choices(PIECES, k=rng.randint(1, 12))) for _ in range(count)]
    return [*AWKWARD, *mixes, "", "x" * 20_000, " " * 20_000, " ".join(prose(600))]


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
    split = {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, byte_level(use_regex=False)]}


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


LLAMA_3 = split_by(SPLIT_PATTERNS["llama-3"])
METASPACE = {
    "normalizer": None,
    "pre_tokenizer": {
        "type": "Metaspace",
        "replacement": "▁",
        "prepend_scheme": "first",
        "split": False,
    },
}
ADMITTED = {
    "byte level": revealing,
    "prefix space": lambda: revealing(pre_tokenizer=byte_level(add_prefix_space=True)),
    "nfc": lambda: revealing(PYTHIA),
    "digits": lambda: revealing(SMOL),
    "llama-2": llama_2_like,
    "metaspace": lambda: json.dumps(json.loads(llama_2_like()) | METASPACE),
    "wordpiece": lambda: saved("google-bert/bert-base-uncased"),
    "unigram": lambda: saved("google-t5/t5-small"),
    "missing bytes": lambda: edited(SMOL, pre_tokenizer=LLAMA_3),
    "llama-3": lambda: revealing(pre_tokenizer=LLAMA_3),
    "whole words": lambda: edited(GPT2, pre_tokenizer=LLAMA_3, model=whole_words_first()),
    "qwen-2": lambda: revealing(PYTHIA, pre_tokenizer=split_by(SPLIT_PATTERNS["qwen-2"])),
    "o200k": lambda: revealing(pre_tokenizer=split_by(SPLIT_PATTERNS["o200k"])),
}


BY_KERNELS = "digits", "llama-2", "metaspace", "wordpiece", "unigram"


@functools.cache
def unicode_sweep():
    context = "a{0}'s 1{0}2  {0}e{0}\u0301\u0323 '{0}t{0}The'{0}e'l{0}x\n\n{0}"
    return list(map(context.format, swept_characters()))


@pytest.mark.parametrize("structure", ADMITTED)
def test_admitted_structures_are_exact_across_unicode(structure):
    model = from_json(structure, ADMITTED[structure]())
    fast = engines.choose_engine(model, parse_special=True, fast=True)
    reference = engines.choose_engine(model, parse_special=True, fast=False)
    engine = "numba" if structure in BY_KERNELS else "fastokens"
    assert (fast.name, reference.name) == (engine, "tokenizers"), fast.note
    texts = [*awkward_texts(2000), "İſ'ſDON'T", *unicode_sweep()]
    for start in range(0, len(texts), 20_000):
        batch = texts[start : start + 20_000]
        found, expected = fast.encode(batch), reference.encode(batch)
        assert found.lengths.tolist() == expected.lengths.tolist()
        assert (found.ids == expected.ids).all()


def test_every_split_pattern_is_swept():
    assert SPLIT_PATTERNS.keys() <= ADMITTED.keys()


def added(*tokens):
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "special": False}
    return [plain | {"id": 60_000 + n} | token for n, token in enumerate(tokens)]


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
            "tokenizers",
        ),
        (lambda: edited(GPT2, pre_tokenizer=None), "numba"),
        (lambda: edited(GPT2, normalizer={"type": "NFKC"}), "numba"),
        (lambda: edited(GPT2, pre_tokenizer=split_by(r"\w+")), "tokenizers"),
        (lambda: llama_2_like(byte_fallback=False), "numba"),
        # Saving again through `tokenizers` cures ids that are out of sequence or already taken.
        (
            lambda: edited(
                GPT2,
                added_tokens=added(
                    {"content": "<x>", "normalized": False}, {"content": "the", "normalized": False}
                ),
            ),
            "fastokens",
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


@pytest.mark.parametrize(
    ("merges", "kept"),
    [(["b c", "a b", "ab c"], True), (["a b", "b c", "ab c", "a b"], False)],
    ids=["completed", "corrected"],
)
def test_a_preload_is_kept_unless_tokenizers_corrects_the_file(tmp_path, merges, kept):
    path = write(tmp_path / "old.json", in_an_old_layout(merges))
    model = load_tokenizer(path, to_encode=True)
    tokenizer, _ = load_fastokens(model)
    assert (tokenizer is start_preload(path.read_text()).tokenizer.result()) is kept
    expected = Tokenizer.from_file(str(path)).encode("abc").ids
    assert tokenizer.encode("abc").ids == expected
    assert len(expected) == 2  # the whole word is in the vocabulary, and must not be taken


BOTH_ENGINES = pytest.mark.parametrize("name", [GPT2, "google-bert/bert-base-uncased"])


def sabotage(monkeypatch, trigger):
    """Make the fast engines wrong on texts that hold `trigger`."""

    def wrong(texts):
        return [text.replace(trigger, "?") for text in texts]

    def load(model):
        real, has_dummy_ids = load_fastokens(model)
        encode = lambda texts, **flags: real.encode_batch_flat(wrong(texts), **flags)  # noqa: E731
        return SimpleNamespace(encode_batch_flat=encode), has_dummy_ids

    honest = Pipeline.encode
    monkeypatch.setattr(Pipeline, "encode", lambda self, texts: honest(self, wrong(texts)))
    monkeypatch.setattr(engines, "load_fastokens", load)


@BOTH_ENGINES
def test_a_failed_probe_hands_the_work_to_tokenizers(monkeypatch, name):
    sabotage(monkeypatch, "日本語")
    engine = engines.choose_engine(load_tokenizer(name), parse_special=True, fast=True)
    assert engine.name == "tokenizers"
    assert "probe" in engine.note


@BOTH_ENGINES
@pytest.mark.parametrize("repeats", [1, 5000])
def test_a_failed_sample_stops_the_job(tmp_path, monkeypatch, name, repeats):
    sabotage(monkeypatch, "zebra")
    source = write(tmp_path / "in.jsonl", jsonl(["a zebra " * repeats] * 5))
    with pytest.raises(TokenizerError, match="--no-fast"):
        tokenize(source, tmp_path / "out", tokenizer=name)
    assert not list((tmp_path / "out").glob("[!.]*"))
    assert tokenize(source, tmp_path / "out", tokenizer=name, fast=False).engine == "tokenizers"

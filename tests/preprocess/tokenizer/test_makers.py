"""The files that Meta, Qwen and Mistral publish, against the libraries that they are made for."""

import base64
import functools
import importlib
import io
import json
import random
import runpy
import sys
from importlib.metadata import distribution
from unittest.mock import Mock

import pytest
import sentencepiece
import tiktoken
from tiktoken_ext import openai_public
from tokenizers import normalizers

from dprep.formats.errors import TokenizerError
from dprep.preprocess import tokenize
from dprep.preprocess.tokenizer.engines import AWKWARD, choose_engine
from dprep.preprocess.tokenizer.load import from_sentencepiece, load_tokenizer
from tests.support import GPT2, jsonl, prose, read_ids, write
from tests.tokenizer_support import SWEEP_SEED, assert_same_ids, awkward_texts, unicode_sweep

pytestmark = pytest.mark.slow


def published(package, path):
    return distribution(package).locate_file(f"{package.replace('-', '_')}/{path}")


def mistral(name):
    return published("mistral-common", f"data/{name}")


def llama(generation):
    module = importlib.import_module(f"llama_models.{generation}.tokenizer")
    theirs = module.Tokenizer(path := published("llama-models", f"{generation}/tokenizer.model"))
    encode = functools.partial(theirs.model.encode, allowed_special="all")
    return path.parent, encode, theirs.special_tokens, [theirs.bos_id], theirs.eos_id


def qwen():
    with pytest.MonkeyPatch.context() as patch:  # the rest of its package is not installed
        patch.setitem(sys.modules, "qwen_agent", Mock())
        patch.setitem(sys.modules, "qwen_agent.log", Mock())
        theirs = runpy.run_path(published("qwen-agent", "utils/tokenization_qwen.py"))["tokenizer"]
    path = published("qwen-agent", "utils/qwen.tiktoken")
    # Qwen's tokenizer.json has the NFC of `tokenizers`, which knows fewer marks than Python's.
    nfc, encode = normalizers.NFC().normalize_str, theirs.tokenizer.encode
    assert theirs.encode("e\u0301") == encode("é")
    special, eos = theirs.special_tokens, theirs.eod_id
    return path, lambda text: encode(nfc(text), allowed_special="all"), special, [], eos


def tekken():
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    theirs = Tekkenizer.from_file(path := mistral("tekken_240911.json"))
    special = {theirs.id_to_piece(id_): id_ for id_ in range(theirs.num_special_tokens)}
    encode = functools.partial(theirs.encode, bos=False, eos=False)
    return path, encode, special, [theirs.bos_id], theirs.eos_id


def pieces(name):
    theirs = sentencepiece.SentencePieceProcessor(str(path := mistral(name)))
    ids = [n for n in range(len(theirs)) if theirs.is_control(n) or theirs.is_unknown(n)]
    return path, theirs.encode, {theirs.id_to_piece(n): n for n in ids}, [], theirs.eos_id()


MAKERS = {
    "llama3": lambda: llama("llama3"),
    "llama4": lambda: llama("llama4"),
    "qwen": qwen,
    "tekken": tekken,
    "mistral v1": lambda: pieces("tokenizer.model.v1"),
    "mistral v3": lambda: pieces("mistral_instruct_tokenizer_240323.model.v3"),
    "mistral v7": lambda: pieces("mistral_instruct_tokenizer_241114.model.v7"),
}


@pytest.mark.parametrize("maker", MAKERS)
def test_a_published_file_gives_its_makers_ids(tmp_path, maker):
    path, encode, special, bos, eos = MAKERS[maker]()
    texts = [*awkward_texts(1000, [*[*special][:20], "[REF]", "▁"]), *unicode_sweep()]
    report = tokenize(write(tmp_path / "in.jsonl", jsonl(texts)), tmp_path / "out", tokenizer=path)
    assert (report.engine, report.engine_note) == ("numba", "")
    found = zip(filter(None, texts), read_ids(tmp_path / "out"), strict=True)
    assert [text for text, ids in found if ids != [*bos, *encode(text), eos]][:3] == []
    assert dict(load_tokenizer(path).special_tokens) == special


def small_ranks(count=3000):
    lines = published("llama-models", "llama3/tokenizer.model").read_text().splitlines()
    return lines[:count]


@pytest.mark.parametrize("kind", ["cl100k", "o200k"])
def test_a_kind_splits_as_tiktoken_does(tmp_path, monkeypatch, kind):
    lines = small_ranks()
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(str.split, lines)}
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: ranks)
    theirs = tiktoken.Encoding(**getattr(openai_public, f"{kind}_base")())
    model = load_tokenizer(write(tmp_path / "own.tiktoken", "\n".join(lines)), kind)
    engine = choose_engine(model, parse_special=True, fast=True)
    assert (engine.name, model.eos_id) == ("numba", theirs.eot_token)
    texts = awkward_texts(2000, [*theirs.special_tokens_set])
    assert_same_ids(
        engine, texts, lambda batch: [theirs.encode(t, allowed_special="all") for t in batch]
    )


def test_ranks_in_any_order_merge_as_in_tiktoken(tmp_path):
    """Published ranks follow their training. These hold ties, and tokens that no merge makes."""
    for seed in range(200 if SWEEP_SEED else 10):
        rng = random.Random(seed)
        words = {"".join(rng.choices("ab", k=rng.randint(2, 7))).encode() for _ in range(60)}
        tokens = [*(bytes([n]) for n in range(256)), *rng.sample(sorted(words), len(words))]
        lines = (f"{base64.b64encode(token).decode()} {n}\n" for n, token in enumerate(tokens))
        model = load_tokenizer(write(tmp_path / "ranks", "".join(lines)), "llama3")
        ranks = {token: n for n, token in enumerate(tokens)}
        theirs = tiktoken.Encoding("", pat_str=".+", mergeable_ranks=ranks, special_tokens={})
        texts = ["".join(rng.choices("ab", k=rng.choice([3, 6, 20, 200]))) for _ in range(100)]
        engine = choose_engine(model, parse_special=True, fast=True)
        assert_same_ids(engine, texts, functools.partial(theirs.encode_batch, num_threads=1))


def test_a_config_names_the_special_tokens_of_ranks(tmp_path):
    write(tmp_path / "tiktoken.model", "\n".join(small_ranks()))
    named = {"3002": {"content": "<|im_end|>", "special": True}}
    config = {"added_tokens_decoder": named, "eos_token": "<|im_end|>"}
    write(tmp_path / "tokenizer_config.json", json.dumps(config))
    model = load_tokenizer(tmp_path, "kimi")
    assert model.special_tokens[:3] == (("[BOS]", 3000), ("[EOS]", 3001), ("<|im_end|>", 3002))
    assert (model.eos_id, model.added_before) == (3002, ())


def test_ranks_are_recognised_however_they_were_saved(tmp_path):
    path = published("llama-models", "llama3/tokenizer.model")
    saved = write(
        tmp_path / "ranks.txt", "\ufeff" + path.read_text().replace("\n", "\r\n") + "\r\n"
    )
    assert load_tokenizer(saved).checksum == load_tokenizer(path).checksum


@pytest.mark.parametrize(
    ("edit", "kind", "message"),
    [
        (list, None, "dprep tokenize --tokenizer-kind"),
        (lambda lines: [*lines[:9], "<html>", *lines[9:]], "qwen", "line 10: expected base64"),
        (lambda lines: [*lines, "IQ== 5000"], "qwen", "comes twice"),
        (lambda lines: [*lines, "IQ 5000"], "qwen", "not base64"),
        (lambda lines: lines[1:], "qwen", "lacks a rank for some single bytes"),
    ],
)
def test_ranks_that_cannot_be_trusted_are_refused(tmp_path, edit, kind, message):
    with pytest.raises(TokenizerError, match=message):
        load_tokenizer(write(tmp_path / "ranks", "\n".join(edit(small_ranks(300)))), kind)


def test_a_kind_is_not_passed_over(dprep, tmp_path):
    source = write(tmp_path / "in.jsonl", jsonl("a"))
    ran = dprep(
        "tokenize", source, "-o", tmp_path / "out", "--tokenizer", GPT2, "--tokenizer-kind", "qwen"
    )
    assert (ran.code, "is for tiktoken's ranks" in ran.err) == (2, True)


def trained(**settings):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*prose(300), *AWKWARD[:-1]]),
        model_writer=(model := io.BytesIO()),
        **{"vocab_size": 700, "hard_vocab_limit": False, "minloglevel": 2} | settings,
    )
    return from_sentencepiece("trained", model.getvalue())


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"normalization_rule_name": "nfkc_cf", "add_dummy_prefix": False, "byte_fallback": True},
        {"normalization_rule_name": "identity", "user_defined_symbols": ["\n", "▁▁", "e▁", "<b>"]},
        {
            "remove_extra_whitespaces": False,
            "user_defined_symbols": ["\n", "<b>"],
            "split_by_whitespace": False,
        },
    ],
)
def test_sentencepiece_models_run_on_the_kernels(kind, settings):
    model = trained(model_type=kind, **settings)
    engine = choose_engine(model, parse_special=False, fast=True)
    assert (engine.name, engine.note) == ("numba", "")
    long = " ".join(prose(4000))  # its sum of scores starts again from 0
    for texts in [*awkward_texts(), long, "a<b>b"], unicode_sweep(), ["<b>\u0338"]:
        assert_same_ids(engine, texts, model.sentencepiece.encode)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model_type": "char"}, "word or character"),
        ({"treat_whitespace_as_suffix": True}, "after words"),
    ],
)
def test_other_sentencepiece_models_say_why_they_are_slow(settings, reason):
    engine = choose_engine(trained(**settings), parse_special=False, fast=True)
    assert (engine.name, reason in engine.note) == ("sentencepiece", True)


def test_a_field_that_sentencepiece_passes_over_is_left_to_it():
    model = from_sentencepiece("odd", trained().content + b"\x10\x01")
    engine = choose_engine(model, parse_special=False, fast=True)
    assert (engine.name, "unknown form" in engine.note) == ("sentencepiece", True)


def test_a_piece_that_is_not_utf8_is_refused():
    content = trained(model_type="bpe").content.replace(b"quick", b"qu\xffck")
    with pytest.raises(TokenizerError, match="cannot load damaged"):
        from_sentencepiece("damaged", content)

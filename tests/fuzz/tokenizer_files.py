"""The files of tokenizers' makers, and split patterns, each beside the library that it is for."""

import base64
import functools
import json
from unittest import mock

import tiktoken

from benchmarks.tokenizer_structures import split
from dprep.formats.base import saved as cache
from dprep.preprocess.tokenizer import load
from dprep.preprocess.tokenizer.engines import AWKWARD, choose_engine
from dprep.preprocess.tokenizer.kernels.regex import Regex
from dprep.preprocess.tokenizer.kernels.splits import RegexSplitter
from dprep.preprocess.tokenizer.ranks import PATTERNS
from tests.fuzz.target import saved, target
from tests.preprocess.tokenizer.test_kernels import (
    ASSERTIONS,
    ATOMS,
    BEHAVIORS,
    REPEATS,
    their_words,
    words_of,
)
from tests.preprocess.tokenizer.test_makers import trained
from tests.tokenizer_support import rows_of

BYTES = [bytes([number]) for number in range(256)]
TOKENS = [b"ab", b"ba", b"aba", b" a", "é".encode()]
TEXTS = ["ababa baab é", "aaab  éS'1٣\n.日ſ🙂", *AWKWARD[:4]]
PATTERN_WORDS = [
    *ATOMS,
    *ASSERTIONS,
    *filter(None, REPEATS),
    "(?i)",
    "(?:",
    "(?>",
    "(?=",
    "[^",
    "|",
]


def _only_code_is_saved(name, make, beside=None, load_or_make=cache.load_or_make):
    return load_or_make(name, make, beside) if beside else memoryview(make())


unsaved = mock.patch.object(cache, "load_or_make", _only_code_is_saved)
"""Each input would otherwise leave a file in the cache."""


def encoded(model, texts, *, fast=False):
    return rows_of(choose_engine(model, parse_special=False, fast=fast).encode(texts))


def in_base64(token):
    return base64.b64encode(token).decode()


def rank_lines(tokens, first=0):
    return "".join(f"{in_base64(token)} {n}\n" for n, token in enumerate(tokens, first)).encode()


@target(lambda: [rank_lines(TOKENS, 256)], words=["==", "\r\n", "\t", "YWJh"], max_size=200)
@unsaved
def ranks(data):
    """The input follows the ranks of the single bytes, without which every file is refused."""
    model = load.load_tokenizer(saved(data := rank_lines(BYTES) + data), "llama3")
    words = data.decode().split()
    known = dict(zip(map(base64.b64decode, words[::2]), map(int, words[1::2]), strict=True))
    theirs = tiktoken.Encoding(
        "", pat_str=PATTERNS["llama3"], mergeable_ranks=known, special_tokens={}
    )
    texts = [*TEXTS, b"".join([*known][256:]).decode(errors="ignore")]
    assert encoded(model, texts) == list(map(theirs.encode, texts))


def entries(tokens, first=0):
    return [{"rank": n, "token_bytes": in_base64(token)} for n, token in enumerate(tokens, first)]


def with_single_bytes(data):
    return data.replace(b"@", json.dumps(entries(BYTES))[1:-1].encode(), 1)


def tekken_files():
    config = {"pattern": r"\s?\S+|\s", "default_vocab_size": 264, "default_num_special_tokens": 3}
    special = [{"rank": n, "token_str": name} for n, name in enumerate(["<unk>", "<s>", "</s>"])]
    file = {"config": config, "vocab": ["@", *entries(TOKENS, 256)], "special_tokens": special}
    return [json.dumps(file).replace('"@"', "@")]


def check_ids(model):
    assert all(0 <= id_ < model.vocab_size for row in encoded(model, TEXTS) for id_ in row)
    assert model.decode(encoded(model, ["a"])[0]) == "a"


@target(tekken_files, words=["null", "-1", "[]", '""', "\\u0000", "9" * 20], max_size=700)
@unsaved
def tekken(data):
    """An @ stands for the entries of the single bytes."""
    check_ids(load.load_tokenizer(saved(with_single_bytes(data))))


@target(lambda: ["[@, " + json.dumps(entries(TOKENS, 256))[1:]], words=["null"], max_size=400)
@unsaved
def megatrons_rank_list(data):
    path, special = saved(with_single_bytes(data)), ["<unk>", "<s>", "</s>"]
    check_ids(load.from_rank_list(path, PATTERNS["tekken"], special, 3, 262))


@functools.cache
def small_models():
    usual = {"vocab_size": 50, "character_coverage": 0.98, "normalization_rule_name": "identity"}
    kinds = {"model_type": "bpe", "user_defined_symbols": ["<b>"]}, {"model_type": "unigram"}
    return [trained(**usual, **kind).content for kind in kinds]


@target(small_models, max_size=1500, compiled=True)
@unsaved
def sentencepiece(data):
    model = load.load_tokenizer(saved(data))
    texts = ["the quick fox  of <b> it's", *TEXTS]
    assert encoded(model, texts, fast=True) == encoded(model, texts)


@target(PATTERNS.values, words=PATTERN_WORDS, max_size=400)
def pattern_syntax(data):
    """Many more of these fit in a second than of `pattern_words`."""
    Regex(data.decode(errors="ignore"))


def short_patterns():
    return r"\s+(?!\S)|\s+", r"(?i:'s)|a++b?", r"\d{1,3}(?=\b)", r"(?<=a)[^\s]*?\z"


@target(short_patterns, words=PATTERN_WORDS, max_size=40, compiled=True)
@unsaved
def pattern_words(data):
    how = data.decode(errors="ignore"), BEHAVIORS[len(data) % len(BEHAVIORS)], len(data) % 3 == 0
    try:
        theirs = their_words(split(*how), *TEXTS)
    except Exception:  # such a tokenizer does not load
        return
    assert words_of(RegexSplitter(*how), *TEXTS) == theirs

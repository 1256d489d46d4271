"""dprep's own kernels, step by step and in random company, against `tokenizers`."""

import functools
import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tokenizers import Tokenizer

from benchmarks.tokenizer_structures import byte_level, split
from dprep.formats.corpus.packed import PADDING, PackedTexts
from dprep.formats.errors import TokenizerError
from dprep.preprocess.tokenizer.engines import choose_engine
from dprep.preprocess.tokenizer.hub import hub_folder
from dprep.preprocess.tokenizer.kernels import pipeline
from dprep.preprocess.tokenizer.kernels.added import AddedTokens
from dprep.preprocess.tokenizer.kernels.classes import tokenizer_with
from dprep.preprocess.tokenizer.kernels.common_splits import DIGITS_IN_A_WORD, CommonSplitter
from dprep.preprocess.tokenizer.kernels.regex import ANY
from dprep.preprocess.tokenizer.kernels.splits import RegexSplitter
from dprep.preprocess.tokenizer.kernels.word_cache import WordCache
from dprep.preprocess.tokenizer.load import from_json
from dprep.preprocess.tokenizer.ranks import PATTERNS
from dprep.preprocess.tokenizer.structure import GPT2_PATTERN, AddedToken, NoFastEngine, Structure
from tests.tokenizer_support import SWEEP_SEED, swept_characters

BEHAVIORS = "Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"
BERT = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
NORMALIZERS = {
    "uncased": BERT | {"strip_accents": None, "lowercase": True},
    "cased": BERT | {"strip_accents": None, "lowercase": False},
    **{kind: {"type": kind} for kind in ("Lowercase", "StripAccents")},
    **{kind: {"type": kind} for kind in ("NFC", "NFD", "NFKC", "NFKD")},
}
SPLITTERS = {
    **{kind: {"type": kind} for kind in ("BertPreTokenizer", "Whitespace", "WhitespaceSplit")},
    "digits": {"type": "Digits", "individual_digits": True},
    "numbers": {"type": "Digits", "individual_digits": False},
    **{f"punctuation {how}": {"type": "Punctuation", "behavior": how} for how in BEHAVIORS},
}


@functools.cache
def precompiled():
    with open(f"{hub_folder('google-t5/t5-small')}/tokenizer.json") as file:
        return json.load(file)["normalizer"]


def swept_texts(context):
    swept = swept_characters()
    for start in range(0, len(swept), 200):
        yield "".join(map(context.format, swept[start : start + 200]))


def words_of(splitter, *texts):
    text = PackedTexts.of(texts).text
    words = (text[start:end].tobytes() for start, end in zip(*splitter.words(text), strict=True))
    return [None if word == b"\xff" else word.decode() for word in words]


def their_words(step, *texts):
    pieces = tokenizer_with(pre_tokenizer=step).pre_tokenizer.pre_tokenize_str
    return [word for t in texts for word in (*(t[a:b] for _, (a, b) in pieces(t)), None)]


def test_every_step_is_swept():
    assert {s["type"] for s in [*NORMALIZERS.values(), precompiled()]} == {
        *pipeline.CLUSTER_NORMALIZERS
    }
    assert {step["type"] for step in SPLITTERS.values()} >= {*pipeline.WORD_PATTERNS}


@pytest.mark.parametrize("name", [*NORMALIZERS, "Precompiled"])
def test_clusters_normalize_as_whole_texts_do(name):
    """A character may compose with, reorder with or swallow what is on either side of it."""
    step = NORMALIZERS.get(name) or precompiled()
    [ours], theirs = pipeline.normalizer(step), tokenizer_with(normalizer=step).normalizer
    for text in swept_texts("E{0}\u0323 ª{0}ª가{0}\u11a8 a\u302e{0}\u1b44 {0}{0}\n"):
        normal = ours(PackedTexts.of([text]).text)[: -PADDING - 1]
        assert normal.tobytes().decode() == theirs.normalize_str(text)


@pytest.mark.parametrize("name", [*SPLITTERS, "ByteLevel"])
def test_words_are_cut_in_the_same_places(name):
    step = SPLITTERS.get(name) or byte_level(use_regex=True)
    ours = next(pipeline.pre_tokenizer(step))
    for text in swept_texts("a{0}'s1{0}.{0}  {0}{0}'{0}\n"):
        assert words_of(ours, text) == their_words(step, text)


@pytest.mark.parametrize("name", SPLITTERS)
def test_a_batch_of_no_texts_stays_empty(name):
    """A tokenizer without added tokens is probed with one."""
    [step] = pipeline.pre_tokenizer(SPLITTERS[name])
    assert len(step(PackedTexts.of([]).text)) == PADDING


def test_a_single_word_token_has_no_word_character_beside_it():
    saved = {"model": bpe(), "added_tokens": [added_token("<x>") | {"single_word": True}]}
    model, texts = from_json("single", json.dumps(saved)), [*swept_texts("{0}<x> a <x>{0} b ")]
    ours, theirs = (choose_engine(model, parse_special=True, fast=fast) for fast in (True, False))
    assert ours.name == "numba"
    assert np.array_equal(ours.encode(texts).ids, theirs.encode(texts).ids)


ATOMS = [*"aab é'", r"\s", r"\S", r"\d", r"\w", r"\n", ".", r"[^\s\p{L}\p{N}]", r"\p{L}", "(?i:s)"]
ASSERTIONS = ["^", "$", r"\A", r"\z", r"\Z", r"\b", r"\B", "(?<=a)", r"(?<!\s)"]
REPEATS = [*[""] * 6, *"?*++", "??", "*?", "+?", "?+", "*+", "++", "{2}", "{1,3}", "{,2}", "{2,}?"]


def random_pattern(rng, depth=0):
    def part():
        if depth < 2 and rng.random() < 0.2:
            opening = rng.choice(["(", "(?:", "(?>", "(?>", "(?=", "(?!"])
            repeat = "" if opening[-1] in "=!" else rng.choice(REPEATS)
            return f"{opening}{random_pattern(rng, depth + 1)}){repeat}"
        return (
            rng.choice(ASSERTIONS)
            if rng.random() < 0.1
            else rng.choice(ATOMS) + rng.choice(REPEATS)
        )

    return "|".join(
        "".join(part() for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 3))
    )


def test_random_patterns():
    admitted, rounds = 0, 3000 if SWEEP_SEED else 150
    for seed in range(SWEEP_SEED * rounds, (SWEEP_SEED + 1) * rounds):
        rng = random.Random(seed)
        how = random_pattern(rng), rng.choice(["Isolated"] * 3 + [*BEHAVIORS]), rng.random() < 0.3
        try:
            ours = RegexSplitter(*how)
        except NoFastEngine:
            continue
        admitted += 1
        texts = [
            "".join(rng.choices("aaab  éS'1٣\n.日ſ🙂", k=rng.randint(0, 12))) for _ in range(40)
        ]
        assert words_of(ours, *texts) == their_words(split(*how), *texts), (seed, how)
    assert admitted > rounds / 2


@pytest.mark.parametrize(
    "pattern", [GPT2_PATTERN, *PATTERNS.values(), r"\d{1,3}(?=(?:\d{3})*\b)", r"(?=(\d{3})+(?!\d))"]
)
def test_long_runs_cross_the_stretches_that_are_matched_side_by_side(pattern):
    rng = random.Random(SWEEP_SEED)
    pieces = [*"aA1 \n\r'.日٣\u3000\u0301/", "'ll", "'S", "'ſ", " \n"]
    text = "".join(
        rng.choice(pieces) * rng.choice([*[1, 1, 2, 5] * 150, 70, 3000]) for _ in range(6000)
    )
    assert words_of(RegexSplitter(pattern), text) == their_words(split(pattern), text)


@pytest.mark.parametrize(
    "pattern",
    [
        f"(?i){GPT2_PATTERN}",
        r"a(?i)b|\p{Lu}|\P{Ll}\d",
        r"(?i:['’]s|’re|0x[0-9a-f]+|[r-t]|[^a-z\s])",
        r"(?i)\w\S|[^\P{Ll}]|.\W",
        r"(?>[^\r\n\p{L}\p{N}]?)(?>\p{L}+)|(?>\p{N}{1,3})|(?>\s+)\S",
        r"(?<letters>\p{L}\p{M}*)++|\p{N}{1,3}+|[\x{10000}-\x{10FFFF}]",
    ],
)
def test_other_ways_to_write_a_pattern(pattern):
    rng = random.Random(SWEEP_SEED)
    pieces = [
        *"aAbBsStT '’1\n.ſßẞﬆK\u0301\u0345ιİıŉ🙂\U0010ffff",
        "ss",
        "RE",
        "0Xf",
        "i\u0307",
        "ʼn",
    ]
    texts = ["".join(rng.choices(pieces, k=rng.randint(0, 20))) for _ in range(500)]
    assert words_of(RegexSplitter(pattern), *texts) == their_words(split(pattern), *texts)


@pytest.mark.parametrize("pattern", DIGITS_IN_A_WORD)
def test_the_patterns_that_are_written_by_hand_agree_with_their_tables(pattern):
    rng = random.Random(SWEEP_SEED)
    pieces = [*"aAé日𝒜1٣𝟙    \n\n\r\t\xa0\u3000''.，🙂\u0301\0sSſ", "ll", "RE", "'v", " \n"]
    counts = [*[1] * 40, 2, 2, 3, 4, 19, 20, 29, 57, 58, 60, 64, 130]
    texts = [
        "".join(rng.choice(pieces) * rng.choice(counts) for _ in range(rng.randint(0, 40)))
        for _ in range(200_000 if SWEEP_SEED else 5000)
    ]
    text = AddedTokens({"sS": AddedToken(70_000, "sS")})(PackedTexts.of(texts).text)
    by_hand, by_table = CommonSplitter(pattern).words(text), RegexSplitter(pattern).words(text)
    assert np.array_equal(by_hand, by_table)


@pytest.mark.parametrize(
    "pattern",
    [
        r"(a)\1",
        "(?i:ss)",
        r"(?i)[\p{L}]",
        "(?i)ß",
        "(?i)[a-ÿ]",
        r"[a-\x{10FFF0}]",
        "(?<=ab)c",
        "(a*)*b",
        "a{2000}",
    ],
)
def test_a_pattern_that_is_not_proven_is_refused(pattern):
    with pytest.raises(NoFastEngine, match="its pattern"):
        RegexSplitter(pattern)


LETTERS = [*"aabbcsteE   ''.1\n\r\t\x01#▁éé日🙂\u0301\u0323\u3000\u00a0\u200d\ufdfaΣİ", "ll", "re"]
ADDED = ["<s>", "<s>a", "a<", "ab", " b", "É", "  ", "日 "]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
EDITS = [
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    {"type": "Replace", "pattern": {"String": "''"}, "content": '"'},
    {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "},
    {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": "▁"},
    {"type": "Replace", "pattern": {"String": "a"}, "content": ""},
    BERT | {"clean_text": False, "strip_accents": True, "lowercase": False},
    {"type": "Strip", "strip_left": True, "strip_right": False},
    {"type": "Strip", "strip_left": False, "strip_right": True},
    {"type": "Strip", "strip_left": True, "strip_right": True},
]


def random_model(rng, kind, letters):
    """Small alphabets, so that merges chain, scores tie and characters are missing."""
    flip = lambda: rng.random() < 0.5  # noqa: E731
    tokens, merges = sorted({*rng.sample(letters, len(letters) - 3)}), []
    for _ in range(150):
        pair = rng.choice(tokens), rng.choice(tokens[:20])
        if len("".join(pair)) < 7 and pair not in merges:
            merges.append(pair)
            tokens.append("".join(pair))
    fallback = kind != "WordPiece" and "Ġ" not in letters and flip()
    tokens = ["<unk>", *dict.fromkeys(tokens), *BYTES * fallback]
    if kind == "Unigram":
        vocab = [[token, -rng.choice([0.1, 0.2, 0.3, 0.7, 9.0])] for token in tokens]
        return {"type": kind, "vocab": vocab, "unk_id": 0, "byte_fallback": fallback}
    prefix = rng.choice(["##", "", "a"])
    if kind == "WordPiece":
        tokens = [*dict.fromkeys([*tokens, *(prefix + token for token in tokens if flip())])]
    model = {"type": kind, "vocab": {token: number for number, token in enumerate(tokens)}}
    if kind == "WordPiece":
        limit = {"max_input_chars_per_word": rng.choice([0, 4, 100, 100, 1 << 63])}
        return model | limit | {"unk_token": "<unk>", "continuing_subword_prefix": prefix}
    merges = rng.sample(merges, len(merges)) if flip() else merges
    flags = {"fuse_unk": flip(), "ignore_merges": flip() and flip(), "byte_fallback": fallback}
    return model | flags | {"merges": merges, "unk_token": "<unk>" if flip() else None}


def random_tokenizer(rng):
    flip = lambda: rng.random() < 0.5  # noqa: E731
    kind = rng.choice(["BPE", "BPE", "Unigram", "WordPiece"])
    scheme = rng.choice(["always", "first", "never"])
    metaspace = {"type": "Metaspace", "prepend_scheme": scheme, "split": flip()}
    metaspace["replacement"] = rng.choice("▁▁ a")
    how = rng.choice(BEHAVIORS), flip() and flip()
    by_text = split(rng.choice([" ", " ", "ab"]), *how, kind="String")
    choices = [*SPLITTERS.values(), split(r"\p{L}+|\d", *how), *[metaspace, by_text] * 3]
    splits = rng.sample(choices, rng.choice([0, 0, 1, 1, 2]))
    letters = sorted({*"".join(LETTERS)})
    if kind == "BPE" and flip():
        place = len(splits) if flip() else rng.randint(0, len(splits))
        splits.insert(place, byte_level(add_prefix_space=flip(), use_regex=flip()))
        letters = [*"abcstelr'.1ĠĠĊÃ©âĸģæĹ¥"]
    steps = rng.sample([*NORMALIZERS.values(), *EDITS], rng.choice([0, 0, 1, 2, 3]))
    steps = [precompiled()] * (rng.random() < 0.1) + steps
    added = [
        {"id": 1000 + number, "content": content, "single_word": flip() and flip()}
        | {flag: flip() for flag in ("lstrip", "rstrip", "special", "normalized")}
        for number, content in enumerate(rng.sample(ADDED, rng.randint(0, 3)))
    ]
    return {
        "model": random_model(rng, kind, letters),
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
        "added_tokens": added,
    }


def test_random_tokenizers():
    admitted, rounds = 0, 4000 if SWEEP_SEED else 120
    for seed in range(SWEEP_SEED * rounds, (SWEEP_SEED + 1) * rounds):
        rng = random.Random(seed)
        model = from_json("random", json.dumps(random_tokenizer(rng)))
        reference = Tokenizer.from_buffer(model.content)
        reference.encode_special_tokens = as_text = rng.random() < 0.3
        try:
            ours = pipeline.build(model, Structure.of(model.content), not as_text)
        except NoFastEngine:
            continue
        admitted += 1
        pieces = [*LETTERS, *ADDED, "<unk>"]
        texts = [
            "".join(rng.choices(pieces, k=rng.choice([0, 1, 3, 9, 60, 200]))) for _ in range(40)
        ]
        ids, offsets = ours(PackedTexts.of(texts))
        for text, found in zip(texts, np.split(ids, offsets[1:-1]), strict=True):
            assert found.tolist() == reference.encode(text).ids, (seed, text)
    assert admitted > rounds / 2


def bpe(**changes):
    return {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []} | changes


def wordpiece(vocab):
    settings = {"unk_token": "a", "continuing_subword_prefix": "", "max_input_chars_per_word": 9}
    return {"type": "WordPiece", "vocab": vocab} | settings


def added_token(content):
    flags = "single_word", "lstrip", "rstrip", "special", "normalized"
    return {"id": 9, "content": content} | dict.fromkeys(flags, False)


@pytest.mark.parametrize(
    ("saved", "reason"),
    [
        ({"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}}, "WordLevel model"),
        ({"model": {"type": "Unigram", "vocab": [["a", 0.0]]}}, "no unknown token"),
        ({"model": bpe(unk_token="<unk>")}, "lacks its unknown token"),
        ({"model": bpe(byte_fallback=True)}, "lacks some bytes"),
        ({"model": bpe(end_of_word_suffix="</w>")}, "marks the parts of words"),
        ({"model": bpe(vocab={"a": 1 << 20})}, "over a million"),
        (
            {
                "model": bpe(vocab={"a": 0, "b": 2}),
                "added_tokens": [*map(added_token, ["<s>", "b"])],
            },
            "share an id",
        ),
        ({"model": bpe(), "normalizer": {"type": "Nmt"}}, "Nmt normalizer"),
        ({"model": bpe(), "pre_tokenizer": {"type": "UnicodeScripts"}}, "UnicodeScripts pre-tok"),
    ],
)
def test_what_has_no_kernel_is_left_to_tokenizers(saved, reason):
    engine = choose_engine(from_json("odd", json.dumps(saved)), parse_special=True, fast=True)
    assert engine.name == "tokenizers"
    assert reason in engine.note


@pytest.mark.parametrize(
    "saved",
    [
        {"model": bpe(vocab={"x": 0, "y": 0, "xy": 1}, merges=[["x", "y"]])},
        {"model": wordpiece({"a": 0, "b": 1, "zebra": 1})},
        {"model": bpe(vocab={"x": 0, "y": 0}), "added_tokens": [added_token("x")]},
    ],
)
def test_a_vocabulary_that_cannot_be_saved_whole_is_refused(saved):
    with pytest.raises(TokenizerError, match="share an id"):
        from_json("odd", json.dumps(saved))


def test_a_full_word_cache_starts_afresh_on_any_thread():
    encoded, whole = [], RegexSplitter(f"{ANY}+")

    def thrice(words):
        encoded.extend(filter(None, words))
        data = np.frombuffer("".join(words).encode(), np.uint8)
        return data.repeat(3).astype(np.uint32), 3 * (words.edges - np.arange(len(words.edges)))

    def look_up(cache, words):
        return cache.look_up(text := PackedTexts.of(words).text, whole.words(text))

    def check(seed):
        rng = random.Random(seed)
        widths = rng.choices([0, 1, 7, 8, 9, 15, 16, 17, 40, 1000], k=300)
        words = ["".join(rng.choices("\0a", [9, 1], k=width)) for width in widths]
        values, offsets = look_up(small, words)
        assert values.tolist() == [ord(char) for word in words for char in word for _ in "123"]
        assert np.diff(offsets).tolist() == [3 * width for width in widths]

    small = WordCache(thrice, max_words=16)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, range(9)))
    encoded.clear()
    look_up(WordCache(thrice), ["short", "longer than an entry holds"] * 50)
    assert encoded == ["short", "longer than an entry holds"]

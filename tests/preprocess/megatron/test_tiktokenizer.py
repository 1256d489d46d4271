"""TikTokenizer on Tekken's ranks, against megatron-core's own."""

import functools
import json
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest

from dprep.formats.errors import DprepError
from dprep.preprocess import MegatronTokenizer, build_blend, prepare_cache, preprocess_data
from dprep.preprocess.megatron.identifiers import identifiers
from dprep.preprocess.megatron.tokenizer import resolve
from tests.preprocess.megatron.test_prepare_cache import BASE, assert_megatron_hits, flag_values
from tests.preprocess.megatron.test_preprocess_data import (
    TEXTS,
    as_flags,
    assert_same_bytes,
    documents_of,
)
from tests.support import (
    blend_config,
    jsonl,
    megatron_formats,
    megatron_shard,
    megatrons_datasets,
    megatrons_tokenizer,
    stamps,
    write,
)
from tests.tokenizer_support import awkward_texts

SEVEN = ["<unk>", "<s>", "</s>", "<mask>", "<pad>", "<cls>", "<sep>"]
OWN = ["[INST]", "a 'b", "XYZZY", *reversed(SEVEN)]
SMALL = {"tokenizer_type": "TikTokenizer", "tokenizer_model": "ranks.json", "vocab_size": 4000}
V1 = {"tiktoken_pattern": "v1", "tiktoken_num_special_tokens": 20, "vocab_size": 3000}
MIXED = [*TEXTS, *awkward_texts(300, [*OWN, "<SPECIAL_7>", "<SPECIAL_19>", "<SPECIAL_999>"])]


@functools.cache
def tekken_ranks():
    path = distribution("mistral-common").locate_file("mistral_common/data/tekken_240911.json")
    return json.loads(path.read_bytes())["vocab"][:3000]


@pytest.fixture(autouse=True)
def in_a_folder_with_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(Path("ranks.json"), json.dumps(tekken_ranks()))


def megatrons(flags):
    defaults = {"tiktoken_pattern": None, "tiktoken_num_special_tokens": 1000}
    return megatrons_tokenizer(**defaults | flags)


def preprocess(dprep, flags):
    result = dprep(
        *("megatron", "preprocess-data", "--input", write(Path("in.jsonl"), jsonl(MIXED))),
        *("--output-prefix", "out/ours", "--append-eod", "--json", *as_flags(flags)),
    )
    assert json.loads(result.out)["outputs"]["text"]["engine"] == "numba"


@pytest.mark.parametrize("flags", [{}, V1, {"tokenizer_special_tokens": OWN}])
def test_megatrons_bytes(dprep, tmp_path, flags):
    preprocess(dprep, SMALL | flags)
    theirs = megatrons(SMALL | flags)
    dtype = megatron_formats().DType.optimal_dtype(theirs.vocab_size)
    assert_same_bytes(tmp_path, documents_of(MIXED, theirs.tokenize, theirs.eod), dtype)


def test_special_tokens_stay_text_under_the_legacy_rules(dprep, tmp_path):
    own = {"megatron_version": "0.14", "tiktoken_special_tokens": [*OWN[:3], *SEVEN[:3]]}
    preprocess(dprep, SMALL | V1 | own)
    # The legacy class is not in megatron-core. It calls this method of the same encoding.
    encode = megatrons(SMALL | V1)._tokenizer.tokenizer.encode_ordinary
    assert_same_bytes(tmp_path, documents_of(MIXED, encode, eod=5))


@pytest.mark.parametrize(
    "flags", [{}, V1, {"tokenizer_special_tokens": OWN}, {"tiktoken_special_tokens": OWN}]
)
def test_megatron_hits_the_cache(flags):
    megatron_shard("a", [[[1] * size] for size in (5, 3, 7, 4, 6)], np.uint16)
    data = "--data-path", "a", "--split", "1,0,0", "--train-iters", 4, "--eval-iters", 0
    prepare_cache([*BASE, *data, *as_flags(SMALL | flags)], megatron_version="0.16")
    renamed = {"tokenizer_special_tokens": flags.get("tiktoken_special_tokens")}  # by training
    settings = {"blend": (["a"], None), "split": "1,0,0", "sequence_length": 4, "random_seed": 1234}
    assert_megatron_hits([8, 0, 0], tokenizer=megatrons(SMALL | renamed | flags), **settings)


def test_megatron_hits_a_blends_cache(tmp_path):
    megatron_shard("a", [[[1] * size] for size in (5, 3, 7, 4, 6)], np.uint16)
    flags = SMALL | V1 | {"tokenizer_special_tokens": OWN}
    settings = {"steps": 4, "global_batch_size": 2, "sources": {"a": "a"}}
    config = blend_config(tmp_path, **settings, megatron=flags | {"version": "0.16"})
    given = flag_values(build_blend(config).megatron_flags)
    assert given["tokenizer-special-tokens"] == OWN
    before = stamps(cache := Path(*given["data-cache-path"]))
    megatrons_datasets(
        [8, 0, 0],
        blend=(given["data-path"][1:], [1.0]),
        split="100,0,0",
        random_seed=1234,
        sequence_length=8,
        tokenizer=megatrons(flags | {"tokenizer_model": given["tokenizer-model"][0]}),
        path_to_cache=str(cache),
    )
    assert stamps(cache) == before


@pytest.mark.parametrize("pattern", ["v1", "v2"])
def test_the_legacy_key_spells_out_the_pattern(pattern):
    encoding = megatrons(SMALL | {"tiktoken_pattern": pattern})._tokenizer.tokenizer
    flags = MegatronTokenizer(**SMALL | {"vocab_size": None, "tiktoken_pattern": pattern})
    assert list(identifiers(flags, 14).items()) == [
        ("class", "CustomTikTokenizer"),
        ("tokenizer_path", ["ranks.json"]),
        ("pattern", encoding._pat_str),
        ("vocab_size", "None"),
        ("num_special_tokens", "1000"),
        ("special_tokens", "None"),
    ]


@pytest.mark.parametrize(("version", "first"), [(17, []), (18, ["chat_template"])])
def test_the_key_leaves_out_an_unset_pattern_and_size(version, first):
    key = identifiers(MegatronTokenizer(**SMALL | {"vocab_size": None}), version)
    assert list(key)[2:] == [*first, "num_special_tokens", "special_tokens"]


def test_a_special_token_that_starts_another_is_warned_of():
    flags = MegatronTokenizer(**SMALL, tokenizer_special_tokens=[*SEVEN, "<s>>"])
    [warning] = resolve(flags, 16).warnings
    assert "<s>> starts with <s>" in warning


@pytest.mark.parametrize(
    ("version", "flags", "message"),
    [
        (14, {}, "needs --tiktoken-pattern"),
        (16, {"tiktoken_pattern": "v3"}, "expected v1 or v2"),
        (15, {"tokenizer_special_tokens": OWN}, "from --tiktoken-special-tokens"),
        (16, {"tiktoken_special_tokens": OWN}, "from --tokenizer-special-tokens"),
        (18, {"tiktoken_special_tokens": OWN, "tokenizer_special_tokens": OWN}, "not --tiktoken"),
        (15, {"tiktoken_special_tokens": SEVEN[:3]}, "must hold .* <sep>"),
        (16, {"tokenizer_special_tokens": [*SEVEN, "<s>"]}, "repeated"),
        (16, {"tokenizer_special_tokens": [*SEVEN, "<SPECIAL_9>"]}, "comes twice"),
        (16, {"tiktoken_num_special_tokens": 6}, "at least the 7"),
        (16, {"vocab_size": 1000}, "less than the --vocab-size"),
        (16, {"vocab_size": None}, "too few for 131,072 ids(?s:.*)--vocab-size 4000"),
        (16, {"tokenizer_model": "tekken.json"}, "save its `vocab` alone"),
        (16, {"tokenizer_model": "reversed.json"}, "entry 1 should have rank 0"),
    ],
)
def test_refusals(version, flags, message):
    write(Path("tekken.json"), json.dumps({"config": {}, "vocab": []}))
    write(Path("reversed.json"), json.dumps(tekken_ranks()[::-1]))
    source, tokenizer = write(Path("in.jsonl"), jsonl(["a"])), MegatronTokenizer(**SMALL | flags)
    with pytest.raises(DprepError, match=message):
        preprocess_data(source, "out", tokenizer=tokenizer, megatron_version=f"0.{version}")

"""The fast engine beside `tokenizers`, with bounds checks on."""

import functools
import json
import random
from unittest import mock

from dprep.preprocess.tokenizer.engines import AWKWARD, choose_engine
from dprep.preprocess.tokenizer.kernels import pipeline
from dprep.preprocess.tokenizer.kernels.word_cache import WordCache
from dprep.preprocess.tokenizer.load import from_json
from tests.fuzz.target import target
from tests.preprocess.tokenizer.test_engines import ADMITTED
from tests.preprocess.tokenizer.test_kernels import ADDED, random_tokenizer


@functools.cache
def engines():
    saved = [make() for make in ADMITTED.values()]
    saved += [json.dumps(random_tokenizer(random.Random(seed))) for seed in range(60)]
    models = [from_json("fuzzed", text) for text in saved]
    # So many caches of the usual size would take gigabytes, and would never fill up.
    with mock.patch.object(pipeline, "WordCache", functools.partial(WordCache, max_words=256)):
        return [
            [choose_engine(m, parse_special=True, fast=fast) for fast in (True, False)]
            for m in models
        ]


def text_seeds():
    return [bytes([n]) + AWKWARD[n % len(AWKWARD)].encode() for n in range(90)]


@target(text_seeds, words=[*ADDED, "<|endoftext|>", "'ll", "\u0301", "\u3000", "▁"], compiled=True)
def texts(data):
    fast, reference = engines()[sum(data[:1]) % len(engines())]
    documents = data[1:].decode(errors="ignore").split("\x1e")
    expected = reference.encode(documents)
    found = fast.encode(documents)
    assert (found.ids.tolist(), found.lengths.tolist()) == (
        expected.ids.tolist(),
        expected.lengths.tolist(),
    )

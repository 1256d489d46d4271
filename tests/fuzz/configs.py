"""Blend and speech configs, and the URLs in them. Nothing is built, and no request is sent."""

import functools
import json
import os
from unittest import mock

import yaml

from dprep.formats import storage
from dprep.formats.blend import config as blend
from dprep.formats.blend.recipe import recipe_checksum
from dprep.formats.blend.timeline import Length
from dprep.formats.config.cache import key_of
from dprep.formats.speech import config as speech
from tests.fuzz.target import saved, scratch, target

YAML_WORDS = "&a ", "*a", "<<: ", "!!binary ", "!!int ", "!!set ", "? ", "---\n", '"\\0"', "~"
NUMBERS = "1e99", "1e-99", "5B", "70%", "0", "010", "1:30", "1,000", ".inf", ".nan", "0x", "no"
BLEND = """\
sequence_length: 2048
global_batch_size: 256
tokens: 5B
split: 98,1,1
sources: {a: &a {path: [a, ~/b*], max_epochs: 4}, b: {<<: *a, eod_id: 0}}
"""
BLEND_ENDINGS = (
    "phases:\n- {until_step: 80, weights: {a: 70%, b: 30%}}\n- weights: {a: 1}\n",
    "continue: {from: old, after_step: 4, skip_steps: [7-9, 12]}\n",
    "exclude: [a.jsonl:7, b.jsonl: 8, {file: c, lines: 1-2}, {source: a, documents: [3, 5]}]\n",
    "megatron: {version: 0.16, tokenizer_type: x, vocab_size: 9, use_gigatoken: yes}\n",
    "megatron: {version: 0.16, tokenizer_type: x, tokenizer_special_tokens: [<s>, a b]}\n",
    "packing: best-fit\nlong_documents: drop\neval_samples: 10\nseed: 1\n",
    "order: nanoset\ncache_dir: s3://bucket/cache\n",
)
RECIPE = """\
sequence_length: 8
global_batch_size: 4
holdout: [1%, 2%]
tokenize: {tokenizer: bytes, eos: false}
sources:
  a: {path: a, tokenize: {input: [r], eos: null}, epochs: 2, valid: {path: v, tokenize: w}}
  b: {path: b, tokens: 1k}
phases: [{until_step: 10%, global_batch_size: 2}, {until_tokens: 4k}, {}]
"""
SPEECH = """\
rate: 16000
dprep: {steps: 10, ignore: [mine]}
data:
  train_ds:
    batch_duration: 60
    sample_rate: ${rate}
    bucket_duration_bins: [1, 2.5]
    input_cfg:
    - {type: group, weight: 1, tags: {lang: en, n: [1]}, input_cfg: group.yaml}
    - {type: nemo_tarred, weight: 2, manifest_filepath: m_0, tarred_audio_filepaths: 'm_{0..1}'}
  test_ds:
    batch_size: 2
    max_tps: .inf
    datasets: {a: {manifest_filepath: [[m_0, 1]]}, b: {shar_path: {cuts: m_0, text: m_1}}}
"""


def blend_configs():
    yield from (BLEND + ending for ending in BLEND_ENDINGS)
    yield json.dumps(yaml.safe_load(BLEND))
    yield RECIPE
    yield BLEND.encode("utf-16")


@target(
    blend_configs,
    words=[
        *YAML_WORDS,
        *NUMBERS,
        "weight: ",
        "steps",
        "samples",
        "epochs: ",
        "holdout: ",
        "until_tokens: ",
        "%",
    ],
    max_size=1024,
)
def blend_config(data):
    config = blend.load_config(saved(data))
    if not config.timeline:
        config = config.timed(length=None if config.length_is_stated else Length("samples", 1000))
    assert config.samples > 0
    assert sum(config.split) == 1
    recipe_checksum(config.tokenize)
    key_of(config.canonical({source.name: "" for source in config.sources}))


@functools.cache
def speech_files():
    os.chdir(scratch())
    for name in ("m_0", "m_1"):
        saved(b"{}", name)
    saved(b"- {type: lhotse, cuts_path: m_0}", "group.yaml")


def speech_configs():
    yield SPEECH
    yield "train_ds: {manifest_filepath: m_0, batch_size: 2, shuffle: true, seed: 1}"
    yield "test_ds: {batch_size: 2, input_cfg: [{type: lhotse, cuts_path: m_0, tags: {a: 1}}]}"


@target(speech_configs, words=[*YAML_WORDS, *NUMBERS, "${", "???", "_OP_", "null"], max_size=1024)
def speech_config(data):
    speech_files()
    with mock.patch.dict(os.environ, clear=True):  # which `${oc.env:...}` would read
        key_of(speech.load_config(saved(data)).canonical(2))


def speech_overrides():
    yield "data.train_ds.batch_duration=1e2\n+data.train_ds.seed=${rate}\n~dprep.ignore.0"
    yield "++dprep.tokenizer=bytes\n+data.train_ds.max_tps=[1,'2']\n+a={b:[null]}"


@target(speech_overrides, words=[*NUMBERS, "${", "???", "++", "~", ".0", "\\"], max_size=256)
def speech_override(data):
    speech_files()
    with mock.patch.dict(os.environ, clear=True):
        overrides = data.decode(errors="replace").split("\n")
        key_of(speech.load_config(saved(SPEECH.encode()), overrides).canonical(2))


def places():
    yield from ("s3://bucket/a/../b*", "file:///a%20b", "abfs://c@a/x", "~/a", "s3://i:k@b/?sig=1")


@target(places, words=["://", "::", "%00", "..", "@", "?a=", "localhost", "AKIA"], max_size=200)
def urls(data):
    storage.redact(text := data.decode(errors="surrogateescape"))
    place = storage.absolute(text)
    assert storage.absolute(place) == place
    assert "\0" not in place
    assert os.path.isabs(place) or storage.is_url(place)

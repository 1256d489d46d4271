"""Limits on a plain cut's tokens. tests/loaders/speech/with_nemo.py compares them with NeMo's."""

import math
import os
import shutil

import numpy as np
import pytest
import sentencepiece

from dprep.formats.errors import DprepError
from dprep.preprocess import build_speech, inspect
from tests.speech_support import flat, planned_texts, speech_config, write_lines
from tests.support import prose, write


def manifest(folder, durations, texts, **more):
    write(folder / "any.wav", "audio")
    line = {"audio_filepath": "any.wav", "sampling_rate": 16000} | more
    lines = [line | {"duration": d, "text": t} for d, t in zip(durations, texts, strict=True)]
    return {"manifest_filepath": str(write_lines(folder / "a.json", lines))}


PAIRS = {"bucket_duration_bins": [[2, 2], [2, 4], [4, 6]], "bucket_batch_size": [3, 2, 1]}


@pytest.mark.parametrize(
    ("settings", "batches", "dropped"),
    [
        ({}, ["a bb c", "ddd eeee", "gggggg", "h"], {"bucket_duration_bins": 2}),
        (
            {"bucketing_2d_strict_mode": False},
            ["a bb c", "ddd eeee", "fffff", "gggggg", "h"],
            {"bucket_duration_bins": 1},
        ),
        (
            {"max_tps": [1, 3, 1]},
            ["a c", "ddd eeee", "h"],
            {"bucket_duration_bins": 2, "max_tps": 2},
        ),
        (
            {"max_tps": 2, "min_tps": 0.5},
            ["a bb c", "eeee", "gggggg"],
            {"min_tps": 2, "max_tps": 2},
        ),
    ],
)
def test_buckets_of_seconds_and_tokens(tmp_path, settings, batches, dropped):
    texts = ["a", "bb", "c", "ddd", "eeee", "fffff", "gggggg", "h", "i"]
    train = manifest(tmp_path, [1, 1, 2, 1, 2, 2, 3, 4, 5], texts) | PAIRS | settings
    report = build_speech(speech_config(tmp_path, dprep={"tokenizer": "bytes"}, train_ds=train), 1)
    assert [" ".join(batch) for (batch,) in planned_texts(report.path)] == batches
    assert report.sets["train_ds"].sources[0].dropped == dropped
    assert report.bucket_duration_bins == PAIRS["bucket_duration_bins"]
    assert inspect(report.path, verify=True).verify.ok


def test_batch_tokens_counts_frames_and_text(tmp_path):
    texts = [f"{n:03} " + "x" * (n * 7 % 40) for n in range(300)]
    durations = np.random.default_rng(0).uniform(0.5, 9, 300).round(2).tolist()
    train = manifest(tmp_path, durations, texts) | {"use_bucketing": True, "num_buckets": 4}
    train |= {"use_multimodal_sampling": True, "token_equivalent_duration": 0.08}
    train |= {"batch_tokens": 600, "shuffle": True}
    report = build_speech(speech_config(tmp_path, dprep={"tokenizer": "bytes"}, train_ds=train), 2)
    steps = planned_texts(report.path)
    length = {t: math.ceil(d / 0.08) + len(t) for t, d in zip(texts, durations, strict=True)}
    padded = [len(batch) * max(map(length.get, batch)) for step in steps for batch in step]
    assert sorted(flat(steps)) == texts
    assert 480 < np.mean(padded) < max(padded) <= 600


def test_an_asr_recipes_tokenizer_counts_once_and_is_in_the_key(tmp_path, sentencepiece_model):
    texts = [text[:60] for text in prose(40)]
    (tmp_path / "en").mkdir()
    shutil.copy(sentencepiece_model, tmp_path / "en/tokenizer.model")
    english = {"dir": str(tmp_path / "en"), "type": "bpe"}
    counts = [
        len(sentencepiece.SentencePieceProcessor(str(sentencepiece_model)).encode(t)) for t in texts
    ]
    most = sorted(counts)[20]

    def build(tokenizer, world_size=1, lang="en"):
        train = manifest(tmp_path, [1] * 40, texts, lang=lang) | {"batch_size": 4, "max_tps": most}
        model = {"tokenizer": tokenizer, "train_ds": train}
        config = {"model": model, "dprep": {"cache_dir": str(tmp_path / "cache")}}
        return build_speech(config, world_size)

    first, aggregate = build(english), {"type": "agg", "dir": None, "langs": {"en": english}}
    kept = [text for text, count in zip(texts, counts, strict=True) if count <= most]
    assert flat(planned_texts(first.path)) == flat(planned_texts(build(aggregate).path)) == kept
    name = "index/train_ds-0-0-0-tokens.npy"
    assert os.path.samefile(f"{first.path}/{name}", f"{build(english, 2).path}/{name}")
    with pytest.raises(DprepError, match="line 1: no tokenizer is for the language 'de'"):
        build(aggregate, lang="de")
    with open(tmp_path / "en/tokenizer.model", "ab") as file:
        file.write(b"\xc0\x3e\x01")  # a field that protobuf passes over
    assert build(english).key != first.key


def test_counting_prompts_says_that_it_needs_nemo(tmp_path, monkeypatch):
    write(tmp_path / "hidden/nemo.py", "raise ImportError('hidden')")
    paths = [str(tmp_path / "hidden"), *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
    train = manifest(tmp_path, [1], ["a"]) | {"batch_size": 1, "max_tps": 9, "prompt_format": "a"}
    with pytest.raises(DprepError, match=r"need NeMo.*hidden\nRun: pip install"):
        build_speech(speech_config(tmp_path, dprep={"tokenizer": "bytes"}, train_ds=train), 1)

"""Helpers for every test. What they read back, they read with megatron-core itself."""

import functools
import json
import random
import sys
import warnings
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
DPREP = [sys.executable, "-m", "dprep.cli"]
GPT2 = "openai-community/gpt2"
EOS = 256

WORDS = "the a of quick brown fox über naïve 日本語 мир 42 3.14 it's x=1; 🙂 Dr. end.".split()  # noqa: SIM905


def shared(name):
    path = ROOT.parent / "shared/data" / name
    if not path.exists():
        pytest.skip(f"the public sample {name} is not in ../shared/data")
    return path


def prose(count, seed=0, longest=40):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(1, longest))) for _ in range(count)]


def jsonl(texts, key="text"):
    return "".join(json.dumps({key: text}, ensure_ascii=False) + "\n" for text in texts).encode()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@functools.cache
def megatron_formats():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from megatron.core.datasets import indexed_dataset
    return indexed_dataset


def read_ids(folder):
    """Every sequence in a folder's shards, in name order."""
    shards = [megatron_formats().IndexedDataset(str(p)[:-4]) for p in sorted(folder.glob("*.idx"))]
    return [shard[number].tolist() for shard in shards for number in range(len(shard))]


def read_texts(folder):
    """The documents that the `bytes` tokenizer wrote."""
    documents = read_ids(folder)
    assert all(ids[-1] == EOS for ids in documents)
    return [bytes(ids[:-1]).decode() for ids in documents]


def megatron_shard(prefix, documents, dtype, multimodal=False):
    """Have Megatron write `documents`, each a list of sequences."""
    builder = megatron_formats().IndexedDatasetBuilder(f"{prefix}.bin", dtype, multimodal)
    for sequences in documents:
        tokens = [token for sequence in sequences for token in sequence]
        builder.add_document(tokens, [len(s) for s in sequences], [0] * len(sequences))
    builder.finalize(f"{prefix}.idx")
    return prefix


def visible_files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}

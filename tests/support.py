"""Helpers for every test. What they read back, they read with megatron-core itself."""

import functools
import json
import random
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import yaml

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


def megatrons_tokenizer(**flags):
    megatron_formats()
    from megatron.core.tokenizers.text.utils.build_tokenizer import build_tokenizer

    unset = ["tokenizer_model", "vocab_file", "merge_file", "vocab_size", "tokenizer_metadata"]
    off = ["tokenizer_hf_use_fast", "tokenizer_hf_include_special_tokens", "trust_remote_code"]
    defaults = dict.fromkeys([*unset, "tokenizer_special_tokens"])
    defaults |= dict.fromkeys([*off, "tokenizer_sentencepiece_legacy"], False)
    return build_tokenizer(SimpleNamespace(**defaults | flags))


def megatrons_datasets(sizes, **settings):
    """What megatron-core builds, or finds in its cache, for train, valid and test."""
    megatron_formats()
    from megatron.core.datasets import blended_megatron_dataset_builder as builder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    off = ["reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask"]
    config = GPTDatasetConfig(**dict.fromkeys(off, False) | settings)
    # A blend asks for its rank even without a process group.
    with mock.patch("torch.distributed.get_rank", return_value=0), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return builder.BlendedMegatronDatasetBuilder(
            GPTDataset, sizes, lambda: True, config
        ).build()


def numbered_source(folder, lengths, shards=1, first=0):
    """Shards in which each token tells its place: `1000 * document + offset`."""
    folder.mkdir(parents=True, exist_ok=True)
    documents = [[[1000 * n + at for at in range(size)]] for n, size in enumerate(lengths, first)]
    for shard in range(shards):
        share = documents[len(documents) * shard // shards : len(documents) * (shard + 1) // shards]
        megatron_shard(folder / f"part{shard}", share, np.int32)
    return folder


def blend_config(folder, name="blend.yaml", **settings):
    return write(folder / name, yaml.safe_dump({"sequence_length": 8} | settings, sort_keys=False))


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def nanotron_2024():
    """What nanotron's own loader gave. The file says how it was recorded."""
    return json.loads((ROOT / "tests/loaders/nanotron_2024.json").read_text())


def recorded_nanoset_config(folder, order):
    """The inputs of one of `nanotron_2024()["orders"]`, as .bin/.idx shards, and its config."""
    token, sources = 1, {}
    for number, (name, files) in enumerate(order["sources"].items()):
        (folder / name).mkdir(parents=True)
        for file, lengths in files.items():
            documents = [[list(range(token, token := token + length))] for length in lengths]
            megatron_shard(folder / name / file, documents, np.uint16)
        sources[name] = {"path": name, "weight": order["weights"] and order["weights"][number]}
    settings = {key: order[key] for key in ("sequence_length", "samples", "seed")}
    return blend_config(folder, order="nanoset", sources=sources, **settings)

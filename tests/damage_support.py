"""One small, sound example of each format, and ways to damage it."""

import contextlib
import shutil
import struct
from pathlib import Path

import numpy as np

from dprep.preprocess import build_blend, build_speech, convert_criteo, tokenize
from tests.criteo_support import MULTI_HOT_SIZES, TABLE_SIZES, write_days
from tests.speech_support import speech_config, stated
from tests.support import blend_config, jsonl, megatron_shard, megatrons_datasets, prose, write
from tests.token_support import datatrove_shard, dolma_shard, fengshen_shard

VOCABULARY, EOS = 1000, 999


def framed(count=40, seed=0):
    rng = np.random.default_rng(seed)
    return [[*rng.integers(5, 900, rng.integers(4, 30)).tolist(), EOS] for _ in range(count)]


def fairseq_shard(prefix, documents, lazy=False):
    """fairseq does not install beside a current torch, so its two layouts are spelt out here."""
    lengths, count = np.array([len(ids) for ids in documents]), len(documents)
    offsets, tokens = np.append(0, lengths.cumsum()), np.concatenate(documents)
    if lazy:
        header = b"TNTIDX\0\0" + struct.pack("<5Q", 1, 4, 4, count, count)
        tables, data = [np.arange(count + 1), offsets, lengths], (tokens + 1).astype("<i4")
    else:
        header = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, 9, count)
        tables, data = [lengths.astype("<i4"), 4 * offsets[:-1]], tokens.astype("<u4")
    write(prefix.with_suffix(".idx"), header + b"".join(table.tobytes() for table in tables))
    write(prefix.with_suffix(".bin"), data.tobytes())


def write_shard(kind, folder, documents):
    folder.mkdir(parents=True, exist_ok=True)
    match kind:
        case "megatron" | "multimodal":
            megatron_shard(folder / "s", [[ids] for ids in documents], np.int32, kind != "megatron")
        case "sentences":
            megatron_shard(folder / "s", [[ids[:2], ids[2:]] for ids in documents], np.int32)
        case "fairseq" | "fairseq-lazy":
            fairseq_shard(folder / "s", documents, lazy=kind != "fairseq")
        case "nanotron":
            datatrove_shard(folder / "s.ds", documents, width=4)
        case "fengshen":
            fengshen_shard(folder / "s", input_ids=documents, labels=documents)
        case "npy":
            dolma_shard(folder / "s", documents, "uint32")
    return folder


BINARY_INDEX = (
    *("megatron", "sentences", "multimodal", "fairseq", "fairseq-lazy"),
    *("nanotron", "fengshen"),
)
SHARDS = *BINARY_INDEX, "npy"
BLENDS = {
    "blend": {},
    "packed": {"packing": "best-fit"},
    "nanoset": {"order": "nanoset"},
    "steered": {"exclude": [{"source": "a", "documents": "3"}]},
    "for-megatron": {
        "megatron": {"version": "0.16", "tokenizer_type": "NullTokenizer", "vocab_size": EOS}
    },
}


class Tokenizer:
    vocab_size, eod = VOCABULARY, EOS
    unique_identifiers = {"class": "Tokenizer"}  # noqa: RUF012


def megatrons_cache(folder, **settings):
    """Written by Megatron itself, for shards that are named relative to `folder`."""
    with contextlib.chdir(folder):
        defaults = {"blend": (["a/s", "b/s"], [0.3, 0.7]), "split": "80,20,0", "random_seed": 1}
        defaults |= {"sequence_length": 8, "path_to_cache": "cache", "tokenizer": Tokenizer()}
        megatrons_datasets([150, 10, 0], **defaults | settings)
    return folder / "cache"


def make(kind, folder):
    """Returns the path to inspect, which is under `folder`."""
    if kind in SHARDS:
        return write_shard(kind, folder, framed())
    folder.mkdir(parents=True)
    if kind == "ours":
        lines = b"".join(jsonl([text]) + b"\n" * (len(text) % 3) for text in prose(30))
        tokenize(write(folder / "in.jsonl", lines), folder / "out", tokenizer="bytes", workers=1)
        return folder / "out"
    if kind == "criteo":
        multi = {"table_sizes": TABLE_SIZES, "multi_hot_sizes": MULTI_HOT_SIZES}
        convert_criteo(write_days(folder, [20]), folder / "out", workers=1, **multi)
        return folder / "out"
    if kind == "speech":
        train = {"manifest_filepath": stated(folder, range(1, 9)), "batch_size": 2}
        return Path(build_speech(speech_config(folder, train_ds=train), 2).path)
    for seed, name in enumerate("ab"):
        write_shard("megatron", folder / name, framed(seed=seed))
    if kind == "megatron-cache":
        return megatrons_cache(folder)
    settings = {"global_batch_size": 10, "steps": 20, "split": "80,20,0"} | BLENDS[kind]
    config = blend_config(folder, sources={"a": {"path": "a"}, "b": {"path": "b"}}, **settings)
    return Path(build_blend(config, workers=1).path)


class Specimens:
    """Each is made once, and copied for each test that damages it."""

    def __init__(self, root):
        self._root, self._made = root, {}

    def copy(self, kind, folder):
        if kind not in self._made:
            self._made[kind] = make(kind, self._root / kind).relative_to(self._root / kind)
        return shutil.copytree(self._root / kind, folder / kind) / self._made[kind]


def patch(path, position, data):
    with open(path, "r+b") as file:
        file.seek(position)
        file.write(data)


def findings(report, rule):
    return [finding for finding in report.verify.details if finding.rule == rule]

"""Synthetic Megatron shards, and configs that blend them."""

import json
import struct
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, into_page_cache

LENGTH = 2048
_BLOCK = 1 << 18


def synthetic_shard(bench: Bench, documents: int, *, with_tokens: bool = False) -> Path:
    """The prefix of a shard with lengths like web text's, about 700 tokens on average."""
    name = f"shard-{documents}" + "-with-tokens" * with_tokens
    folder = bench.kept(name, partial(_write, documents, with_tokens))
    for file in folder.glob("*" if with_tokens else "*.idx"):
        into_page_cache(file)
    return folder / "web"


def samples_in(prefix: Path) -> int:
    return (prefix.with_suffix(".bin").stat().st_size // 2 - 1) // LENGTH


def write_config(path: Path, source: Path | str, **settings: object) -> Path:
    """Its blend is built in the folder of the same name."""
    defaults = {"sequence_length": LENGTH, "cache_dir": path.stem, "sources": {"web": str(source)}}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(defaults | settings))
    return path


def _write(documents: int, with_tokens: bool, folder: Path) -> None:
    def blocks():
        rng = np.random.default_rng(0)
        for start in range(0, documents, _BLOCK):
            yield start, rng.lognormal(6.05, 1, min(_BLOCK, documents - start)).astype("<i4") + 1

    tokens = 0
    with open(folder / "web.idx", "wb") as index, open(folder / "web.bin", "wb") as data:
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, documents, documents + 1))
        index.writelines(lengths for _, lengths in blocks())
        for _, lengths in blocks():
            index.write(2 * (tokens + lengths.cumsum(dtype="<i8") - lengths))
            tokens += int(lengths.sum())
        index.writelines(np.arange(start, start + len(lengths)) for start, lengths in blocks())
        index.write(np.array([documents]))
        for _ in range(0, tokens * with_tokens, 1 << 20):
            data.write(np.random.default_rng(0).integers(0, 50256, 1 << 20, "<u2"))
        data.truncate(2 * tokens)  # building reads no tokens, so a sparse file serves

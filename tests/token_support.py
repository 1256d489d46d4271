"""Shards as nanotron's, Fengshen's and OLMo's own tools write and read them."""

import csv
import gzip

import numpy as np


def datatrove_shard(path, documents, width=2, tokenizer="someone/tokenizer", masks=None):
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile

    file = TokenizedFile(
        str(path.parent),
        path.name,
        save_loss_metadata=masks is not None,
        tokenizer_name_or_path=tokenizer,
        save_final_metadata=True,
        token_size=width,
    )
    for number, ids in enumerate(documents):
        file.write(ids, masks and masks[number])
    file.close()
    return path


def dolma_shard(prefix, documents, dtype="uint16"):
    """As dolma's MemmapWriter makes one: `csv.writer` ends lines with CRLF and quotes the ids."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    np.array([token for ids in documents for token in ids], dtype).tofile(f"{prefix}.npy")
    with gzip.open(f"{prefix}.csv.gz", "wt", compresslevel=1, newline="") as file:
        writer, end = csv.writer(file), 0
        for line, ids in enumerate(documents, 1):
            writer.writerow([end, end := end + len(ids), f'é,"{line}"', "in/a.json.gz", line])
    return prefix


def fengshen_shard(prefix, **tensors):
    """Fengshen is not on PyPI, so its two files are made with NumPy, as it makes them."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    for name, rows in tensors.items():
        ends = np.cumsum([len(row) for row in rows], dtype=np.int64)
        np.save(f"{prefix}_{name}.npy", np.column_stack([np.append(0, ends[:-1]), ends]))
        np.array([value for row in rows for value in row], np.int64).tofile(f"{prefix}_{name}.bin")
    return prefix


def fengshen_rows(folder, name="input_ids"):
    return [
        values[start:end].tolist()
        for index in sorted(folder.glob(f"*[0-9]_{name}.npy"))
        for values in [np.memmap(index.with_suffix(".bin"), "long", "r")]
        for start, end in np.load(index)
    ]

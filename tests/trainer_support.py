"""Small blends for the trainers' tests, and the labels that a trainer should get from them."""

import json
import random

from dprep.preprocess import build_blend, convert
from tests.support import EOS, blend_config, write

KINDS = "plain", "masked", "packed"


def masked_blend(folder, kind, name="blend.yaml", **settings):
    """Of two sources, in which no id is 0. Unless it is plain, one has loss masks."""
    for source in "a", "b":
        rng, lines = random.Random(source), []
        for _ in range(60):
            record = {"input_ids": [*rng.choices(range(1, EOS), k=rng.randint(1, 20)), EOS]}
            if source == "a" and kind != "plain":
                record["loss_mask"] = [int(rng.random() < 0.6) for _ in record["input_ids"]]
            lines.append(json.dumps(record) + "\n")
        if not (folder / source).exists():
            ids = write(folder / f"{source}.jsonl", "".join(lines))
            convert(ids, folder / source, tokenizer="bytes", workers=1)
    plain = {"sequence_length": 16, "samples": 48, "sources": {"a": "a", "b": "b"}}
    plain["packing"] = "best-fit" if kind == "packed" else "concat"
    build_blend(config := blend_config(folder, name, **plain | settings), workers=1)
    return config


def expected_labels(item):
    """A loader's labels, moved to lie under the tokens that they are."""
    pairs = zip(item["labels"].tolist(), item["loss_mask"].tolist(), strict=True)
    return [-100, *(label if counts else -100 for label, counts in pairs)][:-1]

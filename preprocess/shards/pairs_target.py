"""Writing preference pairs as a Parquet file for TRL's `DPOTrainer`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dprep.formats.tokens.store import Documents, Tokens, mask_of, offsets_of, shared_start
from dprep.preprocess.shards.parquet_target import ParquetTarget, id_lists
from dprep.preprocess.tokenizer.model import TokenizerModel

PARTS = "prompt", "chosen", "rejected"
_VERBATIM = {"chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}"}


class PairsTarget(ParquetTarget, frozen=True, tag=True):
    """The trainer always tokenizes, so it also gets the text, and a template that adds nothing."""

    tokenizer: TokenizerModel | None
    """None to write only the ids."""

    def columns(self, batch: Documents) -> dict[str, Any]:
        import pyarrow as pa

        pairs = list(split_pairs(batch))
        columns = {
            f"{name}_ids": id_lists(np.concatenate(rows), offsets_of(np.array([*map(len, rows)])))
            for name, rows in zip(PARTS, zip(*pairs, strict=True), strict=True)
        }
        if self.tokenizer:
            texts = zip(*(texts_of(pair, self.tokenizer) for pair in pairs), strict=True)
            for name, role, own in zip(PARTS, ("user", *["assistant"] * 2), texts, strict=True):
                columns[name] = pa.array([[{"role": role, "content": text}] for text in own])
            columns["chat_template_kwargs"] = pa.array([_VERBATIM] * len(pairs))
        return columns


def split_pairs(batch: Documents) -> Iterator[tuple[Tokens, Tokens, Tokens]]:
    """Each of the documents has two sequences. Their prompt ends where training starts."""
    cuts = offsets_of(batch.sequence_lengths)[1:-1]
    ids, masks = np.split(batch.tokens, cuts), np.split(mask_of(batch), cuts)
    for at in range(0, len(ids), 2):
        chosen, rejected = ids[at : at + 2]
        end = min(shared_start(chosen, rejected), masks[at].argmax(), masks[at + 1].argmax())
        yield chosen[:end], chosen[end:], rejected[end:]


def texts_of(pair: tuple[Tokens, Tokens, Tokens], tokenizer: TokenizerModel) -> list[str]:
    """An answer is decoded after its prompt, since a decoder may strip a text's first space."""
    ids, *answers = (part.tolist() for part in pair)
    prompt = tokenizer.decode(ids).rstrip("\ufffd")  # it may end inside a character
    return [prompt, *(tokenizer.decode(ids + answer)[len(prompt) :] for answer in answers)]


def texts_give_the_ids(batch: Documents, tokenizer: TokenizerModel) -> bool:
    for pair in split_pairs(batch):
        prompt, *answers = texts_of(pair, tokenizer)
        for ids, text in zip(pair[1:], answers, strict=True):
            found = tokenizer.huggingface.encode(prompt + text, add_special_tokens=False).ids
            expected = [*pair[0], *ids]
            # The last few of a truncated side may part otherwise.
            if found[: len(expected) - 4] != expected[:-4]:
                return False
    return True

"""Loading a tokenizer into fastokens, which is the slowest step of a job's start."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from msgspec import Raw

from dprep.preprocess.tokenizer.model import TokenizerModel

if TYPE_CHECKING:
    from fastokens import Tokenizer

_UNUSED = dict.fromkeys(["post_processor", "truncation", "padding"], Raw(b"null"))
_NEVER_IN_UTF8 = set("ÀÁõö÷øùúûüýþÿ")
"""As a byte-level vocabulary spells those bytes."""

Fields = dict[str, Raw]


class HeadStart(NamedTuple):
    """A user's tokenizer.json, loading on another core while `tokenizers` still reads it."""

    saved: Fields
    tokenizer: Future["Tokenizer"]


def keep_to_callers_thread() -> None:
    """Our threads each take a block. Pools inside the engines would only fight them for cores."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
    os.environ.setdefault("RAYON_NUM_THREADS", "1")


@lru_cache(maxsize=1)
def head_start(text: str) -> HeadStart | None:
    saved = msgspec.json.decode(text, type=Fields) | _UNUSED
    splits = bytes(saved.get("pre_tokenizer", Raw()))
    if b'"ByteLevel"' not in splits or b'"Digits"' in splits:  # it would not be the engine
        return None
    loader = ThreadPoolExecutor(1)
    loading = loader.submit(_loader(saved))
    loader.shutdown(wait=False)
    return HeadStart(saved, loading)


def load_fastokens(model: TokenizerModel) -> tuple["Tokenizer", bool]:
    """Also says whether ids past the vocabulary were given to bytes that it lacks.

    fastokens refuses a vocabulary without them. A text that needs one is left to `tokenizers`.
    """
    from tokenizers.pre_tokenizers import ByteLevel

    saved = msgspec.json.decode(model.content, type=Fields) | _UNUSED
    bpe = model.huggingface.model
    missing = [byte for byte in sorted(ByteLevel.alphabet()) if bpe.token_to_id(byte) is None]
    if not set(missing) <= _NEVER_IN_UTF8:
        fields = msgspec.json.decode(saved["model"], type=Fields)
        vocab = msgspec.json.decode(fields["vocab"], type=dict[str, int])
        vocab |= {byte: token_id for token_id, byte in enumerate(missing, model.vocab_size)}
        saved["model"] = Raw(msgspec.json.encode(fields | {"vocab": vocab}))
        return _loader(saved)(), True
    # `tokenizers` corrects some files as it loads them, and then only its own copy will do.
    early: HeadStart | None = vars(model).get("head_start")
    if early and _only_completed(_decoded(early.saved), _decoded(saved)):
        with suppress(ValueError):
            return early.tokenizer.result(), False
    return _loader(saved)(), False


def _loader(saved: Fields) -> Callable[[], "Tokenizer"]:
    """Python's share of the work is done here, as `tokenizers` will hold the lock meanwhile."""
    keep_to_callers_thread()
    from fastokens import Tokenizer

    return partial(Tokenizer.from_json_str, msgspec.json.encode(saved).decode())


def _decoded(saved: Fields) -> dict[str, Any]:
    fields = {name: msgspec.json.decode(value) for name, value in saved.items()}
    bpe = fields["model"]
    bpe["merges"] = [pair if isinstance(pair, str) else " ".join(pair) for pair in bpe["merges"]]
    return fields


def _only_completed(before: Any, after: Any) -> bool:
    """Whether `after` differs from `before` only by settings that `before` left out."""
    if before == after:
        return True
    if isinstance(before, dict) and isinstance(after, dict):
        return all(key in after and _only_completed(before[key], after[key]) for key in before)
    if isinstance(before, list) and isinstance(after, list):
        return len(before) == len(after) and all(map(_only_completed, before, after))
    return False

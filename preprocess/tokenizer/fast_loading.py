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
"""Those bytes as a byte-level vocabulary writes them."""

Fields = dict[str, Raw]


class Preload(NamedTuple):
    """A user's tokenizer.json, loading on another core while `tokenizers` still reads it."""

    saved: Fields
    tokenizer: Future["Tokenizer"]


def disable_thread_pools() -> None:
    """Our threads each take a block. Pools inside the engines would only fight them for cores."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
    os.environ.setdefault("RAYON_NUM_THREADS", "1")


@lru_cache(maxsize=1)
def start_preload(text: str) -> Preload | None:
    saved = msgspec.json.decode(text, type=Fields) | _UNUSED
    splits = bytes(saved.get("pre_tokenizer", Raw()))
    if b'"ByteLevel"' not in splits or b'"Digits"' in splits:  # fastokens would not be chosen
        return None
    loader = ThreadPoolExecutor(1)
    loading = loader.submit(_loader(saved))
    loader.shutdown(wait=False)
    return Preload(saved, loading)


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
    preload: Preload | None = vars(model).get("preload")
    if preload and _only_adds_keys(_decoded(preload.saved), _decoded(saved)):
        with suppress(ValueError):
            return preload.tokenizer.result(), False
    return _loader(saved)(), False


def _loader(saved: Fields) -> Callable[[], "Tokenizer"]:
    """Does the Python part now, since `tokenizers` will hold the GIL while the rest runs."""
    disable_thread_pools()
    from fastokens import Tokenizer

    return partial(Tokenizer.from_json_str, msgspec.json.encode(saved).decode())


def _decoded(saved: Fields) -> dict[str, Any]:
    fields = {name: msgspec.json.decode(value) for name, value in saved.items()}
    bpe = fields["model"]
    bpe["merges"] = [pair if isinstance(pair, str) else " ".join(pair) for pair in bpe["merges"]]
    return fields


def _only_adds_keys(before: Any, after: Any) -> bool:
    """Whether `after` differs from `before` only by settings that `before` left out."""
    if before == after:
        return True
    if isinstance(before, dict) and isinstance(after, dict):
        return all(key in after and _only_adds_keys(before[key], after[key]) for key in before)
    if isinstance(before, list) and isinstance(after, list):
        return len(before) == len(after) and all(map(_only_adds_keys, before, after))
    return False

"""Counts the tokens of prompts for `speech build`, just as a loader will make them.

It is run as a program, so that the build itself needs neither NeMo nor torch. Each line of its
input is a `CountRequest`, which it answers with a line of `CountReply`.
"""

import os
import sys
from functools import cache
from typing import Any

import msgspec

from dprep.formats.errors import DprepError, TokenizerError
from dprep.formats.manifest import Output
from dprep.formats.speech.batches import Located, read_records
from dprep.formats.speech.counts import ANY_LANGUAGE, CANARY_SPECIAL, CountReply, CountRequest
from dprep.loaders.speech.cuts import CutMaker, count_tokens
from dprep.loaders.speech.prompts import import_nemo


@cache
def _load_tokenizer(names: tuple[tuple[str, str], ...], locator: str | None) -> Any:
    """As the ASR models and SALM load theirs."""
    kinds, by_language = import_nemo("common.tokenizers"), dict(names)
    try:
        if (name := by_language.get(ANY_LANGUAGE)) is None:
            is_canary = CANARY_SPECIAL in by_language
            kind = kinds.CanaryTokenizer if is_canary else kinds.AggregateTokenizer
            return kind({language: kinds.SentencePieceTokenizer(path) for language, path in names})
        if os.path.isfile(name):
            return kinds.SentencePieceTokenizer(name)
        tokenizer = kinds.AutoTokenizer(name, use_fast=True)
    except Exception as error:  # NeMo lets each library's own errors through
        raise TokenizerError(
            f"NeMo cannot load the tokenizer {', '.join(by_language.values())}: {error}",
            "Give a SentencePiece model, a folder that transformers reads, or a hub name.",
        ) from error
    if locator:
        tokenizer.add_special_tokens({"additional_special_tokens": [locator]})
    return tokenizer


def _count(request: CountRequest) -> list[tuple[int, int]]:
    source, part = request.source, request.part
    locator = source.conversation.audio_locator_tag if source.conversation else None
    tokenizer = _load_tokenizer(tuple(request.tokenizers.items()), locator)
    maker = CutMaker(request.settings, [source], tokenizer, read_member=lambda *_: b"")
    return [
        count_tokens(maker.make(Located(record, source, source.shards[0], part)))
        for record in read_records(Output(request.folder), part)
    ]


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # NeMo logs to stdout
    for line in sys.stdin.buffer:
        try:
            reply = CountReply(_count(msgspec.json.decode(line, type=CountRequest)))
        except DprepError as error:
            reply = CountReply(error=(error.message, error.cure))
        replies.write(msgspec.json.encode(reply) + b"\n")
        replies.flush()


if __name__ == "__main__":
    main()

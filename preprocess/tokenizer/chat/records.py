"""From records to the texts to tokenize: all of chat's work that is done in Python."""

import re
import unicodedata
from collections import Counter
from itertools import chain

from msgspec import Struct

from dprep.formats.errors import InputError, TokenizerError
from dprep.preprocess.tokenizer.chat.conversation import Conversation, normalise, normalise_pair
from dprep.preprocess.tokenizer.chat.messages import parse_json
from dprep.preprocess.tokenizer.chat.renderer import OTHER_WEIGHTS, Rendered, Renderer
from dprep.preprocess.tokenizer.chat.sandbox import Span
from dprep.preprocess.tokenizer.chat.settings import EMPTY_ANSWER, NO_TEMPLATE, ChatSettings


def nothing_trained() -> InputError:
    return InputError(
        "there is nothing to train on: the loss mask is all zero",
        "A conversation needs a turn of the assistant whose weight is not 0.",
    )


def size_of(text: str, normalises: bool) -> int:
    """Its characters, or -1 if a tokenizer that `normalises` to NFC would change it."""
    changes = normalises and not (text.isascii() or unicodedata.is_normalized("NFC", text))
    return -1 if changes else len(text)


class RenderedBatch(Struct):
    """Each good record gives a text, or two for a pair."""

    texts: list[bytes] = []
    """As UTF-8."""
    sizes: list[int] = []
    """By text, as `size_of` gives them."""
    spans: list[list[Span]] = []
    prompts: dict[int, str] = {}
    """By good record, where training starts no earlier than the prompt's own ids end."""
    plain: list[int] = []
    """The good records that went through no template."""
    left_out: dict[int, list[str]] = {}
    """By good record."""
    rejects: dict[int, tuple[str, str]] = {}
    """By record, the reason and the cure."""
    special_tokens: dict[str, int] = {}
    """How often the text of each is found inside messages."""


class RecordRenderer:
    def __init__(self, settings: ChatSettings, special_pattern: str, normalises: bool) -> None:
        self._normalises = normalises
        self._settings, self._special = settings, re.compile(special_pattern)
        self._renderer = Renderer(settings) if settings.template else None

    def render(self, records: list[str]) -> RenderedBatch:
        batch, said = RenderedBatch(), []
        for number, record in enumerate(records):
            try:
                sides = self._conversations(parse_json(record))
                self._add(sides, batch, number - len(batch.rejects))
            except InputError as error:
                batch.rejects[number] = error.message, error.cure
            except RecursionError:
                batch.rejects[number] = "the record is nested too deeply", ""
            else:
                said += [message["content"] for side in sides for message in side.messages]
        batch.special_tokens = Counter(chain.from_iterable(map(self._special.findall, said)))
        return batch

    def _conversations(self, record: object) -> list[Conversation]:
        if self._settings.pairs:
            return normalise_pair(record, self._settings.prompt_key)
        return [normalise(record, self._settings.key, self._settings.prompt_key)]

    def _add(self, sides: list[Conversation], batch: RenderedBatch, number: int) -> None:
        """All sides, or none."""
        prompt, plain, key = None, self._settings.plain, sides[0].prompt_key
        is_text = sides[0].is_text and sides[-1].is_text
        if plain and is_text and (key in ("prompt", "") or not self._renderer):
            prompt = sides[0].messages[0]["content"]
            rendered = [self._as_text(side, plain.eos_token) for side in sides]
            batch.plain.append(number)
        elif key == "":
            raise InputError(
                "two strings that start with their prompt cannot go through a chat template",
                "Give the prompt a key of its own.",
            )
        elif self._renderer:
            rendered = [self._renderer.render(side) for side in sides]
            if self._settings.pairs:
                prompt = self._renderer.render_prompt(sides[0])
        else:
            raise TokenizerError(
                f"{self._settings.name} has no chat template, which all but a string of prompt "
                "and a string of answer need",
                "Give one with --chat-template FILE.",
            )
        if prompt is not None:
            batch.prompts[number] = prompt
        for text, spans, left_out in rendered:
            batch.texts.append(text.encode())
            batch.sizes.append(size_of(text, self._normalises))
            batch.spans.append(spans)
            if left_out:
                batch.left_out[number] = sorted({*batch.left_out.get(number, ()), *left_out})

    def _as_text(self, conversation: Conversation, eos_token: str) -> Rendered:
        prompt, answer = (message["content"] for message in conversation.messages)
        if (weight := conversation.weights.get(1)) == 0:
            raise nothing_trained()
        cautions = [EMPTY_ANSWER] * (not answer.strip()) + [NO_TEMPLATE] * bool(self._renderer)
        cautions += [OTHER_WEIGHTS] * bool(weight)
        text = prompt + answer + ("" if answer.endswith(eos_token) else eos_token)
        return Rendered(text, [], (*conversation.left_out, *cautions))

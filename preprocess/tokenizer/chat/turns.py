"""Where the assistant's turns lie in a skeleton, in terms that carry over to a real text.

A turn runs from the end of its header to the end of its closing token. Each end is noted as the
Nth occurrence of some text of the template's own: a fence. That holds for a real conversation of
the same shape if each fence occurs as often there, however the template reworks the messages.
"""

import re
from typing import NamedTuple

from dprep.formats.errors import InputError
from dprep.preprocess.tokenizer.chat.sandbox import Span, Template
from dprep.preprocess.tokenizer.chat.skeleton import Skeleton

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_PIECE = re.compile(rf"{_TAG.pattern}|\w+|.", re.DOTALL)


def unlocated(why: str) -> InputError:
    return InputError(
        f"the assistant's turns cannot be located: {why}",
        "Give a --chat-template that has {% generation %} and {% endgeneration %} around them.",
    )


class Style(NamedTuple):
    """How a template frames a plain turn in the middle of a conversation."""

    header: str
    prefill: str
    """What the generation prompt puts after the header, such as `<think>`."""
    closing: str

    @classmethod
    def of(cls, skeleton: Skeleton) -> "Style":
        """`skeleton` is of a user and the assistant, speaking twice each."""
        first = next(n for n, place in enumerate(skeleton.places) if place.message == 1)
        (_, before), (_, after) = skeleton.gap(first), skeleton.gap(first + 1)
        closing = _closing(skeleton, after)
        asked, prompted = skeleton.tail(1, prompt=False), skeleton.tail(1, prompt=True)
        header = _shared_start(prompted, before)
        prefill = prompted[len(header) :]
        announced = header.strip() != _shared_start(asked, before).strip()
        if not announced or (prefill.strip() and not _TAG.match(prefill.lstrip())):
            # The generation prompt is no guide, so all that stands before the content is header.
            header, prefill = header if before[len(header) :] == " " else before, ""
        if closing and (proper := header.rpartition(closing)[2]).strip():
            header = proper
        return cls(header.lstrip(), prefill, closing)


class Cut(NamedTuple):
    fence: str
    """Empty for the end of the text."""
    occurrence: int
    offset: int
    """From the fence's start."""


class Layout:
    """The turns of every conversation of one shape."""

    def __init__(self, skeleton: Skeleton, style: Style) -> None:
        self._skeleton, self._style = skeleton, style
        own: dict[int, list[int]] = {}
        for index, place in enumerate(skeleton.places):
            if skeleton.is_turn(place.message) and place.field != "label":
                own.setdefault(place.message, []).append(index)
        self.messages = list(own)
        """The message that each span belongs to."""
        self._cuts = [
            (self._start(message, indices[0]), self._end(message, indices[-1]))
            for message, indices in own.items()
        ]
        fences = sorted({cut.fence for cuts in self._cuts for cut in cuts} - {""})
        self.fences = {fence: skeleton.text.count(fence) for fence in fences}
        self._check(self.spans(skeleton.text))
        del self._skeleton  # layouts are cached

    def spans(self, text: str) -> list[Span] | None:
        """None if the text's fences are not the skeleton's."""
        found = {"": [len(text)]}
        for fence, count in self.fences.items():
            found[fence] = starts = []
            at = text.find(fence)
            while at >= 0:
                starts.append(at)
                at = text.find(fence, at + len(fence))
            if len(starts) != count:
                return None
        spans, last, prefill = [], 0, self._style.prefill
        for (opener, first, after), (closer, second, length) in self._cuts:
            start, end = found[opener][first] + after, found[closer][second] + length
            if prefill and text.startswith(prefill, start, end):
                start += len(prefill)
            if not last <= start <= end:
                return None
            spans.append((start, last := end))
        return spans

    def _start(self, message: int, index: int) -> Cut:
        skeleton, header = self._skeleton, self._style.header
        at, gap = skeleton.gap(index)
        while index and header not in gap and skeleton.places[index - 1].message == message:
            at, gap = skeleton.gap(index := index - 1)  # a call's id may come before its name
        if header not in gap:  # as after a tool's result, where some templates have no header
            header = _shared_start(skeleton.tail(message, prompt=True), gap)
        if not (fence := header.strip()):
            raise unlocated(f"nothing marks the start of message {message + 1}")
        start = at + gap.index(header)
        return self._cut(fence, start + header.index(fence), start + len(header))

    def _end(self, message: int, index: int) -> Cut:
        skeleton, fence = self._skeleton, self._style.closing
        for after in range(index + 1, len(skeleton.places) + 1):
            if skeleton.places[after - 1].message != message:  # a call's id may come last
                break
            at, gap = skeleton.gap(after)
            if fence and fence in gap:
                return self._cut(fence, at := at + gap.index(fence), at + len(fence))
        at, gap = skeleton.gap(index + 1)
        when_last = skeleton.tail(message + 1, prompt=False)
        ending = _own_ending(when_last, gap).rstrip()
        if when_last.endswith(self._style.header):  # what they share is the start of a header
            ending = _shared_start(when_last.removesuffix(self._style.header), gap).rstrip()
        end = at + len(ending)
        if ending and _TAG.fullmatch(fence := _PIECE.findall(ending)[-1]):
            return self._cut(fence, end - len(fence), end)
        if index + 1 == len(skeleton.places):
            return Cut("", 0, end - len(skeleton.text))
        if not (fence := gap[len(ending) :].strip()):
            raise unlocated(f"nothing marks the end of message {message + 1}")
        return self._cut(fence, at + gap.index(fence, len(ending)), end)

    def _cut(self, fence: str, at: int, position: int) -> Cut:
        return Cut(fence, self._skeleton.text.count(fence, 0, at), position - at)

    def _check(self, spans: list[Span] | None) -> None:
        if spans is None:
            raise unlocated("they are out of order")
        check_owners(self._skeleton, spans, self.messages)


def block_owners(skeleton: Skeleton) -> list[int]:
    """The assistant's message in each generation block, or else the one next to it; or -1."""
    owners, places, index = [], skeleton.places, 0
    for start, end in skeleton.blocks:
        while index < len(places) and places[index].start < start:
            index += 1
        before, after = places[max(0, index - 1) : index], places[index : index + 1]
        near = after + before if after and after[0].start < end else before + after
        owners.append(next((p.message for p in near if skeleton.is_turn(p.message)), -1))
    return owners


def check_owners(skeleton: Skeleton, spans: list[Span], messages: list[int]) -> None:
    """Each turn must hold all of its own message, and nothing of another."""
    turns = iter(zip(spans, messages, strict=True))
    (start, end), owner = (0, 0), -1
    for place in skeleton.places:
        while place.start >= end:
            (start, end), owner = next(turns, ((1 << 62, 1 << 62), -1))
        inside = start <= place.start
        if place.field != "label" and (
            owner != place.message if inside else skeleton.is_turn(place.message)
        ):
            raise unlocated(f"message {place.message + 1} is not rendered in a turn of its own")


def probe(template: Template, has_tools: bool) -> Skeleton:
    """The plainest conversation that has a turn in the middle, and one at the end."""
    skeleton = Skeleton(template, (has_tools, ("user", "assistant") * 2))
    if any(field == "content" for _, field in skeleton.missing) or not skeleton.is_in_order():
        raise unlocated("it does not render each message once, unchanged and in order")
    return skeleton


def _shared_start(one: str, other: str) -> str:
    """Their common prefix, in whole tags and words."""
    shared = ""
    for piece, twin in zip(_PIECE.findall(one), _PIECE.findall(other), strict=False):
        if piece != twin:
            break
        shared += piece
    return shared


def _closing(skeleton: Skeleton, gap: str) -> str:
    when_last = skeleton.tail(2, prompt=False)
    ending = _own_ending(when_last, gap)
    tags = list(_TAG.finditer(ending))
    if when_last[len(ending) : len(ending) + 1].isalpha() and gap[len(ending) :].strip():
        # It ends every text with the assistant's header, which starts as the user's does.
        return ending[: tags[0].end()].strip() if tags else ""
    if len(tags) > 1 and skeleton.text.startswith(tags[-1][0]):  # it opens the next: </s><s>
        ending = ending[: tags[-1].start()]
    return ending.strip()


def _own_ending(when_last: str, gap: str) -> str:
    """The part of the gap after a turn that is there even when no message follows."""
    ending = _shared_start(when_last, gap)
    # A last turn may close with another token, as gpt-oss's does with <|return|>.
    swapped = _TAG.match(when_last, len(ending)) and _TAG.match(gap, len(ending))
    if swapped and not ending and _TAG.search(gap, swapped.end()):
        return swapped[0]
    return ending

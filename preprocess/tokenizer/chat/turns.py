"""Finding the assistant's turns in a skeleton, in a way that carries over to a real text.

A turn runs from the end of its header to the end of its closing token. Each end is noted as the
Nth occurrence of some text of the template's own: a marker. That holds for a real conversation of
the same shape if each marker occurs as often there, however the template reworks the messages.
"""

import re
from typing import NamedTuple

from dprep.formats.errors import InputError
from dprep.preprocess.tokenizer.chat.sandbox import Span, Template
from dprep.preprocess.tokenizer.chat.skeleton import Skeleton

TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_PIECE = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
_VISIBLE = re.compile(r"\S")
_FIRST_TAGS = re.compile(rf"\s*({TAG.pattern})?\s*({TAG.pattern})?")


def cannot_locate(why: str) -> InputError:
    return InputError(
        f"the assistant's turns cannot be located: {why}",
        "Give a --chat-template that has {% generation %} and {% endgeneration %} around them.",
    )


class TurnFormat(NamedTuple):
    """What a template puts around a plain turn in the middle of a conversation."""

    header: str
    prefill: str
    """What the generation prompt puts after the header, such as `<think>`."""
    closing: str
    stop_tokens: tuple[str, ...]
    """Those that end generation, where they are known. One may open the next turn, as in GLM."""

    @classmethod
    def of(cls, skeleton: Skeleton, stop_tokens: tuple[str, ...]) -> "TurnFormat":
        """`skeleton` is of a user and the assistant, speaking twice each."""
        first = next(n for n, place in enumerate(skeleton.placeholders) if place.message == 1)
        (_, before), (_, after) = skeleton.gap(first), skeleton.gap(first + 1)
        closing = _closing(skeleton, after)
        unprompted, prompted = skeleton.tail(1, prompt=False), skeleton.tail(1, prompt=True)
        header = _common_prefix(prompted, before)
        prefill = prompted[len(header) :]
        prompt_has_header = header.strip() != _common_prefix(unprompted, before).strip()
        if not prompt_has_header or (prefill.strip() and not TAG.match(prefill.lstrip())):
            # The generation prompt does not help, so all before the content is the header.
            header, prefill = header if before[len(header) :] == " " else before, ""
        if closing and (after_closing := header.rpartition(closing)[2]).strip():
            header = after_closing
        return cls(header.lstrip(), prefill, closing, stop_tokens)


class Boundary(NamedTuple):
    """The start or end of a turn."""

    marker: str
    """Empty for the end of the text."""
    occurrence: int
    offset: int
    """From the marker's start."""


class TurnLayout:
    """The turns of every conversation of one shape."""

    def __init__(self, skeleton: Skeleton, turn_format: TurnFormat) -> None:
        self._skeleton, self._format = skeleton, turn_format
        stop_tokens = turn_format.stop_tokens
        own: dict[int, list[int]] = {}
        for index, place in enumerate(skeleton.placeholders):
            if skeleton.is_turn(place.message) and place.field != "label":
                own.setdefault(place.message, []).append(index)
        self.messages = list(own)
        """The message that each span belongs to."""
        self._boundaries = [
            (self._start(message, indices[0]), self._end(message, indices[-1]))
            for message, indices in own.items()
        ]
        markers = sorted({boundary.marker for ends in self._boundaries for boundary in ends} - {""})
        self.markers = {marker: skeleton.text.count(marker) for marker in markers}
        if (spans := self.spans(skeleton.text)) is None:
            raise cannot_locate("they are out of order")
        _check_turns(skeleton, spans, self.messages)
        self.unstopped = {
            message
            for message, (_, end) in zip(self.messages, spans, strict=True)
            if end <= skeleton.placeholders[own[message][-1]].end
            or (
                "tool_calls" in skeleton.messages[message]
                and not (turn_format.closing or skeleton.text.endswith(stop_tokens, 0, end))
            )
        }
        """The messages whose turns end with nothing that would stop a model."""
        del self._skeleton  # layouts are cached

    def spans(self, text: str) -> list[Span] | None:
        """None if the text's markers are not the skeleton's."""
        found = {"": [len(text)]}
        for marker, count in self.markers.items():
            found[marker] = starts = []
            at = text.find(marker)
            while at >= 0:
                starts.append(at)
                at = text.find(marker, at + len(marker))
            if len(starts) != count:
                return None
        spans, last, prefill = [], 0, self._format.prefill
        for (opener, first, after), (closer, second, length) in self._boundaries:
            start, end = found[opener][first] + after, found[closer][second] + length
            if prefill and text.startswith(prefill, start, end):
                start += len(prefill)
            if not last <= start <= end:
                return None
            spans.append((start, last := end))
        return spans

    def _start(self, message: int, index: int) -> Boundary:
        skeleton, header = self._skeleton, self._format.header
        at, gap = skeleton.gap(index)
        while index and header not in gap and skeleton.placeholders[index - 1].message == message:
            at, gap = skeleton.gap(index := index - 1)  # a call's id may come before its name
        if header not in gap:  # as after a tool's result, where some templates have no header
            header = _common_prefix(skeleton.tail(message, prompt=True), gap)
        if not (marker := header.strip()):
            raise cannot_locate(f"nothing marks the start of message {message + 1}")
        start = at + gap.index(header)
        return self._boundary(marker, start + header.index(marker), start + len(header))

    def _end(self, message: int, index: int) -> Boundary:
        """At the first stop token, if it lies in the turn's ending or comes straight after."""
        marker, at, end = self._own_end(message, index)
        text, written = self._skeleton.text, self._skeleton.placeholders[index].end
        latest = following.start() if (following := _VISIBLE.search(text, end)) else end
        stops = ((text.find(s, written, latest + len(s)), s) for s in self._format.stop_tokens)
        if found := [(start, stop) for start, stop in stops if start >= 0]:
            at, marker = min(found)
            end = at + len(marker)
        return self._boundary(marker, at, end) if marker else Boundary("", 0, end - len(text))

    def _own_end(self, message: int, index: int) -> tuple[str, int, int]:
        """A marker, where it is, and where the turn ends."""
        skeleton, closing = self._skeleton, self._format.closing
        last = index + 1
        while last < len(skeleton.placeholders) and skeleton.placeholders[last].message == message:
            last += 1  # a call's id may come last
        # A call may share only the last tag of an answer's closing, as in Command A.
        for marker in filter(None, (closing, *TAG.findall(closing)[-1:])):
            for at, gap in map(skeleton.gap, range(index + 1, last + 1)):
                if marker in gap:
                    return marker, (at := at + gap.index(marker)), at + len(marker)
        is_last = last == len(skeleton.placeholders)
        at, gap = skeleton.gap(last if is_last else index + 1)
        when_last = skeleton.tail(message + 1, prompt=False)
        if when_last.endswith(self._format.header):  # what they share is the start of a header
            ending = _common_prefix(when_last.removesuffix(self._format.header), gap).rstrip()
        else:
            ending = _own_ending(when_last, gap).rstrip()
        if "tool_calls" in skeleton.messages[message]:
            ending = _whole_call(ending, when_last, gap)
        end = at + len(ending)
        if ending and TAG.fullmatch(marker := _PIECE.findall(ending)[-1]):
            return marker, end - len(marker), end
        if is_last:
            return "", end, end
        if not (marker := gap[len(ending) :].strip()):
            raise cannot_locate(f"nothing marks the end of message {message + 1}")
        return marker, at + gap.index(marker, len(ending)), end

    def _boundary(self, marker: str, at: int, position: int) -> Boundary:
        return Boundary(marker, self._skeleton.text.count(marker, 0, at), position - at)


def block_owners(skeleton: Skeleton) -> list[int]:
    """The assistant's message in each generation block, or else the one next to it; or -1."""
    owners, placeholders, index = [], skeleton.placeholders, 0
    for start, end in skeleton.blocks:
        while index < len(placeholders) and placeholders[index].start < start:
            index += 1
        before, after = placeholders[max(0, index - 1) : index], placeholders[index : index + 1]
        near = after + before if after and after[0].start < end else before + after
        owners.append(next((p.message for p in near if skeleton.is_turn(p.message)), -1))
    return owners


def _check_turns(skeleton: Skeleton, spans: list[Span], messages: list[int]) -> None:
    """Each turn must hold all of its own message, and nothing of another."""
    turns = iter(zip(spans, messages, strict=True))
    (start, end), owner = (0, 0), -1
    for place in skeleton.placeholders:
        while place.start >= end:
            (start, end), owner = next(turns, ((1 << 62, 1 << 62), -1))
        inside = start <= place.start
        if place.field != "label" and (
            owner != place.message if inside else skeleton.is_turn(place.message)
        ):
            raise cannot_locate(f"message {place.message + 1} is not rendered in a turn of its own")


def simplest_skeleton(template: Template, has_tools: bool) -> Skeleton:
    """The simplest conversation that has a turn in the middle, and one at the end."""
    skeleton = Skeleton(template, (has_tools, ("user", "assistant") * 2))
    if any(field == "content" for _, field in skeleton.missing) or not skeleton.is_in_order():
        raise cannot_locate("it does not render each message once, unchanged and in order")
    return skeleton


def _common_prefix(one: str, other: str) -> str:
    """In whole tags and words."""
    shared = ""
    for piece, other_piece in zip(_PIECE.findall(one), _PIECE.findall(other), strict=False):
        if piece != other_piece:
            break
        shared += piece
    return shared


def _closing(skeleton: Skeleton, gap: str) -> str:
    """What ends a turn, given the template's text between it and the user's next message."""
    when_last = skeleton.tail(2, prompt=False)
    ending = _own_ending(when_last, gap)
    tags, first_tags = list(TAG.finditer(gap)), _FIRST_TAGS.findall(skeleton.text)[0]
    if when_last[len(ending) : len(ending) + 1].isalpha() and gap[len(ending) :].strip():
        # It ends every text with the assistant's header, which starts as the user's does.
        return ending[: tags[0].end()].strip() if TAG.search(ending) else ""
    # A tag that opens the whole text opens the next turn too, as in </s><s>.
    opening = next((tag.start() for tag in tags[1:] if tag[0] in first_tags), None)
    if not ending.strip() and len(tags) > 1 and tags[0][0] not in first_tags:
        # Only a turn that another follows is closed. The last tag is the user's, at least.
        return gap[: opening or tags[-1].start()].strip()
    return ending[:opening].strip()


def _whole_call(ending: str, when_last: str, gap: str) -> str:
    """A call may be written otherwise when it comes last, but it ends with the same tag."""
    last_tag = next((tag for tag in reversed(TAG.findall(when_last)) if tag in gap), "")
    return gap[: max(len(ending), gap.find(last_tag) + len(last_tag))]


def _own_ending(when_last: str, gap: str) -> str:
    """The part of the gap after a turn that is there even when no message follows."""
    ending = _common_prefix(when_last, gap)
    # A last turn may close with another token, as gpt-oss's does with <|return|>.
    swapped = TAG.match(when_last, len(ending)) and TAG.match(gap, len(ending))
    if swapped and not ending and TAG.search(gap, swapped.end()):
        return swapped[0]
    return ending

"""What a template drops from a conversation. Some of it is counted, and the rest refused."""

import re
from collections.abc import Iterable, Iterator

from dprep.formats.errors import InputError, excerpt
from dprep.preprocess.tokenizer.chat.conversation import Conversation
from dprep.preprocess.tokenizer.chat.messages import dump_json
from dprep.preprocess.tokenizer.chat.sandbox import Span
from dprep.preprocess.tokenizer.chat.settings import EMPTY_ANSWER
from dprep.preprocess.tokenizer.chat.skeleton import Skeleton
from dprep.preprocess.tokenizer.chat.turns import TAG

_PARTS = re.compile(rf"({TAG.pattern})")
_BESIDE_CALL = "text beside a tool call"
_CUT_ANSWER = "part of an answer, such as reasoning before </think>"


def left_out_of_shape(skeleton: Skeleton) -> Iterable[str]:
    """Raises if the rest would make no sense without what the template dropped."""
    for number, field in skeleton.missing:
        message = skeleton.messages[number]
        role = message["role"]
        if field == "call":
            raise _dropped("the tool call in", number)
        if field == "tools":
            yield "tool definitions"
        elif field == "reasoning":
            yield "reasoning"
        elif field == "content" and "tool_calls" in message:
            yield _BESIDE_CALL
        elif field == "content" and role in ("system", "developer"):
            yield "system messages"
        elif field == "content":
            raise _dropped(f"the {role}'s text in", number)


def require_calls(conversation: Conversation, text: str, turns: dict[int, str]) -> None:
    """A template that renders the skeleton's calls may still drop some real ones."""
    for number, message in enumerate(conversation.messages):
        for call in message.get("tool_calls", ()):
            name, turn = call["function"]["name"], turns.get(number, text)
            if name not in turn and dump_json(name) not in turn:
                raise _dropped(f"the tool call {excerpt(name)} in", number)


def _dropped(what: str, message: int) -> InputError:
    problem = f"the chat template drops {what} message {message + 1}"
    return InputError(problem, "Give a --chat-template that renders it.")


def are_verbatim(
    conversation: Conversation, text: str, spans: list[Span], owners: list[int]
) -> bool:
    """Whether each turn starts with all of a plain answer. It saves most the search for losses."""
    for (start, end), number in zip(spans, owners, strict=True):
        content = (message := conversation.messages[number])["content"]
        if len(message) > 2 or not content.strip() or not text.startswith(content, start, end):
            return False
    return True


def lost_from_answers(
    conversation: Conversation, text: str, turns: dict[int, str], known: tuple[str, ...]
) -> Iterator[str]:
    """What only the real texts show, since a template may cut them at a tag such as </think>."""
    for number, message in enumerate(conversation.messages):
        if message["role"] != "assistant":
            continue
        content, turn = message["content"].strip(), turns.get(number, text)
        if not content and "tool_calls" not in message and conversation.weights.get(number) != 0:
            yield EMPTY_ANSWER
        if content not in turn and not _holds(turn, content):
            yield _BESIDE_CALL if _BESIDE_CALL in known and "tool_calls" in message else _CUT_ANSWER
        if len(message) > 2 and not _holds(turn, message.get("reasoning_content", "")):
            yield "reasoning"


def _holds(turn: str, content: str) -> bool:
    """Whether all of it is there in order, though perhaps spaced otherwise or quoted as JSON."""
    at = 0
    for part in filter(None, map(str.strip, _PARTS.split(content))):
        if (found := turn.find(part, at)) < 0:
            return dump_json(content.strip())[1:-1] in turn
        at = found + len(part)
    return True

"""Records in the common layouts, each as a conversation or a preference pair."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from dprep.formats.corpus.keys import NAME_THE_KEYS, follow, kind_of, top_keys
from dprep.formats.errors import InputError, list_choices
from dprep.preprocess.tokenizer.chat.messages import (
    KEYS_OF_MESSAGES,
    LOSS_KEYS,
    MEDIA_KEYS,
    TRAIN_KEYS,
    WEIGHT_KEYS,
    Message,
    as_number,
    holds_nothing,
    is_blank,
    loss_weight,
    parsed,
    read_message,
    read_tools,
    refuse_keys,
    text_at,
    with_usual_keys,
)
from dprep.preprocess.tokenizer.chat.settings import NO_PROMPT

MAX_MESSAGES = 10_000
_MESSAGE_KEYS = "messages", "conversations", "conversation"
_USUAL_ROLES = "user", "assistant", "system"
_ANSWER_KEYS = "output", "completion", "response"
_CONTEXT_KEYS = "context", "input"
_SIDES = "chosen", "rejected"
_SYSTEM_KEYS = "system", "system_prompt"
_TOOL_KEYS = "tools", "functions"
_LABEL_KEYS = "label", "kto_tag"
_BAD_LABELS = "bad", "no", "rejected", "undesirable"
_QUESTION_KEYS = "question", "query"
_ARGUMENT_KEYS = "enable_thinking", "documents"
_REFUSED_KEYS = MEDIA_KEYS | dict.fromkeys(
    ("loss_mask", "step_loss_mask"), "is a mask for the whole record, not a flag on a message"
)
_KEYS_OF_RECORDS = (
    *(*_MESSAGE_KEYS, "instruction", "prompt", "history", *_CONTEXT_KEYS, *_ANSWER_KEYS, *_SIDES),
    *(*_SYSTEM_KEYS, *_TOOL_KEYS, *_LABEL_KEYS, *WEIGHT_KEYS, *_REFUSED_KEYS, *_ARGUMENT_KEYS),
    *(*TRAIN_KEYS, "chat_template_kwargs"),
)
_KNOWN_KEYS = frozenset(_KEYS_OF_RECORDS)
# What makes a string the saved form of messages, rather than an answer that happens to be JSON.
_SAVED_MESSAGES = re.compile(
    r"""\s*\[\s*\{(?:(?=.*['"]role['"]\s*:)(?=.*['"](?:content|tool_calls)['"]\s*:)"""
    r"""|(?=.*['"]from['"]\s*:)(?=.*['"]value['"]\s*:))""",
    re.DOTALL | re.IGNORECASE,
)


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    """Each has a `role` and a string as its `content`."""
    tools: list[dict[str, Any]] | None = None
    weights: dict[int, float] = field(default_factory=dict)
    """By message, for those of the assistant whose weight is not 1."""
    arguments: dict[str, Any] | None = None
    """The record's own variables for the template."""
    prompt_messages: int = 0
    """How many of the messages are the prompt, where the record sets that apart."""
    prompt_key: str | None = None
    """Empty if the prompt is a string that was cut from the start of a pair's two strings."""
    is_text: bool = False
    """Whether the record is just a string of prompt and a string of answer."""
    has_history: bool = False
    """Whether the messages start with the record's `history`."""
    left_out: tuple[str, ...] = ()

    def add(self, listed: Any) -> None:
        if not isinstance(listed, list) or not listed:
            found = "an empty list" if listed == [] else kind_of(listed)
            raise InputError(f"expected a list of messages, found {found}")
        messages = self.messages
        if len(messages) + len(listed) > MAX_MESSAGES:
            raise InputError(f"the conversation has over {MAX_MESSAGES:,} messages", "Split it.")
        for given in listed:
            is_plain = type(given) is dict and len(given) == 2 and given.get("role") in _USUAL_ROLES
            if is_plain and type(content := given.get("content")) is str:  # as most are
                messages.append({"role": given["role"], "content": content})
                continue
            try:
                if isinstance(given, dict) and not KEYS_OF_MESSAGES.issuperset(given):
                    given = with_usual_keys(given, KEYS_OF_MESSAGES)
                message = read_message(given)
                if len(given) > 2:
                    self._weigh(given, message["role"])
            except InputError as error:
                place = f"message {len(messages) + 1}"
                raise InputError(f"{place}: {error.message}", error.cure) from None
            messages.append(message)

    def train_from(self, first: int) -> None:
        self.weights |= dict.fromkeys(range(first), 0)

    def _weigh(self, given: Message, role: str) -> None:
        if role == "assistant":
            weight = 0 if _is_false(given.get("label")) else loss_weight(given, LOSS_KEYS)
            if weight not in (None, 1):
                self.weights[len(self.messages)] = weight or 0
        elif loss_weight(given, (*TRAIN_KEYS, "loss", "loss_mask")):
            raise InputError(
                f"a {role} message asks to be trained on, and only the assistant's can be",
                "Remove its flag.",
            )
        elif any(as_number(given.get(key)) for key in WEIGHT_KEYS):
            self.left_out += ("weights on turns that are not the assistant's",)


def record_keys(named: Iterable[str], *, pairs: bool = False) -> tuple[str, ...]:
    """The columns of a table that may matter, given the keys that the user has named."""
    return top_keys((*named, *_KEYS_OF_RECORDS, *_QUESTION_KEYS * pairs))


def normalise(record: Any, key: str | None = None, prompt_key: str | None = None) -> Conversation:
    """`key` says where the answer or all the messages are, if not in a usual place."""
    record = _as_object({"messages": record} if isinstance(record, list) and not key else record)
    listed = record.get("messages")
    if len(record) == 1 and type(listed) is list and not (key or prompt_key):  # as most are
        (conversation := Conversation([])).add(listed)
        return conversation
    return _read(record, key or _answer_key(record, prompt_key), prompt_key)


def normalise_pair(record: Any, prompt_key: str | None = None) -> list[Conversation]:
    """The chosen side and the rejected one. Nothing of their prompt is trained on."""
    record = _as_object(record)
    if missing := [side for side in _SIDES if record.get(side) is None]:
        raise InputError(
            f"expected a preference pair, but there is no {missing[0]!r}. "
            f"The keys are: {list_choices(missing[0], record)}",
            "For conversations, pass --chat instead of --pairs.",
        )
    sides = [_parsed_if_messages(record[side]) for side in _SIDES]
    if all(isinstance(side, str) for side in sides) and not _prompt_key(record, "", prompt_key):
        return _split_texts(record, *sides)
    pair = chosen, rejected = [_read(record, side, prompt_key) for side in _SIDES]
    shared = min(chosen.prompt_messages, rejected.prompt_messages)
    if not shared:  # as in TRL, it is what both start with, short of the last message
        most = min(len(chosen.messages), len(rejected.messages)) - 1
        shared = next((n for n in range(most) if chosen.messages[n] != rejected.messages[n]), most)
    if all(message["role"] == "system" for message in chosen.messages[:shared]):
        raise _no_prompt()
    for side in pair:
        side.prompt_messages = shared
        side.train_from(shared)
    return pair


def _split_texts(record: dict[str, Any], chosen: str, rejected: str) -> list[Conversation]:
    """Where TRL does: at the first difference, or at the space before it."""
    if (key := _first_filled(record, _QUESTION_KEYS)) and not _is_within(record[key], [chosen]):
        raise InputError(f"the pair's prompt seems to be at {key!r}", f"Pass --prompt-key {key}.")
    shorter = min(len(chosen), len(rejected))
    cut = next((n for n in range(shorter) if chosen[n] != rejected[n]), shorter)
    if cut == shorter or chosen[:cut].endswith(" "):
        cut -= 1
    if cut <= 0:
        raise _no_prompt()
    split = {"prompt": chosen[:cut], "chosen": chosen[cut:], "rejected": rejected[cut:]}
    pair = normalise_pair(record | split)
    pair[0].prompt_key = ""
    return pair


def _no_prompt() -> InputError:
    return InputError(
        "the pair has no prompt: 'chosen' and 'rejected' differ from their start",
        "If the prompt is under another key, name it with --prompt-key.",
    )


def _as_object(record: Any) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise InputError(f"expected a conversation, found {kind_of(record)}")
    if _KNOWN_KEYS.issuperset(record):
        return record
    return with_usual_keys(record, _KNOWN_KEYS) | record


def _first_filled(record: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    for key in keys:
        if key in record and not is_blank(record[key]):
            return key
    return None


def _is_false(value: object) -> bool:
    """Unlike 0, which may be a class."""
    return value is False or (isinstance(value, str) and value.strip().lower() == "false")


def _is_within(value: object, texts: Iterable[str]) -> bool:
    return isinstance(value, str) and any(value.strip() in text for text in texts)


def _answer_key(record: dict[str, Any], prompt_key: str | None) -> str:
    listed, answer = _first_filled(record, _MESSAGE_KEYS), _first_filled(record, _ANSWER_KEYS)
    is_pair = _first_filled(record, _SIDES)
    if listed and not ((answer or is_pair) and _awaits_answer(record[listed])):
        return listed
    if answer := answer or next((key for key in _ANSWER_KEYS if key in record), None):
        if _prompt_key(record, answer, prompt_key) or {"instruction", "prompt"} & record.keys():
            return answer
    elif is_pair:
        raise InputError(
            "the record is a preference pair",
            "Pass --pairs. To train on its chosen answer alone, pass --answer-key chosen.",
        )
    raise InputError(
        "expected messages, conversations, prompt and completion, or instruction and output. "
        f"The keys are: {list_choices('messages', record)}",
        NAME_THE_KEYS,
    )


def _awaits_answer(listed: Any) -> bool:
    (probe := Conversation([])).add(parsed(listed, "the messages"))
    return bool(probe.messages[-1]["role"] != "assistant")


def _prompt_key(record: dict[str, Any], answer_key: str, named: str | None) -> str | None:
    # Beside Alpaca's `output`, a `prompt` is often all of the record, already formatted.
    usual = ("instruction", "prompt") if answer_key == "output" else ("prompt", "instruction")
    if found := named or _first_filled(record, tuple(key for key in usual if key != answer_key)):
        return found
    listed = _first_filled(record, _MESSAGE_KEYS)
    if listed and listed != answer_key and _awaits_answer(record[listed]):
        return listed
    if answer_key == "input" or is_blank(record.get("input")):
        return None
    return "instruction" if "instruction" in record else "input"


def _read(record: dict[str, Any], answer_key: str, prompt_key: str | None) -> Conversation:
    conversation, answer = Conversation([]), _at(record, answer_key, "--answer-key")
    others = {k: v for k, v in record.items() if k != answer_key and k in _KNOWN_KEYS}
    if others or prompt_key:
        conversation.prompt_key = prompt_key = _prompt_key(record, answer_key, prompt_key)
    if prompt_key:
        _add_prompt_and_answer(conversation, record, prompt_key, answer, answer_key)
    elif answer_key in _ANSWER_KEYS and "instruction" in record:
        raise InputError("both 'instruction' and 'input' are empty")
    elif isinstance(answer, str) and answer_key not in _MESSAGE_KEYS and answer.lstrip()[:1] != "[":
        raise InputError(
            f"the answer at {answer_key!r} has no prompt",
            "If the prompt is under another key, name it with --prompt-key.",
        )
    else:
        conversation.add(parsed(answer, "the messages"))
        roles = (message["role"] for message in conversation.messages)
        if answer_key not in _MESSAGE_KEYS and "user" not in roles:
            conversation.left_out += (NO_PROMPT,)
    if others:
        named = answer_key.partition(".")[0], (conversation.prompt_key or "").partition(".")[0]
        _read_other_keys(conversation, {k: v for k, v in others.items() if k not in named})
    return conversation


def _at(record: dict[str, Any], key: str, flag: str) -> Any:
    if key in record:
        return record[key]
    try:
        return follow(record, key)
    except InputError as error:
        raise InputError(error.message, f"Name the right one with {flag}.") from None


def _add_prompt_and_answer(
    conversation: Conversation, record: dict[str, Any], prompt_key: str, given: Any, key: str
) -> None:
    """An answer that repeats its prompt, as UltraFeedback's do, does not get it twice."""
    given = parsed(given, "the messages") if key in _MESSAGE_KEYS else _parsed_if_messages(given)
    (alone := Conversation([])).add(answer := _as_messages(given, "assistant", key))
    opening = takewhile(lambda message: message["role"] != "assistant", alone.messages)
    is_whole = any(message["role"] == "user" for message in opening)
    if is_whole and key in _MESSAGE_KEYS:
        conversation.prompt_key = None
        return conversation.add(answer)

    is_alpaca = prompt_key == "instruction"
    prompt = _instruction(record, key) if is_alpaca else _at(record, prompt_key, "--prompt-key")
    if not isinstance(prompt := _parsed_if_messages(prompt), str):
        conversation.add(_as_messages(prompt, "user", prompt_key))
        asked = conversation.messages
        # One of the two may have a system message that the other lacks.
        own, theirs = (int(each[0]["role"] == "system") for each in (alone.messages, asked))
        conversation.prompt_messages = end = len(asked)
        if is_whole and alone.messages[own : own + end - theirs] == asked[theirs:]:
            conversation.messages = asked[:theirs] if not own else []
            conversation.prompt_messages += own > theirs
    elif not is_whole:
        conversation.add([*_history(record), {"role": "user", "content": prompt}])
        conversation.has_history = True
        conversation.prompt_messages = len(conversation.messages)
        conversation.is_text = isinstance(given, str) and len(conversation.messages) == 1
    elif not _is_within(prompt, (message["content"] for message in alone.messages)):
        conversation.left_out += (f"a {prompt_key!r} beside a whole conversation",)
    conversation.add(answer)
    if not isinstance(prompt, str):  # Alpaca's history is trained on, as in LLaMA-Factory
        conversation.train_from(conversation.prompt_messages)
    return None


def _instruction(record: dict[str, Any], answer_key: str) -> str:
    keys = (key for key in ("instruction", *_CONTEXT_KEYS) if key != answer_key)
    if prompt := "\n".join(filter(None, (text_at(record, key) for key in keys))):
        return prompt
    raise InputError("both 'instruction' and 'input' are empty")


def _history(record: dict[str, Any]) -> list[Message]:
    history = [] if is_blank(history := record.get("history")) else parsed(history, "history")
    if not isinstance(history, list) or any(
        not isinstance(pair, list) or len(pair) != 2 for pair in history
    ):
        raise InputError("expected pairs of a prompt and an answer at 'history'")
    return [
        {"role": role, "content": content}
        for pair in history
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _parsed_if_messages(value: Any) -> Any:
    is_saved = isinstance(value, str) and _SAVED_MESSAGES.match(value)
    return parsed(value, "the messages") if is_saved else value


def _as_messages(value: Any, role: str, key: str) -> list[Any]:
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if not isinstance(value, list | dict):
        raise InputError(f"expected a string at {key!r}, or messages, found {kind_of(value)}")
    return value if isinstance(value, list) else [value]


def _read_other_keys(conversation: Conversation, record: dict[str, Any]) -> None:
    refuse_keys(record, _REFUSED_KEYS)
    for key in _LABEL_KEYS:
        if (label := record.get(key)) is None:
            continue
        if _is_false(label) or (key == "kto_tag" and as_number(label) == 0):
            raise InputError(
                f"the answer is labelled as bad: {key!r} is false",
                f"To keep the good ones, pass --where '{key} == true'.",
            )
        if (number := as_number(label)) in (0, -1) or str(label).strip().lower() in _BAD_LABELS:
            shown = label.strip().lower() if number is None else int(number)
            conversation.left_out += (f"a {key!r} of {shown!r}, which may mark a bad answer",)
    for key in TRAIN_KEYS:
        if key in record and as_number(record[key]) == 0:  # it may name the record's split
            conversation.left_out += (f"a {key!r} of false on the whole record",)
    for key in ("instruction", *_CONTEXT_KEYS, *["history"] * (not conversation.has_history)):
        if holds_nothing(value := record.get(key)):
            continue
        if not _is_within(value, (message["content"] for message in conversation.messages)):
            conversation.left_out += (f"the key {key!r}",)
    for key in _SYSTEM_KEYS:
        if system := text_at(record, key):
            _add_system_message(system, key, conversation)
    if (weight := loss_weight(record, WEIGHT_KEYS)) not in (None, 1):
        own = conversation.weights
        own |= {n: own.get(n, 1) * (weight or 0) for n in range(len(conversation.messages))}
    given = record.get("chat_template_kwargs")
    if not isinstance(given := {} if is_blank(given) else parsed(given, "the arguments"), dict):
        raise InputError(f"expected an object at 'chat_template_kwargs', found {kind_of(given)}")
    arguments = {key: record[key] for key in _ARGUMENT_KEYS if not is_blank(record.get(key))}
    if (thinking := as_number(arguments.get("enable_thinking"))) is not None:
        arguments["enable_thinking"] = bool(thinking)
    # A table fills in null for the arguments that only other rows have.
    arguments |= {name: value for name, value in given.items() if value is not None}
    listed = arguments.pop("tools", None), *map(record.get, _TOOL_KEYS)
    tools = [found for each in listed if (found := read_tools(each))]
    if any(other != tools[0] for other in tools):
        raise InputError("the record has two lists of tools that differ", "Keep one of them.")
    conversation.tools, conversation.arguments = tools[0] if tools else None, arguments or None
    conversation.is_text &= not (tools or arguments or len(conversation.messages) > 2)


def _add_system_message(system: str, key: str, conversation: Conversation) -> None:
    if (first := conversation.messages[0])["role"] == "system":
        if first["content"] != system:
            raise InputError(f"the key {key!r} and the system message differ", "Keep one of them.")
        return
    conversation.messages.insert(0, {"role": "system", "content": system})
    conversation.weights = {n + 1: weight for n, weight in conversation.weights.items()}
    conversation.prompt_messages += bool(conversation.prompt_messages)

"""The arguments of `tokenize` that concern conversations, checked against one another."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from dprep.formats.corpus.records import ReadOptions
from dprep.formats.errors import InputError, UsageError, excerpt
from dprep.preprocess.runner.choices import ChatTokenizer, PathLike
from dprep.preprocess.tokenizer.chat.conversation import record_keys
from dprep.preprocess.tokenizer.chat.messages import parse_json
from dprep.preprocess.tokenizer.chat.settings import RESERVED_ARGUMENTS

_NEED_CHAT = (
    *("chat_date", "chat_tokenizer", "chat_arg"),
    *("stop_token", "last_turn_only", "skip_empty_reasoning"),
)
_AS_IN_PYTHON = {"true": True, "false": False, "none": None}


class ChatFlags(NamedTuple):
    chat_template: PathLike | None
    chat_date: str | None
    chat_tokenizer: ChatTokenizer | None
    chat_arg: dict[str, Any]
    stop_token: tuple[str, ...]
    pairs: bool
    prompt_key: str | None
    answer_key: str | None
    text_key: str
    last_turn_only: bool
    skip_empty_reasoning: bool
    bos: bool | None
    eos: bool | None
    eos_token: str | None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "ChatFlags":
        """`given` holds the arguments by name."""
        flags = cls(*(given[name] for name in cls._fields))._replace(
            chat_arg=_arguments(given["chat_arg"]), stop_token=_listed(given["stop_token"])
        )
        if not given["chat"]:
            if needy := [name for name in _NEED_CHAT if getattr(flags, name)]:
                raise UsageError(f"--{needy[0].replace('_', '-')} needs --chat")
            return flags
        placed = {"--bos": flags.bos, "--eos": flags.eos}
        placed["--special-tokens text"] = given["special_tokens"] == "text"
        if wrong := [flag for flag, is_given in placed.items() if is_given]:
            raise UsageError(
                f"{wrong[0]} contradicts --chat, where the template alone places special tokens",
                "Leave it out.",
            )
        if flags.answer_key and flags.text_key != "text":
            raise UsageError("--text-key and --answer-key both name the answer", "Keep one.")
        if flags.pairs and flags.key:
            flag = "--answer-key" if flags.answer_key else "--text-key"
            cure = "Leave it out."
            raise UsageError(f"{flag} contradicts --pairs, which reads chosen and rejected", cure)
        if "" in flags.stop_token:
            raise UsageError("--stop-token is empty")
        return flags

    @property
    def key(self) -> str | None:
        """Where the answer is, or all the messages."""
        return self.answer_key or (None if self.text_key == "text" else self.text_key)

    def reading(self, usual: ReadOptions) -> ReadOptions:
        """For records that are read whole."""
        flags = "--answer-key" if self.answer_key else "--text-key", "--prompt-key"
        named = {f: key for f, key in zip(flags, (self.key, self.prompt_key), strict=True) if key}
        keys = record_keys(named.values(), pairs=self.pairs)
        return replace(usual, record_keys=keys, named_keys=(*named.items(),))


def _listed(given: str | Iterable[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def _arguments(given: Mapping[str, object] | Iterable[str] | None) -> dict[str, Any]:
    named = given if isinstance(given, Mapping) else dict(map(_argument, _listed(given)))
    if fixed := sorted(RESERVED_ARGUMENTS.intersection(named)):
        raise UsageError(f"--chat-arg may not set {fixed[0]}", "Leave it out.")
    return {name: named[name] for name in sorted(named)}


def _argument(text: str) -> tuple[str, object]:
    """A value is JSON if it can be, and else a string."""
    name, equals, value = text.partition("=")
    if not (equals and name.strip().isidentifier()):
        raise UsageError(f"--chat-arg {excerpt(text)}: expected NAME=VALUE")
    with suppress(InputError):
        return name.strip(), parse_json(value)
    return name.strip(), _AS_IN_PYTHON.get(value.strip().lower(), value)

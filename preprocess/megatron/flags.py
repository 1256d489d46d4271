"""Megatron's tokenizer flags, which its tools share. Light to import, for `--help`."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NoReturn

from dprep.formats.errors import UsageError, repeated_flag

SENTENCEPIECE_TYPES = "SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer"


@dataclass(frozen=True, kw_only=True)
class MegatronTokenizer:
    """Each field is the Megatron flag of the same name. None leaves it to the release."""

    tokenizer_type: str
    tokenizer_model: str | None = None
    vocab_file: str | None = None
    merge_file: str | None = None
    vocab_size: int | None = None
    vocab_extra_ids: int = 0
    tokenizer_special_tokens: Sequence[str] = ()
    legacy_tokenizer: bool = False
    include_special_tokens: bool | None = None
    """--tokenizer-hf-include-special-tokens, or its --tokenizer-hf-no-... opposite."""
    use_fast: bool | None = None
    """--tokenizer-hf-use-fast, or its opposite."""
    trust_remote_code: bool = False
    use_gigatoken: bool = False
    chat_template: str | None = None
    tokenizer_sentencepiece_legacy: bool = False
    ignore_extra_whitespaces: bool = True
    """--no-tokenizer-sentencepiece-ignore-extra-whitespaces turns it off."""
    null_tokenizer_eod_id: int | None = None
    null_tokenizer_pad_id: int = -1
    tiktoken_pattern: str | None = None
    tiktoken_num_special_tokens: int = 1000
    tiktoken_special_tokens: Sequence[str] = ()

    @classmethod
    def taken_from(cls, flags: dict[str, Any]) -> "MegatronTokenizer":
        """Remove its fields from parsed flags."""
        return cls(**{field.name: flags.pop(field.name) for field in fields(cls)})

    def is_legacy(self, version: int) -> bool:
        if self.legacy_tokenizer and version > 16:
            raise UsageError(
                f"Megatron 0.{version} has no --legacy-tokenizer",
                "Pass the --megatron-version that you train with.",
            )
        return self.legacy_tokenizer or version <= 14

    def required(self, flag: str) -> str:
        if (value := getattr(self, flag)) is None:
            raise UsageError(f"{self.tokenizer_type} needs --{flag.replace('_', '-')}")
        return str(value)

    def null_vocabulary(self, version: int) -> tuple[int, int]:
        """NullTokenizer's size and EOD."""
        size = int(self.required("vocab_size")) + (version <= 17)
        eod = size - 1 if self.null_tokenizer_eod_id is None else self.null_tokenizer_eod_id
        if not 0 <= eod < size < 1 << 31:
            raise UsageError(f"the EOD id {eod} must lie in a vocabulary of under 2^31 ids: {size}")
        return size, eod


class FlagParser(argparse.ArgumentParser):
    """Megatron's flags take lists and abbreviations as argparse does."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.given: dict[str, list[tuple[str, object]]] = {}
        for action in (None, "store_const"):
            self.register("action", action, _Store)

    def repeats(self) -> list[str]:
        """A warning for each flag that was parsed with several values."""
        return [
            repeated_flag("/".join(dict(given)))
            for given in self.given.values()
            if any(value != given[-1][1] for _, value in given)
        ]

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def ignore(self, flags: Mapping[str, int | str]) -> None:
        """Accept these, each with its number of values."""
        self._hide(flags, _Ignore)

    def refuse(self, flags: Mapping[str, int | str]) -> None:
        self._hide(flags, _Refuse)

    def _hide(self, flags: Mapping[str, Any], action: type[argparse.Action]) -> None:
        hidden = argparse.SUPPRESS
        for flag, count in flags.items():
            self.add_argument(flag, action=action, nargs=count, default=hidden, help=hidden)

    def add_tokenizer_flags(self, default_type: str | None = None) -> None:
        add = self.add_argument_group("tokenizer").add_argument
        add("--tokenizer-type", default=default_type, required=default_type is None)
        for flag in ("--tokenizer-model", "--vocab-file", "--merge-file", "--chat-template"):
            add(flag, metavar="TEXT")
        add("--vocab-size", type=int, metavar="N")
        add("--vocab-extra-ids", type=int, default=0, metavar="N")
        for flag in ("--tokenizer-special-tokens", "--tiktoken-special-tokens"):
            add(flag, nargs="+", default=(), metavar="TOKEN")
        add("--tiktoken-pattern", metavar="v1|v2")
        add("--tiktoken-num-special-tokens", type=int, default=1000, metavar="N")
        for flag in ("legacy-tokenizer", "trust-remote-code", "use-gigatoken"):
            add(f"--{flag}", action="store_true")
        for name in ("include-special-tokens", "use-fast"):
            for no, wanted in (("", True), ("no-", False)):
                field = name.replace("-", "_")
                add(f"--tokenizer-hf-{no}{name}", dest=field, action="store_const", const=wanted)
        add("--tokenizer-sentencepiece-legacy", action="store_true")
        add(
            "--no-tokenizer-sentencepiece-ignore-extra-whitespaces",
            "--disable-tokenizer-sentencepiece-ignore-extra-whitespaces",
            dest="ignore_extra_whitespaces",
            action="store_false",
        )
        add("--null-tokenizer-eod-id", type=int, metavar="N")
        add("--null-tokenizer-pad-id", type=int, default=-1, metavar="N")
        self.ignore({"--padded-vocab-size": 1, "--no-pad-vocab-size": 0})
        self.refuse({"--tokenizer-metadata": 1})


class _Store(argparse.Action):
    """The last value wins, as in Megatron, and the parser keeps the others."""

    def __init__(self, **settings: Any) -> None:
        if "const" in settings:
            settings["nargs"] = 0
        super().__init__(**settings)

    def __call__(self, parser: Any, flags: object, value: object, spelling: object = None) -> None:
        value = self.const if self.nargs == 0 else value
        parser.given.setdefault(self.dest, []).append((self.option_strings[0], value))
        setattr(flags, self.dest, value)


class _Ignore(argparse.Action):
    def __call__(self, *arguments: object, **keywords: object) -> None:
        pass


class _Refuse(argparse.Action):
    def __call__(self, *arguments: object, **keywords: object) -> None:
        raise UsageError(
            f"dprep cannot honour {self.option_strings[0]}", "Use Megatron's own tool for it."
        )

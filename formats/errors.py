"""Every failure that dprep expects. The message names the place, and `cure` says what to do."""

import importlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from types import ModuleType
from typing import Any

_NAMES_SHOWN = 30
# Control characters but tab and newline, and those that reorder a line.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class DprepError(Exception):
    def __init__(self, message: str, cure: str = "") -> None:
        super().__init__(message, cure)
        self.message = message
        self.cure = cure

    def __str__(self) -> str:
        return f"{self.message}\n{self.cure}" if self.cure else self.message


class UsageError(DprepError):
    """Options that make no sense, whatever the files hold."""


class StorageError(DprepError):
    """The operating system refused a read or a write."""


class InputError(DprepError):
    """An input that is missing, or does not hold what it should."""


class ConfigError(DprepError):
    """A config that is malformed, or asks for what the data cannot give."""


class NotBuiltError(DprepError):
    """A config whose files have not been built."""


class TokenizerError(DprepError):
    """A tokenizer that cannot be loaded or used as asked."""


class DamagedError(DprepError):
    """A prepared file that breaks a rule of its format."""

    findings: Sequence[Any] = ()
    """What `Finding.error` made it from."""


class OutputError(DprepError):
    """An output folder that holds unfinished work, or somebody else's."""


class MissingExtraError(DprepError, ImportError):
    """An optional dependency that is not installed."""


@contextmanager
def extra_needed(extra: str) -> Iterator[None]:
    """Around the import of an optional dependency: says how to install it."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(
            f"this needs {error.name or extra}, which is not installed",
            f"In dprep's source folder, run: pip install '.[{extra}]'",
        ) from error


def reword(text: str, flags: Mapping[str, str | None]) -> str:
    """Advice from shared code in one command's flags. A sentence with one that is None goes."""
    for flag, own in flags.items():
        word = rf"(?<![\w'/-]){flag}(?![\w-])"
        sentences = re.split(r"(?<=\.) (?=[A-Z])", text)
        text = " ".join(s for s in sentences if own is not None or not re.search(word, s))
        text = re.sub(word, own or "", text)
    return text


@contextmanager
def rewording(flags: Mapping[str, str | None]) -> Iterator[None]:
    """The same for the errors of a block or a function. Only a cure loses sentences."""
    try:
        yield
    except DprepError as error:
        error.message = reword(error.message, {flag: own for flag, own in flags.items() if own})
        error.cure = reword(error.cure, flags)
        error.args = error.message, error.cure
        raise


def import_extra(module: str, extra: str) -> ModuleType:
    with extra_needed(extra):
        return importlib.import_module(module)


def harmless(text: str) -> str:
    """With whatever would act on a terminal or a page spelt as an escape."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def excerpt(text: str, limit: int = 60) -> str:
    """Quote the start of a user's text for a message."""
    return repr(text) if len(text) <= limit else f"{text[:limit]!r}..."


def repeated_flag(flag: str) -> str:
    return f"{flag} is given more than once, and only the last counts"


def list_choices(wanted: str, present: Iterable[str]) -> str:
    """List the names that exist, and point to the one nearest to `wanted`."""
    names = list(present)
    listed = ", ".join(excerpt(name) for name in names[:_NAMES_SHOWN]) or "none"
    if len(names) > _NAMES_SHOWN:
        listed += f" and {len(names) - _NAMES_SHOWN} more"
    by_folded = {name.casefold(): name for name in names[:1000]}
    nearest = get_close_matches(wanted.casefold(), by_folded, n=1, cutoff=0.75)
    return f"{listed} (did you mean {by_folded[nearest[0]]!r}?)" if nearest else listed

"""Everything that is wrong with a config, gathered so that one error can name it all."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from textwrap import indent
from typing import TypeVar

from dprep.formats.errors import ConfigError
from dprep.formats.speech.values import Setting

Parsed = TypeVar("Parsed")

MAX_PROBLEMS = 100


class _TooManyProblems(Exception):
    pass


class Problems:
    """`with problems.gathering():` raises at its end if any was added."""

    def __init__(self) -> None:
        self.count = 0
        """With repeats, which come of a key that several `datasets` inherit."""
        self.warnings: list[str] = []
        self._errors: dict[str, ConfigError] = {}

    def add(self, error: ConfigError) -> None:
        self.count += 1
        self._errors.setdefault(error.message, error)
        if self.count >= MAX_PROBLEMS:
            raise _TooManyProblems

    def warn(self, node: Setting, doubt: str) -> None:
        if (warning := node.error(doubt).message) not in self.warnings:
            self.warnings.append(warning)

    @contextmanager
    def noting(self) -> Iterator[None]:
        """An error ends only this block."""
        try:
            yield
        except ConfigError as error:
            self.add(error)

    def get(
        self, entries: Mapping[str, Setting], key: str, parse: Callable[[Setting], Parsed]
    ) -> Parsed | None:
        """None if the key is absent, null or wrong."""
        with self.noting():
            if key in entries and entries[key].value is not None:
                return parse(entries[key])
        return None

    @contextmanager
    def gathering(self) -> Iterator[None]:
        more = ""
        try:
            with self.noting():
                yield
        except _TooManyProblems:
            more = "at least "
        if len(errors := list(self._errors.values())) == 1:
            raise errors[0]
        if errors:
            listed = (f"{error.message}\n{indent(error.cure, '  ')}".rstrip() for error in errors)
            raise ConfigError("\n".join([f"the config has {more}{len(errors)} problems:", *listed]))

"""An OmegaConf config, resolved only where it is read, so that the rest may hold anything."""

import inspect
import io
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dprep.formats.base.units import parse_count
from dprep.formats.config.values import SWITCHES, Value, doubt_of_count
from dprep.formats.config.yaml_file import read_yaml
from dprep.formats.errors import ConfigError, excerpt, extra_needed
from dprep.formats.speech.interpolation import Budget

with extra_needed("speech-build"):
    from omegaconf import DictConfig, ListConfig, OmegaConf
    from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

MAX_VALUES = 500_000

# From 2.4, OmegaConf stops at 10,000 nodes, which a vocabulary or a long input_cfg exceeds.
_LIMIT: dict[str, Any] = {"max_yaml_expanded_nodes": MAX_VALUES}
if not _LIMIT.keys() <= inspect.signature(OmegaConf.load).parameters.keys():
    _LIMIT = {}

_NOT_DECIMAL = re.compile(r"[-+]?(0[0_]*[1-7][0-7_]+|[\d_]+(:[\d._]+)+)")
"""What YAML reads in base 8 or 60."""


@dataclass(frozen=True)
class Node:
    """A place in a config."""

    file: str | None
    name: str
    _parent: Any
    _key: Any
    _typed: Value | None = None
    """The same place in the file, for its line and for what YAML has guessed."""
    _budget: Budget = field(default_factory=Budget)

    @classmethod
    def load(cls, path: str) -> "Node":
        text, root = read_yaml(path, MAX_VALUES)
        try:
            loaded = OmegaConf.load(io.StringIO(text), **_LIMIT)
        except Exception as error:  # PyYAML's, OmegaConf's and its grammar's share no base
            raise ConfigError(f"{path} is not a config that OmegaConf reads: {error}") from error
        return cls(path, "", [loaded], 0, Value(path, "", root))

    @classmethod
    def of(cls, config: Mapping[Any, Any]) -> "Node":
        if not isinstance(config, DictConfig):
            try:
                config = OmegaConf.create(dict(config), flags={"allow_objects": True})
            except OmegaConfBaseException as error:
                raise ConfigError(f"this is not a config that OmegaConf reads: {error}") from error
        return cls(None, "", [config], 0)

    def error(self, problem: str, cure: str = "") -> ConfigError:
        place = self._typed.place if self._typed else self.file
        return ConfigError(": ".join(filter(None, (place, self.name, problem))), cure)

    @cached_property
    def value(self) -> Any:
        with self._resolving():
            return self._parent[self._key]

    @property
    def is_set(self) -> bool:
        """Neither null nor `???`."""
        unfilled = OmegaConf.is_config(self._parent) and OmegaConf.is_missing(
            self._parent, self._key
        )
        return not unfilled and self.value is not None

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.value, DictConfig)

    @property
    def is_list(self) -> bool:
        return isinstance(self.value, ListConfig)

    @property
    def unquoted(self) -> str | None:
        """As it was typed, if it was typed here and YAML has guessed its type."""
        text = self._typed.unquoted if self._typed else None
        return None if text and "${" in text else text

    def entries(self) -> dict[str, "Node"]:
        if not self.is_mapping:
            raise self._expected("keys with values")
        typed = self._typed.children() if self._typed else {}
        return {
            str(key): self._child(f"{self.name}.{key}".lstrip("."), key, typed.get(str(key)))
            for key in self.value
        }

    def items(self) -> list["Node"]:
        if not self.is_list or not self.value:
            raise self._expected("a list of one item or more")
        typed = dict(enumerate(self._typed.items() if self._typed else ()))
        return [
            self._child(f"{self.name}[{at}]", at, typed.get(at)) for at in range(len(self.value))
        ]

    def neighbour(self, key: str) -> "Node | None":
        """The mapping under `key` beside this one, even if only this one was handed over."""
        value = self.value
        with self._resolving():
            try:
                found = OmegaConf.select(value, f"..{key}")
            except OmegaConfBaseException:
                if self._budget.excess:
                    raise
                return None  # this one is the root
        return None if found is None else Node(self.file, key, [found], 0, None, self._budget)

    def plain(self) -> Any:
        """As JSON would hold it."""
        value = self.value
        with self._resolving():
            value = self._written_out(value)
        try:
            return json.loads(json.dumps(value, default=str))
        except (TypeError, ValueError) as error:
            raise self.error(f"JSON cannot hold it: {error}") from error

    def text(self) -> str:
        text = self._scalar()
        if not isinstance(self.value, str) and self.unquoted not in (None, text):
            raise self._misread("Put it in quotes.")
        if "\0" in text:
            raise self.error(r"\0 in double quotes is a NUL", "Write the backslash twice.")
        return text

    def switch(self) -> bool:
        if (value := SWITCHES.get(self._scalar().lower())) is None:
            raise self._expected("true or false")
        return value

    def number(self) -> float:
        """Text counts too, since that is what `${oc.env:...}` gives."""
        if not isinstance(self.value, str) and _NOT_DECIMAL.fullmatch(self.unquoted or ""):
            raise self._misread("Write it in plain decimals, without a 0 in front.")
        try:
            if not math.isnan(number := float(self._scalar())):
                return number
        except ValueError:
            pass
        raise self._expected("a number")

    def positive(self) -> float:
        if not 0 < (number := self.number()) < math.inf:
            raise self._expected("a number above 0")
        return number

    def count(self, least: int = 1, most: int = 2**31 - 1) -> int:
        if doubt := doubt_of_count(self.unquoted or self._scalar()):
            raise self.error(*doubt)
        spelt = parse_count(self.value) if isinstance(self.value, str) else None
        number = self.number() if spelt is None else spelt
        if not least <= number <= most or number % 1:
            raise self._expected(f"a whole number from {least} to {most:,}")
        return int(number)

    def _child(self, name: str, key: Any, typed: Value | None) -> "Node":
        return Node(self.file, name, self.value, key, typed, self._budget)

    def _written_out(self, value: Any) -> Any:
        """Not `to_container`, which would copy a list for each mention without counting."""
        self._budget.spend()
        if isinstance(value, DictConfig):
            return {key: self._written_out(value[key]) for key in value}
        if OmegaConf.is_config(value):
            return [self._written_out(value[at]) for at in range(len(value))]
        return value

    @contextmanager
    def _resolving(self) -> Iterator[None]:
        try:
            with self._budget.for_one_value():
                yield
        except (OmegaConfBaseException, RecursionError) as error:
            raise self._unresolved(error) from error

    def _scalar(self) -> str:
        if self.value is None or self.is_mapping or self.is_list:
            raise self._expected("a single value")
        return str(self.value)

    def _misread(self, cure: str) -> ConfigError:
        return self.error(f"YAML reads {self.unquoted} as {self.value}", cure)

    def _expected(self, what: str) -> ConfigError:
        found = "null" if self.value is None else excerpt(str(self.value))
        return self.error(f"expected {what}, found {found}")

    def _unresolved(self, error: BaseException) -> ConfigError:
        if excess := self._budget.excess:
            return self.error(excess, "Look for values that repeat one another, level upon level.")
        if isinstance(error, MissingMandatoryValue):
            return self.error("a value is still ???", "Fill it in.")
        return self.error(str(error).partition("\n")[0], "Define it, or write the value out.")

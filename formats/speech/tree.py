"""An OmegaConf config, resolved only where it is read, so that the rest may hold anything."""

import inspect
import io
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dprep.formats import storage
from dprep.formats.config import read_config
from dprep.formats.errors import ConfigError, excerpt, extra_needed
from dprep.formats.text import detect_encoding

with extra_needed("speech-build"):
    from omegaconf import DictConfig, ListConfig, OmegaConf
    from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

# From 2.4, OmegaConf stops at 10,000 nodes, which a vocabulary or a long input_cfg exceeds.
_LIMIT: dict[str, Any] = {"max_yaml_expanded_nodes": 500_000}
if not _LIMIT.keys() <= inspect.signature(OmegaConf.load).parameters.keys():
    _LIMIT = {}

_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Node:
    """A place in a config."""

    file: str | None
    name: str
    _parent: Any
    _key: Any

    @classmethod
    def load(cls, path: str) -> "Node":
        read_config(path)  # for its limits, and for errors that name the line
        data = storage.read(path)
        text = data.decode(detect_encoding(data)).removeprefix("\ufeff")
        try:
            return cls(path, "", [OmegaConf.load(io.StringIO(text), **_LIMIT)], 0)
        except Exception as error:  # PyYAML's, OmegaConf's and its grammar's share no base
            raise ConfigError(f"{path} is not a config that OmegaConf reads: {error}") from error

    @classmethod
    def of(cls, config: Mapping[Any, Any]) -> "Node":
        if not isinstance(config, DictConfig):
            config = OmegaConf.create(dict(config), flags={"allow_objects": True})
        return cls(None, "", [config], 0)

    def error(self, problem: str, cure: str = "") -> ConfigError:
        return ConfigError(": ".join(filter(None, (self.file, self.name, problem))), cure)

    @cached_property
    def value(self) -> Any:
        try:
            return self._parent[self._key]
        except (OmegaConfBaseException, RecursionError) as error:
            raise self._unresolved(error) from error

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

    def entries(self) -> dict[str, "Node"]:
        if not self.is_mapping:
            raise self._expected("keys with values")
        return {
            str(key): Node(self.file, f"{self.name}.{key}".lstrip("."), self.value, key)
            for key in self.value
        }

    def items(self) -> list["Node"]:
        if not self.is_list or not self.value:
            raise self._expected("a list of one item or more")
        numbers = range(len(self.value))
        return [Node(self.file, f"{self.name}[{at}]", self.value, at) for at in numbers]

    def neighbour(self, key: str) -> "Node | None":
        """The mapping under `key` beside this one, even if only this one was handed over."""
        try:
            found = OmegaConf.select(self.value, f"..{key}")
        except OmegaConfBaseException:  # this one is the root
            return None
        return None if found is None else Node(self.file, key, [found], 0)

    def plain(self) -> Any:
        """As JSON would hold it."""
        value = self.value
        try:
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        except (OmegaConfBaseException, RecursionError) as error:
            raise self._unresolved(error) from error
        return json.loads(json.dumps(value, default=str))

    def text(self) -> str:
        if self.value is None or self.is_mapping or self.is_list:
            raise self._expected("a single value")
        return str(self.value)

    def switch(self) -> bool:
        if (value := _SWITCHES.get(self.text().lower())) is None:
            raise self._expected("true or false")
        return value

    def number(self) -> float:
        """Text counts too, since that is what `${oc.env:...}` gives."""
        try:
            if not math.isnan(number := float(self.text())):
                return number
        except ValueError:
            pass
        raise self._expected("a number")

    def positive(self) -> float:
        if not 0 < (number := self.number()) < math.inf:
            raise self._expected("a number above 0")
        return number

    def count(self, least: int = 1, most: int = 2**31 - 1) -> int:
        if not (number := self.number()).is_integer() or not least <= number <= most:
            raise self._expected(f"a whole number from {least} to {most:,}")
        return int(number)

    def _expected(self, what: str) -> ConfigError:
        found = "null" if self.value is None else excerpt(str(self.value))
        return self.error(f"expected {what}, found {found}")

    def _unresolved(self, error: BaseException) -> ConfigError:
        if isinstance(error, MissingMandatoryValue):
            return self.error("a value is still ???", "Fill it in.")
        return self.error(str(error).partition("\n")[0], "Define it, or write the value out.")

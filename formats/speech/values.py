"""An OmegaConf config, resolved only where it is read, so that the rest may hold anything."""

import copy
import inspect
import io
import json
import math
import re
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import yaml

from dprep.formats.config.values import Value
from dprep.formats.config.yaml_file import read_yaml
from dprep.formats.errors import ConfigError, excerpt, extra_needed
from dprep.formats.speech.interpolation import Budget
from dprep.formats.speech.overrides import apply_override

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
_NO_LINE = yaml.ScalarNode("", "", style='"')


class Setting(Value):
    """A `Value` whose content is `parent[key]`, as OmegaConf resolves it.

    Its YAML node gives only its line, and shows where YAML has guessed a type.
    """

    def __init__(
        self,
        file: str,
        name: str,
        node: yaml.Node,
        parent: Any,
        key: Any,
        budget: Budget,
        overridden: Set[str] = frozenset(),
    ) -> None:
        super().__init__(file, name, node)
        self._parent, self._key, self._budget, self._overridden = parent, key, budget, overridden
        if overridden and self._dotted in overridden:
            self._node = _NO_LINE

    @classmethod
    def load(cls, path: str) -> "Setting":
        text, root = read_yaml(path, MAX_VALUES)
        try:
            loaded = OmegaConf.load(io.StringIO(text), **_LIMIT)
        except Exception as error:  # PyYAML's, OmegaConf's and its grammar's share no base
            raise ConfigError(f"{path} is not a config that OmegaConf reads: {error}") from error
        return cls(path, "", root, [loaded], 0, Budget())

    @classmethod
    def of(cls, config: Mapping[Any, Any]) -> "Setting":
        if not isinstance(config, DictConfig):
            try:
                config = OmegaConf.create(dict(config), flags={"allow_objects": True})
            except OmegaConfBaseException as error:
                raise ConfigError(f"this is not a config that OmegaConf reads: {error}") from error
        return cls("", "", _NO_LINE, [config], 0, Budget())

    def with_override(self, override: str) -> "Setting":
        """The top of a config, changed as Hydra would change it."""
        config = self.value if self._overridden else copy.deepcopy(self.value)
        with self._resolving():
            OmegaConf.set_readonly(config, False)
            OmegaConf.set_struct(config, False)
            overridden = {*self._overridden, apply_override(config, override)}
        return Setting(self.file, "", self._node, [config], 0, self._budget, overridden)

    def with_value(self, value: list[Any]) -> "Setting":
        """The same place, holding something else."""
        node = yaml.ScalarNode("", "", self._node.start_mark, style='"')
        return Setting(self.file, self._name, node, [ListConfig(value)], 0, self._budget)

    def override(self, key: str, value: object) -> str:
        """What to pass to dprep, and to Hydra, to give a key of this mapping that value."""
        prefix = "" if key in self.entries() else "+"
        return f"{prefix}{f'{self._dotted}.{key}'.lstrip('.')}={value}"

    @cached_property
    def value(self) -> Any:
        with self._resolving():
            return self._parent[self._key]

    @property
    def is_unfilled(self) -> bool:
        """Whether it is `???`."""
        return OmegaConf.is_config(self._parent) and OmegaConf.is_missing(self._parent, self._key)

    @property
    def is_set(self) -> bool:
        return not self.is_unfilled and self.value is not None

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.value, DictConfig)

    @property
    def is_list(self) -> bool:
        return isinstance(self.value, ListConfig)

    def entries(self) -> dict[str, "Setting"]:
        if not self.is_mapping:
            raise self._expected("keys with values")
        typed = reversed([*self._entries()] if super().is_mapping else [])
        nodes = {str(key._node.value): node for key, node, _ in typed}
        return {
            str(key): self._child(f"{self._name}.{key}".lstrip("."), key, nodes.get(str(key)))
            for key in self.value
        }

    def items(self) -> list["Setting"]:  # type: ignore[override]
        if not self.is_list or not self.value:
            raise self._expected("a list of one item or more")
        nodes = {at: item._node for at, item in enumerate(super().items())}
        places = range(len(self.value))
        return [self._child(f"{self._name}[{at}]", at, nodes.get(at)) for at in places]

    def neighbour(self, key: str) -> "Setting | None":
        """The mapping under `key` beside this one, even if only this one was handed over."""
        value = self.value
        with self._resolving():
            try:
                found = OmegaConf.select(value, f"..{key}")
            except OmegaConfBaseException:
                if self._budget.excess:
                    raise
                return None  # this one is the root
        if found is None:
            return None
        return Setting(self.file, key, _NO_LINE, [found], 0, self._budget)

    def plain(self) -> Any:
        """As JSON would hold it."""
        value = self.value
        with self._resolving():
            value = self._to_container(value)
        try:
            return json.loads(json.dumps(value, default=str))
        except (TypeError, ValueError) as error:
            raise self.error(f"JSON cannot hold it: {error}") from error

    def text(self) -> str:
        if self._is_converted and self.unquoted not in (None, str(self.value)):
            raise self._misread("Put it in quotes.")
        return super().text()

    def switch(self) -> bool:
        return bool(self.value) if self.value in (0, 1) else super().switch()

    def real(self) -> float:
        """Negative or infinite too. Text counts, since that is what `${oc.env:...}` gives."""
        with suppress(ValueError):
            if not math.isnan(number := float(self._scalar())):
                return number
        raise self._expected("a number")

    def positive(self) -> float:
        if not 0 < (number := self.real()) < math.inf:
            raise self._expected("a number above 0")
        return number

    def count(self, least: int = 1, most: int = 2**31 - 1) -> int:
        return super().count(least, most)

    @property
    def _is_converted(self) -> bool:
        return not isinstance(self.value, str | None)

    @property
    def _dotted(self) -> str:
        return self._name.replace("[", ".").replace("]", "")

    def _child(self, name: str, key: Any, node: yaml.Node | None) -> "Setting":
        node = node or _NO_LINE
        return Setting(self.file, name, node, self.value, key, self._budget, self._overridden)

    def _to_container(self, value: Any) -> Any:
        """Not `to_container`, which would copy a list for each mention without counting."""
        self._budget.spend()
        if isinstance(value, DictConfig):
            return {key: self._to_container(value[key]) for key in value}
        if OmegaConf.is_config(value):
            return [self._to_container(value[at]) for at in range(len(value))]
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
        if self._is_converted and _NOT_DECIMAL.fullmatch(self.unquoted or ""):
            raise self._misread("Write it in plain decimals, without a 0 in front.")
        return str(self.value)

    def _misread(self, cure: str) -> ConfigError:
        return self.error(f"YAML reads {self.unquoted} as {self.value}", cure)

    def _expected(self, what: str, cure: str = "") -> ConfigError:
        found = "null" if self.value is None else excerpt(str(self.value))
        return self.error(f"expected {what}, found {found}", cure)

    def _unresolved(self, error: BaseException) -> ConfigError:
        if excess := self._budget.excess:
            return self.error(excess, "Look for values that repeat one another, level upon level.")
        if isinstance(error, MissingMandatoryValue):
            # A file that `input_cfg` names is out of an override's reach.
            passing = "" if self._name.startswith("[") else f", or pass {self._dotted}=VALUE"
            return self.error("a value is still ???", f"Fill it in{passing}.")
        return self.error(str(error).partition("\n")[0], "Define it, or write the value out.")

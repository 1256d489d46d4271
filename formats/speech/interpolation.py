"""A limit on what `${...}` expands to, which OmegaConf does not have."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from dprep.formats.errors import extra_needed

with extra_needed("speech-build"):
    from omegaconf.errors import InterpolationResolutionError
    from omegaconf.grammar_visitor import GrammarVisitor

MAX_LOOKUPS = 1_000
"""For one value."""
MAX_EXPANDED = 1_000_000
"""Values, for one config."""
_VALUE_LENGTH = 64
"""A text counts as one more value for each this many characters."""


class Budget:
    """What resolving one config has cost so far."""

    def __init__(self) -> None:
        self._lookups = self._values = 0

    @property
    def excess(self) -> str | None:
        if self._lookups > MAX_LOOKUPS:
            return f"it takes more than {MAX_LOOKUPS:,} ${{...}} to resolve"
        if self._values > MAX_EXPANDED:
            return f"${{...}} expands the config to more than {MAX_EXPANDED:,} values"
        return None

    @contextmanager
    def for_one_value(self) -> Iterator[None]:
        self._lookups, token = 0, _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def spend(self, *, lookups: int = 0, characters: int = 0) -> None:
        self._lookups += lookups
        self._values += 1 + characters // _VALUE_LENGTH
        if excess := self.excess:
            raise InterpolationResolutionError(excess)


_current: ContextVar[Budget | None] = ContextVar("budget", default=None)
_visit = GrammarVisitor.visitInterpolation


def _visit_within_budget(visitor: GrammarVisitor, interpolation: Any) -> Any:
    result = _visit(visitor, interpolation)
    if budget := _current.get():
        budget.spend(lookups=1, characters=len(interpolation.getText()) + len(str(result)))
    return result


# Every `${...}` passes through here, also those that resolvers such as `oc.decode` make, which
# no reading of the config beforehand would find. OmegaConf has no hook for this, so
# pyproject.toml caps its version. Outside a budget, nothing changes.
GrammarVisitor.visitInterpolation = _visit_within_budget  # type: ignore[method-assign,assignment]

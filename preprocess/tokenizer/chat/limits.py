"""Limits for a runaway template. Steps are counted, not timed, so every run agrees."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

from jinja2 import nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context

MAX_STEPS = 2_000_000
MAX_TEXT = 32_000_000
MAX_REPEATED = 1_000_000
"""The most items that `*`, `range` or padding may make."""
PADDING = frozenset(("center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice"))
"""Filters and methods that make as much as a number tells them to."""

COUNTER = "step counter"  # no template can name this, as a variable or as a filter
_CHARACTERS_A_STEP = 4096
_STEPS_A_CALL = 10
_SIZED = str, list, tuple


class StepCounter:
    """The steps that one rendering has taken."""

    steps = 0


def with_step_counts(tree: nodes.Template) -> nodes.Template:
    """Only loops and macros repeat, and only variables let a value grow, so those count steps."""
    for node in list(tree.find_all((nodes.For, nodes.Macro, nodes.Assign))):
        if isinstance(node, nodes.Assign):
            node.node = _counted(node.node, 0)
        elif isinstance(node, nodes.For) and node.test:
            node.test = _counted(node.test, 1)
        elif isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(_counted(nodes.Const(None), 1)))
        elif isinstance(node, nodes.Macro):
            given = (_counted(nodes.Name(name.name, "load"), 0) for name in node.args)
            node.body[:0] = map(
                nodes.ExprStmt, [_counted(nodes.Const(None), _STEPS_A_CALL), *given]
            )
    tree.set_lineno(1).set_environment(tree.environment)  # type: ignore[arg-type]
    return tree


def _counted(value: nodes.Node, steps: int) -> nodes.Filter:
    return nodes.Filter(value, COUNTER, [nodes.Const(steps)], [], None, None)


@pass_context
def count_steps(context: Context, value: Any, steps: int) -> Any:
    if value is not None and isinstance(value, _SIZED):
        _check_length(len(value))
        steps += len(value) // _CHARACTERS_A_STEP
    counter = context.parent[COUNTER]
    counter.steps += steps
    if counter.steps > MAX_STEPS:
        raise SecurityError(f"it takes over {MAX_STEPS:,} steps")
    return value


def limited_list(chunks: Iterable[str]) -> list[str]:
    kept, length = [], 0
    for chunk in chunks:
        if (length := length + len(chunk)) > MAX_TEXT:
            _check_length(length)
        kept.append(chunk)
    return kept


def limited_join(chunks: Iterable[str]) -> str:
    return "".join(limited_list(chunks))


def limited_range(*bounds: int) -> range:
    check_repeats(len(made := range(*bounds)))
    return made


def limited_padding(pad: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(pad)
    def checked(*arguments: Any, **named: Any) -> Any:
        for argument in (*arguments, *named.values()):
            if isinstance(argument, int):
                check_repeats(argument)
        return pad(*arguments, **named)

    return checked


def check_repeats(count: int) -> None:
    if count > MAX_REPEATED:
        raise SecurityError(f"it repeats something over {MAX_REPEATED:,} times")


def _check_length(length: int) -> None:
    if length > MAX_TEXT:
        raise SecurityError(f"it makes a text or list over {MAX_TEXT:,} long")

"""Programs and scripts written for a release keep working: its names, parameters and flags stay.

`released-names.json` holds them as each was first released. Add to it, and never take away.
"""

import inspect
import json
import pkgutil
from dataclasses import is_dataclass
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
from msgspec import Struct

from tests.cli.commands import COMMANDS

RELEASED = json.loads(Path(__file__).with_name("released-names.json").read_text())


def resolve(name):
    """A package may hand out its names lazily."""
    module, _, rest = name.partition(":")
    found = pkgutil.resolve_name(module)
    for part in rest.split("."):
        found = getattr(found, part)
    return found


def parameters(function):
    """Such as `path`, `*seed=` for a keyword with a default, and `**` for any others."""
    marks = {inspect.Parameter.KEYWORD_ONLY: "*{}", inspect.Parameter.VAR_KEYWORD: "**"}
    return [
        marks.get(each.kind, "{}").format(each.name) + "=" * (each.default is not each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.kind is not each.VAR_POSITIONAL
    ]


def fields(kind, above=()):
    """The path of every field of a report, at any depth. They are also the keys of `--json`."""
    if not isinstance(kind, type) or not (issubclass(kind, Struct) or is_dataclass(kind)):
        return {path for inner in get_args(kind) for path in fields(inner, above)}
    hints = {} if kind in above else get_type_hints(kind)
    inner = {f"{n}.{path}" for n in hints for path in fields(hints[n], (*above, kind))}
    return {*hints, *inner}


@pytest.mark.parametrize("name", RELEASED["parameters"])
def test_a_name_takes_what_it_took(name):
    found = resolve(name)
    if (released := RELEASED["parameters"][name]) is None:
        return  # an attribute, which only has to be there
    was, now = released.split(), parameters(found)
    for position, parameter in enumerate(was):
        spellings = {parameter, parameter.rstrip("=") + "="}
        assert spellings & set(now if parameter[0] == "*" else now[position : position + 1])
    added = {p.rstrip("=") for p in now} - {p.rstrip("=") for p in was}
    assert not [p for p in now if p in added and p != "**"], "a new parameter needs a default"


@pytest.mark.parametrize("name", RELEASED["fields"])
def test_a_report_keeps_its_fields(name):
    returned = get_type_hints(resolve(name))["return"]
    assert set(RELEASED["fields"][name].split()) <= fields(returned)


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags(command):
    assert set(RELEASED["flags"][command].split()) <= COMMANDS[command]

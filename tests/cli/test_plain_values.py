"""Values that pass by Typer's checks reach a command as they would have through them."""

import random

import pytest
import typer

from dprep.cli import parsing
from dprep.cli.main import app
from dprep.formats.errors import UsageError
from tests.cli.commands import COMMANDS

WORDS = "", " a b ", "é", "0", "5k", "-1", "true", "None", "raw", "RAW", "skip", "nanotron"


def command_named(name):
    command = typer.main.get_command(app)
    for word in name.split():
        command = command.commands[word]
    return command


def outcome(command, words):
    try:
        values = command.make_context("dprep", list(words)).params
    except (UsageError, typer.TyperException) as error:
        return str(error)
    lists = {p.name for p in command.params if p.multiple or p.nargs == -1}
    return repr({k: list(v or ()) if k in lists else v for k, v in sorted(values.items())})


def random_line(command, rng):
    for parameter in command.params:
        if rng.random() < (0.9 if parameter.required else 0.15):
            if parameter.param_type_name == "option":
                yield rng.choice(parameter.opts + parameter.secondary_opts)
            if not getattr(parameter, "is_flag", False):
                yield rng.choice(WORDS)


@pytest.mark.parametrize("name", [name for name in COMMANDS if "megatron" not in name])
def test_random_command_lines_parse_alike(name, monkeypatch):
    rng, command = random.Random(name), command_named(name)
    lines = [[*random_line(command, rng), "--quiet"] for _ in range(60)]
    ours = [outcome(command, line) for line in lines]
    monkeypatch.setattr(parsing, "_pass_plain_values", lambda parameter: None)
    plain = command_named(name)
    assert ours == [outcome(plain, line) for line in lines]
    assert any(result.startswith("{") for result in ours)

"""Every command of the real command line, and its flags."""

import typer

from dprep.cli import megatron_flags
from dprep.cli.main import app


def _leaves(command, path=()):
    if not hasattr(command, "commands"):
        yield " ".join(path), command
    for name, child in getattr(command, "commands", {}).items():
        yield from _leaves(child, (*path, name))


def _flags(name, command):
    if name.startswith("megatron"):
        return set(getattr(megatron_flags, command.callback.__name__)().completions("", "-"))
    names = (name for each in command.params for name in (*each.opts, *each.secondary_opts))
    return {name for name in names if name.startswith("-")} | {"-h", "--help"}


COMMANDS = {name: _flags(name, command) for name, command in _leaves(typer.main.get_command(app))}

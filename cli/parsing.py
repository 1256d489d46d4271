"""Typer, with help in sections, one syntax for numbers, and usage errors like all the others."""

import getopt
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from dprep.cli.output import Printer
from dprep.formats.base.units import parse_count
from dprep.formats.errors import UsageError, excerpt, repeated_flag

INPUT, OUTPUT, RUNNING, PRINTING = "Input", "Output", "Running", "Printing"
# Unlike a host's name, a secret key may hold a slash.
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*:\S*(?=@)")


class _Parsing:
    """What commands and groups of commands do alike."""

    def parse_args(self, ctx: Any, args: list[str]) -> Any:
        with _as_usage_errors(ctx):
            return super().parse_args(ctx, args)  # type: ignore[misc]

    def shell_complete(self, ctx: Any, incomplete: str) -> Any:
        # Typer draws descriptions with rich, which doubles the wait and breaks long ones in two.
        completions = super().shell_complete(ctx, incomplete)  # type: ignore[misc]
        for completion in completions:
            completion.help = None
        return completions


class _Group(_Parsing, TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        with _as_usage_errors(ctx):
            return super().invoke(ctx)


class Command(_Parsing, TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> Any:
        rest = super().parse_args(ctx, args[:])
        if not (ctx.resilient_parsing or ctx.ignore_unknown_options):
            for name in _repeated_flags(self.params, args):
                Printer().warn(repeated_flag(name))
        return rest

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [str(p.metavar) for p in self.params if p.param_type_name == "argument"]
        flags = (p for p in self.params if p.param_type_name == "option" and p.required)
        return [*arguments, *(f"{p.opts[-1]} {p.metavar}" for p in flags), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], INPUT: []}
        parameter: Any
        for parameter in self.get_params(ctx):
            if parameter.param_type_name == "argument":
                sections["Arguments"].append((parameter.metavar, parameter.help))
                continue
            name, text = parameter.get_help_record(ctx)
            text = re.sub(r" +\[default: \((.*)\)\]", r" [default: \1]", text).replace("  [", " [")
            sections.setdefault(parameter.rich_help_panel or PRINTING, []).append((name, text))
        for section in sorted(sections, key=lambda name: (name == PRINTING, name == RUNNING)):
            if sections[section]:
                with formatter.section(section):
                    formatter.write_dl(sections[section], col_max=24)


def _repeated_flags(parameters: list[Any], words: list[str]) -> Iterator[str]:
    """The flags that are given several values. Typer keeps only the last, and getopt lists all."""
    options = [each for each in parameters if each.param_type_name == "option"]
    by_name = {name: each for each in options for name in (*each.opts, *each.secondary_opts)}
    short = "".join(n[1] + ":" * (not p.is_flag) for n, p in by_name.items() if n[1] != "-")
    long = [n[2:] + "=" * (not p.is_flag) for n, p in by_name.items() if n[1] == "-"]
    given, _ = getopt.gnu_getopt(words, short, long)
    for option in options:
        values = {(n in option.opts, value) for n, value in given if by_name[n] is option}
        if len(values) > 1 and not option.multiple:
            yield "/".join([option.opts[0], *option.secondary_opts])


@contextmanager
def _as_usage_errors(ctx: Any) -> Iterator[None]:
    try:
        yield
    except typer.TyperException as error:
        if error.message.lower().startswith("usage:"):  # the help that no arguments bring up
            raise
        raise usage_error(error.format_message(), ctx.command_path) from None


class App(typer.Typer):
    """A group of commands. Without arguments, it and each of them shows its help."""

    def __init__(self, help: str) -> None:
        super().__init__(
            help=help,
            cls=_Group,
            no_args_is_help=True,
            pretty_exceptions_enable=False,
            rich_markup_mode=None,
            context_settings={"help_option_names": ["-h", "--help"]},
        )

    def command(self, name: str | None = None, **settings: Any) -> Callable[[Any], Any]:
        defaults: dict[str, Any] = {"cls": Command, "no_args_is_help": True}
        return super().command(name, **defaults | settings)


def flag(
    section: str, help: str, *names: str, takes: str | None = None, default: str | None = None
) -> Any:
    """`takes` names its value, and `default` says in words what leaving it out means."""
    return typer.Option(
        *names, metavar=takes, help=help, rich_help_panel=section, show_default=default or True
    )


def count(section: str, help: str, *, least: int, default: str | None = None) -> Any:
    """A flag that takes a whole number."""

    def parse(text: str) -> int:
        try:
            return whole_number(text, least)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None

    option = flag(section, help, takes="N", default=default)
    option.parser = parse
    return option


def whole_number(text: str, least: int) -> int:
    if (number := parse_count(text)) is None or number < least:
        raise ValueError(
            f"expected a whole number from {least}, such as 8, 5e3 or 5k, found {excerpt(text)}"
        )
    return number


def usage_error(message: str, command: str) -> UsageError:
    """An error of Typer's or argparse's, worded as dprep's own are."""
    line = " ".join(message.split()).replace(": Value error, ", ": ")
    return UsageError(line[:1].lower() + line[1:], f"See `{command} --help`.")


def without_credentials(error: UsageError) -> UsageError:
    """A usage error may repeat any word of the command line."""
    from dprep.formats.storage.urls import redact

    def hide(text: str) -> str:
        return re.sub(r"://\S+", lambda url: redact(_CREDENTIALS.sub("***", url[0])), text)

    return UsageError(hide(error.message), hide(error.cure))

"""Typer, with help in sections, one syntax for numbers, and usage errors like all the others."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from dprep.cli.output import Console
from dprep.formats.base.units import parse_count
from dprep.formats.errors import UsageError, excerpt, repeated_flag

INPUT, OUTPUT, RUNNING, PRINTING = "Input", "Output", "Running", "Printing"
# Unlike a host's name, a secret key may hold a slash.
_SIGNED_IN = re.compile(r"(?<=://)[^/\s]*:\S*(?=@)")
_FIRST_TAB = "[[ $funcstack[1] != _dprep ]] || _dprep_completion\n"


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for parameter in self.get_params(ctx):
            _pass_plain_values(parameter)
        with _own_errors(ctx):
            rest = super().parse_args(ctx, args[:])
        if not ctx.resilient_parsing:
            self._warn_of_repeats(ctx, args)
        return rest

    def _warn_of_repeats(self, ctx: Any, args: list[str]) -> None:
        """The last value wins, since scripts rely on that. A second parse keeps them all."""
        parser = self.make_parser(ctx)
        single: list[Any] = [p for p in self.params if p.opts[0][0] == "-" and not p.multiple]
        for option in single:
            action = "append_const" if option.is_flag else "append"
            for names in (option.opts, option.secondary_opts):
                parser.add_option(option, names, option.name, action, const=names)
        given = parser.parse_args(args[:])[0]
        for option in single:
            if len(set(map(str, given.get(option.name, ())))) > 1:
                Console().warn(repeated_flag("/".join([option.opts[0], *option.secondary_opts])))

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

    def shell_complete(self, ctx: Any, incomplete: str) -> list[Any]:
        return _undescribed(super().shell_complete(ctx, incomplete))


class _Group(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for parameter in self.get_params(ctx):
            _pass_plain_values(parameter)
        with _own_errors(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _own_errors(ctx):
            return super().invoke(ctx)

    def shell_complete(self, ctx: Any, incomplete: str) -> list[Any]:
        return _undescribed(super().shell_complete(ctx, incomplete))


def _pass_plain_values(parameter: Any) -> None:
    """Typer checks every value with pydantic, whose import is a quarter of a quick command."""
    try:
        checker, kind = parameter.get_runtime_param, parameter.type_descriptor
        is_text, choices = kind.annotation in (str, list[str]), kind.choices or ()
    except AttributeError:  # another release of Typer, which is only slower
        return

    def coerce(value: Any, *where: Any, **named: Any) -> Any:
        if is_text or value is None or isinstance(value, bool) or value in choices:
            return value
        return checker().coerce(value, *where, **named)

    parameter.get_runtime_param = lambda: SimpleNamespace(coerce=coerce)


@contextmanager
def _own_errors(ctx: Any) -> Iterator[None]:
    try:
        yield
    except typer.TyperException as error:
        if error.message.lower().startswith("usage:"):  # the help, for want of arguments
            raise
        raise usage_error(error.format_message(), ctx.command_path) from None


def _undescribed(completions: list[Any]) -> list[Any]:
    """Typer draws descriptions with rich, which doubles the wait and breaks long ones in two."""
    for completion in completions:
        completion.help = None
    return completions


def mend_zsh_script() -> None:
    """zsh loads Typer's script at the first Tab, which would then complete nothing."""
    with suppress(ImportError, KeyError):
        from typer._completion_shared import _completion_scripts as scripts

        if _FIRST_TAB not in scripts["zsh"]:
            scripts["zsh"] += _FIRST_TAB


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
    """A parser's complaint, in the form of dprep's own."""
    line = " ".join(message.split()).replace(": Value error, ", ": ")
    return UsageError(line[:1].lower() + line[1:], f"See `{command} --help`.")


def without_credentials(error: UsageError) -> UsageError:
    """A usage error may repeat any word of the command line."""
    from dprep.formats.storage.urls import redact

    def hide(text: str) -> str:
        return re.sub(r"://\S+", lambda url: redact(_SIGNED_IN.sub("***", url[0])), text)

    return UsageError(hide(error.message), hide(error.cure))

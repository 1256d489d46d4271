"""The `dprep` command: its subcommands, and how a failure ends."""

import logging
import os
import signal
import sys
from contextlib import suppress
from typing import Annotated, NoReturn

import typer

from dprep.cli import blend, cache, convert, criteo, inspect, megatron, speech, tokenize
from dprep.cli.output import Printer
from dprep.cli.parsing import App, without_credentials
from dprep.formats.errors import DprepError, UsageError
from dprep.preprocess.runner import process

app = App(
    """Prepare training data offline, so that a training job only opens files.

    \b
    Example:
      dprep tokenize corpus/web -o tokens/web --tokenizer openai-community/gpt2
      dprep blend build blend.yaml
    """
)
app.command("tokenize")(tokenize.command)
app.command("convert")(convert.command)
app.command("inspect")(inspect.command)
app.add_typer(blend.app, name="blend")
app.add_typer(cache.app, name="cache")
app.add_typer(criteo.app, name="criteo")
app.add_typer(speech.app, name="speech")
app.add_typer(megatron.app, name="megatron")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"dprep {version('dprep')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def run(arguments: list[str]) -> int:
    """Run a command line, and return its exit code."""
    printer = Printer(as_json="--json" in arguments)
    try:
        app(arguments, prog_name="dprep")
    except SystemExit as stop:
        if stop.code == 128 + signal.SIGINT:
            printer.fail(DprepError("interrupted", "Run the same command to resume."))
        return stop.code if isinstance(stop.code, int) else 1
    except MemoryError:
        printer.fail(DprepError("out of memory", "Use fewer workers, or a larger machine."))
        return 1
    except UsageError as error:
        printer.fail(without_credentials(error))
        return 2
    except DprepError as error:
        printer.fail(error)
        return 1
    except OSError as error:  # all other files are reached through storage
        with suppress(OSError):
            Printer().fail(DprepError(f"cannot write the result: {error.strerror or error}"))
        return 1
    return 0


def _open_closed_streams() -> None:
    """Otherwise a shard could be given a closed stream's descriptor, and with it stray messages."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, nowhere := open(os.devnull, mode))  # noqa: SIM115
            os.set_inheritable(nowhere.fileno(), True)


def main() -> NoReturn:
    _open_closed_streams()
    if sys.getfilesystemencoding() == "ascii" and not sys.flags.ignore_environment:
        # Only a new interpreter can name the files that an ASCII locale cannot spell.
        os.environ.setdefault("PYTHONIOENCODING", "ascii")
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONUTF8": "1"})
    process.tune()
    if {"--quiet", "-q"}.isdisjoint(sys.argv):
        (notes := logging.getLogger("dprep")).addHandler(logging.StreamHandler())
        notes.setLevel(logging.INFO)
    code = run(sys.argv[1:])
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    # Everything is on disk. A normal exit would wait for threads that are deep in a huge document.
    os._exit(code)

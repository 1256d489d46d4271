"""`dprep cache`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument

from dprep import preprocess
from dprep.cli import options
from dprep.cli.drawing import Row, columns
from dprep.cli.output import Printer
from dprep.cli.parsing import INPUT, App, flag
from dprep.formats.base.units import format_size

if TYPE_CHECKING:
    from dprep.preprocess.inspecting.cache import CacheEntry

app = App("List or remove built blends and speech plans.")
CacheDir = Annotated[str, flag(INPUT, "The cache folder, or a config that names it.", takes="DIR")]

_SOURCES_SHOWN = 4


@app.command(no_args_is_help=False)
def ls(
    cache: Annotated[str | None, Argument(metavar="[DIR|CONFIG]", help="As --cache-dir.")] = None,
    cache_dir: CacheDir = "cache",
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """List what a cache holds, the newest first.

    \b
    Examples:
      dprep cache ls
      dprep cache ls blend.yaml --json
    """
    report = preprocess.list_cache(cache or cache_dir)
    title = f"{report.path}: {len(report.entries):,} cached, {format_size(report.size)}"
    Printer(json, quiet).result(report, lambda _: _listing(title, report.entries))


@app.command()
def rm(
    targets: Annotated[
        list[str] | None,
        Argument(metavar="[KEY|DIR|CONFIG]...", help="A key may be cut to 4 characters or more."),
    ] = None,
    cache_dir: CacheDir = "cache",
    everything: Annotated[bool, flag(INPUT, "Remove all that the cache holds.", "--all")] = False,
    dry_run: options.DryRun = False,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Remove built blends and speech plans.

    Their sources stay, and so do files that dprep did not write.

    \b
    Examples:
      dprep cache rm --all --dry-run
      dprep cache rm blend.yaml
    """
    printer = Printer(json, quiet)
    report = preprocess.remove_cached(
        targets or [],
        cache_dir=cache_dir,
        everything=everything,
        dry_run=dry_run,
        progress=printer.progress(),
    )
    verb = "Would remove" if dry_run else "Removed"
    title = f"{verb} {len(report.removed):,} ({format_size(report.size)})"
    printer.result(report, lambda _: _listing(title, report.removed), report.warnings)


def _listing(title: str, entries: list["CacheEntry"]) -> str:
    header = "key", "kind", "modified (UTC)", "size", "steps", "samples", "sources"
    return f"{title}\n{columns([header, *map(_row, entries)], '<>>>>><')}" if entries else title


def _row(entry: "CacheEntry") -> Row:
    when, size = (entry.modified or "")[:16].replace("T", " "), format_size(entry.size)
    names = entry.sources[:_SOURCES_SHOWN] + ["..."] * (len(entry.sources) > _SOURCES_SHOWN)
    note = ", ".join(names) if entry.state == "built" else f"({entry.state})"
    note += f" (continues {entry.continues[:8]})" if entry.continues else ""
    return entry.key, entry.kind, when, size, entry.steps or "-", entry.samples or "-", note

"""`dprep cache`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from dprep import preprocess
from dprep.cli import options
from dprep.cli.output import Console, columns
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
    Console(json, quiet).result(report, "\n".join([title, *_lines(report.entries)]))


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
    console = Console(json, quiet)
    report = preprocess.remove_cached(
        targets or [],
        cache_dir=cache_dir,
        everything=everything,
        dry_run=dry_run,
        progress=console.progress(),
    )
    title = f"{'Would remove' if dry_run else 'Removed'} {len(report.removed):,}"
    lines = [f"{title} ({format_size(report.size)})", *_lines(report.removed)]
    console.result(report, "\n".join(lines), report.warnings)


def _lines(entries: list["CacheEntry"]) -> Iterable[str]:
    rows: list[list[object]] = [["key", "kind", "modified (UTC)", "size", "steps", "samples"]]
    notes = ["sources"]
    for entry in entries:
        when, size = (entry.modified or "")[:16].replace("T", " "), format_size(entry.size)
        rows.append([entry.key, entry.kind, when, size, entry.steps or "-", entry.samples or "-"])
        names = entry.sources[:_SOURCES_SHOWN] + ["..."] * (len(entry.sources) > _SOURCES_SHOWN)
        note = ", ".join(names) if entry.state == "built" else f"({entry.state})"
        notes.append(f"{note} (continues {entry.continues[:8]})" if entry.continues else note)
    lines = zip(columns(rows).split("\n"), notes, strict=False)
    return [f"{line}  {note}" for line, note in lines if entries]

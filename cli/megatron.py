"""`dprep megatron`. Its flags are parsed by argparse, as Megatron's are."""

import shlex
from typing import get_args

import typer

from dprep import preprocess
from dprep.cli import convert
from dprep.cli.output import Console, table
from dprep.cli.tokenize import describe
from dprep.formats.units import count_of, format_size
from dprep.preprocess.choices import OnError
from dprep.preprocess.megatron.flags import FlagParser, MegatronTokenizer

app = typer.Typer(
    help="Stand-ins for Megatron's tools, with their flags and their bytes.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
_VERSION_HELP = "default: the installed megatron-core's, else the newest"
_UNPARSED = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


@app.command("preprocess-data", context_settings=_UNPARSED)
def preprocess_data(context: typer.Context) -> None:
    """Megatron's tools/preprocess_data.py."""
    flags = vars(_preprocess_data_parser().parse_args(context.args))
    console = Console(flags.pop("json"), flags.pop("quiet"))
    tokenizer = MegatronTokenizer.taken_from(flags)
    report = preprocess.preprocess_data(**flags, tokenizer=tokenizer, progress=console.progress())
    outputs = report.outputs.values()
    text = "\n".join(
        [f"By the rules of Megatron {report.megatron_version}", *map(describe, outputs)]
    )
    console.result(report, text, [warning for output in outputs for warning in output.warnings])


@app.command("merge-datasets", context_settings=_UNPARSED)
def merge_datasets(context: typer.Context) -> None:
    """Megatron's tools/merge_datasets.py."""
    flags = vars(_merge_datasets_parser().parse_args(context.args))
    console = Console(flags.pop("json"), flags.pop("quiet"))
    report = preprocess.merge_datasets(**flags, progress=console.progress())
    console.result(report, convert.describe(report), report.warnings)


@app.command("prepare-cache", context_settings=_UNPARSED)
def prepare_cache(context: typer.Context) -> None:
    """Fill --data-cache-path for a pretrain_gpt.py command line."""
    own, theirs = _prepare_cache_parser().parse_known_args(context.args)
    flags = vars(own)
    console = Console(flags.pop("json"), flags.pop("quiet"))
    report = preprocess.prepare_cache(theirs, **flags, progress=console.progress())
    title = "Would fill" if not report.complete else "Filled" if report.built else "Cached:"
    facts = [
        ("Megatron", report.megatron_version),
        ("index size", format_size(report.index_bytes)),
        ("memory", f"{format_size(report.memory_needed)} for the largest task"),
        *(
            (s.split, f"{s.samples:,} samples from {count_of(s.datasets, 'dataset')}, as {s.name}")
            for s in report.splits
        ),
        ("train with", shlex.join(report.flags) or None),
    ]
    console.result(report, f"{title} {report.path}\n{table(facts)}", report.warnings)


def _merge_datasets_parser() -> FlagParser:
    parser = FlagParser(
        prog="dprep megatron merge-datasets",
        description="Writes the files of Megatron's tools/merge_datasets.py, byte for byte.",
    )
    parser.add_argument("--input", required=True, help="a folder of .bin/.idx pairs")
    parser.add_argument("--output-prefix", required=True, help="writes PREFIX.bin and .idx")
    parser.add_argument("--multimodal", action="store_true", help="keep the sequences' modes")
    for flag in ("--overwrite", "--ignore-mtime", "--dry-run", "--json", "--quiet"):
        parser.add_argument(flag, action="store_true")
    return parser


def _prepare_cache_parser() -> FlagParser:
    parser = FlagParser(
        prog="dprep megatron prepare-cache",
        usage="%(prog)s [OPTIONS] <the flags of pretrain_gpt.py>",
        description="Writes the index files that Megatron would build into --data-cache-path, "
        "with its names and bytes. Flags that do not concern data are ignored.",
        allow_abbrev=False,
    )
    parser.add_argument("--megatron-version", metavar="0.N", help=_VERSION_HELP)
    parser.add_argument("--workers", type=int, metavar="N", help="default: all cores")
    parser.add_argument("--memory", metavar="SIZE", help="default: all of it")
    for flag in ("--overwrite", "--dry-run", "--json", "--quiet"):
        parser.add_argument(flag, action="store_true")
    return parser


def _preprocess_data_parser() -> FlagParser:
    parser = FlagParser(
        prog="dprep megatron preprocess-data",
        description="Writes the files of Megatron's tools/preprocess_data.py, byte for byte.",
    )
    add = parser.add_argument_group("data").add_argument
    add("--input", required=True, help="a file, a folder or a glob")
    add("--output-prefix", required=True, help="writes PREFIX_KEY_document.bin and .idx")
    add("--json-keys", nargs="+", default=["text"], metavar="KEY")
    add("--append-eod", action="store_true")
    add("--split-sentences", action="store_true", help="needs the nltk extra and punkt_tab")
    add("--keep-newlines", action="store_true")
    add("--lang", default="english")
    add("--workers", type=int, help="default: all cores")
    add("--partitions", type=int, default=1, help="gives Megatron's order of documents")
    add("--keep-sequential-samples", action="store_true")

    parser.add_tokenizer_flags()
    parser.ignore({"--log-interval": 1, "--workers-to-check": "+", "--max-documents": 1})
    parser.ignore({"--tiktoken-special-tokens": "+"})
    parser.refuse({"--find-optimal-num-workers": 0})

    add = parser.add_argument_group("dprep's own, as in `dprep tokenize`").add_argument
    add("--megatron-version", metavar="0.N", help=_VERSION_HELP)
    add("--max-record-size", default="128MiB")
    add("--no-fast", dest="fast", action="store_false")
    add("--on-error", choices=get_args(OnError), default="fail")
    add("--max-errors", type=int)
    for flag in ("--overwrite", "--ignore-mtime", "--dry-run", "--json", "--quiet"):
        add(flag, action="store_true")
    return parser

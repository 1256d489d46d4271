"""`dprep megatron`."""

import shlex
from typing import Any

import typer

from dprep import preprocess
from dprep.cli import convert, megatron_flags
from dprep.cli.megatron_flags import parsed_by
from dprep.cli.output import Console, table
from dprep.cli.parsing import App
from dprep.cli.tokenize import describe
from dprep.formats.base.units import count_of, format_size
from dprep.preprocess.megatron.flags import MegatronTokenizer

app = App("Stand in for Megatron's tools, with their flags and bytes.")


def _console(parser: megatron_flags.Parser, flags: dict[str, Any]) -> Console:
    """Takes the flags that concern printing."""
    console = Console(flags.pop("json"), flags.pop("quiet"))
    for warning in parser.repeats():
        console.warn(warning)
    return console


@app.command(**parsed_by(megatron_flags.preprocess_data))
def preprocess_data(context: typer.Context) -> None:
    """Stand in for Megatron's tools/preprocess_data.py."""
    parser = megatron_flags.preprocess_data()
    console = _console(parser, flags := vars(parser.parse_args(context.args)))
    tokenizer = MegatronTokenizer.taken_from(flags)
    report = preprocess.preprocess_data(**flags, tokenizer=tokenizer, progress=console.progress())
    outputs = report.outputs.values()
    text = "\n".join(
        [f"By the rules of Megatron {report.megatron_version}", *map(describe, outputs)]
    )
    console.result(report, text, [warning for output in outputs for warning in output.warnings])


@app.command(**parsed_by(megatron_flags.merge_datasets))
def merge_datasets(context: typer.Context) -> None:
    """Stand in for Megatron's tools/merge_datasets.py."""
    parser = megatron_flags.merge_datasets()
    console = _console(parser, flags := vars(parser.parse_args(context.args)))
    report = preprocess.merge_datasets(**flags, progress=console.progress())
    console.result(report, convert.describe(report), report.warnings)


@app.command(**parsed_by(megatron_flags.prepare_cache))
def prepare_cache(context: typer.Context) -> None:
    """Build the index cache that pretrain_gpt.py would."""
    own, theirs = (parser := megatron_flags.prepare_cache()).parse_known_args(context.args)
    console = _console(parser, flags := vars(own))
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

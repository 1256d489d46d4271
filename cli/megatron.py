"""`dprep megatron`."""

import shlex
from typing import TYPE_CHECKING

import typer

from dprep import preprocess
from dprep.cli import convert, megatron_flags, tokenize
from dprep.cli.drawing import table
from dprep.cli.megatron_flags import parsed_by
from dprep.cli.options import run_job
from dprep.cli.output import Printer
from dprep.cli.parsing import App
from dprep.formats.base.units import count_of, format_size
from dprep.preprocess.megatron.flags import MegatronTokenizer

if TYPE_CHECKING:
    from dprep.preprocess.megatron.prepare_cache import PrepareCacheReport
    from dprep.preprocess.megatron.preprocess_data import PreprocessDataReport

app = App("Stand in for Megatron's tools, with their flags and bytes.")


@app.command(**parsed_by(megatron_flags.preprocess_data))
def preprocess_data(context: typer.Context) -> None:
    """Stand in for Megatron's tools/preprocess_data.py."""
    flags = vars(megatron_flags.preprocess_data().parse_args(context.args))
    printer = Printer(flags.pop("json"), flags.pop("quiet"))
    tokenizer = MegatronTokenizer.taken_from(flags)
    report = preprocess.preprocess_data(**flags, tokenizer=tokenizer, progress=printer.progress())
    warnings = [warning for output in report.outputs.values() for warning in output.warnings]
    printer.result(report, _describe_outputs, warnings)


@app.command(**parsed_by(megatron_flags.merge_datasets))
def merge_datasets(context: typer.Context) -> None:
    """Stand in for Megatron's tools/merge_datasets.py."""
    flags = vars(megatron_flags.merge_datasets().parse_args(context.args))
    run_job(preprocess.merge_datasets, flags, convert.describe)


@app.command(**parsed_by(megatron_flags.prepare_cache))
def prepare_cache(context: typer.Context) -> None:
    """Build the index cache that pretrain_gpt.py would."""
    own, theirs = megatron_flags.prepare_cache().parse_known_args(context.args)
    run_job(preprocess.prepare_cache, vars(own) | {"flags": theirs}, _describe_cache)


def _describe_outputs(report: "PreprocessDataReport") -> str:
    title = f"By the rules of Megatron {report.megatron_version}"
    return "\n".join([title, *map(tokenize.describe, report.outputs.values())])


def _describe_cache(report: "PrepareCacheReport") -> str:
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
    return f"{title} {report.path}\n{table(facts)}"

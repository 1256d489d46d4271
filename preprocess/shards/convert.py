"""`dprep convert`."""

from collections.abc import Iterable, Sequence
from typing import Unpack

from dprep.formats import storage
from dprep.formats.base.units import parse_size
from dprep.formats.errors import UsageError, respelt
from dprep.formats.manifest import Output
from dprep.formats.tokens.registry import FORMATS
from dprep.preprocess.runner.choices import (
    ConvertFormat,
    Dtype,
    OnError,
    PathLike,
    RunFlags,
    as_paths,
    check_choices,
)
from dprep.preprocess.runner.job import RunOptions
from dprep.preprocess.runner.rejects import RejectPolicy
from dprep.preprocess.runner.report import JobPlan, run_plan
from dprep.preprocess.shards.convert_job import build_job
from dprep.preprocess.shards.convert_plan import ConvertRequest, plan_conversion
from dprep.preprocess.shards.report import ConversionReport, conversion_report
from dprep.preprocess.shards.targets import check_output
from dprep.preprocess.tokenizer.load import load_tokenizer


@respelt({"--text-key": "--tensor", "--input-format": None})
def convert(
    inputs: PathLike | Iterable[PathLike],
    output: PathLike,
    *,
    format: ConvertFormat = "megatron",
    tensors: Sequence[str] = (),
    dtype: Dtype | None = None,
    tokenizer: PathLike | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    shard_size: int | str = "4GB",
    max_record_size: int | str = "128MiB",
    on_error: OnError = "fail",
    max_errors: int | None = None,
    dry_run: bool = False,
    **run_flags: Unpack[RunFlags],
) -> ConversionReport:
    """Write shards or tokenized records in any format, or as text. See docs/convert.md."""
    check_choices(convert, locals())
    if seed is not None and (seed < 0 or not shuffle):
        raise UsageError("--seed takes a number from 0, and needs --shuffle")
    if dtype and format == "jsonl":
        raise UsageError("--dtype does not apply to text", "Leave it out.")
    run = RunOptions.of(run_flags, memory="4GB")
    if not (places := [storage.absolute(path) for path in as_paths(inputs)]):
        raise UsageError("there are no inputs", "Name a folder, a prefix or a file.")
    request = ConvertRequest(
        places,
        Output(storage.absolute(output)),
        None if format == "jsonl" else FORMATS[format],
        [tensors] if isinstance(tensors, str) else tensors,
        dtype,
        load_tokenizer(tokenizer) if tokenizer else None,
        parse_size(shard_size, "--shard-size"),
        parse_size(max_record_size, "--max-record-size"),
        RejectPolicy(on_error, max_errors),
    )
    work = plan_conversion(request)
    job = build_job(request, work, (seed or 0) if shuffle else None, run)
    # Text takes about twice the room of its ids.
    size = work.output_bytes * (1 if request.format else 2)
    plan = JobPlan(
        job=job,
        path=request.output.folder,
        input_bytes=sum(file.size for file in work.files),
        warnings=[*work.warnings, *check_output(request.output, work.target)],
        policy=request.policy if request.format else None,
        stage_bytes=lambda: size,
        surely_fits=size * len(job.stages),
    )
    return conversion_report(run_plan(plan, run, dry_run=dry_run), work.target, format)

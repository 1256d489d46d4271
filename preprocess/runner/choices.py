"""The values that options may take. Light to import, so that `--help` stays quick."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, TypedDict, get_args, get_origin, get_type_hints

from dprep.formats.errors import UsageError
from dprep.formats.tokens.choices import FormatName as FormatName
from dprep.preprocess.runner.progress import Progress

PathLike = str | os.PathLike[str]

ChatTokenizer = Literal["transformers", "saved"]
ConvertFormat = Literal[FormatName, "jsonl"]
CriteoPreset = Literal["mlperf"]
Dtype = Literal["uint16", "int32", "int64", "int16", "uint8", "int8", "uint32"]
EngineName = Literal["local", "ray"]
ExportFormat = Literal["parquet", "npy"]
OnError = Literal["fail", "skip"]
RankKind = Literal["llama3", "llama4", "qwen", "kimi", "cl100k", "o200k"]
SpecialTokens = Literal["parse", "text"]


class RunFlags(TypedDict, total=False):
    """How to run a job, for a command's `**run`. See docs/jobs.md and docs/clusters.md."""

    workers: int | None
    memory: int | str | None
    overwrite: bool
    ignore_mtime: bool
    part: str | None
    engine: EngineName
    ray_address: str | None
    progress: Progress | None


def as_paths(paths: PathLike | Iterable[PathLike]) -> list[PathLike]:
    """A Python caller may give one path where the command line takes several."""
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def check_choices(function: Callable[..., object], arguments: Mapping[str, object]) -> None:
    """Hold a Python caller to the `Literal`s in a command's signature, as the CLI is held."""
    for name, hint in get_type_hints(function).items():
        for option in (hint, *get_args(hint)):
            if get_origin(option) is Literal and name in arguments:
                allowed = [*get_args(option), *([None] if option is not hint else [])]
                if arguments[name] not in allowed:
                    raise UsageError(f"{name}={arguments[name]!r}: expected one of {allowed}")

"""Making the tokens of a config's sources, or finding out how many there will be."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, get_args, get_type_hints

from dprep.formats import storage
from dprep.formats.base.units import name_files
from dprep.formats.blend.config import BlendConfig
from dprep.formats.blend.recipe import TokenizeConfig
from dprep.formats.config.values import Section, Value
from dprep.formats.errors import (
    ConfigError,
    DprepError,
    InputError,
    UsageError,
    list_choices,
    reword,
)
from dprep.formats.manifest import Output
from dprep.formats.storage.inputs import examine, expand
from dprep.preprocess.blending.report import TokenizedSource
from dprep.preprocess.runner.claim import ConflictError
from dprep.preprocess.runner.job import RunOptions
from dprep.preprocess.runner.progress import Progress
from dprep.preprocess.shards.appending import match_inputs
from dprep.preprocess.shards.report import TokenizeReport
from dprep.preprocess.shards.tokenize import tokenize

_NOT_SETTINGS = "inputs", "output", "append", "map", "dry_run", "run_flags", "return"
_TYPES = {k: hint for k, hint in get_type_hints(tokenize).items() if k not in _NOT_SETTINGS}
_AS_KEYS = {
    "--on-error skip": "`on_error: skip`",
    **{f"--no-{key}": f"`{key}: false`" for key in ("bos", "eos", "fast")},
    **{f"--{key.replace('_', '-')}": f"`{key}`" for key in _TYPES},
    "--append": None,
    "--map": None,
}


@dataclass(frozen=True)
class Pending:
    """What is still to be tokenized, by a sample of it."""

    documents: int
    records: int
    """As many, or half as many for preference pairs."""
    tokens: int
    adds: bool
    """Whether it adds to a finished output."""


class SourceJob:
    """`dprep tokenize` for one folder, tried first so that a mistake costs no work."""

    def __init__(self, config: BlendConfig, stated: TokenizeConfig, run: RunOptions) -> None:
        self.stated, self._run, self._replaces = stated, run, False
        self._warnings: list[str] = []
        inputs, self._arguments = _arguments(config, stated)
        with self._named():
            try:
                self._inputs = self._present(inputs)
                self._report = self._tokenize(dry_run=True)
            except ConflictError:
                if not run.overwrite:
                    raise
                self._inputs, self._replaces, self._warnings = inputs, True, []
                self._report = self._tokenize(dry_run=True)

    def run(self) -> None:
        if self.pending:
            self._run.progress.note(f"tokenizing source {self.stated.source}")
            with self._named():
                self._report = self._tokenize(dry_run=False)

    @property
    def pending(self) -> Pending | None:
        if not (plan := self._report.plan):
            return None
        documents, adds = plan.estimated_documents, bool(self._report.appended)
        records = documents // (2 if self._arguments.get("pairs") else 1)
        return Pending(documents, records, plan.estimated_tokens, adds)

    @property
    def summary(self) -> TokenizedSource:
        made = self.pending or self._report
        return TokenizedSource(
            source=self.stated.source,
            path=self.stated.output,
            built=self._report.built,
            documents=made.documents,
            tokens=made.tokens,
            estimated=bool(self.pending),
        )

    @property
    def warnings(self) -> list[str]:
        return list(map(self._about, [*self._warnings, *self._report.warnings]))

    def _present(self, inputs: list[str]) -> list[str]:
        """Raw files may be deleted once they are tokenized, but not just left out."""
        if not (manifest := Output(self.stated.output).read_manifest()):
            return inputs
        missing = [path for path in inputs if not _has_files(path)]
        inputs = [path for path in inputs if path not in missing]
        found = examine(expand(inputs), lambda file: file) if inputs else []
        others = [file.path for file in match_inputs(manifest.recipe.inputs, found).not_named]
        # A copy of the tree may come without raw files, while the original still has them.
        tree = os.path.join(os.path.dirname(self.stated.place.file), "") if missing else ""
        present = [path for path in storage.stats(others) if path.startswith(tree)]
        if present or (missing and not others):
            raise ConflictError.of(
                f"{self.stated.output} was made from other files:",
                [f"{path} is no longer in `input`" for path in present]
                + [f"{path} matches no file" for path in missing],
                "Correct `input`, or make it all anew with --overwrite.",
            )
        if others:
            self._warnings.append(
                f"the tokens in {self.stated.output} are kept for raw files that are no longer "
                f"there: {name_files(others)}. If other files replace those, delete that folder"
            )
        return inputs

    def _tokenize(self, *, dry_run: bool) -> TokenizeReport:
        return tokenize(
            self._inputs,
            self.stated.output,
            **self._arguments,
            append=not self._replaces,
            overwrite=self._replaces,
            dry_run=dry_run,
            workers=self._run.workers,
            memory=self._run.memory,
            ignore_mtime=self._run.ignore_mtime,
            progress=_SourceProgress(self._run.progress, self._about),
        )

    def _about(self, text: str) -> str:
        return f"source {self.stated.source}: {reword(text, _AS_KEYS)}"

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            problem, cure = (reword(text, _AS_KEYS) for text in error.args)
            raise self.stated.place.error(problem, cure) from error
        except DprepError as error:
            raise type(error)(self._about(error.message), reword(error.cure, _AS_KEYS)) from error


class _SourceProgress(Progress):
    def __init__(self, shown: Progress, about: Callable[[str], str]) -> None:
        self._shown, self._about = shown, about

    def start(self, stage: str, total: int, done: int) -> None:
        self._shown.start(self._about(stage), total, done)

    def advance(self, amount: int) -> None:
        self._shown.advance(amount)

    def finish(self) -> None:
        self._shown.finish()

    def note(self, message: str) -> None:
        self._shown.note(self._about(message))

    def warn(self, warning: str) -> None:
        self._shown.warn(self._about(warning))


def source_jobs(config: BlendConfig, run: RunOptions) -> list[SourceJob]:
    owners: dict[str, str] = {}
    for stated in config.tokenize:
        if stated.output in owners:
            raise ConfigError(
                f"{stated.output} is tokenized by source {owners[stated.output]}, "
                f"and again by source {stated.source}",
                "Give each a folder of its own.",
            )
        owners[stated.output] = stated.source
    return [SourceJob(config, stated, run) for stated in config.tokenize]


def _has_files(pattern: str) -> bool:
    try:
        return bool(expand([pattern]))
    except InputError:
        return False


def _arguments(config: BlendConfig, stated: TokenizeConfig) -> tuple[list[str], dict[str, Any]]:
    """The inputs, and the other arguments of `tokenize`."""
    section = Section(stated.place, stated.settings)
    if "map" in section.entries:
        raise section["map"].error(
            "a config never runs code",
            "Run `dprep tokenize --map` yourself, and give this source only its `path`.",
        )
    arguments = {}
    for key, value in section.entries.items():
        if key in _TYPES:
            arguments[key] = _parsed(key, value)
        elif key != "input":
            raise value.error(
                "unknown key", f"The keys are: {list_choices(key, ['input', *_TYPES])}"
            )
    name = section["tokenizer"].text()
    arguments["tokenizer"] = (
        name if name == "bytes" else ",".join(map(config.locate, name.split(",")))
    )
    if "chat_template" in arguments:
        arguments["chat_template"] = config.locate(section["chat_template"].text())
    return [config.resolve(item.text()) for item in section["input"].items()], arguments


def _parsed(key: str, value: Value) -> object:
    """A key takes what its flag does."""
    types = set(get_args(_TYPES[key]) or [_TYPES[key]])
    if value.is_mapping and key == "chat_arg":
        return [f"{name}={own.text()}" for name, own in value.mapping().entries.items()]
    if key in ("chat_arg", "stop_token"):
        return [item.text() for item in value.items()]
    if bool in types:
        return value.switch()
    return value.count(0) if int in types and str not in types else value.text()

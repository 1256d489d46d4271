"""The stage that counts each record's tokens, if a setting needs them."""

import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cache
from itertools import islice

import msgspec
import numpy as np

from dprep.formats.errors import InputError, TokenizerError, list_choices
from dprep.formats.manifest import Output
from dprep.formats.speech.batches import Located, read_records
from dprep.formats.speech.catalog import ManifestIndex, SetSettings, SpeechSource
from dprep.formats.speech.counts import ANY_LANGUAGE, CountReply, CountRequest
from dprep.formats.storage import npy
from dprep.preprocess.runner.task import TaskContext
from dprep.preprocess.speech.lengths import Ints
from dprep.preprocess.speech.sharing import SharedTask
from dprep.preprocess.tokenizer.engines import Engine, choose_engine
from dprep.preprocess.tokenizer.load import load_tokenizer

_RECORDS_AT_ONCE = 4096

counters = ExitStack()
"""Closing it ends what this process has loaded or started to count with."""


class CountTask(SharedTask[str], frozen=True):
    """Its result is the `rejects_checksum` of the index that it counted."""

    index: tuple[str, str | None]
    """The name and fingerprint of the task that made that."""
    source: SpeechSource
    """With only the part's shard."""
    settings: SetSettings
    tokenizers: dict[str, str]

    def run(self, context: TaskContext) -> str:
        part = context.result(self.index[0], ManifestIndex, self.index[1])
        if self.adopt(context, lambda counted, _: counted == part.rejects_checksum) is None:
            counts = np.zeros((part.cuts, 2), np.int32)
            if part.cuts and self.settings.prompt_format:
                counts[:] = self._prompts(context.output, part)
            elif part.cuts:
                counts[:, 1] = np.concatenate([*self._transcripts(context.output, part)])
            file = context.create(part.tokens_file)
            file.write(npy.header(counts.dtype, counts.shape))
            file.write(counts.ravel())
            context.advance(self.size)
        return part.rejects_checksum

    def _prompts(self, output: Output, part: ManifestIndex) -> list[tuple[int, int]]:
        request = CountRequest(
            folder=output.folder,
            part=part,
            source=self.source,
            settings=self.settings,
            tokenizers=self.tokenizers,
        )
        return _nemo().count(request)

    def _transcripts(self, output: Output, part: ManifestIndex) -> Iterator[Ints]:
        records, source = read_records(output, part), self.source
        while block := list(islice(records, _RECORDS_AT_ONCE)):
            by_tokenizer = defaultdict[str, list[tuple[int, str]]](list)
            for at, record in enumerate(block):
                located = Located(record, source, source.shards[0], part)
                for text, language in located.transcripts():
                    by_tokenizer[self._tokenizer_for(language, located)].append((at, text))
            counts = np.zeros(len(block), np.int64)
            for name, texts in by_tokenizer.items():
                lengths = _engine(name).encode([text for _, text in texts]).lengths
                np.add.at(counts, [at for at, _ in texts], lengths)
            yield counts

    def _tokenizer_for(self, language: object, located: Located) -> str:
        if name := self.tokenizers.get(ANY_LANGUAGE) or self.tokenizers.get(str(language)):
            return name
        raise InputError(
            f"{located.place}: no tokenizer is for the language {language!r}",
            f"Check lang_field. The languages are: {list_choices(str(language), self.tokenizers)}",
        )


@cache
def _engine(name: str) -> Engine:
    counters.callback(_engine.cache_clear)
    model = load_tokenizer(name)
    # As in NeMo, where only SentencePiece takes a special token's text for plain text.
    return choose_engine(model, parse_special=model.kind != "sentencepiece", fast=True)


class _NemoProcess:
    """NeMo takes many seconds to import, so one process serves task after task."""

    def __init__(self) -> None:
        self._log = counters.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        command = [sys.executable, "-P", "-m", "dprep.loaders.speech.counting"]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log)
        counters.callback(self._process.communicate)
        counters.callback(self._process.kill)

    def count(self, request: CountRequest) -> list[tuple[int, int]]:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests
        assert replies
        with suppress(BrokenPipeError):
            requests.write(msgspec.json.encode(request) + b"\n")
            requests.flush()
        if not (line := replies.readline()).endswith(b"\n"):
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().splitlines()[-2:]
            raise TokenizerError(
                "\n".join(["NeMo stopped while it counted the prompts' tokens:", *last]),
                "Build in the environment that you train in.",
            )
        if error := (reply := msgspec.json.decode(line, type=CountReply)).error:
            raise TokenizerError(*error)
        return reply.counts


@cache
def _nemo() -> _NemoProcess:
    counters.callback(_nemo.cache_clear)
    return _NemoProcess()

"""The first stage: check every entry of a manifest, and write it where it can be found at once."""

from array import array
from collections.abc import Iterator

import msgspec
import numpy as np
from msgspec.structs import replace

from dprep.formats.base.units import MIB
from dprep.formats.errors import DprepError, InputError
from dprep.formats.manifest import Output
from dprep.formats.speech.audio import Channel
from dprep.formats.speech.catalog import ManifestIndex, SourceType, SpeechShard
from dprep.formats.speech.manifests import ManifestPiece, SpeechManifest
from dprep.formats.speech.records import encode_record
from dprep.formats.storage import npy
from dprep.preprocess.runner.task import JobFolder, Task, TaskContext
from dprep.preprocess.speech.checking import Checker
from dprep.preprocess.speech.lhotse_cuts import LhotseChecker
from dprep.preprocess.speech.nemo_lines import NemoChecker


class IndexTask(Task[ManifestIndex], frozen=True):
    part: ManifestIndex
    type: SourceType
    text_field: str
    channel: Channel | None
    shard: SpeechShard
    piece: ManifestPiece
    other_plans: list[str]
    """Other plans in the cache, which may have indexed the same data."""

    def run(self, context: TaskContext) -> ManifestIndex:
        for folder in self.other_plans:
            if part := self._adopt(context, Output(folder)):
                context.advance(self.size)
                return part
        checker = checker_for(self.type, self.shard, self.text_field, self.channel)
        return self._index(context, SpeechManifest(self.shard.manifest), checker)

    def _adopt(self, context: TaskContext, other: Output) -> ManifestIndex | None:
        try:
            receipt = JobFolder(other, "").receipt(self.name, self.fingerprint)
        except DprepError:  # another folder's trouble is not this plan's
            return None
        if not receipt:
            return None
        part = msgspec.json.decode(receipt.result, type=ManifestIndex)
        fits = part.checked_for == self.part.checked_for
        return part if fits and context.adopt(other, receipt.files) else None

    def _index(
        self, context: TaskContext, manifest: SpeechManifest, checker: Checker
    ) -> ManifestIndex:
        records, offsets_file, durations_file = map(context.create, self.part.files)
        offsets, durations, pending = array("q", [0]), array("d"), bytearray()
        skipped, unreported = 0, self.size
        for checked in checked_records(manifest, checker, self.piece):
            if checked is None:
                skipped += 1
                continue
            pending += checked[0]
            offsets.append(records.size + len(pending))
            durations.append(checked[1])
            if len(pending) >= MIB:
                records.write(pending)
                pending.clear()
                # Records are about as long as their lines, unless those are compressed.
                context.advance(step := min(MIB, unreported // 4))
                unreported -= step
        records.write(pending)
        for file, values in ((offsets_file, offsets), (durations_file, durations)):
            file.write(npy.header(values.typecode, (len(values),)))
            file.write(np.asarray(values))
        context.advance(unreported)
        return replace(
            self.part,
            cuts=len(durations),
            skipped=skipped,
            numbering="item" if manifest.is_array else "line",
            doubts={
                about: (n, checker.first_doubted[about]) for about, n in checker.doubts.items()
            },
        )


def checker_for(
    kind: SourceType, shard: SpeechShard, text_field: str, channel: Channel | None
) -> Checker:
    if kind.startswith("nemo"):
        return NemoChecker(shard, text_field, channel)
    return LhotseChecker(shard, channel)


def checked_records(
    manifest: SpeechManifest, checker: Checker, piece: ManifestPiece | None = None
) -> Iterator[tuple[bytes, float] | None]:
    """Each entry's record and duration, or None if it is marked to be left out."""
    for line, entry in manifest.entries(piece):
        try:
            if checked := checker.check(line, entry):
                for about in sorted(checker.audio.doubts(checked[0])):
                    checker.doubt(line, about)
            yield checked and (encode_record(checked[0]), checked[1])
        except DprepError as error:
            raise type(error)(f"{manifest.place(line)}: {error.message}", error.cure) from error
        except (OverflowError, UnicodeError, RecursionError) as error:
            raise InputError(f"{manifest.place(line)}: cannot be stored: {error}") from error
    checker.finish()

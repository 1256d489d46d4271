"""The first stage: check every entry of a manifest, and write it where it can be found at once."""

from array import array
from collections.abc import Iterator

import msgspec
import numpy as np
from msgspec.structs import replace

from dprep.formats import npy
from dprep.formats.errors import DprepError, InputError
from dprep.formats.manifest import Output
from dprep.formats.speech.audio import Channel
from dprep.formats.speech.catalog import Part, Shard, SourceType
from dprep.formats.speech.manifests import Manifest, Piece
from dprep.formats.speech.records import encode_record
from dprep.formats.units import MIB
from dprep.preprocess.runner.context import Site, TaskContext
from dprep.preprocess.runner.job import Task
from dprep.preprocess.speech.checking import Checker
from dprep.preprocess.speech.lhotse_cuts import LhotseChecker
from dprep.preprocess.speech.nemo_lines import NemoChecker


class IndexTask(Task[Part], frozen=True):
    part: Part
    type: SourceType
    text_field: str
    channel: Channel | None
    shard: Shard
    piece: Piece
    donors: list[str]
    """Other plans in the cache, which may have indexed the same data."""

    def run(self, context: TaskContext) -> Part:
        for folder in self.donors:
            if part := self._adopt(context, Output(folder)):
                context.advance(self.size)
                return part
        checker = checker_for(self.type, self.shard, self.text_field, self.channel)
        return self._index(context, Manifest(self.shard.manifest.path), checker)

    def _adopt(self, context: TaskContext, donor: Output) -> Part | None:
        try:
            receipt = Site(donor, "").receipt(self.name, self.fingerprint)
        except DprepError:  # another folder's trouble is not this plan's
            return None
        if not receipt:
            return None
        part = msgspec.json.decode(receipt.result, type=Part)
        fits = part.checked_for == self.part.checked_for
        return part if fits and context.adopt(donor, receipt.files) else None

    def _index(self, context: TaskContext, manifest: Manifest, checker: Checker) -> Part:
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
    kind: SourceType, shard: Shard, text_field: str, channel: Channel | None
) -> Checker:
    if kind.startswith("nemo"):
        return NemoChecker(shard, text_field, channel)
    return LhotseChecker(shard, channel)


def checked_records(
    manifest: Manifest, checker: Checker, piece: Piece | None = None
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

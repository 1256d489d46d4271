"""The first stage: check every entry of a manifest, and write it where it can be found at once."""

from array import array
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from dprep.formats import storage
from dprep.formats.base.units import MIB
from dprep.formats.errors import DprepError, InputError
from dprep.formats.speech.audio import Channel
from dprep.formats.speech.catalog import ManifestIndex, SourceType, SpeechShard
from dprep.formats.speech.manifests import BadEntry, Entry, ManifestPiece, SpeechManifest, data_cuts
from dprep.formats.speech.records import Record, encode_record
from dprep.formats.storage import npy
from dprep.preprocess.runner import rejects
from dprep.preprocess.runner.task import TaskContext
from dprep.preprocess.speech.checking import Checker
from dprep.preprocess.speech.lhotse_cuts import LhotseChecker
from dprep.preprocess.speech.nemo_lines import NemoChecker
from dprep.preprocess.speech.sharing import SharedTask


class IndexTask(SharedTask[ManifestIndex], frozen=True):
    part: ManifestIndex
    type: SourceType
    text_field: str
    channel: Channel | None
    shard: SpeechShard
    piece: ManifestPiece
    needs_answer: bool
    policy: rejects.RejectPolicy
    continued: str | None
    """The plan that this one continues, whose rejects must stay as they are."""

    def run(self, context: TaskContext) -> ManifestIndex:
        def fits(part: ManifestIndex, folder: str) -> bool:
            # What was rejected may have been restored since.
            settled = not part.rejected or folder == self.continued
            return settled and part.checked_for == self.part.checked_for

        return self.adopt(context, fits) or self._index(context)

    def _index(self, context: TaskContext) -> ManifestIndex:
        manifest = SpeechManifest(self.shard.manifest)
        checker = checker_for(self.type, self.shard, self.text_field, self.channel)
        answer_key = self.text_field if self.needs_answer else None
        rejected, cut_short = array("q"), False
        records, offsets_file, durations_file = map(context.create, self.part.files)
        offsets, durations, pending = array("q", [0]), array("d"), bytearray()
        skipped, unreported = 0, self.size
        for checked in checked_records(manifest, checker, self.piece, answer_key):
            if isinstance(checked, BadEntry):
                rejected.append(checked.reject.line)
                cut_short = checked.reject.ends_file
                self._reject(context, checked, len(rejected))
                continue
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
            rejected=len(rejected),
            rejects_checksum=storage.checksum_of(rejected.tobytes()) if rejected else "",
            cut_short=cut_short,
        )

    def _reject(self, context: TaskContext, bad: BadEntry, count: int) -> None:
        self.policy.admit(context, count, lambda: bad.place, reject := bad.reject, "line")
        path = self.shard.manifest.path
        saved = rejects.SavedReject(path, reject.line, reject.reason, reject.record)
        rejects.save(context, self.part.rejects_file, saved)


def checker_for(
    kind: SourceType, shard: SpeechShard, text_field: str, channel: Channel | None
) -> Checker:
    if kind.startswith("nemo"):
        return NemoChecker(shard, text_field, channel)
    return LhotseChecker(shard, channel)


def checked_records(
    manifest: SpeechManifest,
    checker: Checker,
    piece: ManifestPiece | None = None,
    answer_key: str | None = None,
) -> Iterator[tuple[bytes, float] | BadEntry | None]:
    """Each entry's record and duration, or None if it is marked to be left out.

    For conversations, `answer_key` is the key of a NeMo line's text.
    """
    for each in manifest.read(piece):
        if isinstance(each, BadEntry):
            yield each
            if each.reject.ends_file:
                return
            checker.pass_over()
            continue
        line, entry, data = each
        try:
            yield _check(checker, line, entry, answer_key)
        except InputError as error:
            yield BadEntry.of(manifest.place(line), line, error, data)
        except DprepError as error:
            raise type(error)(f"{manifest.place(line)}: {error.message}", error.cure) from error
    checker.finish()


def _check(
    checker: Checker, line: int, entry: Entry, answer_key: str | None
) -> tuple[bytes, float] | None:
    try:
        if not (checked := checker.check(line, entry)):
            return None
        if answer_key is not None and _answer(checked[0], answer_key) is None:
            raise InputError("it has no text for a conversation's answer", "Mend or remove it.")
        for about in sorted(checker.audio.doubts(checked[0])):
            checker.doubt(line, about)
        return encode_record(checked[0]), checked[1]
    except (OverflowError, UnicodeError, RecursionError) as error:
        raise InputError(f"cannot be stored: {error}") from error


def _answer(record: Record, key: str) -> object:
    if record.span:
        return record.entry.get(key)
    supervisions = (s for cut in data_cuts(record.entry) for s in cut.get("supervisions", ()))
    return next((each.get("text") for each in supervisions), None)

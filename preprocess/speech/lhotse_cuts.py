"""A cut of a Lhotse manifest or a Shar shard, checked and measured without Lhotse."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.errors import InputError
from dprep.formats.speech.archives import tar_members
from dprep.formats.speech.audio import Channel, require_within
from dprep.formats.speech.catalog import SpeechShard
from dprep.formats.speech.manifests import MAX_LINE, Entry, SpeechManifest, audio_sources, data_cuts
from dprep.formats.speech.records import AudioMember, Record
from dprep.formats.storage.inputs import InputFile
from dprep.preprocess.speech.checking import Checker, seconds

_CutType = Literal["MonoCut", "MultiCut", "MixedCut", "PaddingCut", "Cut"]
_Field = tuple[str, Any, AudioMember | None]
"""A Shar field of one cut: the cut's id, the value or None, and where its bytes lie."""


_CUT_KEYS = {"id", "type", "start", "duration", "channel", "supervisions", "recording", "custom"}
_CUT_KEYS |= {"features"}
_SUPERVISION_KEYS = {"id", "recording_id", "start", "duration", "channel", "text", "language"}
_SUPERVISION_KEYS |= {"speaker", "gender", "custom", "alignment"}


# What Lhotse cannot do without.
class _AudioSource(Struct):
    type: Literal["file", "url", "command", "memory", "shar"]
    channels: list[int]
    source: str


class _Recording(Struct):
    id: str | int
    sources: list[_AudioSource]
    sampling_rate: int
    num_samples: int
    duration: float


class _Supervision(Struct):
    id: str | int
    recording_id: str | int
    start: float
    duration: float
    text: str | None = None


class _Track(Struct):
    type: _CutType
    cut: "_LhotseCut"
    offset: float = 0.0
    mute: bool = False


class _LhotseCut(Struct):
    id: str | int
    type: _CutType | None = None
    start: Any = None
    duration: Any = None
    recording: _Recording | None = None
    supervisions: list[_Supervision] = []
    tracks: list[_Track] = []
    custom: dict[str, Any] | None = None


class LhotseChecker(Checker):
    def __init__(self, shard: SpeechShard, channel: Channel | None = None) -> None:
        super().__init__(shard, channel)
        self._fields = {
            name: (_tar_field if ".tar" in os.path.basename(file.path) else _json_field)(name, file)
            for name, file in shard.companions.items()
        }

    def check(self, line: int, entry: Entry) -> tuple[Record, float] | None:
        fields = self._next_fields()
        if "type" not in entry:
            cure = "Make cuts of recordings with `lhotse cut simple`."
            if "audio_filepath" in entry:
                cure = "This is a NeMo manifest: give it as manifest_filepath."
            raise InputError("this is not a Lhotse cut: the key 'type' is missing", cure)
        members = self._attach_fields(entry, fields)
        try:
            cut = msgspec.convert(entry, _LhotseCut)
            sources = [
                (source, msgspec.convert(source, _AudioSource)) for source in audio_sources(entry)
            ]
        except (msgspec.ValidationError, TypeError, KeyError, AttributeError) as error:
            raise InputError(f"this is not a Lhotse cut: {error}", "Mend or remove it.") from error
        if cut.custom and self.is_left_out(cut.custom):
            return None
        duration = _duration(cut, cut.type)
        _refuse_stray_keys(entry)
        for stated, source in sources:
            if source.type == "file":
                stated["source"], _ = self.find_audio(source.source)
        if sum(source.type == "shar" for _, source in sources) > len(members):
            raise InputError(
                "the cut's audio is in a Shar tar that is not given",
                "Name the folder of cuts and tars as shar_path.",
            )
        return Record(line, entry, None, members), duration

    def pass_over(self) -> None:
        with suppress(InputError):  # the cuts that follow then find that the field has ended
            self._next_fields()

    def _next_fields(self) -> dict[str, _Field | None]:
        return {name: next(values, None) for name, values in self._fields.items()}

    def finish(self) -> None:
        for name, values in self._fields.items():
            if extra := next(values, None):
                path = self.shard.companions[name].path
                raise InputError(f"{path} holds {extra[0]!r} after the last cut")

    def _attach_fields(self, entry: Entry, fields: dict[str, _Field | None]) -> list[AudioMember]:
        members = []
        for name, field in fields.items():
            cut_id, value, member = field or (None, None, None)
            if cut_id != str(entry.get("id")):
                found = "nothing more" if cut_id is None else repr(cut_id)
                raise InputError(
                    f"the cut is {entry.get('id')!r}, "
                    f"but {self.shard.companions[name].path} has {found} in its place",
                    "Export the shard again: its files must list the same cuts in one order.",
                )
            if name == "recording" and value is not None:
                entry[name] = value
            elif value is not None and isinstance(custom := entry.get("custom") or {}, dict):
                entry["custom"] = custom | {name: value}
            members += [member] if member else []
        return members


def _duration(cut: _LhotseCut, kind: _CutType | None) -> float:
    if kind == "MixedCut":
        ends = [(t.mute, t.offset + _duration(t.cut, t.type)) for t in cut.tracks]
        audible = [end for mute, end in ends if not mute] or [end for _, end in ends]
        return seconds(round(max(audible, default=0), 8), "the duration of its tracks")
    duration = seconds(cut.duration, "duration")
    if kind != "PaddingCut":
        if cut.recording is None:
            raise InputError("the cut has no recording", "NeMo trains on audio: remove the cut.")
        start = seconds(cut.start, "start", may_be_zero=True)
        require_within(start, duration, cut.recording.duration)
    return duration


def _refuse_stray_keys(entry: Entry) -> None:
    """Lhotse would raise at them, in the middle of training."""
    for cut in data_cuts(entry):
        if "recording" not in cut:  # padding
            continue
        if "channel" not in cut:
            raise InputError("this is not a Lhotse cut: the key 'channel' is missing")
        stray = cut.keys() - _CUT_KEYS
        for supervision in cut.get("supervisions", ()):
            stray |= supervision.keys() - _SUPERVISION_KEYS
        if stray:
            raise InputError(f"Lhotse has no field {min(stray)!r}", "Move it under `custom`.")


def _tar_field(name: str, file: InputFile) -> Iterator[_Field]:
    """Members come in pairs: the data, and then its description."""
    members = tar_members(path := file.path)
    for data in members:
        cut_id, _, suffix = data.name.rpartition(".")
        if (meta := next(members, None)) is None:
            raise InputError(f"{path} ends without a description of {data.name}", "Copy it again.")
        if suffix == "nodata":
            yield cut_id, None, None
            continue
        try:
            value = json.loads(storage.read(path, meta.offset, min(meta.size, MAX_LINE)))
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{meta.name} in {path} is not the JSON that Shar has there"
            ) from error
        yield cut_id, value, AudioMember(name, *data)


def _json_field(name: str, file: InputFile) -> Iterator[_Field]:
    for _, entry in SpeechManifest(file).entries():
        yield str(entry.get("cut_id")), entry.get(name), None

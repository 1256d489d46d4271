"""A line of a NeMo manifest, checked against its audio and measured as NeMo would cut it."""

import math
import re
from functools import lru_cache
from typing import Any

from dprep.formats.errors import InputError, excerpt, list_choices
from dprep.formats.speech.archives import AudioHeader, TarMember, audio_header, tar_members
from dprep.formats.speech.audio import TOLERANCE, Channel, require_within
from dprep.formats.speech.catalog import SpeechShard
from dprep.formats.speech.manifests import Entry
from dprep.formats.speech.records import AudioMember, AudioSpan, Record
from dprep.preprocess.speech.checking import Checker, seconds

_WHOLE_MEMBER = 0.2
"""NeMo takes a tar's member whole if the line's duration is this near to its own."""
_OPTIONAL_KEYS = "offset", "sampling_rate", "_skipme", "validation_status"
_SEGMENT = re.compile(r"(.+)-sub\d+(\.\w+)?")


class NemoChecker(Checker):
    def __init__(self, shard: SpeechShard, text_field: str, channel: Channel | None = None) -> None:
        super().__init__(shard, channel)
        self._text_field = text_field
        self._member_header = lru_cache(1024)(audio_header)
        self._tars: dict[str, dict[str, TarMember] | InputError] = {}

    def check(self, line: int, entry: Entry) -> tuple[Record, float] | None:
        if entry.get("_skipme") or self.is_left_out(entry):
            return None
        for key in ("audio_filepath", "duration"):
            if key not in entry:
                cure = f"It has: {list_choices(key, entry)}"
                if "supervisions" in entry or "tracks" in entry:
                    cure = "This is a Lhotse manifest: give it as cuts_path."
                raise InputError(f"the key {key!r} is missing", cure)
        if not isinstance(name := entry["audio_filepath"], str):
            raise InputError(f"audio_filepath: expected a path, found {excerpt(str(name))}")
        if not isinstance(text := entry.get(self._text_field), str | None):
            raise InputError(f"{self._text_field}: expected text, found {excerpt(str(text))}")
        if text is None:
            self.doubt(line, f"no {self._text_field!r}, so no transcript")
        for key, meant in _misspelt(tuple(entry)):
            self.doubt(line, f"the key {key!r}, which is not read as {meant!r}")
        duration, offset = seconds(entry["duration"], "duration"), entry.get("offset")
        offset = None if offset is None else seconds(offset, "offset", may_be_zero=True)
        if self.shard.companions:
            return self._in_tar(line, entry, offset or 0.0, duration)
        entry["audio_filepath"], path = self.find_audio(name)
        if (rate := entry.get("sampling_rate")) is not None:
            span = _stated_span(rate, offset, duration)
        else:
            header = self.audio.header(path) or audio_header(path)  # which says why it cannot
            span = _cut(header, offset, duration)
            if offset is None and duration < header.duration - TOLERANCE:
                self.doubt(line, "a duration shorter than the audio, which NeMo loads whole")
        return Record(line, entry, span, []), span.duration

    def _in_tar(
        self, line: int, entry: Entry, offset: float, duration: float
    ) -> tuple[Record, float]:
        companions = self.shard.companions
        key = "" if "" in companions else str(entry.get("shard_id"))
        if key not in companions:
            raise InputError(
                f"its shard_id is {key}, and no tar has that number",
                "Check tarred_audio_filepaths, or give one manifest for each tar.",
            )
        path, name = companions[key].path, entry["audio_filepath"]
        if key not in self._tars:
            try:
                self._tars[key] = {member.name: member for member in tar_members(path)}
            except InputError as error:  # under --on-error skip, each of its lines asks again
                self._tars[key] = error
        if isinstance(members := self._tars[key], InputError):
            raise InputError(members.message, members.cure)
        member = members.get(name)
        if member is None and (segment := _SEGMENT.fullmatch(name)):
            member = members.get(segment[1] + (segment[2] or ""))
        if member is None:
            raise InputError(f"the audio {name} is not in {path}", "Remove the line, or add it.")
        header = self._member_header(path, member)
        whole = abs(duration - header.duration) < _WHOLE_MEMBER
        span = _cut(header, None if whole else offset, duration)
        return Record(line, entry, span, [AudioMember(key, *member)]), span.duration


@lru_cache(256)
def _misspelt(keys: tuple[str, ...]) -> list[tuple[str, str]]:
    """Keys that NeMo would pass over in silence, each with the one that it resembles."""
    meant = {key: key.strip().lower().replace(" ", "_") for key in keys}
    return [(key, it) for key, it in meant.items() if it in _OPTIONAL_KEYS and it not in keys]


def _stated_span(rate: Any, offset: float | None, duration: float) -> AudioSpan:
    """The cut as the line gives it. Loading puts it into its file, with `span_in_file`."""
    if type(rate) not in (int, float) or not 1 <= rate < 2**31 or rate % 1:
        raise InputError(f"sampling_rate: expected a whole number, found {excerpt(str(rate))}")
    rate = int(rate)
    samples = _samples(duration, rate)
    if offset is None and samples:
        return AudioSpan(rate, samples, 1, duration, 0.0, duration)
    return _cut(AudioHeader(rate, _samples(offset or 0.0, rate) + samples, 1), offset, duration)


def _cut(header: AudioHeader, offset: float | None, duration: float) -> AudioSpan:
    """The whole recording without an offset. With one, as Lhotse's `truncate` rounds it."""
    rate, total = header.sampling_rate, header.samples
    require_within(offset or 0.0, duration, total / rate)
    start = _samples(offset or 0.0, rate)
    samples = total if offset is None else min(_samples(duration, rate), total - start)
    if samples <= 0:
        raise InputError("the cut holds no samples", "Remove the line.")
    return AudioSpan(rate, total, header.channels, total / rate, start / rate, samples / rate)


def _samples(duration: float, rate: int) -> int:
    return math.floor(round(duration * rate, 8) + 0.5)

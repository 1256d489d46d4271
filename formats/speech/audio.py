"""Whether Lhotse will load a record's audio, as far as the files' headers tell."""

import os
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from dprep.formats.base.units import count_of
from dprep.formats.errors import DprepError, InputError
from dprep.formats.speech.archives import AudioHeader, audio_header
from dprep.formats.speech.catalog import SetSettings, SpeechSource
from dprep.formats.speech.manifests import Entry, beside, data_cuts
from dprep.formats.speech.records import AudioSpan, Record

TOLERANCE = 0.5
"""How many seconds Lhotse lets a manifest and its audio differ by."""
_WHOLE = 0.001
"""Lhotse reads a file to its end if a cut's duration is this near to its recording's."""
_MEND = "Mend or remove the line."
_UNCHECKED = "audio that libsndfile cannot read, which is taken on trust"


class Channel(NamedTuple):
    """`channel_selector` for one source."""

    selector: int | str
    tag: Any = None
    """The source's tag of that name, which beats a cut's own field."""

    @classmethod
    def of(cls, settings: SetSettings, source: SpeechSource) -> "Channel | None":
        if (selector := settings.channel_selector) is None:
            return None
        return cls(selector, source.tags.get(selector) if isinstance(selector, str) else None)

    def require_among(self, channels: int, custom: Entry) -> None:
        chosen: Any = self.selector
        if isinstance(chosen, str):
            chosen = custom.get(chosen) if self.tag is None else self.tag
        if chosen not in range(channels):
            had = count_of(channels, "channel")
            raise InputError(
                f"channel_selector {self.selector} names none of its {had}",
                "Channels count from 0. Change channel_selector, or remove the line.",
            )


def header_if_readable(path: str) -> AudioHeader | None:
    try:
        return audio_header(path)
    except DprepError:  # Lhotse has other decoders than libsndfile
        return None


def has_stated_rate(record: Record) -> bool:
    """Whether a NeMo line's span is only what the line says, and not what its file holds."""
    return not record.members and record.entry.get("sampling_rate") is not None


def span_in_file(span: AudioSpan, header: AudioHeader | None) -> AudioSpan:
    """A stated cut, in a recording that describes its whole file."""
    end = span.start + span.duration
    if header:
        rate, channels = header.sampling_rate, header.channels
        length = max(header.duration, end)
    else:  # the file may go on, so the cut must not look like all of it
        rate, channels, length = span.sampling_rate, span.channels, end + 10 * _WHOLE
    return AudioSpan(rate, round(length * rate), channels, length, span.start, span.duration)


def require_within(start: float, duration: float, audio: float) -> None:
    if start + duration > audio + TOLERANCE:
        raise InputError(
            f"its duration takes it to {start + duration:,.2f} s, "
            f"but the audio ends at {audio:,.2f} s",
            f"Durations and offsets are in seconds. {_MEND}",
        )
    if start >= audio:
        raise InputError("the cut holds no samples", "Remove the line.")


class AudioCheck:
    """For the records of one manifest. Its errors name no line."""

    def __init__(self, manifest: str, channel: Channel | None = None) -> None:
        self._manifest, self._channel = manifest, channel
        self.header: Callable[[str], AudioHeader | None] = lru_cache(1024)(header_if_readable)

    def doubts(self, record: Record) -> set[str]:
        """What is odd but allowed. It raises at what would not load, or would load wrongly."""
        if record.span:
            return set(self._line(record, record.span))
        try:
            return set(self._cut(record.entry))
        except (LookupError, TypeError, AttributeError) as error:
            raise InputError(f"this is not a Lhotse cut: {error!r}", _MEND) from error

    def _line(self, record: Record, span: AudioSpan) -> Iterator[str]:
        if not record.members:
            header = self.header(path := beside(self._manifest, record.entry["audio_filepath"]))
            if not has_stated_rate(record):
                header = header or audio_header(path)  # which says why it cannot be read
            elif header:
                if header.sampling_rate != span.sampling_rate:
                    yield "a sampling_rate that is not the audio's own, which is used instead"
                span = span_in_file(span, header)
            if header:
                _require_format(path, header, span.sampling_rate, span.channels)
                _require_length(path, header, span.recording_duration, span.start, span.duration)
            else:
                yield _UNCHECKED
        if self._channel:
            self._channel.require_among(span.channels, record.entry)

    def _cut(self, entry: Entry) -> Iterator[str]:
        most = 1
        for cut in data_cuts(entry):
            if not (recording := cut.get("recording")):  # padding
                continue
            wanted = cut["channel"] if isinstance(cut["channel"], list) else [cut["channel"]]
            most, sources = max(most, len(wanted)), recording["sources"]
            had = recording.get("channel_ids") or [n for each in sources for n in each["channels"]]
            if not wanted or any(channel not in had for channel in wanted):
                raise InputError(f"its channel is {wanted}, but its recording has {had}", _MEND)
            for source in sources:
                if source["type"] == "file" and any(n in wanted for n in source["channels"]):
                    yield from self._source(cut, recording, source)
        if self._channel:
            if most > 1 and "tracks" in entry:
                raise InputError(
                    "Lhotse cannot select a channel of a mixed cut",
                    "Remove channel_selector, or mix cuts of one channel.",
                )
            self._channel.require_among(most, entry.get("custom") or {})

    def _source(self, cut: Entry, recording: Entry, source: Entry) -> Iterator[str]:
        if not (header := self.header(path := beside(self._manifest, source["source"]))):
            yield _UNCHECKED
            return
        # A recording gives its rate and length after its transforms, and Opus has no one rate.
        as_it_is = not recording.get("transforms")
        fixed = as_it_is and os.path.splitext(path)[1].lower() != ".opus"
        rate = recording["sampling_rate"] if fixed else header.sampling_rate
        _require_format(path, header, rate, len(source["channels"]))
        if as_it_is:
            _require_length(path, header, recording["duration"], cut["start"], cut["duration"])


def _require_format(path: str, header: AudioHeader, rate: int, channels: int) -> None:
    if (header.sampling_rate, header.channels) != (rate, channels):
        raise InputError(
            f"its recording is {channels}-channel at {rate} Hz, "
            f"but {path} is {header.channels}-channel at {header.sampling_rate} Hz",
            _MEND,
        )


def _require_length(
    path: str, header: AudioHeader, recording: float, start: float, duration: float
) -> None:
    require_within(start, duration, header.duration)
    if abs(duration - recording) <= _WHOLE and header.duration > start + duration + TOLERANCE:
        raise InputError(
            f"its recording lasts {recording:,.2f} s, but {path} lasts {header.duration:,.2f} s",
            "Give the recording its file's duration and num_samples.",
        )

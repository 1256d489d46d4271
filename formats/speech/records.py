"""One cut in the record index: its manifest entry, and what the build found out about it."""

from typing import Any

import msgspec
from msgspec import Struct


class AudioSpan(Struct, array_like=True, gc=False):
    """The recording and the cut that Lhotse would make of a line of NeMo's."""

    sampling_rate: int
    samples: int
    channels: int
    recording_duration: float
    start: float
    duration: float


class AudioMember(Struct, array_like=True, gc=False):
    """Bytes in one of the shard's tars."""

    companion: str
    name: str
    offset: int
    size: int


class Record(Struct, array_like=True, gc=False):
    line: int
    entry: dict[str, Any]
    span: AudioSpan | None
    members: list[AudioMember]


encode_record = msgspec.msgpack.Encoder().encode
decode_record = msgspec.msgpack.Decoder(Record).decode

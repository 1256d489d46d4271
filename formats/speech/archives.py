"""Where each file lies in a tar, and what an audio file's header says."""

import io
import os
import struct
import tarfile
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from dprep.formats import storage
from dprep.formats.base.compression import detect_compression
from dprep.formats.base.units import MIB
from dprep.formats.errors import InputError, excerpt, extra_needed

with extra_needed("speech-build"):
    import soundfile

MAX_TAR_HEADER = MIB
_MALFORMED = ValueError, IndexError, OverflowError, RecursionError
"""What tarfile lets through from a damaged header."""
_HEAD = 256
_WAV = struct.Struct("<4s4x8sIHHI4xHH")


class TarMember(NamedTuple):
    name: str
    offset: int
    size: int


class AudioHeader(NamedTuple):
    sampling_rate: int
    samples: int
    channels: int

    @property
    def duration(self) -> float:
        return self.samples / self.sampling_rate


def tar_members(path: str) -> Iterator[TarMember]:
    """The regular files, in order. Only their headers are read."""
    if compression := detect_compression(storage.read(path, 0, 16)):
        raise InputError(
            f"{path} is compressed with {compression}, so it cannot be read at random",
            "Decompress it to a plain .tar.",
        )
    size = storage.file_size(path) or 0
    try:
        with storage.open_read(path) as file:
            headers: Any = _BoundedTar(file, TarMember(path, 0, size))
            with tarfile.open(fileobj=headers, mode="r:") as tar:
                for info in tar:
                    regular = info.isreg() and not info.issparse()
                    start, end = info.offset_data, info.offset_data + info.size * regular
                    # A negative size would lead back to the same header for ever.
                    if not start <= end <= min(size, tar.offset):
                        raise tarfile.ReadError(f"{excerpt(info.name)} does not fit in it")
                    if regular:
                        yield TarMember(info.name, start, info.size)
    except (tarfile.TarError, OSError, *_MALFORMED) as error:
        raise InputError(f"{path} is not a whole tar: {error}", "Copy it again.") from error


def audio_header(path: str, member: TarMember | None = None) -> AudioHeader:
    with storage.open_read(path) as file:
        start, size = member[1:] if member else (0, os.fstat(file.fileno()).st_size)
        # libsndfile would begin wherever a plain read had left the file.
        if header := _usual_header(os.pread(file.fileno(), min(size, _HEAD), start), size):
            return header
        audio: Any = _MemberFile(file, member) if member else file.fileno()
        try:
            with soundfile.SoundFile(audio, closefd=False) as sound:
                return AudioHeader(sound.samplerate, sound.frames, sound.channels)
        except soundfile.LibsndfileError as error:
            name = f"{member.name} in {path}" if member else path
            cure = "Replace it, or remove the line."
            if not member:
                cure += " If Lhotse reads it by other means, give the line a sampling_rate."
            raise InputError(f"cannot read the audio {name}: {error.error_string}", cure) from error


def _usual_header(head: bytes, size: int) -> AudioHeader | None:
    """Of FLAC or a whole PCM WAV. libsndfile takes longer than all a line's other checks."""
    if len(head) < 44:
        return None
    if head.startswith(b"fLaC\0\0\0\x22"):
        info = int.from_bytes(head[18:26])
        rate, channels, bits = info >> 44, (info >> 41 & 7) + 1, (info >> 36 & 31) + 1
        samples = info % 2**36
    else:
        *form, channels, rate, frame, bits = _WAV.unpack_from(head)
        start = head.find(b"data", 36) + 8
        stated = int.from_bytes(head[start - 4 : start], "little")
        is_pcm = form == [b"RIFF", b"WAVEfmt ", 16, 1] and 0 < 8 * frame == channels * bits
        samples = stated // frame if is_pcm and start + stated == size else 0
    usual = samples and bits in (16, 24) and 0 < rate < 2**20 and channels <= 8
    return AudioHeader(rate, samples, channels) if usual else None


class _MemberFile:
    """A tar's member as a file of its own."""

    def __init__(self, file: BinaryIO, member: TarMember) -> None:
        self._file, self._member, self._position = file, member, 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._member.size)[whence])
        return self._position

    def read(self, size: int) -> bytes:
        self._file.seek(self._member.offset + self._position)
        data = self._file.read(max(0, min(size, self._member.size - self._position)))
        self._position += len(data)
        return data


class _BoundedTar(_MemberFile):
    """A tar, for a reader that believes whatever length an extended header claims."""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_TAR_HEADER:
            raise tarfile.ReadError(f"a header claims {size:,} bytes")
        return super().read(size)

"""Naming a file that dprep does not read, from its first bytes. Nothing is ever loaded."""

import pickletools
import re
import warnings

from dprep.formats import storage
from dprep.formats.base.compression import detect_compression
from dprep.formats.base.units import KIB

PICKLE = "a pickle, which dprep never loads"

_INDEX = "an index of tokens"
_HEADERLESS = "not NumPy's, and may be nanotron's bare ids from before 2024"
_HEAD_BYTES = 4 * KIB
_MIN_OPCODES = 8
_PICKLE_MARK = re.compile(rb"\x80[\x02-\x05]")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_KINDS = {
    f"a PyTorch checkpoint: {PICKLE}": rb"PK\x03\x04.{,200}data\.pkl",
    "a NumPy archive": rb"PK\x03\x04.{,200}\.npy",
    "a zip archive or a spreadsheet": rb"PK\x03\x04",
    f"a NumPy array of objects: {PICKLE}": rb"\x93NUMPY.{,200}'\|O",
    "a NumPy array": rb"\x93NUMPY",
    "a safetensors file": rb'...\0{5}\{"',
    _INDEX: rb"MMIDIDX\0\0|TNTIDX\0\0",
    "fairseq's Huffman index": rb"HUFFIDX\0",
    "dprep's record of a shard's source lines": rb"DPREPORG",
    "a tar archive": rb".{257}ustar(\0|  \0)",
    "an HDF5 file": rb"\x89HDF\r\n",
    "an SQLite database": rb"SQLite format 3\0",
    "a GGUF model": rb"GGUF.\0\0\0",
    "a program": rb"\x7fELF",
    "a PDF": rb"%PDF-",
    "an image": rb"\x89PNG\r\n|\xff\xd8\xff.{3}(JFIF|Exif)|GIF8[79]a.{,8}\0",
    "audio": rb"RIFF....WAVE|fLaC[\0\x80]\0|OggS\0|ID3[\x02-\x04]\0",
    "a Git LFS pointer, not the data": rb"version https://git-lfs",
}


def name_of(path: str) -> str | None:
    """What the file is, if it has a signature."""
    if not (head := storage.read(path, 0, _HEAD_BYTES)):
        return "empty"
    if kind := _kind_by_magic(head):
        return f"{kind}, whose name must end in .idx" if kind == _INDEX else kind
    if _is_pickle(head):
        return PICKLE
    return _HEADERLESS if path.endswith("_input_ids.npy") else None


def binary_kind(head: bytes, text: str) -> str | None:
    """What a file is, if it is not text."""
    if kind := _kind_by_magic(head):
        return kind
    if _PICKLE_MARK.match(head):
        return PICKLE
    if detect_compression(head):
        return "compressed twice"
    if len(_CONTROL.findall(text[:4096])) > max(4, len(text[:4096]) // 20):
        return "binary data"
    return None


def _kind_by_magic(head: bytes) -> str | None:
    return next((kind for kind, magic in _KINDS.items() if re.match(magic, head, re.DOTALL)), None)


def _is_pickle(head: bytes) -> bool:
    """Its opcodes are only listed. Tokens may start like a pickle, but do not go on like one."""
    framed = re.match(rb"\x80[\x04\x05]\x95.{4}\0{4}", head, re.DOTALL)
    marked = _PICKLE_MARK.match(head)
    if framed or not (marked or head[:1] in b"(c}]"):
        return bool(framed)
    opcodes = end = 0
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _, _, position in pickletools.genops(head):
                opcodes, end = opcodes + 1, (position or 0) + 1
    except ValueError as error:
        ran_out = len(head) == _HEAD_BYTES and re.search(
            "exhausted|remain|enough|no newline", str(error)
        )
        return bool(ran_out) and opcodes >= (2 if marked else _MIN_OPCODES)
    return opcodes > 2 and (bool(marked) or end == len(head))

"""The tokenizer that transformers makes of a folder.

transformers rebuilds some tokenizers from their class, with other ids than their tokenizer.json
gives: release 5 drops SmolLM2's digit splitting. Only the installed release knows what it does.
"""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator

import msgspec

from dprep.formats import storage
from dprep.formats.base import saved
from dprep.formats.base.units import MIB
from dprep.formats.errors import TokenizerError
from dprep.preprocess.tokenizer import load
from dprep.preprocess.tokenizer.model import TokenizerModel

_PACKAGES = "transformers", "tokenizers", "sentencepiece", "tiktoken", "mistral_common"
_LARGEST_READ = 64 * MIB

# In a process of its own and without torch, which would add seconds and 300 MB.
_PROGRAM = """
import gc, json, os, sys
gc.disable()
sys.modules["torch"] = None
from transformers import AutoTokenizer
loaded = AutoTokenizer.from_pretrained(sys.argv[1], local_files_only=True, trust_remote_code=False)
eod = loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id
print(json.dumps([loaded.backend_tokenizer.to_str(), eod, not loaded.split_special_tokens]))
sys.stdout.flush()
os._exit(0)
"""


def has_transformers() -> bool:
    return importlib.util.find_spec("transformers") is not None


def rebuild(name: str, folder: str) -> tuple[TokenizerModel, bool]:
    """The tokenizer, and whether it parses special-token text. An error holds only the reason."""
    # Importing transformers takes seconds, so what it made is saved.
    made = saved.load_or_make(
        f"{saved.digest(*_all_that_decides(folder))}.rebuilt", lambda: _run(folder)
    )
    content, eod, parse_special = msgspec.json.decode(made)
    return load.amended(load.from_json(name, content), eos_id=eod), parse_special


def _run(folder: str) -> bytes:
    result = subprocess.run(
        [sys.executable, "-P", "-c", _PROGRAM, folder],
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if result.returncode:
        raise TokenizerError(result.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return result.stdout.splitlines()[-1]


def _all_that_decides(folder: str) -> Iterator[str]:
    """The packages as they were installed, and the folder's files, short of a model's weights."""
    yield from (_PROGRAM, folder)
    for package in _PACKAGES:
        origin = spec.origin if (spec := importlib.util.find_spec(package)) else None
        yield f"{origin} {storage.stat(origin)} {storage.checksum_file(origin)}" if origin else ""
    for path, found in storage.stats(
        os.path.join(folder, name) for name in sorted(storage.list_folder(folder))
    ).items():
        is_small = not storage.is_folder(path) and found.size <= _LARGEST_READ
        yield f"{path} {storage.checksum_file(path) if is_small else found}"

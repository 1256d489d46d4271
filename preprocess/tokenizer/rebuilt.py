"""The tokenizer that transformers makes of a folder.

transformers rebuilds some tokenizers from their class, with other ids than their tokenizer.json
gives: release 5 drops SmolLM2's digit splitting. Only the installed release knows what it does.
"""

import importlib.util
import json
import subprocess
import sys

from dprep.formats.errors import TokenizerError
from dprep.preprocess.tokenizer import load
from dprep.preprocess.tokenizer.model import TokenizerModel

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
    result = subprocess.run(
        [sys.executable, "-P", "-c", _PROGRAM, folder],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise TokenizerError(result.stderr.strip().rpartition("\n")[2])
    saved, eod, parse_special = json.loads(result.stdout.splitlines()[-1])
    return load.amended(load.from_json(name, saved), eos_id=eod), parse_special

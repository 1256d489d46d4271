"""Holds every message that the suite provokes to the flags of the command that gave it."""

import gc
import re
import traceback
from pathlib import Path

import pytest

from dprep.formats.errors import DprepError
from tests.cli.commands import COMMANDS

_FUNCTIONS = {
    "tokenize": "tokenize",
    "convert": "convert",
    "convert_criteo": "criteo convert",
    "build_blend": "blend build",
    "plan_blend": "blend plan",
    "diff_blends": "blend diff",
    "build_speech": "speech build",
    "list_cache": "cache ls",
    "remove_cached": "cache rm",
    "merge_datasets": "megatron merge-datasets",
    "preprocess_data": "megatron preprocess-data",
    "prepare_cache": "megatron prepare-cache",
    **dict.fromkeys(["inspect", "inspect_document", "inspect_steps", "find_steps"], "inspect"),
}
_FLAG = re.compile(r"(?<![\w/'-])--[a-z][\w-]*")
_OTHER_COMMAND = re.compile(f"dprep ({'|'.join(COMMANDS)})[^`\n]*")
# Flags that a message gives as another program's.
_THEIRS = re.compile(
    r"`(sbatch|ray start) [^`]*`|the trainer gets as \S+|Megatron('s| 0\.\d+ has no| ignores) .*"
    r"|.*(train with|Megatron caches).*"
)


def unknown_flags(command, text, given=()):
    """Those that `command` does not take. A message may repeat any word that the user typed."""
    unknown = {
        flag
        for other in _OTHER_COMMAND.finditer(text)
        for flag in _FLAG.findall(other[0])
        if flag not in COMMANDS[other[1]]
    }
    own = set(_FLAG.findall(_THEIRS.sub("", _OTHER_COMMAND.sub("", text))))
    own -= {*COMMANDS[command], *_FLAG.findall(" ".join(given))}
    return unknown | {flag for flag in own if not _takes_unlisted(command, flag)}


def _takes_unlisted(command, flag):
    """Megatron's training flags, of which `--help` lists none."""
    if command != "megatron prepare-cache":
        return False
    from dprep.preprocess.megatron.training_flags import training_parser

    return flag in training_parser()._option_string_actions


def check_output(arguments, stderr):
    command = next((c for c in COMMANDS if c.split() == arguments[: len(c.split())]), None)
    if command and not stderr.lower().startswith("usage:"):
        assert not unknown_flags(command, stderr, arguments), stderr


def _command_of(error):
    """The command whose function a test called, if the error came out of it."""
    frames = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames or "tests" not in Path(frames[0].co_filename).parts:
        return None
    ours = (code for code in frames if "preprocess" in Path(code.co_filename).parts)
    return next((_FUNCTIONS[c.co_name] for c in ours if c.co_name in _FUNCTIONS), None)


@pytest.fixture(scope="session")
def wrong_cures():
    """An error is checked as it is freed, since keeping it would keep its frames' memory too."""
    found = []

    def check(error):
        if (command := _command_of(error)) and unknown_flags(command, error.cure):
            found.append(f"{command}: {error}")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DprepError, "__del__", check, raising=False)
        yield found
        gc.collect()
    assert not found


@pytest.fixture(autouse=True)
def cures_name_own_flags(wrong_cures):
    yield
    found, wrong_cures[:] = wrong_cures[:], []
    assert not found

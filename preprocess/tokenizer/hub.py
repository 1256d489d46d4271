"""A Hugging Face hub name to a folder in the hub's local cache."""

import errno
import logging
import os
import re
from contextlib import suppress
from pathlib import Path

from dprep.formats import storage
from dprep.formats.errors import TokenizerError

CONFIG_FILES = "tokenizer_config.json", "special_tokens_map.json", "config.json"
MAKERS_FILES = (
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("tekken.json", "tiktoken.model", "qwen.tiktoken"),
)

_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\w[\w./-]*))?", re.ASCII)
_PAIR = ["vocab.json", "merges.txt"]
_NOTES_OF_MISSING = ".no_exist", ".no_exist.dprep"
_FILE_SUFFIXES = ".json", ".txt", ".model", ".tiktoken"
_UNWRITABLE = errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR, errno.EEXIST


def is_hub_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and not name.endswith(_FILE_SUFFIXES)


def hub_folder(name: str) -> str:
    """A cached copy is used as it is: a job then resumes offline, and with the same ids."""
    repository, _, revision = name.partition("@")
    return _cached(repository, revision or "main") or _download(repository, revision or "main")


def file_beside(name: str, folder: str, file: str) -> str | None:
    """A further file of the tokenizer in `folder`, fetched if that is a hub's cached copy."""
    if storage.stat(path := os.path.join(folder, file)):
        return path
    snapshots, commit = os.path.split(folder)
    # The client notes a missing file only if the reply names the commit, and a mirror's may not.
    theirs, ours = (Path(snapshots, "..", notes, commit, file) for notes in _NOTES_OF_MISSING)
    if not is_hub_name(name) or storage.stat(str(theirs)) or storage.stat(str(ours)):
        return None
    return _fetch(name.partition("@")[0], commit, file, note_if_missing=ours)


def _cached(repository: str, revision: str) -> str | None:
    # Reads the cache's documented layout, as importing the hub's client takes 0.2 s.
    from huggingface_hub.constants import HF_HUB_CACHE

    root = os.path.join(HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
    if storage.file_size(reference := os.path.join(root, "refs", revision)):
        revision = storage.read(reference).decode().strip()
    folder = os.path.join(root, "snapshots", revision)
    present = set(storage.list_folder(folder))
    absent = set(storage.list_folder(os.path.join(root, ".no_exist", revision)))
    has_configs = present | absent >= {"tokenizer_config.json", "config.json"}
    return folder if has_configs and "tokenizer.json" in present else None


def _download(repository: str, revision: str) -> str:
    # The configs come first, so that an interrupted download never looks complete.
    for name in (*CONFIG_FILES, "chat_template.jinja"):
        _fetch(repository, revision, name)
    forms = [["tokenizer.json"], *([name] for name in MAKERS_FILES), _PAIR]
    for names in forms:
        paths = [_fetch(repository, revision, name) for name in names]
        if all(paths):
            return os.path.dirname(paths[0] or "")
    raise TokenizerError(
        f"the tokenizer {repository} is not a local path, and the Hugging Face hub "
        "has none that you may read under that name",
        "Check the name. For a gated or private model, set HF_TOKEN; when offline, give a path.",
    )


def _fetch(
    repository: str, revision: str, name: str, note_if_missing: Path | None = None
) -> str | None:
    """The file's cached path, or None if the hub has no such file. A failed request raises."""
    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.constants import HF_HUB_OFFLINE

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return str(hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # the client lets its HTTP library's own errors through
        if _is_disk_error(error):
            raise _unusable_cache(repository, error) from error
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        refused = (status := getattr(response, "status_code", None)) in (401, 403, 404)
        if status == 404 and note_if_missing:
            with suppress(OSError):
                note_if_missing.parent.mkdir(parents=True, exist_ok=True)
                note_if_missing.touch()
        if refused or (HF_HUB_OFFLINE and isinstance(error, errors.EntryNotFoundError)):
            return None
        raise TokenizerError(
            f"the tokenizer {repository} is not a local path, and {name} could not be "
            f"downloaded from the Hugging Face hub: {error.__cause__ or error}",
            "Check the name and the network, or give the path of a local copy.",
        ) from error


def _is_disk_error(error: Exception) -> bool:
    """The client's Rust code, which fetches large files, gives the errno only as text."""
    in_rust = re.search(r"os error (\d+)", str(error))
    return (int(in_rust[1]) if in_rust else getattr(error, "errno", None)) in _UNWRITABLE


def _unusable_cache(repository: str, error: Exception) -> TokenizerError:
    from huggingface_hub.constants import HF_HUB_CACHE

    overriding = filter(os.environ.get, ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"))
    return TokenizerError(
        f"the tokenizer {repository} cannot be downloaded into {HF_HUB_CACHE}: {error}",
        f"Set {next(overriding, 'HF_HOME')} to a folder that has room and that you may write to, "
        "or give the path of a local copy.",
    )

"""Tell a config, a shard or a corpus from other files that have the same kind of name."""

import os
import re

from dprep.formats import storage
from dprep.formats.base.text import detect_encoding
from dprep.formats.blend import built
from dprep.formats.config import values, yaml_file
from dprep.formats.corpus.records import ReadOptions
from dprep.formats.corpus.sniff import claimed_format, sniff
from dprep.formats.corpus.source import CorpusFile
from dprep.formats.errors import ConfigError
from dprep.formats.manifest import Output
from dprep.formats.speech.catalog import JOB, SECTIONS
from dprep.formats.storage import signatures
from dprep.formats.storage.inputs import FoundFile, identify
from dprep.formats.tokens import registry

FOREIGN_YAML = "YAML that is not recognised as a blend or speech config"

_BLEND_KEYS = {"sources", "sequence_length"}
_SPEECH_KEYS = {*SECTIONS, "data", "model"}
_TOP_KEY = re.compile(r"""^\ufeff?["']?(\w+)["']? *:""", re.MULTILINE)
_TEXT_SUFFIX = re.compile(r"(\.(txt|text|[0-9]+))?", re.IGNORECASE)


def is_yaml(place: str) -> bool:
    return place.lower().endswith((".yaml", ".yml"))


def is_speech(place: str) -> bool:
    """Whether a path is a speech config, or a plan's folder, finished or not."""
    if storage.is_folder(place):
        return Output(place).job() == JOB
    keys, text = _skim_yaml(place)
    return bool(keys & _SPEECH_KEYS) and any(section in text for section in SECTIONS)


def is_blend(place: str) -> bool:
    """Whether a path is a blend's config or folder."""
    return built.is_blend(place) and (
        storage.is_folder(place) or bool(_skim_yaml(place)[0] & _BLEND_KEYS)
    )


def _skim_yaml(place: str) -> tuple[set[str], str]:
    """A YAML file's top keys and its text, in lower case. A config with a mistake is still one."""
    if not (is_yaml(place) and storage.file_size(place)):
        return set(), ""
    head = storage.read(place, 0, yaml_file.MAX_SIZE)
    text = head.decode(detect_encoding(head), "replace").lower()
    try:
        return {key.lower() for key in values.read_config(place).mapping().entries}, text
    except ConfigError:
        return set(_TOP_KEY.findall(text)), text


def is_shard(prefix: str) -> bool:
    """A single file of a shard counts as a damaged shard, unless it is plainly something else."""
    format = registry.format_of(prefix)
    files = [f for f in format.outputs(prefix, masked=False) if storage.file_size(f) is not None]
    if len(files) != 1:
        return True
    is_index = files[0] == prefix + format.suffixes[1]
    return not _is_something_else(files[0], ["index", "NumPy array"] if is_index else [])


def _is_something_else(path: str, own_kinds: list[str]) -> bool:
    """`own_kinds` are words in the signatures that this file of a shard may have."""
    if (what := signatures.name_of(path)) is not None:
        return not any(kind in what for kind in ("empty", *own_kinds))
    source = sniff(identify(path), ReadOptions())  # token ids may pass for text or a table
    return _is_structured(source) and source.encoding == "utf-8" and not source.problem


def describe_non_corpus(place: str) -> str | None:
    """What to call a folder's text file that is not meant as a corpus, or else None."""
    if not storage.file_size(place) or signatures.name_of(place):
        return None
    if is_yaml(place):  # what a config built is found in its cache folder
        return "a config" if is_speech(place) or is_blend(place) else FOREIGN_YAML
    if FoundFile(place, in_folder=True, stat=None).is_documentation:
        return "notes on the data"
    suffix = os.path.splitext(place)[1]
    if claimed_format(place) or _TEXT_SUFFIX.fullmatch(suffix):
        return None
    source = sniff(identify(place), ReadOptions())
    return None if source.problem or _is_structured(source) else f"text, named as {suffix}"


def _is_structured(source: CorpusFile) -> bool:
    return source.format in ("jsonl", "json", "parquet", "arrow") or bool(source.compression)

"""Which tokenizer a config's model uses, for the settings that count tokens."""

import os
import re
from typing import NamedTuple

from dprep.formats import storage
from dprep.formats.config.cache import key_of
from dprep.formats.speech.counts import ANY_LANGUAGE, CANARY_SPECIAL
from dprep.formats.speech.paths import candidate_paths, local_path, locate
from dprep.formats.speech.sources import given
from dprep.formats.speech.values import Setting

_FILE = re.compile(r"(.*token|vocab|merges).*\.(json|txt)|.*\.model")
_CURE = "Name it with +dprep.tokenizer=PATH: a SentencePiece model, a folder or a hub name."


class Tokenizer(NamedTuple):
    name: str
    """A file, a folder or a hub name."""
    identity: str
    """What the key holds: a hub name, or else a checksum."""


def read_tokenizers(
    own: Setting | None, model: Setting | None, needed_by: Setting, prompted: bool
) -> dict[str, Tokenizer]:
    """By language, from `dprep.tokenizer` or else from the model's keys."""
    entries = model.entries() if model and model.is_mapping else {}
    names = given(entries, ["tokenizer_path", "pretrained_llm"]).values()
    if named := own or next(iter(names), None):
        name = local_path(named)
        if name.startswith(("/", ".", "~")) or any(map(storage.stat, candidate_paths(named, name))):
            return {ANY_LANGUAGE: _local(locate(named))}
        return {ANY_LANGUAGE: Tokenizer(name, name)}
    if not (node := given(entries, ["tokenizer"]).get("tokenizer")):
        raise needed_by.error("it counts tokens, and the config names no tokenizer", _CURE)
    if not (languages := given(node.entries(), ["langs"]).get("langs")):
        return {ANY_LANGUAGE: _sentencepiece(node)}
    return {
        language: _sentencepiece(each)
        for language, each in languages.entries().items()
        if prompted or language != CANARY_SPECIAL
    }


def _sentencepiece(node: Setting) -> Tokenizer:
    entries = node.entries()
    if "type" not in entries or entries["type"].text().lower() != "bpe":
        raise node.error("only a tokenizer of the type bpe can be read from here", _CURE)
    if path := given(entries, ["model_path"]).get("model_path"):
        return _local(locate(path))
    if not (folder := given(entries, ["dir"]).get("dir")):
        raise node.error("it has no dir", f"Give its folder: {node.override('dir', 'PATH')}")
    return _local(locate(folder, os.path.join(local_path(folder), "tokenizer.model")))


def _local(name: str) -> Tokenizer:
    paths = [name]
    if storage.is_folder(name):
        paths = [os.path.join(name, n) for n in storage.list_folder(name) if _FILE.fullmatch(n)]
    return Tokenizer(name, key_of({"files": sorted(map(storage.checksum_file, paths))}))

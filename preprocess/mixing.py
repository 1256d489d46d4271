"""What is checked of shards before they are merged or blended."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from dprep.formats import storage
from dprep.formats.errors import DprepError
from dprep.formats.manifest import Output
from dprep.formats.tokens.catalog import TokenizerInfo
from dprep.formats.tokens.collection import Collection
from dprep.formats.tokens.nanotron import loadable_name
from dprep.preprocess.report import name_files
from dprep.preprocess.tokenizer.model import TokenizerModel


@dataclass
class TokenizerUses:
    """Each `user` is the start of a sentence, such as `source web`."""

    by_vocabulary: dict[str, str] = field(default_factory=dict)
    by_name: dict[str, str] = field(default_factory=dict)
    _known_names: set[str] = field(default_factory=set)

    def add(self, user: str, tokenizer: TokenizerInfo | TokenizerModel) -> None:
        self.by_vocabulary.setdefault(tokenizer.vocabulary, f"{user} uses {tokenizer.name}")
        self._known_names.add(loadable_name(tokenizer.name))

    def add_name(self, user: str, name: str) -> None:
        """nanotron's files name their tokenizer, but say nothing of its content."""
        self.by_name.setdefault(name, f"{user} names {name}")

    def require_one(self, error: type[DprepError], how_to_state: str) -> None:
        uses, cure = list(self.by_vocabulary.values()), "Tokenize them all with one."
        if len(uses) < 2:
            uses += [use for name, use in self.by_name.items() if name not in self._known_names]
            cure = f"If they are one tokenizer, {how_to_state}."
        if len(uses) > 1:
            raise error(
                f"the inputs come from different tokenizers: {uses[0]}, and {uses[1]}", cure
            )


def stray_warnings(places: Iterable[str]) -> list[str]:
    """A dprep folder is read by its manifest, whatever has been copied into it since."""
    folders = (
        place for place in places if storage.stat(os.path.join(place, Output(place).manifest))
    )
    strays = [prefix for folder in folders for prefix in Collection.at(folder).strays]
    return [f"left out, as not in their folder's manifest: {name_files(strays)}"] if strays else []

"""Refusing to merge or blend shards that come from different tokenizers."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dprep.formats.errors import DprepError
from dprep.formats.tokens.catalog import TokenizerInfo, loadable_name
from dprep.preprocess.tokenizer.model import TokenizerModel


@dataclass
class TokenizerUses:
    """Each `user` is the start of a sentence, such as `source web`."""

    vocab_size: int | None = None
    by_name: dict[str, str] = field(default_factory=dict)
    _by_vocabulary: dict[str, str] = field(default_factory=dict)
    _known_names: set[str] = field(default_factory=set)
    _highest_ids: dict[int, str] = field(default_factory=dict)

    def add(self, user: str, tokenizer: TokenizerInfo | TokenizerModel) -> None:
        self._by_vocabulary.setdefault(tokenizer.vocabulary, f"{user} uses {tokenizer.name}")
        self._known_names.add(loadable_name(tokenizer.name))
        self.vocab_size = max(self.vocab_size or 0, tokenizer.vocab_size)

    def add_unknown(self, user: str, dtype: np.dtype[Any], name: str | None) -> None:
        """A shard without a record of its tokenizer. Some formats at least record its name."""
        self._highest_ids.setdefault(np.iinfo(dtype).max, f"{user} holds {dtype.name}")
        if name:
            self.by_name.setdefault(name, f"{user} names {name}")

    def require_one(self, error: type[DprepError], how_to_state: str) -> None:
        mixed, cure = "the inputs come from different tokenizers", "Tokenize them all with one."
        uses = list(self._by_vocabulary.values())
        if len(uses) > 1:
            raise error(f"{mixed}: {uses[0]}, and {uses[1]}", cure)
        for highest, use in self._highest_ids.items():
            if highest + 1 < (size := self.vocab_size or 0):
                raise error(f"{mixed}: {use}, too narrow for a vocabulary of {size:,}", cure)
        uses += [use for name, use in self.by_name.items() if name not in self._known_names]
        if len(uses) > 1:
            cure = f"If they are one tokenizer, {how_to_state}."
            raise error(f"{mixed}: {uses[0]}, and {uses[1]}", cure)

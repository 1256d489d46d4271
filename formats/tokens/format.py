"""What every token format provides. Only its own module knows its names and bytes.

A shard is named by its prefix, which is what its files' names start with: `shard` for Megatron's
`shard.bin`, `shard.ds` for nanotron's, and `shard_input_ids` for Fengshen's `shard_input_ids.bin`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Set

import numpy as np
from msgspec import Struct

from dprep.formats import storage
from dprep.formats.errors import UsageError
from dprep.formats.tokens.choices import FormatName
from dprep.formats.tokens.store import MASK_SUFFIX, FileMaker, TokenStore, TokenWriter


class ShardLayout(Struct, frozen=True):
    """How shards are to be written."""

    format: FormatName
    dtype: str
    masked: bool = False
    tokenizer: str | None = None
    """Its name, for a format that records it."""


class TokenFormat(ABC):
    name: FormatName
    open: Callable[[str], TokenStore]
    writer: Callable[[FileMaker, str, ShardLayout], TokenWriter]
    suffixes: tuple[str, str]
    """What follows the prefix in the names of the data and the index."""
    dtypes: tuple[str, ...]
    """The first that fits is the default."""
    extension = ""
    """What follows a shard's name in its prefix."""
    has_sentences = False
    """Whether a document may be several sequences."""
    has_tensors = False
    """Whether a shard may have other tensors than its tokens, with negative values too."""
    names_tokenizer = False
    """Whether its files name their tokenizer, which the trainer's config must repeat."""
    may_be_empty = False
    """Whether its trainer can open a shard that has no tokens."""
    read_by_megatron = False
    bos_warning = ""
    """Shown when dprep adds a BOS by default and the format's usual writer would not."""

    @abstractmethod
    def owns(self, prefix: str) -> bool:
        """Whether the shard is in this format. Formats are asked in the order of `FormatName`."""

    @abstractmethod
    def prefix_of(self, path: str) -> str | None:
        """The shard that a file belongs to, if its name is one of this format's."""

    def prefix(self, name: str, tensor: str) -> str:
        return name + self.extension

    def mask_file(self, prefix: str) -> str:
        return prefix + MASK_SUFFIX

    def files(self, prefix: str) -> list[str]:
        """A stored shard's data, index and any loss mask, in that order."""
        mask = self.mask_file(prefix)
        return [prefix + suffix for suffix in self.suffixes] + [mask] * bool(storage.stat(mask))

    def outputs(self, prefix: str, *, masked: bool) -> list[str]:
        """Every file that the writer creates."""
        return [prefix + suffix for suffix in self.suffixes] + [self.mask_file(prefix)] * masked

    def check_output(
        self, folder: str, tokenizer: str | None, own_files: Callable[[], Set[str]]
    ) -> Iterable[str]:
        """Before a job writes there: refuse what would mislead the trainer, or give warnings."""
        return ()

    def choose_dtype(self, highest: int, wanted: str | None = None) -> str:
        """The type for ids up to `highest`. The caller checks that `wanted` is wide enough."""
        allowed = self.dtypes
        if wanted is None:
            return next((name for name in allowed if highest <= np.iinfo(name).max), allowed[-1])
        if wanted not in allowed:
            problem = f"--dtype {wanted}: {self.name}'s files hold {' or '.join(allowed)}"
            raise UsageError(problem, "Leave out --dtype.")
        return wanted

"""A tokenizer as plain data, so that it travels with a task and workers need no hub."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from dprep.formats.errors import import_extra
from dprep.formats.tokens.catalog import TokenizerInfo, TokenizerKind

if TYPE_CHECKING:
    from tokenizers import Tokenizer

BYTES_EOS = 256
FILE_NAMES: dict[TokenizerKind, str] = {
    "huggingface": "dprep-tokenizer.json",
    "sentencepiece": "dprep-tokenizer.model",
}


class TokenizerModel(Struct, frozen=True, dict=True, kw_only=True):
    name: str
    kind: TokenizerKind
    content: bytes = b""
    """A tokenizer.json or a SentencePiece model."""
    checksum: str
    vocabulary: str
    vocab_size: int
    """One more than the highest id."""
    special_tokens: tuple[tuple[str, int], ...] = ()
    unk_id: int | None = None
    bos_id: int | None = None
    eos_id: int | None = None
    added_before: tuple[int, ...] = ()
    """What the tokenizer itself puts before a text, when asked to add special tokens."""
    added_after: tuple[int, ...] = ()
    parses_special: bool = True
    """Whether its maker's library turns a special token's text into that token."""
    folder: str | None = None
    """Where its configs and chat template are, on the machine that loaded it."""

    @classmethod
    def built_in(
        cls, name: str, kind: TokenizerKind, size: int, eos_id: int | None
    ) -> "TokenizerModel":
        label = f"{kind}-{size}"
        return cls(
            name=name, kind=kind, checksum=label, vocabulary=label, vocab_size=size, eos_id=eos_id
        )

    def info(self, bos_id: int | None, eos_id: int | None, file: str | None) -> TokenizerInfo:
        facts = self.name, self.kind, self.checksum, self.vocabulary, self.vocab_size
        return TokenizerInfo(*facts, bos_id, eos_id, file)

    def usual_info(self) -> TokenizerInfo:
        """For shards that do not record their BOS and EOS: those that `dprep tokenize` adds."""
        return self.info(
            next(iter(self.added_before), None), self.eos_id, FILE_NAMES.get(self.kind)
        )

    @cached_property
    def huggingface(self) -> "Tokenizer":
        from tokenizers import Tokenizer

        return Tokenizer.from_buffer(self.content)

    @cached_property
    def sentencepiece(self) -> Any:
        module = import_extra("sentencepiece", "sentencepiece")
        return module.SentencePieceProcessor(model_proto=self.content)

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """Finds the text of special tokens, the longest first."""
        tokens = sorted(dict(self.special_tokens), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")

    def token_id(self, token: str) -> int | None:
        match self.kind:
            case "huggingface":
                return self.huggingface.token_to_id(token)
            case "sentencepiece":
                found: int = self.sentencepiece.piece_to_id(token)
                return found if self.sentencepiece.id_to_piece(found) == token else None
            case "bytes":
                return data[0] if len(data := token.encode()) == 1 else None
            case "numbers":
                return None

    def decode(self, ids: Sequence[int]) -> str:
        """The text, with special tokens written out and unknown ids as `<id N>`."""
        if self.kind == "huggingface" and ids and min(ids) >= 0 and max(ids) < self.vocab_size:
            return self._decode_ordinary(list(ids))
        named = {token_id: token for token, token_id in self.special_tokens}
        if self.kind == "bytes":
            named[BYTES_EOS] = "<eos>"
        parts: list[str] = []
        run: list[int] = []
        for token_id in ids:
            known = 0 <= token_id < self.vocab_size
            if known and (self.kind == "huggingface" or token_id not in named):
                run.append(token_id)
            else:
                parts += self._decode_ordinary(run), named.get(token_id, f"<id {token_id}>")
                run = []
        return "".join([*parts, self._decode_ordinary(run)])

    def _decode_ordinary(self, ids: list[int]) -> str:
        match self.kind:
            case "huggingface":
                return self.huggingface.decode(ids, skip_special_tokens=False)
            case "sentencepiece":
                return str(self.sentencepiece.decode(ids)) if ids else ""
            case "bytes":
                return bytes(ids).decode("utf-8", "replace")
            case "numbers":
                return " ".join(map(str, ids))


@contextmanager
def failures_as(make_error: Callable[[BaseException], Exception]) -> Iterator[None]:
    """Around a call into Rust, whose panic is no `Exception` and has no class to import."""
    try:
        yield
    except MemoryError:
        raise
    except BaseException as error:
        if isinstance(error, Exception) or type(error).__name__ == "PanicException":
            raise make_error(error) from error
        raise

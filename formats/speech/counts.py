"""What the build asks of the process in which NeMo counts a prompt's tokens, and its reply."""

from msgspec import Struct

from dprep.formats.speech.catalog import ManifestIndex, SetSettings, SpeechSource

ANY_LANGUAGE = ""
CANARY_SPECIAL = "spl_tokens"
"""Where Canary keeps the tokens of its prompts, as if they were a language."""


class CountRequest(Struct, frozen=True, kw_only=True):
    folder: str
    part: ManifestIndex
    source: SpeechSource
    """With only the part's shard."""
    settings: SetSettings
    tokenizers: dict[str, str]
    """Names by language. Only an aggregate tokenizer has any but `ANY_LANGUAGE`."""


class CountReply(Struct, frozen=True):
    counts: list[tuple[int, int]] = []
    """A conversation's input and output, audio frames included. A plain cut has only output."""
    error: tuple[str, str] | None = None
    """Its message and cure."""

"""Conversations and prompts, made by NeMo's own code."""

import importlib
from typing import Any

from dprep.formats.errors import ConfigError, MissingExtraError
from dprep.formats.speech.catalog import Conversation


def import_nemo(module: str) -> Any:
    try:
        return importlib.import_module(f"nemo.collections.{module}")
    except ImportError as error:
        raise MissingExtraError(
            f"conversations and prompt formats need NeMo, which cannot be imported: {error}",
            "Run: pip install 'nemo_toolkit[speechlm2]'",
        ) from error


def as_conversation(cut: Any, conversation: Conversation) -> Any:
    return import_nemo("common.data.lhotse.cutset").cut_to_conversation(
        cut, conversation.audio_locator_tag, conversation.token_equivalent_duration
    )


class Prompts:
    """One prompt format, with one of NeMo's tokenizers."""

    def __init__(self, name: str, tokenizer: Any, conversations: bool) -> None:
        self._arguments = name, tokenizer, conversations
        if conversations:
            import_nemo("speechlm2")  # it registers formats of its own for them
        self._tokenize = import_nemo("common.data.lhotse.dataloader").tokenize_with_prompt
        try:
            formatter = import_nemo("common.prompts").PromptFormatter.resolve(name)
        except RuntimeError as error:
            raise ConfigError(f"prompt_format: {error}") from error
        self._formatter = formatter(tokenizer)

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker must make the same imports."""
        return Prompts, self._arguments

    def apply(self, example: Any) -> Any:
        return self._tokenize(example, self._arguments[1], self._formatter)

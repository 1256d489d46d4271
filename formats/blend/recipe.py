"""A config's `tokenize` sections. Only `blend build` acts on them, or opens the raw files."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from dprep.formats import storage
from dprep.formats.config.values import Section, Value


@dataclass(frozen=True)
class TokenizeConfig:
    """How one folder of tokens is made."""

    source: str
    is_valid: bool
    """Whether it is the source's evaluation data."""
    place: Value
    output: str
    settings: dict[str, Value]
    """By flag, with the config's defaults filled in."""


def tokenize_settings(top: Section, own: Value) -> dict[str, Value]:
    """A path stands for `input`, and a null takes a default away."""
    defaults = top.get("tokenize", lambda value: value.mapping().entries) or {}
    settings = defaults | (own.mapping().entries if own.is_mapping else {"input": own})
    return {key: value for key, value in settings.items() if not value.is_null}


def recipe_checksum(configs: Iterable[TokenizeConfig]) -> str | None:
    """Of the settings as they are typed. It is no part of the key, which the tokens decide."""
    typed = [[c.source, c.is_valid, {k: v.typed() for k, v in c.settings.items()}] for c in configs]
    return storage.checksum_of(json.dumps(typed, sort_keys=True).encode()) if typed else None

"""A config's `sources`."""

import os
import re
from dataclasses import dataclass
from fractions import Fraction

from dprep.formats import storage
from dprep.formats.blend.recipe import TokenizeConfig, tokenize_settings
from dprep.formats.blend.timeline import Length, read_length, read_weights
from dprep.formats.config.values import Section, Value

MAX_SOURCES = 32_766  # `dataset_index` is int16, as Megatron's is

Shares = tuple[Fraction, ...]
"""Of train, valid and test, out of 1."""

_BUDGETS = "epochs", "tokens"
_FOR_TRAINING = "weight", *_BUDGETS, "max_epochs", "holdout"
_KEYS = "path", *_FOR_TRAINING, "valid", "tokenize", "eod_id", "tokenizer"


@dataclass(frozen=True)
class SourceConfig:
    name: str
    section: Section
    paths: list[str]
    """Absolute, and perhaps globs. Empty if it is only for evaluation."""
    valid_paths: list[str]
    weight: Fraction | None
    """Its share, out of 1, of what the budgets leave."""
    budget: Length | None
    max_epochs: Fraction | None
    split: Shares
    hashed: bool
    eod_id: int | None
    tokenizer: str | None
    tokenize: list[TokenizeConfig]

    @property
    def typed_weight(self) -> Fraction | None:
        return self.section.get("weight", Value.number)


def read_sources(top: Section, split: Shares) -> list[SourceConfig]:
    named = (value := top["sources"]).mapping().entries
    if not 1 <= len(named) <= MAX_SOURCES:
        raise value.error(f"expected 1 to {MAX_SOURCES:,} sources, found {len(named):,}")
    sections = {
        name: entry.mapping(_KEYS) if entry.is_mapping else Section(entry, {"path": entry})
        for name, entry in sorted(named.items())
    }
    trained = {name: section for name, section in sections.items() if _is_trained_on(section)}
    if not trained:
        raise value.error("every source is only for evaluation", "Give one a `path`.")
    sizes = {name: section.one_of(("weight", *_BUDGETS)) for name, section in trained.items()}
    shares = {}
    if "weight" in sizes.values():
        unbudgeted = (name for name, key in sizes.items() if key not in _BUDGETS)
        shares = read_weights(value, {name: sections[name]["weight"] for name in unbudgeted})
    return [
        _source(top, name, section, shares.get(name), split) for name, section in sections.items()
    ]


def _is_trained_on(section: Section) -> bool:
    if "path" in section.entries or "valid" not in section.entries:
        return True
    for key in filter(section.entries.__contains__, _FOR_TRAINING):
        raise section[key].error(
            "a source without a `path` is only for evaluation", "Remove this, or give it a path."
        )
    return False


def _source(
    top: Section, name: str, section: Section, weight: Fraction | None, split: Shares
) -> SourceConfig:
    section.one_of(("holdout", "valid"))
    holdout = section.get("holdout", _holdout) or top.get("holdout", _holdout)
    train, valid, test = holdout or split
    if "valid" in section.entries:
        train, valid = train + valid, Fraction(0)
    budget, most = read_length(section, _BUDGETS), section.get("max_epochs", Value.number)
    if budget and budget.unit == "epochs" and most is not None and budget.amount > most:
        raise section["epochs"].error("it is more than max_epochs", "Remove one of the two.")
    training, evaluation = _data_sections(section)
    return SourceConfig(
        name,
        section,
        _paths(training["path"]) if training else [],
        _paths(evaluation["path"]) if evaluation else [],
        weight,
        budget,
        most,
        (train, valid, test),
        holdout is not None and train < 1,
        section.get("eod_id", lambda value: value.count(0)),
        section.get("tokenizer", Value.text),
        [
            _tokenize(top, name, data, is_valid=data is evaluation)
            for data in (training, evaluation)
            if data and "tokenize" in data.entries
        ],
    )


def _data_sections(section: Section) -> tuple[Section | None, Section | None]:
    """What it trains on and what it is evaluated on, each with its `path` and any `tokenize`."""
    if not (valid := section.entries.get("valid")):
        return section, None
    own = (
        valid.mapping(("path", "tokenize")) if valid.is_mapping else Section(valid, {"path": valid})
    )
    if "path" in section.entries:
        return section, own
    tokenize = section.entries.get("tokenize")
    if tokenize and own.entries.setdefault("tokenize", tokenize) is not tokenize:
        raise tokenize.error("`valid` has its own, and there is no `path`", "Remove this one.")
    return None, own


def _tokenize(top: Section, name: str, data: Section, *, is_valid: bool) -> TokenizeConfig:
    output, *others = _paths(data["path"])
    if others or re.search(r"[*?]", data["path"].items()[0].text()):
        raise data["path"].error("with `tokenize`, expected the one folder that the tokens go to")
    own = data["tokenize"]
    return TokenizeConfig(name, is_valid, own, output, tokenize_settings(top, own))


def _holdout(value: Value) -> Shares:
    shares = [item.number() for item in value.items()]
    if not 1 <= len(shares) <= 2 or sum(shares) >= 1:
        raise value.error(
            "expected valid's share of the documents, or a list of valid's and test's",
            "Write 0.5%, or [0.5%, 0.5%], and leave some for training.",
        )
    return (1 - sum(shares, Fraction(0)), *shares, Fraction(0))[:3]


def _paths(value: Value) -> list[str]:
    if not (items := value.items()):
        raise value.error("expected a path, or a list of them")
    return [resolve(value.file, item.text()) for item in items]


def resolve(config_path: str, name: str) -> str:
    if "://" not in name:
        name = os.path.join(os.path.dirname(config_path), os.path.expanduser(name))
    return storage.absolute(name)

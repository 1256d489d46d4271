"""A blend's YAML, and the canonical form whose MD5 names its folder."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Literal, get_args

import numpy as np

from dprep.formats import storage
from dprep.formats.blend import steering
from dprep.formats.blend.ranges import format_ranges
from dprep.formats.blend.steering import Steering, read_steering, refuse_mixed_percent
from dprep.formats.config.values import Section, Value, read_config
from dprep.formats.errors import excerpt

KEY_VERSION = 1
"""Raise it with any change that alters a blend's samples for the same config and data."""

MAX_SOURCES = 32_766  # `dataset_index` is int16, as Megatron's is

Split = Literal["train", "valid", "test"]
SPLITS: tuple[Split, ...] = "train", "valid", "test"
LongDocuments = Literal["split", "drop", "error"]

_LENGTHS = "steps", "samples", "tokens"
_KEYS = (
    *("sequence_length", "global_batch_size", *_LENGTHS, "seed", "split", "eval_samples"),
    *("cache_dir", "sources", "packing", "long_documents", "order", "megatron", *steering.KEYS),
)
_LONGEST_PACKED = 2**24
_SOURCE_KEYS = "path", "weight", "max_epochs", "eod_id", "tokenizer"
MEGATRON_PATHS = "tokenizer_model", "vocab_file", "merge_file"
MEGATRON_SWITCHES = (
    *("legacy_tokenizer", "trust_remote_code", "use_gigatoken"),
    *("tokenizer_hf_use_fast", "tokenizer_hf_include_special_tokens"),
    *("tokenizer_hf_no_use_fast", "tokenizer_hf_no_include_special_tokens"),
)
_MEGATRON_COUNTS = {"vocab_size": 1, "eval_interval": 1, "eval_iters": 0}
_MEGATRON_KEYS = "version", "tokenizer_type", *MEGATRON_PATHS, *_MEGATRON_COUNTS, *MEGATRON_SWITCHES


@dataclass(frozen=True)
class SourceConfig:
    name: str
    paths: list[str]
    """Absolute, and perhaps globs."""
    weight: Fraction | None
    """Its share, out of 1."""
    max_epochs: Fraction | None
    eod_id: int | None
    tokenizer: str | None
    typed_weight: Fraction | None = None
    """As the config gives it."""


@dataclass(frozen=True)
class BlendConfig:
    path: str
    sequence_length: int
    global_batch_size: int | None
    samples: int
    seed: int
    split: tuple[Fraction, ...]
    """The shares of train, valid and test, out of 1."""
    eval_samples: int | None
    cache_dir: str
    sources: list[SourceConfig]
    """In order of name."""
    megatron: dict[str, str] | None
    order: str | None = None
    long_documents: LongDocuments | None = None
    """Set only with best-fit packing."""
    steering: Steering = field(default_factory=Steering)

    def resolve(self, name: str) -> str:
        return _resolve(self.path, name)

    def locate(self, name: str) -> str:
        """A path beside the config if there is one, or else the name: it may be a hub's."""
        path = _resolve(self.path, name)
        return path if storage.stat(path) else name

    def canonical(self, fingerprints: Mapping[str, str]) -> dict[str, Any]:
        sources = {
            source.name: {
                "data": fingerprints[source.name],
                "weight": _exact_text(source.weight),
                "max_epochs": _exact_text(source.max_epochs),
                "eod_id": source.eod_id,
                "tokenizer": source.tokenizer,
            }
            for source in self.sources
        }
        return {
            "key_version": KEY_VERSION,
            "sequence_length": self.sequence_length,
            "global_batch_size": self.global_batch_size,
            "samples": self.samples,
            "seed": self.seed,
            "split": ",".join(map(str, self.integer_split())),
            "eval_samples": self.eval_samples,
            "sources": sources,
            "megatron": self.megatron,
        } | {key: value for key, value in self._optional().items() if value}

    def _optional(self) -> dict[str, Any]:
        """Keys that enter the MD5 only where they are used."""
        return {
            "order": self.order,
            "nanoset_weights": self.order and self.nanoset_weights(),
            "packing": self.long_documents and "best-fit",
            "long_documents": self.long_documents,
            "skip_steps": format_ranges(self.steering.skip_steps),
            "phases": {
                str(number): {
                    "until_step": -(-phase.end // (self.global_batch_size or 1)),
                    "weights": {name: _exact_text(share) for name, share in phase.weights.items()},
                }
                for number, phase in enumerate(self.steering.phases, 1)
            },
        }

    def nanoset_weights(self) -> list[float] | None:
        """Nanoset divides floats, so 6, 3, 1 and 0.6, 0.3, 0.1 can give it different orders."""
        typed = [float(s.typed_weight) for s in self.sources if s.typed_weight is not None]
        return normalized(typed) if typed else None

    def integer_split(self) -> list[int]:
        """The split in whole numbers, out of 100 or 1000 where it can be."""
        least = math.lcm(*(share.denominator for share in self.split))
        total = next((total for total in (100, 1000) if total % least == 0), least)
        return [int(share * total) for share in self.split]


def normalized(weights: Sequence[float]) -> list[float]:
    """With NumPy's sum, which rounds differently from Python's."""
    values = np.array(weights, np.float64)
    shares: list[float] = (values / values.sum()).tolist()
    return shares


def load_config(path: str | os.PathLike[str]) -> BlendConfig:
    path = storage.absolute(path)
    top = read_config(path).mapping(_KEYS)
    packed = _choice(top, "packing", ("concat", "best-fit")) == "best-fit"
    long_documents: LongDocuments = (
        _choice(top, "long_documents", get_args(LongDocuments)) or "split"
    )
    order = _choice(top, "order", ("nanoset",))
    _refuse_clashes(top, packed=packed)
    sequence_length = top["sequence_length"].count(2, _LONGEST_PACKED if packed else 2**31 - 2)
    batch = top.get("global_batch_size", Value.count)
    seed = top.get("seed", lambda value: value.count(0, 2**32 - 1))
    split = top.get("split", _split) or (Fraction(1), Fraction(0), Fraction(0))
    if "eval_samples" in top.entries and split[0] == 1:
        raise top["eval_samples"].error(
            "the valid and test splits are empty", "Give them a share, as in `split: 98,1,1`."
        )
    if "megatron" in top.entries:
        top["global_batch_size"].count()
    samples, sources = _samples(top, sequence_length), _sources(top["sources"], path)
    if "phases" in top.entries and sources[0].weight is not None:
        raise top["phases"].error("the sources have weights too", "Remove those.")
    return BlendConfig(
        path,
        sequence_length,
        batch,
        samples,
        1234 if seed is None else seed,
        split,
        top.get("eval_samples", Value.count),
        _resolve(path, top.get("cache_dir", Value.text) or "cache"),
        sources,
        top.get("megatron", _megatron),
        order,
        long_documents if packed else None,
        read_steering(top, dict.fromkeys(source.name for source in sources), samples),
    )


def _choice(top: Section, key: str, choices: Sequence[str]) -> Any:
    if (chosen := top.get(key, Value.text)) is not None and chosen not in choices:
        raise top[key].error(f"expected {' or '.join(choices)}, found {excerpt(chosen)}")
    return chosen


def _refuse_clashes(top: Section, *, packed: bool) -> None:
    used = [*top.entries, *(["best-fit"] if packed else [])]
    if "long_documents" in used and not packed:
        raise top["long_documents"].error("it needs `packing: best-fit`")
    if "megatron" in used and (packed or "order" in used):
        what = "best-fit packing" if packed else "Nanoset's order"
        raise top["megatron"].error(
            f"Megatron's arrays cannot express {what}", "Remove one of the two."
        )
    if "order" in used and (
        other := next((k for k in ("best-fit", *steering.KEYS) if k in used), None)
    ):
        raise top["order"].error(
            f"Nanoset's order is fixed, and has no place for `{other}`", "Remove one of the two."
        )


def _samples(top: Section, sequence_length: int) -> int:
    if len(given := [key for key in _LENGTHS if key in top.entries]) != 1:
        found = " and ".join(given) or "none"
        raise top.place.error(f"expected one of steps, samples and tokens, found {found}")
    if given == ["samples"]:
        return top["samples"].count()
    batch, count = top["global_batch_size"].count(), top[given[0]].count()
    return batch * (count if given == ["steps"] else -(-count // (batch * sequence_length)))


def _split(value: Value) -> tuple[Fraction, ...]:
    parts = value.split(r"\s*[,/]\s*|\s+")
    shares = [part.number() for part in parts]
    refuse_mixed_percent(value, parts)
    if not 1 <= len(shares) <= len(SPLITS) or not shares[0]:
        raise value.error("expected the shares of train, valid and test, with train's above 0")
    if len(shares) == 1 and shares[0] not in (1, 100, 1000):
        raise value.error(
            "train's share alone does not say where the rest goes", "Write all three, as in 98,1,1."
        )
    return tuple(share / sum(shares) for share in [*shares, Fraction(0), Fraction(0)][:3])


def _sources(value: Value, config_path: str) -> list[SourceConfig]:
    named = value.mapping().entries
    if not 1 <= len(named) <= MAX_SOURCES:
        raise value.error(f"expected 1 to {MAX_SOURCES:,} sources, found {len(named):,}")
    sections = {
        name: entry.mapping(_SOURCE_KEYS) if entry.is_mapping else Section(entry, {"path": entry})
        for name, entry in sorted(named.items())
    }
    weighted = any("weight" in section.entries for section in sections.values())
    weights = {name: section["weight"].number() for name, section in sections.items() if weighted}
    if weighted and not (total := sum(weights.values())):
        raise value.error("every weight is 0")
    refuse_mixed_percent(value, [sections[name]["weight"] for name in weights])
    return [
        SourceConfig(
            name,
            [_resolve(config_path, item.text()) for item in section["path"].items()],
            weights[name] / total if weighted else None,
            section.get("max_epochs", Value.number),
            section.get("eod_id", lambda value: value.count(0)),
            section.get("tokenizer", Value.text),
            weights.get(name),
        )
        for name, section in sections.items()
    ]


def _megatron(value: Value) -> dict[str, str]:
    section = value.mapping(_MEGATRON_KEYS)
    settings = {key: section[key].text() for key in ("version", "tokenizer_type")}
    for key, entry in section.entries.items():
        if key in _MEGATRON_COUNTS:
            settings[key] = str(entry.count(_MEGATRON_COUNTS[key]))
        elif key not in MEGATRON_SWITCHES:
            settings[key] = entry.text()
        elif entry.switch():
            settings[key] = "true"
    return settings


def _resolve(config_path: str, name: str) -> str:
    if "://" not in name:
        name = os.path.join(os.path.dirname(config_path), os.path.expanduser(name))
    return storage.absolute(name)


def _exact_text(number: Fraction | None) -> str | None:
    """As a decimal if that is exact, and otherwise as a fraction."""
    if number is None:
        return None
    return str(float(number)) if Fraction(str(float(number))) == number else str(number)

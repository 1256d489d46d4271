"""A blend's YAML, and the canonical form whose MD5 names its folder."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Literal, get_args

import numpy as np

from dprep.formats import storage
from dprep.formats.blend import conflicts, steering
from dprep.formats.blend.megatron_section import read_megatron
from dprep.formats.blend.ranges import format_ranges
from dprep.formats.blend.recipe import TokenizeConfig
from dprep.formats.blend.source_config import Shares, SourceConfig, read_sources, resolve
from dprep.formats.blend.steering import Steering, read_steering
from dprep.formats.blend.steps import Steps
from dprep.formats.blend.timeline import LENGTHS, Length, RunShape, Timeline, read_length
from dprep.formats.config.values import Section, Value, read_config
from dprep.formats.errors import excerpt

KEY_VERSION = 1
"""Raise it with any change that alters a blend's samples for the same config and data."""

Split = Literal["train", "valid", "test"]
SPLITS: tuple[Split, ...] = "train", "valid", "test"
LongDocuments = Literal["split", "drop", "error", "truncate"]

_KEYS = (
    *("sequence_length", "global_batch_size", *LENGTHS, "seed", "split", "eval_samples"),
    *("cache_dir", "sources", "packing", "long_documents", "order", "megatron", *steering.KEYS),
    *("holdout", "temperature", "tokenize"),
)
_LONGEST_PACKED = 2**24
_TEMPERATURES = Fraction(1, 100), 1000


@dataclass(frozen=True)
class BlendConfig:
    path: str
    top: Section
    sequence_length: int
    global_batch_size: int | None
    length: Length | None
    """None if the sources' budgets give it."""
    seed: int
    split: Shares
    eval_samples: int | None
    cache_dir: str
    sources: list[SourceConfig]
    """In order of name."""
    megatron: dict[str, str] | None
    order: str | None = None
    long_documents: LongDocuments | None = None
    """Set only with `packing`."""
    steering: Steering = field(default_factory=Steering)
    temperature: Fraction | None = None
    packing: Literal["best-fit", "none"] | None = None
    """None if documents are laid end to end."""
    timeline: Timeline | None = None
    """Set once it is known: it may depend on the data, and on the blend that is continued."""

    @property
    def samples(self) -> int:
        assert self.timeline
        return self.timeline.samples

    @property
    def tokenize(self) -> list[TokenizeConfig]:
        return [each for source in self.sources for each in source.tokenize]

    @property
    def steps(self) -> Steps:
        assert self.timeline
        return self.timeline.steps

    @property
    def has_own_batch_sizes(self) -> bool:
        """Whether a phase, or the continued blend, has another than `global_batch_size`."""
        return self.steps.sizes != [(1, self.global_batch_size or 1)]

    @property
    def length_is_stated(self) -> bool:
        return self.length is not None and self.length.unit != "epochs"

    def timed(self, past: Steps | None = None, length: Length | None = None) -> "BlendConfig":
        """With its timeline. `past` is the continued blend's steps, and `length` the data's."""
        batch, after = self.global_batch_size or 1, self.steering.after_step
        length = length or self.length
        assert length
        phases, past = self.steering.phases, past or Steps.of(batch)
        shape = RunShape(length, phases, batch, self.sequence_length, past, after)
        if self.steering.origin and (last := shape.last_step()) <= after:
            place = self.top["continue"].mapping()["after_step"]
            raise place.error(
                f"the run ends at step {last:,}, so nothing comes after it",
                "Its length and its budgets count from the start of the run: raise them.",
            )
        timeline = shape.timeline()
        if self.megatron and timeline.steps.ramps:
            raise self.top["megatron"].error(
                "its flags give one global_batch_size to the whole run, and this run has several",
                "Keep one, or load the blend with BlendDataset.",
            )
        return replace(self, timeline=timeline)

    def resolve(self, name: str) -> str:
        return resolve(self.path, name)

    def locate(self, name: str) -> str:
        """A path beside the config if there is one, or else the name: it may be a hub's."""
        path = resolve(self.path, name)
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
            | self._optional_of(source)
            for source in self.sources
        }
        return {
            "key_version": KEY_VERSION,
            "sequence_length": self.sequence_length,
            "global_batch_size": self.global_batch_size,
            "samples": self.samples if self.length_is_stated else None,
            "seed": self.seed,
            "split": ",".join(map(str, whole_shares(self.split))),
            "eval_samples": self.eval_samples,
            "sources": sources,
            "megatron": self.megatron,
        } | {key: value for key, value in self._optional().items() if value}

    def _optional(self) -> dict[str, Any]:
        """Keys that enter the MD5 only where they are used."""
        return {
            "order": self.order,
            "nanoset_weights": self.order and self.nanoset_weights(),
            "packing": self.packing,
            "long_documents": self.long_documents,
            "skip_steps": format_ranges(self.steering.skip_steps),
            "phases": dict(self._phases()),
            "batch_sizes": self._batch_sizes(),
            "epochs": not self.length_is_stated and self.length and str(self.length.amount),
            "temperature": self.temperature != 1 and _exact_text(self.temperature),
        }

    def _optional_of(self, source: SourceConfig) -> dict[str, str]:
        found = {source.budget.unit: str(source.budget.amount)} if source.budget else {}
        if source.paths and (source.hashed or source.split != self.split):
            found["holdout" if source.hashed else "split"] = ",".join(
                map(str, whole_shares(source.split))
            )
        return found

    def _phases(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for number, phase in enumerate(self.steering.phases):
            shares = phase.weights
            own: dict[str, Any] = {
                "weights": shares and {n: _exact_text(shares[n]) for n in shares}
            }
            if self.timeline and self.length_is_stated:
                own = {"until_step": self.timeline.ends[number]} | own
            else:
                own["until"] = phase.until and str(phase.until)
                own["global_batch_size"] = phase.global_batch_size or self.global_batch_size
            yield str(number + 1), own

    def _batch_sizes(self) -> str | None:
        if not (self.length_is_stated and self.has_own_batch_sizes):
            return None
        return ", ".join(f"{size} from step {step}" for step, size in self.steps.sizes)

    def nanoset_weights(self) -> list[float] | None:
        """Nanoset divides floats, so 6, 3, 1 and 0.6, 0.3, 0.1 can give it different orders."""
        typed = [float(s.typed_weight) for s in self.sources if s.typed_weight is not None]
        return normalized(typed) if typed else None


def whole_shares(split: Shares) -> tuple[int, int, int]:
    """Out of 100 or 1000 where they can be."""
    least = math.lcm(*(share.denominator for share in split))
    total = next((total for total in (100, 1000) if total % least == 0), least)
    train, valid, test = (int(share * total) for share in split)
    return train, valid, test


def normalized(weights: Sequence[float]) -> list[float]:
    """With NumPy's sum, which rounds differently from Python's."""
    values = np.array(weights, np.float64)
    shares: list[float] = (values / values.sum()).tolist()
    return shares


def load_config(path: str | os.PathLike[str]) -> BlendConfig:
    path = storage.absolute(path)
    top = read_config(path).mapping(_KEYS)
    packing = _choice(top, "packing", ("concat", "best-fit", "none"))
    packing = None if packing == "concat" else packing
    long_documents: LongDocuments = (
        _choice(top, "long_documents", get_args(LongDocuments)) or "split"
    )
    order = _choice(top, "order", ("nanoset",))
    conflicts.refuse_clashes(top, packing)
    sequence_length = top["sequence_length"].count(2, _LONGEST_PACKED if packing else 2**31 - 2)
    seed = top.get("seed", lambda value: value.count(0, 2**32 - 1))
    split = top.get("split", _split) or (Fraction(1), Fraction(0), Fraction(0))
    top.one_of(("split", "holdout"))
    sources, length = read_sources(top, split), read_length(top, LENGTHS)
    if "eval_samples" in top.entries and all(
        s.split[0] == 1 and not s.valid_paths for s in sources
    ):
        raise top["eval_samples"].error(
            "the valid and test splits are empty", "Give them a share, as in `holdout: 1%`."
        )
    trained = [source for source in sources if source.paths]
    steered = read_steering(top, dict.fromkeys(source.name for source in trained))
    conflicts.refuse_contradictions(top, trained, length, steered)
    conflicts.refuse_for_other_orders(top, sources)
    config = BlendConfig(
        path,
        top,
        sequence_length,
        _batch_size(top, length, steered),
        length,
        1234 if seed is None else seed,
        split,
        top.get("eval_samples", Value.count),
        resolve(path, top.get("cache_dir", Value.text) or "cache"),
        sources,
        top.get("megatron", read_megatron),
        order,
        long_documents if packing else None,
        steered,
        top.get("temperature", _temperature),
        packing,
    )
    return config.timed() if config.length_is_stated and not steered.origin else config


def _choice(top: Section, key: str, choices: Sequence[str]) -> Any:
    if (chosen := top.get(key, Value.text)) is not None and chosen not in choices:
        raise top[key].error(f"expected {' or '.join(choices)}, found {excerpt(chosen)}")
    return chosen


def _batch_size(top: Section, length: Length | None, steered: Steering) -> int | None:
    sizes = [phase.global_batch_size for phase in steered.phases]
    if "global_batch_size" not in top.entries and sizes and all(sizes):
        return sizes[-1]
    in_steps = length and length.unit in ("steps", "tokens")
    if in_steps or sizes or steered.origin or "megatron" in top.entries:
        return top["global_batch_size"].count()
    return top.get("global_batch_size", Value.count)


def _temperature(value: Value) -> Fraction:
    if not _TEMPERATURES[0] <= (temperature := value.number()) <= _TEMPERATURES[1]:
        raise value.error("expected a number from 0.01 to 1000")
    return temperature


def _split(value: Value) -> Shares:
    shares = value.shares(value.split(r"\s*[,/]\s*|\s+"))
    if not 1 <= len(shares) <= len(SPLITS) or not shares[0]:
        raise value.error("expected the shares of train, valid and test, with train's above 0")
    if len(shares) == 1 and shares[0] not in (1, 100, 1000):
        raise value.error(
            "train's share alone does not say where the rest goes", "Write all three, as in 98,1,1."
        )
    return tuple(share / sum(shares) for share in [*shares, Fraction(0), Fraction(0)][:3])


def _exact_text(number: Fraction | None) -> str | None:
    """As a decimal if that is exact, and otherwise as a fraction."""
    if number is None:
        return None
    return str(float(number)) if Fraction(str(float(number))) == number else str(number)

"""From `epochs` and `tokens` to the run's length and the sources' weights."""

import math
from collections import Counter
from dataclasses import replace
from fractions import Fraction

from dprep.formats.blend.source_config import SourceConfig
from dprep.formats.blend.timeline import Length
from dprep.formats.errors import ConfigError
from dprep.preprocess.blending.opened_sources import OpenedSources
from dprep.preprocess.blending.plan import require_samples
from dprep.preprocess.blending.schedule import training_stream
from dprep.preprocess.indexing.interleave import apportion


def with_budgets(opened: OpenedSources) -> OpenedSources:
    config, length = opened.config, opened.config.length
    stated = {number: source for number, source in enumerate(opened.stated) if source}
    if length and length.unit == "epochs":
        return _with_epochs(opened, stated, length)
    if not (budgets := {n: source.budget for n, source in stated.items() if source.budget}):
        return opened
    left = _left_to_give(opened, budgets)
    total = opened.past + left.total()
    if length:
        if total > config.samples:
            raise config.top[length.unit].error(
                f"the sources' budgets take {total:,} samples, and the run has {config.samples:,}",
                "Lengthen the run, or lower the budgets.",
            )
        fillers = opened.own_weights
    else:  # epochs are exact, so only budgets in tokens may fill the last step
        names = (stated[number].name for number in budgets if budgets[number].unit == "tokens")
        fillers = {name: Fraction(left[name]) for name in names if left[name]}
        opened = _timed(opened, total, whole_steps=bool(fillers))
    rest = apportion(opened.config.samples - total, list(fillers.values()))
    left.update(dict(zip(fillers, rest, strict=True)))
    return _weighted(opened, left)


def _with_epochs(
    opened: OpenedSources, stated: dict[int, SourceConfig], epochs: Length
) -> OpenedSources:
    """Each source gives exactly that many, unless the config has shares of its own."""
    config = opened.config
    phases = [phase.weights for phase in config.steering.phases] or [None]
    names = {name for weights in phases for name in weights or opened.own_weights}
    budgets = {number: epochs for number, source in stated.items() if source.name in names}
    if any(phases) or any(s.weight for s in stated.values()) or (config.temperature or 1) != 1:
        total = sum(_samples(opened, number, epochs) for number in budgets)
        return _timed(opened, total, whole_steps=True)
    left = _left_to_give(opened, budgets)
    return _weighted(_timed(opened, opened.past + left.total(), whole_steps=False), left)


def _left_to_give(opened: OpenedSources, budgets: dict[int, Length]) -> Counter[str]:
    """Budgets count the whole run, so what a continued blend has drawn is part of them."""
    given = opened.continued.drawn_by_source() if opened.continued else Counter()
    left = Counter[str]()
    for number, budget in budgets.items():
        name = opened.sources[number].name
        left[name] = (samples := _samples(opened, number, budget)) - given[name]
        if left[name] < 0:
            raise ConfigError(
                f"source {name} has a budget of {samples:,} samples, "
                f"and has given {given[name]:,} already",
                f"`{budget.unit}` counts from the start of the run: raise it.",
            )
    return left


def _timed(opened: OpenedSources, samples: int, *, whole_steps: bool) -> OpenedSources:
    config = opened.config
    if not samples:
        raise ConfigError(f"{config.path}: its `epochs` are too few to give a sample")
    tokens = Length("tokens", samples * config.sequence_length)
    past = opened.continued.steps if opened.continued else None
    config = config.timed(past, tokens if whole_steps else Length("samples", samples))
    return replace(opened, request=replace(opened.request, config=config))


def _weighted(opened: OpenedSources, samples: Counter[str]) -> OpenedSources:
    total = samples.total()
    weights = {name: Fraction(own, total) for name, own in samples.items() if own}
    return replace(opened, budget_weights=weights)


def _samples(opened: OpenedSources, number: int, budget: Length) -> int:
    config = opened.config
    if budget.unit == "tokens":
        return math.ceil(Fraction(budget.amount, config.sequence_length))
    require_samples(opened, number)
    if config.megatron:  # whose streams are shards
        return math.floor(budget.amount * opened.epochs(number, "train").samples)
    stream, whole = training_stream(opened, number), math.floor(budget.amount)
    start = stream.end_of(whole)
    return start + math.floor((budget.amount - whole) * (stream.end_of(whole + 1) - start))

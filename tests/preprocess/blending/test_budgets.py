"""Lengths and shares that are stated in epochs, tokens and temperature."""

import random
import re
from collections import Counter

import pytest

from dprep.formats.errors import ConfigError
from dprep.preprocess import build_blend, inspect, inspect_steps, plan_blend
from tests.preprocess.blending.runs import rows_of, uses
from tests.support import blend_config, numbered_source

MEGATRON = {"version": "0.16", "tokenizer_type": "NullTokenizer", "vocab_size": 1000}


@pytest.fixture
def config(tmp_path):
    """Source a has 100 samples to an epoch, and b has 25."""
    numbered_source(tmp_path / "a", [9] * 89, shards=2)
    numbered_source(tmp_path / "b", [3] * 67, first=100)

    def make(a=None, b=None, name="blend.yaml", **settings):
        sources = {"a": {"path": "a"} | (a or {}), "b": {"path": "b"} | (b or {})}
        return blend_config(tmp_path, name, sources=sources, **{"global_batch_size": 4} | settings)

    return make


def drawn(report):
    return [use.samples for use in report.splits["train"].sources]


@pytest.mark.parametrize(
    ("settings", "samples"),
    [
        ({"a": {"epochs": 0.5}, "b": {"epochs": 3}}, [50, 75]),
        ({"a": {"tokens": 81}, "b": {"epochs": 2}}, [14, 50]),
        ({"a": {"tokens": "0.4k"}, "b": {"tokens": 80}}, [50, 10]),
        ({"b": {"epochs": 2}, "steps": 20}, [30, 50]),
        ({"a": {"weight": 3}, "b": {"tokens": 80}, "samples": 21}, [11, 10]),
        ({"epochs": 2}, [200, 50]),
        ({"epochs": 1, "a": {"weight": 1}, "b": {"weight": 1}}, [64, 64]),
        ({"epochs": 1, "phases": [{"weights": {"a": 1}}]}, [100, 0]),
        ({"temperature": 2, "samples": 300}, [200, 100]),
        ({"temperature": 0.5, "samples": 170}, [160, 10]),
        ({"a": {"epochs": 1}, "b": {"epochs": 2}, "megatron": MEGATRON}, [100, 50]),
    ],
)
def test_each_source_gives_what_was_asked(config, settings, samples):
    path = config(**settings)
    assert drawn(plan_blend(path)) == pytest.approx(samples, abs="megatron" in settings)
    if "megatron" not in settings:
        report, rows = build_blend(path), rows_of(path)
        assert [sum(row[0] // 100_000 == n for row in rows) for n in (0, 1)] == samples
        assert inspect_steps(path, report.steps).samples[-1].sample == sum(samples) - 1
        assert inspect(path, verify=True).verify.ok


@pytest.mark.parametrize("seed", range(4))
def test_packed_epochs_hold_each_training_document_exactly_so_often(tmp_path, seed):
    rng = random.Random(seed)
    numbered_source(tmp_path / "a", [rng.randint(2, 8) for _ in range(60)], shards=2)
    settings = {"packing": "best-fit", "holdout": "20%", "exclude": {"source": "a", "documents": 3}}
    path = blend_config(tmp_path, sources={"a": {"path": "a", "epochs": seed + 1}}, **settings)
    build_blend(path)
    seconds = Counter(token for row in rows_of(path) for token in row if token % 1000 == 1)
    assert set(seconds.values()) == {seed + 1}
    held_out = {token for row in rows_of(path, "valid") for token in row if token % 1000 == 1}
    assert len({*seconds, *held_out, 3001}) == 60


def test_a_budget_counts_what_the_continued_blend_drew(config):
    first = build_blend(config({"weight": 1}, {"weight": 1}, steps=20))
    settings = {"continue": {"from": first.path, "after_step": 10}, "skip_steps": 11}
    report = build_blend(config({"epochs": 1}, {"epochs": 2}, "next.yaml", **settings))
    assert [use.epochs for use in uses(report).values()] == [1, 2]
    assert drawn(report) == [98, 48]
    assert rows_of(report.path)[:40] == rows_of(first.path)[:40]
    with pytest.raises(ConfigError, match="budget of 10 samples, and has given 20"):
        plan_blend(config({"epochs": 1}, {"tokens": 80}, **settings))


def test_the_same_meaning_has_the_same_key(config):
    def key(until, **settings):
        phases = [until | {"weights": {"a": 1}}, {"weights": {"b": 1}}]
        return plan_blend(config(phases=phases, steps=20, **settings)).key

    spellings = {"until_step": "90%"}, {"until_tokens": 570}, {"until_tokens": "90 %"}
    assert {key(until) for until in spellings} == {key({"until_step": 18})}
    assert plan_blend(config(steps=9, temperature=1)).key == plan_blend(config(steps=9)).key
    budgets = {"epochs": 1}, {"epochs": 2}, {"tokens": 1}, {"tokens": 2}
    assert len({plan_blend(config({"epochs": 1}, b)).key for b in budgets}) == 4


@pytest.mark.parametrize(
    ("weights", "after_step"), [((1, 1), 0), ((30, 70), 0), (("20%", "80%"), 0), ((1, 3), 5)]
)
def test_a_max_epochs_refusal_gives_the_weight_that_fits(config, weights, after_step):
    settings = {"a": {"weight": weights[0]}, "steps": 50}
    if after_step:
        first = build_blend(config({"weight": 1}, {"weight": 1}, steps=20))
        settings["continue"] = {"from": first.path, "after_step": after_step}
    with pytest.raises(ConfigError) as refusal:
        plan_blend(config(b={"weight": weights[1], "max_epochs": 2}, **settings))
    weight = re.match(r"Lower its weight to (\S+),", refusal.value.cure)[1]
    report = plan_blend(config(b={"weight": weight, "max_epochs": 2}, **settings))
    assert 1.95 < uses(report)["b"].epochs <= 2


EACH = {"a": {"epochs": 1}, "b": {"epochs": 1}}
PHASES = [{"until_step": 2, "weights": {"a": 1}}, {"weights": {"b": 1}}]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"a": {"epochs": 1, "tokens": 9}}, "found epochs and tokens"),
        ({"a": {"epochs": 1, "weight": 9}}, "found weight and epochs"),
        ({"a": {"epochs": 1}}, "one of steps, samples, tokens and epochs, found none"),
        ({"a": {"epochs": 0}}, "above 0"),
        ({"a": {"epochs": 3, "max_epochs": 2}}, "more than max_epochs"),
        ({"a": {"epochs": 3}, "steps": 5}, "budgets take 300 samples, and the run has 20"),
        ({"a": {"epochs": 1}, "epochs": 1}, "give the run's length too"),
        ({"a": {"epochs": 1}, "steps": 99, "phases": PHASES}, "phases' weights decide"),
        (EACH | {"steps": 5}, "give the run's length too"),
        (EACH | {"temperature": 2}, "decide every share already"),
        (EACH | {"order": "nanoset"}, "the trainer's own rules"),
        ({"epochs": 1, "steps": 5}, "found steps and epochs"),
        ({"epochs": 0.001}, "too few to give a sample"),
        ({"steps": 5, "temperature": 0}, "from 0.01 to 1000"),
        ({"steps": 5, "temperature": 2, "a": {"weight": 1}, "b": {"weight": 1}}, "every share"),
        ({"steps": 5, "temperature": 2, "phases": PHASES}, "every share"),
        ({"steps": 5, "phases": [PHASES[0], {}]}, "'weights' is missing"),
        ({"steps": 5, "phases": [{"until_step": 1, "until_tokens": 1}]}, "found until_step and"),
        ({"steps": 5, "phases": [{"until_step": "120%"}, {}]}, "ends at step 6, and the run at"),
    ],
)
def test_contradictions_are_refused(config, settings, message):
    with pytest.raises(ConfigError, match=message):
        plan_blend(config(**settings))

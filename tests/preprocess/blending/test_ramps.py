"""A global batch size that changes along the run."""

import random
import shutil
from itertools import accumulate

import pytest

from dprep.formats.blend.config import load_config
from dprep.formats.errors import ConfigError
from dprep.preprocess import (
    build_blend,
    diff_blends,
    export_blend,
    find_steps,
    inspect_steps,
    plan_blend,
)
from tests.preprocess.blending.runs import index_of, rows_of
from tests.support import blend_config, numbered_source

RAMP = [{"until_step": 3, "global_batch_size": 2}, {"until_step": 5, "global_batch_size": 4}, {}]


@pytest.fixture
def config(tmp_path):
    numbered_source(tmp_path / "a", [9] * 89)
    numbered_source(tmp_path / "b", [5] * 67, first=100)
    usual = {"global_batch_size": 8, "sources": {"a": "a", "b": "b"}}
    return lambda name="blend.yaml", **settings: blend_config(tmp_path, name, **usual | settings)


def sizes_of(path, steps):
    samples = inspect_steps(path, 1, steps).samples
    return [sum(sample.step == step for sample in samples) for step in range(1, steps + 1)]


@pytest.mark.parametrize("seed", range(60))
def test_phases_end_where_counting_step_by_step_says(tmp_path, seed):
    rng = random.Random(seed)
    stages = [(rng.randint(1, 30), rng.choice([1, 2, 3, 8, 64])) for _ in range(rng.randint(1, 4))]
    sizes = [size for steps, size in stages for _ in range(steps)]
    ends, consumed = list(accumulate(steps for steps, _ in stages)), [0, *accumulate(sizes)]

    def until(step, prefix=""):
        tokens = 8 * consumed[step] - rng.randrange(8 * sizes[step - 1])
        return rng.choice(
            [{"until_step" if prefix else "steps": step}, {f"{prefix}tokens": tokens}]
        )

    phases = [until(e, "until_") | {"global_batch_size": s[1]} for e, s in zip(ends, stages)]  # noqa: B905
    path = blend_config(tmp_path, sources={"a": "a"}, phases=phases, **until(ends[-1]))
    timeline = load_config(path).timeline
    assert (timeline.ends, timeline.samples) == (ends, consumed[-1])
    steps = [step for step, size in enumerate(sizes, 1) for _ in range(size)]
    assert list(map(timeline.steps.step_of, range(consumed[-1]))) == steps


@pytest.mark.parametrize(
    ("length", "key", "ends"),
    [
        ({"steps": 100}, "until_step", [10, 100]),
        ({"tokens": 8 * 740}, "until_step", [10, 100]),
        ({"samples": 800}, "until_tokens", [40, 130]),
        ({"steps": 130}, "until_tokens", [40, 130]),
    ],
)
def test_a_percentage_is_of_the_ramped_run(config, length, key, ends):
    phases = [{key: "10%", "global_batch_size": 2}, {}]
    assert load_config(config(phases=phases, **length)).timeline.ends == ends


def test_tracing_follows_a_ramp_which_leaves_the_order_alone(config):
    report = build_blend(path := config(steps=7, phases=RAMP))
    assert (report.steps, report.splits["train"].samples) == (7, 30)
    assert sizes_of(path, 7) == [2, 2, 2, 4, 4, 8, 8]
    assert rows_of(path) == rows_of(build_blend(config("flat.yaml", samples=30)).path)
    for sample in inspect_steps(path, 4, 6).samples:
        assert (
            sample.step in find_steps(path, f"{sample.source}:{sample.documents[0].document}").steps
        )
    ranks = inspect_steps(path, 3, 4, world_size=2, micro_batch_size=1).samples
    assert [sample.rank for sample in ranks] == [0, 1] * 3


def test_a_continuation_changes_the_size_and_skips_the_old_blends_steps(config):
    first = build_blend(config(steps=7, phases=RAMP))
    settings = {"continue": {"from": first.path, "after_step": 2}, "global_batch_size": 5}
    second = build_blend(path := config("next.yaml", steps=5, skip_steps="3-4", **settings))
    old = rows_of(first.path)
    assert rows_of(path) == old[:4] + old[10:25]
    assert sizes_of(path, 5) == [2, 2, 5, 5, 5]
    assert diff_blends(first.path, path).first_step == 3
    assert index_of(path).catalog.samples_shared_with(first.key) == 4
    assert plan_blend(config(samples=25, skip_steps="3-4", **settings)).key != second.key

    again = {"continue": {"from": "next.yaml", "after_step": 4}, "global_batch_size": 5}
    build_blend(third := config("third.yaml", tokens=8 * 20, **again))
    shutil.rmtree(first.path)
    assert rows_of(path) == rows_of(second.path)
    assert sizes_of(third, 6) == [2, 2, 5, 5, 5, 5]


def test_megatrons_flags_cannot_say_it(config):
    megatron = {"version": "0.16", "tokenizer_type": "NullTokenizer", "vocab_size": 1000}
    with pytest.raises(ConfigError, match="one global_batch_size"):
        plan_blend(config(steps=7, phases=RAMP, megatron=megatron))


def test_an_export_names_the_batch_sizes(config, tmp_path):
    build_blend(path := config(steps=9, phases=RAMP))
    [warning] = export_blend(path, tmp_path / "out").warnings
    assert warning.endswith("2 from step 1, 4 from step 4, 8 from step 6")

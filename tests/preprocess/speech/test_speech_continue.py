import shutil
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from dprep.formats.errors import DprepError
from dprep.formats.speech.built import find_plan
from dprep.formats.speech.config import load_config
from dprep.loaders.speech import SpeechPlan
from dprep.preprocess import build_speech, inspect, inspect_steps
from tests.speech_support import flat, planned_texts, speech_config, stated

DURATIONS = np.random.default_rng(0).lognormal(1.5, 0.6, 200).clip(0, 20).round(2)


def after(report, step):
    return [f"++data.dprep.continue.from={report.path}", f"++data.dprep.continue.after_step={step}"]


def plain(folder, dprep=None, **more):
    train = {"manifest_filepath": stated(folder, DURATIONS), "batch_size": 10, "shuffle": True}
    return speech_config(folder, dprep=dprep, train_ds=train | more)


def epochs(steps, report):
    ends = report.sets["train_ds"].epoch_ends
    return [Counter(flat(steps[start:end])) for start, end in pairwise([0, *ends])]


@pytest.mark.parametrize("seed", range(8))
def test_a_chain_of_plans_gives_each_epoch_its_cuts_exactly_once(tmp_path, seed):
    random = np.random.RandomState(seed)
    sizes = {"a": 200, "b": 30} if seed % 2 else {"a": 200}
    paths = [[stated(tmp_path, DURATIONS[:size], name), 1] for name, size in sizes.items()]
    train = {"manifest_filepath": paths, "batch_duration": 60, "bucket_duration_bins": [4]}
    train |= {"shuffle": seed < 6, "seed": seed}
    config = speech_config(tmp_path, dprep={"epochs": 3}, train_ds=train)
    report = build_speech(config, 2)
    expected, done = epochs(steps := planned_texts(report.path), report), 1
    for _ in range(3):
        done += random.randint(8)
        report = build_speech(config, random.randint(1, 4), after(report, done))
        steps = steps[:done] + planned_texts(report.path)
        assert epochs(steps, report) == expected
        assert inspect(report.path, verify=True).verify.ok


def test_the_rest_of_an_epoch_that_steps_cut_short_comes_too(tmp_path, dprep):
    first = build_speech(config := plain(tmp_path, {"steps": 4}, seed="trng"), 2)
    with pytest.raises(DprepError, match="after step 4, this plan has no step left"):
        build_speech(config, 3, after(first, 4))
    overrides = [*after(first, 4), "data.dprep.steps=12", "data.train_ds.batch_size=5"]
    second = build_speech(config, 3, overrides)
    assert (second.steps, second.continues) == (12, first.key)
    assert len(set(flat(planned_texts(first.path) + planned_texts(second.path)))) == 200

    plan, texts = SpeechPlan(second.path), planned_texts(second.path)
    assert (len(plan), plan.first_step) == (12, 4)
    for start, own in ((0, 0), (4, 0), (7, 3)):
        found = [[cut.supervisions[0].text for cut in cuts] for cuts in plan.batches(2, start)]
        assert found == [step[2] for step in texts[own:]]
    assert [cut.text for cut in inspect_steps(second.path, 5).samples] == flat(texts[:1])
    assert dprep("inspect", second.path, "--html", tmp_path / "page.html").code == 0
    for earlier_step in (lambda: plan.batches(0, 3), lambda: inspect_steps(second.path, 4)):
        with pytest.raises(DprepError, match=" 4"):
            earlier_step()

    shutil.rmtree(first.path)
    assert find_plan(load_config(config, overrides), 3).catalog.key == second.key
    assert not build_speech(config, 3, overrides).built
    with pytest.raises(DprepError, match="there is no built speech plan"):
        build_speech(config, 4, overrides)


@pytest.mark.parametrize("later", [[], [(19, 12)], [(20, 3)], [(20, 3), (21, 2)], [(20, 150)]])
def test_a_rest_too_small_for_the_ranks_comes_with_the_next_epoch(tmp_path, later):
    report = build_speech(config := plain(tmp_path, {"epochs": 3}), 1)
    steps = planned_texts(report.path)
    expected = Counter(flat(steps))
    for done, ranks in [(19, 11), *later]:
        report = build_speech(config, ranks, after(report, done))
        steps = steps[:done] + planned_texts(report.path)
        assert Counter(flat(steps)) == expected
        assert inspect(report.path, verify=True).verify.ok
        assert done > 19 or "deferred 10 cuts" in report.warnings[0]


@pytest.mark.parametrize(
    ("step", "override", "message"),
    [
        (21, "data.train_ds.batch_size=1", "has the steps 1 to 20"),
        (1, "+data.train_ds.seed=1", "train_ds.seed was 0, and is now 1"),
        (1, "+data.train_ds.batch_duration=9", "was built from other cuts"),
        (1, "data.dprep.continue.from=..", "expected the folder that"),
        (1, "~data.dprep.continue.from", "expected the keys from and after_step"),
    ],
)
def test_only_the_same_cuts_can_be_continued(tmp_path, step, override, message):
    first = build_speech(config := plain(tmp_path), 1)
    with pytest.raises(DprepError, match=message):
        build_speech(config, 2, [*after(first, step), override])

import os
import shutil
import subprocess
import sys
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from dprep.formats.errors import DprepError
from dprep.formats.speech import manifests
from dprep.formats.speech.built import find_plan, open_folder
from dprep.formats.speech.config import load_config
from dprep.preprocess import build_speech, inspect, inspect_steps
from tests.speech_support import flat, planned_texts, speech_config, stated
from tests.support import stamps, write

DURATIONS = np.random.default_rng(0).lognormal(1.5, 0.6, 600).round(2)


def nemo(path, **more):
    return {"type": "nemo", "manifest_filepath": path} | more


def bucketed(folder, dprep=None, **more):
    train = {"manifest_filepath": stated(folder, DURATIONS), "batch_duration": 60, "shuffle": True}
    train |= {"use_bucketing": True, "num_buckets": 5} | more
    return speech_config(folder, dprep=dprep, train_ds=train)


def sources_of(steps):
    return Counter(text.split()[0] for text in flat(steps))


def test_the_command_builds_once_and_reports(tmp_path, dprep):
    config = bucketed(tmp_path, {"epochs": 2}, max_duration=12)
    command = "speech", "build", config, "--world-size", 4
    assert "Would build" in dprep(*command, "--dry-run").out
    assert not (tmp_path / "cache").exists()
    first, before, again = dprep(*command, "--json").json, stamps(tmp_path), dprep(*command)
    assert (first["built"], first["path"]) == (True, str(tmp_path / "cache" / first["key"]))
    assert again.out.startswith("Cached:")
    assert dprep(*command, "--dry-run", "--overwrite").out.startswith("Would build")
    assert stamps(tmp_path) == before
    assert f"bucket_duration_bins: {first['bucket_duration_bins']}" in again.out
    kept = DURATIONS[DURATIONS <= 12]
    (use,) = first["sets"]["train_ds"]["sources"]
    assert (use["cuts"], use["repeats"]) == (len(kept), 2)
    assert use["dropped"] == {"max_duration": 600 - len(kept)}
    assert use["hours"] == pytest.approx(kept.sum() / 3600)
    steps, (middle, _) = planned_texts(first["path"]), first["sets"]["train_ds"]["epoch_ends"]
    assert {len(step) for step in steps} == {4}
    expected = sorted(f"a.json {n}" for n in np.flatnonzero(DURATIONS <= 12))
    assert sorted(flat(steps[:middle])) == sorted(flat(steps[middle:])) == expected
    assert flat(steps[:middle]) != flat(steps[middle:])
    batches = [DURATIONS[[int(t.split()[1]) for t in batch]] for step in steps for batch in step]
    padding = 1 - 2 * kept.sum() / sum(len(batch) * batch.max() for batch in batches)
    assert first["sets"]["train_ds"]["padding"] == pytest.approx(padding)


def test_the_key_and_the_order_are_pinned(tmp_path):
    """Changing either must raise KEY_VERSION."""
    report = build_speech(bucketed(tmp_path), 2)
    assert report.key == "27736e57a3af4089b8c815e3f125af47"
    assert [batch[0] for batch in planned_texts(report.path)[0]] == ["a.json 399", "a.json 440"]


def test_the_printed_bins_give_the_same_batches(tmp_path):
    found = build_speech(bucketed(tmp_path), 2)
    given = build_speech(bucketed(tmp_path, bucket_duration_bins=found.bucket_duration_bins), 2)
    assert planned_texts(given.path) == planned_texts(found.path)


def test_steps_cut_the_same_order_short_and_a_seed_changes_it(tmp_path):
    longer = planned_texts(build_speech(bucketed(tmp_path, {"epochs": 3}), 2).path)
    assert planned_texts(build_speech(bucketed(tmp_path, {"steps": 50}), 2).path) == longer[:50]
    assert planned_texts(build_speech(bucketed(tmp_path, seed=1), 2).path)[0] != longer[0]


def test_nested_weights_count_cuts_and_no_cut_repeats_before_the_rest_have_come(tmp_path):
    a, b, c = (stated(tmp_path, [1] * n, name) for name, n in {"a": 300, "b": 50, "c": 50}.items())
    group = {"type": "group", "weight": 3, "input_cfg": [nemo(a, weight=1), nemo(b, weight=4)]}
    train = {"input_cfg": [group, nemo(c, weight=1)], "batch_size": 20, "shuffle": True}
    report = build_speech(speech_config(tmp_path, dprep={"epochs": 5}, train_ds=train), 2)
    steps = planned_texts(report.path)
    assert sources_of(steps) == {"a": 300, "b": 1200, "c": 500}
    assert all(18 <= sources_of([step])["b"] <= 30 for step in steps)
    assert set(Counter(flat(steps)).values()) == {1, 24, 10}
    assert [use.repeats for use in report.sets["train_ds"].sources] == [1, 24, 10]


def test_ranks_share_no_cut_of_a_blend_and_only_an_upsampled_one_repeats(tmp_path):
    sources = [
        nemo(stated(tmp_path, DURATIONS[:n], name)) for name, n in {"a": 90, "b": 17}.items()
    ]
    train = {"input_cfg": sources, "batch_duration": 60, "shuffle": True, "use_bucketing": True}
    config = speech_config(tmp_path, dprep={"epochs": 6}, train_ds=train | {"num_buckets": 3})
    report = build_speech(config, 4)
    steps = planned_texts(report.path)
    for start, end in pairwise([0, *report.sets["train_ds"].epoch_ends]):
        ranks = [{text for step in steps[start:end] for text in step[n]} for n in range(4)]
        draws = Counter(flat(steps[start:end]))
        assert sum(map(len, ranks)) == len(draws)
        assert {(text[0], n) for text, n in draws.items()} == {("a", 1), ("b", 3), ("b", 4)}
    assert all("taken on trust" in warning for warning in report.warnings)
    assert inspect(report.path, verify=True).verify.ok


def test_a_cut_that_repeats_too_often_for_one_rank_is_shared_and_told(tmp_path):
    sources = [nemo(stated(tmp_path, [1] * 39, "a")), nemo(stated(tmp_path, [1], "b"))]
    train = {"input_cfg": sources, "batch_size": 2}
    report = build_speech(speech_config(tmp_path, train_ds=train), 4)
    assert report.steps == 5
    assert "the ranks share 1 cut" in report.warnings[0]
    assert inspect(report.path, verify=True).verify.ok


@pytest.mark.parametrize(
    ("notation", "expected"),
    [
        (lambda a, b: {"input_cfg": [nemo(a), nemo(b)]}, {"a": 20, "b": 20}),
        (lambda a, b: {"input_cfg": [nemo(a), nemo(b)], "force_finite": True}, {"a": 30, "b": 10}),
        (lambda a, b: {"input_cfg": [nemo(a, weight=1), nemo(b, weight=0)]}, {"a": 30}),
        (lambda a, b: {"manifest_filepath": [a, b]}, {"a": 30, "b": 10}),
        (lambda a, b: {"manifest_filepath": [[a, 0.1], [b, 0.9]]}, {"a": 4, "b": 36}),
        (lambda a, b: {"manifest_filepath": a[:-1] + "{a,b}"}, {"a": 30, "b": 10}),
    ],
)
def test_each_notation_blends_as_in_nemo(tmp_path, notation, expected):
    train = notation(stated(tmp_path, [1] * 30, "a"), stated(tmp_path, [2] * 10, "b"))
    report = build_speech(speech_config(tmp_path, train_ds=train | {"batch_size": 4}), 1)
    assert sources_of(planned_texts(report.path)) == expected


def test_bucket_batch_sizes_replace_the_other_limits_and_drops_are_told(tmp_path):
    train = {"manifest_filepath": stated(tmp_path, [1, 2] * 3 + [3, 4] * 2 + [5]), "batch_size": 1}
    train |= {"bucket_duration_bins": [2, 4], "bucket_batch_size": [3, 2]}
    report = build_speech(speech_config(tmp_path, train_ds=train), 1)
    assert [len(batch) for (batch,) in planned_texts(report.path)] == [3, 3, 2, 2]
    assert "dropped 1 cut of" in report.warnings[0]


def test_a_deferred_cut_comes_in_the_next_epoch_and_evaluation_defers_none(tmp_path):
    five = {"manifest_filepath": stated(tmp_path, [1] * 5), "batch_size": 1}
    config = speech_config(tmp_path, dprep={"epochs": 2}, train_ds=five, test_ds=dict(five))
    report = build_speech(config, 2)
    assert [int(text[-1]) for text in flat(planned_texts(report.path))] == [0, 1, 2, 3, 0, 1, 2, 4]
    assert "deferred 2 cuts" in report.warnings[0]
    assert [len(step) for step in planned_texts(report.path, "test_ds")] == [2, 2, 1]
    with pytest.raises(DprepError, match="keeps 5 cuts, too few for 6 ranks"):
        build_speech(config, 6)


@pytest.mark.parametrize("repeats", [False, True])
def test_drop_last_leaves_only_full_batches(tmp_path, repeats):
    sources = [nemo(stated(tmp_path, DURATIONS[:n], f"{n}")) for n in (101, 20)[: 1 + repeats]]
    train = {"input_cfg": sources, "batch_size": 4, "bucket_duration_bins": [4], "shuffle": True}
    config = speech_config(tmp_path, dprep={"epochs": 3}, train_ds=train | {"drop_last": True})
    steps = planned_texts((report := build_speech(config, 3)).path)
    assert {(len(step), len(batch)) for step in steps for batch in step} == {(3, 4)}
    left_out = 3 * (101 + 20 * repeats) - len(flat(steps))
    assert 0 < left_out < 3 * 36
    assert f"train_ds: drop_last leaves out {left_out} cuts in all" in report.warnings
    assert inspect(report.path, verify=True).verify.ok
    with pytest.raises(DprepError, match="drop_last leaves no full batch"):
        build_speech(config, 40)


def test_a_seed_is_drawn_once_and_recorded(tmp_path, dprep):
    first = build_speech(config := bucketed(tmp_path, seed="trng"), 2)
    seed, steps = first.sets["train_ds"].drawn_seed, planned_texts(first.path)
    assert f"seed: {seed}" in dprep("inspect", first.path).out
    assert not build_speech(config, 2, ["data.train_ds.seed=randomized"]).built
    assert planned_texts(build_speech(config, 2, [f"data.train_ds.seed={seed}"]).path) == steps
    longer = build_speech(config, 2, ["+data.dprep.epochs=2"])
    assert planned_texts(longer.path)[: len(steps)] == steps
    order = open_folder(first.path).catalog.order()
    assert order == open_folder(longer.path).catalog.order()
    assert planned_texts(build_speech(config, 2, overwrite=True).path) != steps
    assert order != open_folder(first.path).catalog.order()


@pytest.mark.parametrize(
    ("trainer", "own", "overrides"),
    [
        ({"max_steps": 5, "max_epochs": 9}, {}, None),
        ({"max_steps": -1, "max_epochs": 1}, {}, None),
        ({"max_steps": "${hydra:steps}"}, {}, None),
        ({"max_steps": 6, "accumulate_grad_batches": 2}, {}, "+data.dprep.steps=12"),
        ({"max_epochs": 4, "limit_train_batches": 3}, {"steps": 7}, "data.dprep.steps=12"),
        (
            {"max_epochs": 3, "limit_train_batches": 1.0},
            {"epochs": 2},
            "data.dprep.epochs=null +data.dprep.steps=15 trainer.limit_train_batches=5",
        ),
    ],
)
def test_a_trainer_that_outruns_the_plan_is_told_what_to_pass(tmp_path, trainer, own, overrides):
    train = {"manifest_filepath": stated(tmp_path, [1] * 10), "batch_size": 2}
    data = {"train_ds": train, "dprep": own | {"cache_dir": str(tmp_path / "cache")}}

    def advice(*overrides):
        report = build_speech({"trainer": trainer, "data": data}, 1, overrides)
        return [each.partition(", pass ")[2] for each in report.warnings if "the trainer" in each]

    assert advice() == [overrides] * bool(overrides)
    assert not advice(*(overrides or "").split())


def test_a_source_that_the_filters_empty_is_refused(tmp_path):
    sources = [nemo(stated(tmp_path, [1], "a")), nemo(stated(tmp_path, [9], "b"))]
    train = {"input_cfg": sources, "batch_size": 1, "max_duration": 5}
    with pytest.raises(DprepError, match=r"b has no cuts left .* 1 by max_duration"):
        build_speech(speech_config(tmp_path, train_ds=train), 1)


def test_another_plan_shares_the_index_and_overwrite_does_not(tmp_path):
    config = bucketed(tmp_path)
    first, second = (build_speech(config, ranks).path for ranks in (2, 3))
    files = [(f"{first}/index/{n}", f"{second}/index/{n}") for n in os.listdir(f"{first}/index")]
    assert {os.path.samefile(*pair) for pair in files} == {True}
    assert inspect(second, verify=True).verify.ok
    build_speech(config, 3, overwrite=True)
    assert {os.path.samefile(*pair) for pair in files} == {False}


def test_pieces_and_parts_give_the_same_plan_and_lines(tmp_path, monkeypatch):
    train = {"manifest_filepath": stated(tmp_path, np.tile(DURATIONS, 5)), "batch_size": 500}
    whole = build_speech(config := speech_config(tmp_path, train_ds=train), 2)
    expected = inspect_steps(whole.path, 1, 3).samples
    assert [cut.documents[0].line for cut in expected] == list(range(1, 3001))
    shutil.rmtree(whole.path)
    monkeypatch.setattr(manifests, "PIECE_SIZE", 50_000)
    assert [build_speech(config, 2, part=f"{n}/2").complete for n in (0, 1)] == [False, True]
    assert len(os.listdir(f"{whole.path}/index")) > 6
    assert inspect_steps(whole.path, 1, 3).samples == expected


def test_an_edit_between_the_keys_samples_is_noticed(tmp_path):
    path = stated(tmp_path, [1] * 3000)
    config = speech_config(tmp_path, train_ds={"manifest_filepath": path, "batch_size": 500})
    first = build_speech(config, 1)
    os.utime(path, (1, 1))
    assert find_plan(load_config(config), 1).catalog.key == first.key
    (tmp_path / "a.json").write_text((tmp_path / "a.json").read_text().replace('n 250"', 'n abc"'))
    with pytest.raises(DprepError, match=r"a\.json has changed since"):
        find_plan(load_config(config), 1)
    second = build_speech(config, 1)
    assert (second.key, second.built) == (first.key, True)
    assert "a.json abc" in flat(planned_texts(second.path))


def test_a_moved_tree_is_a_hit_and_leads_to_its_own_audio(tmp_path, monkeypatch):
    stated(tmp_path / "old", [1, 2])
    config = {"train_ds": {"manifest_filepath": "a.json", "batch_size": 2}}
    monkeypatch.chdir(tmp_path / "old")
    key = build_speech(config, 1).key
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    assert inspect_steps(f"cache/{key}", 1).samples[0].audio == [str(tmp_path / "new/any.wav")]
    assert not build_speech(config, 1).built


def test_a_plan_beside_its_config_is_found_from_another_directory(tmp_path, monkeypatch):
    path = stated(tmp_path / "project", [1, 2])
    config = write(
        tmp_path / "project/c.yaml", "train_ds: {manifest_filepath: a.json, batch_size: 2}"
    )
    monkeypatch.chdir(config.parent)
    report = build_speech(config, 1)
    monkeypatch.chdir(tmp_path)
    assert find_plan(load_config(config), 1).output.folder == inspect(config).path == report.path
    with pytest.raises(DprepError, match="another working directory"):
        find_plan(load_config({"train_ds": {"manifest_filepath": path, "batch_size": 2}}), 1)
    assert build_speech(config, 1).path == str(tmp_path / "cache" / report.key)


def test_an_equal_manifest_beside_other_audio_is_indexed_again(tmp_path):
    clean, noisy = (
        speech_config(
            tmp_path, f"{name}.yaml", train_ds={"manifest_filepath": path, "batch_size": 1}
        )
        for name in ("clean", "noisy")
        for path in [stated(tmp_path / name, [1])]
    )
    write(tmp_path / "noisy/any.wav", "other audio")
    build_speech(clean, 1)
    with pytest.raises(DprepError, match=r"has been replaced by that of .*noisy"):
        find_plan(load_config(noisy), 1)
    assert build_speech(noisy, 1).built


def test_building_imports_neither_lhotse_nor_torch(tmp_path):
    program = (
        "import sys; from dprep.preprocess import build_speech; build_speech(sys.argv[1], 2);"
        "assert not {'lhotse', 'torch', 'lightning'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, bucketed(tmp_path)], check=True)

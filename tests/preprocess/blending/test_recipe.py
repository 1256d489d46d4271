"""From raw files to a training order, in one config and one command."""

import json
import os
import runpy
import shutil

import pyarrow.parquet as pq
import pytest

from dprep.formats.errors import ConfigError, DprepError, NotBuiltError
from dprep.loaders import open_blend
from dprep.preprocess import build_blend, plan_blend, tokenize
from tests.preprocess.blending.runs import documents_of, rows_of, uses
from tests.support import ROOT, blend_config, jsonl, prose, read_texts, stamps, write

pytestmark = pytest.mark.slow


@pytest.fixture
def recipe(tmp_path):
    write(tmp_path / "raw/web/m.jsonl", jsonl(prose(300)))
    write(tmp_path / "raw/code.jsonl", jsonl(prose(100, seed=1), key="content"))
    write(tmp_path / "raw/wiki.txt", "\n".join(prose(30, seed=2)))

    def make(web=None, **settings):
        code = {"input": "raw/code.jsonl", "text_key": "content", "shard_size": "4kB"}
        sources = {
            "web": {"path": "tok/web", "tokenize": {"input": "raw/web"} | (web or {}), "epochs": 1},
            "code": {"path": "tok/code", "tokenize": code, "epochs": 2},
            "wiki": {"valid": "tok/wiki", "tokenize": "raw/wiki.txt"},
        }
        usual = {"tokenize": {"tokenizer": "bytes"}, "holdout": "10%", "sources": sources}
        return blend_config(tmp_path, **usual | settings)

    return make


def token_stamps(folder):
    return {path: at for path, at in stamps(folder).items() if path.name.startswith("shard")}


def test_it_gives_what_the_commands_one_by_one_do(recipe, tmp_path, dprep):
    ran = dprep("blend", "build", path := recipe(), "--json")
    assert [each["built"] for each in ran.json["tokenized"]] == [True] * 3
    before = token_stamps(tmp_path / "tok")
    again = build_blend(path)
    assert not again.built
    assert not any(each.built for each in again.tokenized)
    assert token_stamps(tmp_path / "tok") == before

    tokenize(tmp_path / "raw/web", tmp_path / "web", tokenizer="bytes")
    options = {"tokenizer": "bytes", "text_key": "content", "shard_size": 4000}
    tokenize(tmp_path / "raw/code.jsonl", tmp_path / "code", **options)
    sources = {"web": {"path": "web", "epochs": 1}, "code": {"path": "code", "epochs": 2}}
    sources["wiki"] = {"valid": "tok/wiki"}
    assert plan_blend(blend_config(tmp_path, holdout="10%", sources=sources)).key == again.key


@pytest.mark.parametrize("packing", ["concat", "best-fit", "none"])
def test_a_plan_estimates_before_anything_is_tokenized(recipe, tmp_path, dprep, packing):
    path = recipe(packing=packing, sequence_length=400 if packing == "none" else 32)
    for _ in "before the first build", "before an append":
        before = stamps(tmp_path)
        planned = plan_blend(path)
        assert "Estimated" in dprep("blend", "plan", path).out
        assert (planned.estimated, stamps(tmp_path)) == (True, before)
        built = build_blend(path)
        for name, use in uses(built).items():
            assert uses(planned)[name].samples == pytest.approx(use.samples, rel=0.08)
        assert plan_blend(path).splits == built.splits
        write(tmp_path / "raw/web/a.jsonl", jsonl(prose(200, seed=3)))


def test_new_files_are_appended_and_the_holdout_stays(recipe, tmp_path):
    first = build_blend(path := recipe())
    before, rows = token_stamps(tmp_path / "tok"), rows_of(path)
    write(tmp_path / "raw/web/a.jsonl", jsonl(prose(50, seed=3)))
    second = build_blend(path)
    assert [each.built for each in second.tokenized] == [False, True, False]
    assert not second.warnings
    assert before.items() < token_stamps(tmp_path / "tok").items()
    assert read_texts(tmp_path / "tok/web") == prose(300) + prose(50, seed=3)
    assert rows_of(first.path) == rows
    assert not documents_of(first.path, "valid") & documents_of(path)


def test_an_unfinished_source_is_resumed(recipe, tmp_path):
    options = {"tokenizer": "bytes", "text_key": "content", "shard_size": 4000, "part": "0/2"}
    tokenize(tmp_path / "raw/code.jsonl", tmp_path / "tok/code", **options)
    done = {path: path.stat().st_mtime_ns for path in (tmp_path / "tok/code").glob("*.bin")}
    with pytest.raises(NotBuiltError, match="dprep blend build"):
        open_blend(recipe())
    build_blend(recipe())
    assert done.items() < token_stamps(tmp_path / "tok").items()


@pytest.mark.parametrize("change", ["setting", "file", "input"])
def test_replacing_tokens_waits_for_overwrite(recipe, tmp_path, change):
    build_blend(recipe())
    write(tmp_path / "raw/other.jsonl", jsonl(prose(90, seed=4)))
    if change == "file":
        write(tmp_path / "raw/web/m.jsonl", jsonl(prose(299)))
    path = recipe({"setting": {"eos": False}, "input": {"input": "raw/other.jsonl"}}.get(change))
    before = token_stamps(tmp_path / "tok")
    for command in build_blend, plan_blend:
        with pytest.raises(DprepError, match=r"(?s)source web: .*(`eos`|m\.jsonl).*--overwrite"):
            command(path)
    if change != "file":
        with pytest.raises(NotBuiltError, match="`tokenize` settings"):
            open_blend(path)
    assert build_blend(path, overwrite=True, dry_run=True).estimated
    assert token_stamps(tmp_path / "tok") == before
    report = build_blend(path, overwrite=True)
    assert [each.built for each in report.tokenized] == [False, True, False]
    assert len(open_blend(path)) == report.splits["train"].samples


def test_settings_that_mean_the_same_cost_nothing(recipe):
    key = build_blend(recipe()).key
    report = build_blend(recipe({"text_key": "text", "on_error": "skip"}))
    assert (report.key, report.built) == (key, False)
    assert (
        open_blend(recipe()).key == open_blend(recipe({"text_key": "text", "on_error": "skip"})).key
    )


def test_a_colleague_needs_only_the_tokens(recipe, tmp_path):
    write(tmp_path / "raw/web/large.jsonl", jsonl(prose(2000, seed=5)))
    key, rows = build_blend(path := recipe()).key, rows_of(path)
    os.utime(tmp_path / "raw/web/large.jsonl", (1, 1))
    with pytest.raises(DprepError, match="--ignore-mtime"):
        build_blend(path)
    assert build_blend(path, ignore_mtime=True).key == key
    (tmp_path / "raw/web/large.jsonl").unlink()
    assert "no longer there" in build_blend(path).warnings[0]
    copy = tmp_path.with_name(tmp_path.name + "-copy")
    moved = shutil.copytree(tmp_path, copy, ignore=shutil.ignore_patterns("raw")) / path.name
    assert rows_of(moved) == rows
    shutil.rmtree(moved.parent / "cache")
    assert build_blend(moved).key == key


def test_evaluation_data_and_conversations_are_made_too(tmp_path):
    lines = (json.dumps({"q": f"{n}?", "a": f"{n}!"}) for n in range(20))
    write(tmp_path / "qa.jsonl", "\n".join(lines))
    write(tmp_path / "test.jsonl", '{"q": "x", "a": "y"}')
    valid = {"path": "held", "tokenize": "test.jsonl"}
    sources = {
        "qa": {"path": "qa", "tokenize": {"input": ["qa.jsonl"], "limit": "1e1"}, "valid": valid}
    }
    defaults = {"tokenizer": "bytes", "prompt_key": "q", "answer_key": "a"}
    path = blend_config(tmp_path, tokenize=defaults, sources=sources, epochs=1, packing="none")
    build_blend(path)
    assert not build_blend(path).tokenized[0].built
    assert len(open_blend(path)) == 10
    assert open_blend(path, "valid")[0]["loss_mask"].tolist()[:3] == [1, 1, 0]


@pytest.mark.parametrize(
    ("web", "message"),
    [
        ({"map": "evil.py:run"}, "never runs code"),
        ({"text-key": "x"}, r"(?s)line \d+: sources.web.tokenize.text-key.*mean 'text_key'"),
        ({"tokenizer": None}, "'tokenizer' is missing"),
        ({"format": "bin"}, "sources.web.tokenize: format='bin'"),
        ({"eos": "maybe"}, "expected true or false"),
        ({"text_key": "body"}, r"(?s)source web: .*m.jsonl, line 1.*`text_key`.*`on_error: skip`"),
        ({"input": "raw/none"}, "source web: .*raw/none is not a file"),
    ],
)
def test_a_mistake_is_found_before_any_work(recipe, tmp_path, web, message):
    with pytest.raises(DprepError, match=message):
        build_blend(recipe(web))
    assert not (tmp_path / "tok").exists()


def test_each_source_needs_one_folder_of_its_own(recipe):
    twice = {name: {"path": "tok", "tokenize": "raw/web"} for name in "ab"}
    for sources in twice, {"a": {"path": "tok/*", "tokenize": "raw/web"}}:
        with pytest.raises(ConfigError, match="folder"):
            build_blend(recipe(sources=sources, epochs=1))


def test_the_worked_example(tmp_path, dprep):
    folder = shutil.copytree(ROOT / "examples/recipe", tmp_path / "recipe")
    runpy.run_path(str(folder / "make_raw.py"))
    planned = dprep("blend", "plan", path := folder / "recipe.yaml", "--json").json
    built = dprep("blend", "build", path, "--workers", 1, "--json").json
    assert (planned["steps"], built["warnings"]) == (built["steps"], [])
    warm_up, bulk, _ = (phase["until_step"] for phase in built["phases"])
    for step, size, sources in [
        (warm_up, 8, {"web"}),
        (warm_up + 1, 32, {"web", "code"}),
        (bulk + 1, 32, {"best", "code"}),
    ]:
        samples = dprep("inspect", path, "--step", step, "--json").json["samples"]
        assert (len(samples), {sample["source"] for sample in samples}) == (size, sources)
    scores = pq.read_table(folder / "raw/web/part-0.parquet")["score"].to_pylist()
    best = (d for sample in samples if sample["source"] == "best" for d in sample["documents"])
    assert min(scores[document["line"] - 1] for document in best) == 4
    assert list(open_blend(path, "valid").by_source()) == ["best", "code", "manual", "web"]

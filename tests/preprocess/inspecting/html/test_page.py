"""`--html`, and the terminal's trees: the charts show the data, and text stays text."""

import re
import sys
from collections import Counter
from html.parser import HTMLParser
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from dprep.formats.speech.batches import Batches
from dprep.formats.speech.built import open_folder
from dprep.loaders import BlendDataset
from dprep.preprocess import build_blend, build_speech, convert_criteo, inspect, tokenize
from dprep.preprocess.inspecting import figures
from dprep.preprocess.inspecting.html.speech_figures import speech_figures
from tests.criteo_support import write_days
from tests.speech_support import speech_config, stated
from tests.support import (
    blend_config,
    jsonl,
    megatron_shard,
    megatrons_datasets,
    megatrons_tokenizer,
    numbered_source,
    write,
)

MARKUP = "</pre></title><script>alert(1)</script><img src=x>\"'&amp; [red]x[/] \x1b[2J\u202e"
SHOWN = MARKUP.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")
PHASES = [{"until_step": 100, "weights": {"a": 3, "b": 1}}, {"weights": {"b": 1}}]


class Page(HTMLParser):
    """The texts in each kind of element. Reading it checks that it is inert and well nested."""

    def __init__(self, path):
        super().__init__()
        self.texts, self._open = {}, []
        self.feed(source := Path(path).read_text())
        assert not self._open
        assert not re.search(r"url\(|@import|\x1b|\bnan\b", source)

    def handle_starttag(self, tag, attributes):
        assert tag not in ("script", "img", "link", "a", "iframe")
        assert not [name for name, _ in attributes if re.match("on|src|href", name)]
        self._open += [tag] * (tag != "meta")

    def handle_endtag(self, tag):
        assert self._open.pop() == tag

    def handle_data(self, text):
        self.texts.setdefault(self._open[-1] if self._open else "", []).append(text)


@pytest.fixture
def page(dprep, tmp_path):
    def written(*arguments, code=0):
        ran = dprep("inspect", *arguments, "--html", tmp_path / ".pages/page.html")
        assert ran.code == code, ran.err
        return Page(tmp_path / ".pages/page.html").texts

    return written


def two_sources(folder, **settings):
    numbered_source(folder / "a", [5] * 60 + [20] * 10, shards=2)
    numbered_source(folder / "b", [9] * 100)
    usual = {"global_batch_size": 8, "steps": 150, "sources": {"a": "a", "b": "b"}}
    build_blend(config := blend_config(folder, **usual | settings), workers=1)
    return config


def test_a_blends_charts(tmp_path, page):
    found = page(two_sources(tmp_path, phases=PHASES), "--verify")
    titles = ["The mix over training steps", "Epochs per source", "Document lengths"]
    assert found["h2"] == [*titles, "Sources", "Findings"]
    hints = {"step 1 to 25\na: 75%\nb: 25%", "step 126 to 150\na: 0%\nb: 100%"}
    hints |= {"a, 4 to 8: 60", "b, 8 to 16: 100", "a, 16 to 32: 10"}
    assert hints <= set(found["title"])
    assert {f"{600 / 62:.2f}", f"{600 / 112:.2f}", "verified"} <= set(found["span"])


@pytest.mark.parametrize("settings", [{"phases": PHASES}, {"order": "nanoset"}])
def test_the_mix_counts_the_loaders_samples(tmp_path, settings):
    config = two_sources(tmp_path, **settings)
    mix = figures.run_figures(str(config)).mix
    owners = BlendDataset(config)[list(range(1200))]["dataset_id"].tolist()
    counts = [Counter(owners[round(a * 8) : round(b * 8)]) for a, b in pairwise(mix.edges)]
    assert mix.drawn == {"a": [each[0] for each in counts], "b": [each[1] for each in counts]}
    assert (mix.edges[0], mix.edges[-1]) == (0, 150)


def test_a_large_blends_lengths_are_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "DOCUMENTS_READ", 50)
    monkeypatch.setattr(figures, "SAMPLE_BLOCK", 2)
    lengths = figures.run_figures(str(two_sources(tmp_path))).lengths
    assert lengths.estimated
    assert [each.documents for each in lengths.summed()] == pytest.approx([60, 100, 10], abs=3)


def test_trees_in_a_terminal(tmp_path, dprep, monkeypatch):
    config = two_sources(tmp_path, phases=PHASES)
    piped = dprep("inspect", config).out
    assert re.search(r"\|- a +2 +500 +4,800 +600 +50.00%.*\n +`- b +1 +900 ", piped)
    assert f"\n  b  {':' * 40}{'#' * 20}\n" in piped
    assert f"   8 - 15  100  {'#' * 40}\n" in piped
    assert re.search(r"`- part1 +325 +65.00%", dprep("inspect", tmp_path / "a").out)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = dprep("inspect", tmp_path).out
    assert re.search(r"├─ b +megatron +900 tokens +64.29%", shown)
    assert re.search(r"│  └─ \w{32} +blend +1,200 samples", shown)


@pytest.mark.parametrize("weights", [[0.75, 0.25], None])
def test_a_cache_that_megatron_wrote(tmp_path, monkeypatch, page, dprep, weights):
    monkeypatch.chdir(tmp_path)
    names = [str(megatron_shard(name, [[[1] * 8]] * 100, np.uint16)) for name in "xy"]
    megatrons_datasets(
        [400, 0, 0],
        blend=(names if weights else ["x"], weights),
        tokenizer=megatrons_tokenizer(tokenizer_type="NullTokenizer", vocab_size=9),
        random_seed=1,
        sequence_length=8,
        split="1,0,0",
        path_to_cache="cache",
    )
    found = page("cache", "--global-batch-size", 4)
    assert f"step 51 to 100\n{'x: 75%' if weights else 'x: 100%'}" in "\n".join(found["title"])
    assert ("3.01" if weights else "4.01") in found["span"]
    tree = r"\|- x .* 75.00% +4\n +`- y " if weights else r"train x +\w{32} +499 +3,992 +5"
    assert re.search(tree, dprep("inspect", "cache").out)


def test_criteo_and_speech_in_one_folder(tmp_path, page):
    convert_criteo(write_days(tmp_path / "raw", [60]), tmp_path / "clicks", workers=1)
    durations = np.random.default_rng(0).uniform(0.5, 15, 700).round(2)
    train = {"manifest_filepath": stated(tmp_path, durations), "batch_size": 4, "shuffle": True}
    plan = build_speech(speech_config(tmp_path, train_ds=train), 2, workers=1).path
    found = page(tmp_path)
    assert {"Cardinalities", "Padding over steps", "Padding by duration"} <= set(found["h2"])
    columns = inspect(tmp_path / "clicks").sparse_columns
    assert {f"{column.name}: {column.distinct:,}" for column in columns} <= set(found["title"])

    drawn, batches = speech_figures(plan), Batches(open_folder(plan), "train_ds")
    for (start, end), padding in zip(pairwise(drawn.mix.edges), drawn.padding, strict=True):
        own = [
            [batches.record(number).record.entry["duration"] for number in batches.numbers(s, rank)]
            for s in range(int(start), int(end))
            for rank in (0, 1)
        ]
        assert padding == pytest.approx(1 - sum(map(sum, own)) / sum(len(b) * max(b) for b in own))
    assert len(drawn.padding) == 3
    in_runs = speech_figures(plan, memory=5000)
    assert (in_runs.mix, sum(*in_runs.mix.drawn.values())) == (drawn.mix, 700)
    assert in_runs.padding == pytest.approx(drawn.padding)
    ranks = [(s, rank) for s in range(batches.steps) for rank in (0, 1)]
    every = [durations[batches.numbers(*each)] for each in ranks]
    for (low, high), padding in zip(
        pairwise(in_runs.seconds), in_runs.padding_by_seconds, strict=True
    ):
        own = [b for b in every if low < max(b) <= high] or [[1]]
        assert padding == pytest.approx(1 - sum(map(sum, own)) / sum(len(b) * max(b) for b in own))
    assert "a.json" in page(plan, "--step", 1, "--rank", 1)["td"][0]


def test_text_stays_text(tmp_path, page):
    name = "<img src=x onerror=a>"
    corpus = write(tmp_path / f"{name}.jsonl", jsonl([MARKUP]))
    tokenize([corpus], tmp_path / name, tokenizer="bytes", workers=1)
    settings = {"sequence_length": 128, "global_batch_size": 1, "steps": 3, "packing": "best-fit"}
    config = blend_config(tmp_path, sources={f'">{name}': name}, **settings)
    build_blend(config, workers=1)
    assert page(config, "--step", "1:3")["pre"] == [f"\n{SHOWN}<eos>"] * 3
    assert page(tmp_path / name, "--doc", 0)["pre"] == [f"\n{SHOWN}<eos>"]
    assert f'">{name}' in page(config)["span"]
    assert page(config, "--find", f"{corpus}:1")["h2"] == [f"{corpus}:1"]
    assert "<script>" in page(corpus)["pre"][0]
    assert name in page(tmp_path)["td"]


def test_damage_comes_first_and_still_fails(tmp_path, page):
    config = two_sources(tmp_path)
    array = next(tmp_path.glob("cache/*/train-dataset_index.npy"))
    array.write_bytes(array.read_bytes()[:-2] + b"\xff\xff")
    found = page(config, "--verify", code=1)
    assert found["h2"][0] == "Findings"
    assert any(array.name in finding for finding in found["li"])
    write(tmp_path / "b/part0.idx", "junk")
    assert "damaged" in page(tmp_path / "b", "--verify", code=1)["span"]


def test_many_sources_and_none(tmp_path, page):
    sources = {f"s{n}": str(numbered_source(tmp_path / f"s{n}", [9 + n])) for n in range(42)}
    build_blend(config := blend_config(tmp_path, samples=500, sources=sources), workers=1)
    found = page(config)
    assert (found["span"].count("all others"), found["p"].count("and 2 smaller")) == (2, 1)
    assert found["h2"][0] == "The mix over training samples"
    assert "Document lengths" in page(megatron_shard(tmp_path / "empty", [], np.uint16))["h2"]


def test_a_page_replaces_only_a_page(tmp_path, dprep):
    shard = numbered_source(tmp_path, [3]) / "part0.bin"
    before = shard.read_bytes()
    assert "is not a page" in dprep("inspect", tmp_path, "--html", shard).err
    assert shard.read_bytes() == before
    for _ in range(2):
        assert dprep("inspect", shard, "--html", tmp_path / "report", "--json").json["tokens"] == 3


def without_checksum(page):
    """As format version 1 wrote it."""
    return page[: page.rindex("<!--")].replace("dprep page 2", "dprep page 1")


EDITS = {
    "notes appended": lambda page: page + "\nMy notes\n",
    "notes inside": lambda page: page.replace("</body>", "<p>My notes</p></body>"),
    "checksum cut off": lambda page: page[: page.rindex("<!--")],
    "notes appended to version 1": lambda page: without_checksum(page) + "My notes",
    "markup appended to version 1": lambda page: without_checksum(page) + "<html>Notes</html>",
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_page_that_was_edited_is_kept(tmp_path, dprep, edit):
    shards, path = numbered_source(tmp_path / "shards", [3]), tmp_path / "page.html"
    dprep("inspect", shards, "--html", path)
    path.write_text(edited := EDITS[edit](path.read_text()))
    ran = dprep("inspect", shards, "--html", path)
    assert (ran.code, path.read_text()) == (2, edited)
    assert "page.html has been changed since dprep wrote it" in ran.err


def test_a_page_of_version_1_is_replaced(tmp_path, dprep):
    shards, path = numbered_source(tmp_path / "shards", [3]), tmp_path / "page.html"
    dprep("inspect", shards, "--html", path)
    path.write_text(without_checksum(page := path.read_text()))
    assert (dprep("inspect", shards, "--html", path).code, path.read_text()) == (0, page)

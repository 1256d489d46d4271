"""What a blend says of data that it leaves out, and of documents that have changed sides."""

import json
import os
import re
import shlex
import shutil

import pytest

from dprep.loaders import BlendDataset
from dprep.preprocess import build_blend, convert, plan_blend, tokenize
from tests.support import blend_config, jsonl, numbered_source, write

MEGATRON = {"version": "0.16", "tokenizer_type": "NullTokenizer", "vocab_size": 1000}
INTO_TRAINING, HELD_OUT = "held-out documents moved into training", "training documents became held"


def texts(count, name="w"):
    return [f"{name} says {number:04}, and then more" for number in range(count)]


def tokens(folder, out, files, **options):
    inputs = [write(folder / f"{name}.jsonl", jsonl(lines)) for name, lines in files.items()]
    tokenize(inputs, folder / out, tokenizer="bytes", overwrite=True, workers=1, **options)
    return folder / out


def config(folder, path="web", name="blend.yaml", **settings):
    defaults = {"steps": 4, "global_batch_size": 2, "sources": {"web": {"path": path}}}
    return blend_config(folder, name, **defaults | settings)


def warnings_of(path):
    """The same from a plan, a build and a hit."""
    planned = plan_blend(path).warnings
    assert [build_blend(path, workers=1).warnings for _ in "12"] == [planned] * 2
    return planned


@pytest.fixture(params=["recorded", "version 1"])
def earlier(request):
    """Builds a blend, with or without the records that the first release did not write."""

    def build(path):
        folder = build_blend(path, workers=1).path
        with open(manifest := f"{folder}/manifest.json") as file:
            stored = json.load(file)
        if request.param == "version 1":
            del stored["contents"]["excluded_lines"], stored["contents"]["built_in"]
            for source in stored["contents"]["sources"]:
                del source["parts"]
        with open(manifest, "w") as file:
            json.dump(stored, file, indent=1)
        os.utime(manifest, (1, 1))
        return folder

    build.recorded = request.param == "recorded"
    return build


def test_a_source_that_grew(tmp_path, earlier, dprep):
    tokens(tmp_path, "web", {"w": texts(1000)})
    tokens(tmp_path, "web2", {"x": texts(44, "x")})
    old = earlier(first := config(tmp_path, name="old.yaml", split="95,5,0"))
    [warning] = warnings_of(grown := config(tmp_path, ["web", "web2"], split="95,5,0"))
    assert f"42 of its 50 {INTO_TRAINING}" in warning
    assert os.path.basename(old) in warning
    assert not warnings_of(first)
    assert dprep(*shlex.split(re.search("`dprep (.*?)`", warning)[1])).code == 0
    assert not warnings_of(grown)


@pytest.mark.parametrize("order", [{}, {"megatron": MEGATRON}, {"order": "nanoset"}])
@pytest.mark.parametrize(
    ("path", "split"), [("a", "60,40,0"), (["b", "a"], "80,20,0"), (["a", "b"], "90,10,0")]
)
def test_the_counts_are_those_of_the_samples(tmp_path, earlier, order, path, split):
    def documents(config, split):
        index = BlendDataset(config, split=split).index
        return set((index.read(range(index.catalog.splits[split].samples))[0] // 1000).flat)

    numbered_source(tmp_path / "a", [27] * 40, shards=2)
    numbered_source(tmp_path / "b", [27] * 20, first=40)
    settings = {"steps": 400, "eval_samples": 200}
    earlier(old := config(tmp_path, "a", "old.yaml", split="80,20,0", **settings))
    found = "".join(warnings_of(new := config(tmp_path, path, split=split, **settings | order)))
    leaked = documents(old, "valid") & documents(new, "train")
    trained = documents(old, "train") & documents(new, "valid")
    assert leaked or trained
    for moved, total, what in (leaked, 8, INTO_TRAINING), (trained, 32, HELD_OUT):
        assert f" {len(moved)} of its {total} {what}" in found if moved else what not in found


def test_retokenizing(tmp_path, earlier):
    files = {"a": texts(60), "b": texts(40, "b")}
    tokens(tmp_path, "web", files)
    earlier(path := config(tmp_path, split="90,10,0"))
    tokens(tmp_path, "web", files, eos=False, shard_size="1000")
    assert len(plan_blend(path).warnings) == (not earlier.recorded)
    tokens(tmp_path, "web", files | {"c": texts(5, "c")})
    [warning] = plan_blend(path).warnings
    assert (f"4 of its 10 {INTO_TRAINING}" if earlier.recorded else "may have moved") in warning
    tokens(tmp_path, "web", files | {"b": texts(40, "b")[::-1]})
    [warning] = plan_blend(path).warnings
    assert f"of {tmp_path}/{'b.jsonl' if earlier.recorded else 'web'} or their order" in warning


def test_a_shuffled_copy(tmp_path):
    convert(tokens(tmp_path, "web", {"w": texts(100)}), tmp_path / "mixed", shuffle=True)
    build_blend(config(tmp_path, split="90,10,0"), workers=1)
    [warning] = warnings_of(config(tmp_path, "mixed", split="90,10,0"))
    assert "w.jsonl or their order may have changed" in warning


def test_a_continuation_that_meets_the_same_text_under_a_new_name(tmp_path, earlier):
    tokens(tmp_path, "web", {"w": texts(100)})
    tokens(tmp_path, "again", {"w": texts(100), "x": texts(100, "x")}, eos=False)
    old = earlier(config(tmp_path, name="old.yaml", split="90,10,0", cache_dir="elsewhere"))
    steering = {"continue": {"from": old, "after_step": 2}, "split": "90,10,0"}
    continued = config(tmp_path, sources={"web": "web", "new": "again"}, **steering)
    leak, moved = warnings_of(continued)
    assert "source new trains on 10 records that source web is evaluated on" in leak
    assert "source new" in moved
    assert f"10 of its 10 {INTO_TRAINING}" in moved


def test_blends_that_move_nothing_are_not_warned_of(tmp_path, earlier):
    tokens(tmp_path, "web", {"w": texts(100)})
    tokens(tmp_path, "other", {"theirs/w": texts(70, "x")})
    earlier(config(tmp_path, split="90,10,0", exclude=["w.jsonl:3"]))
    for settings in (
        {"path": "other", "split": "50,50,0", "exclude": ["w.jsonl:3"]},
        {"split": "90,5,5", "seed": 1, "exclude": ["w.jsonl:3-4"]},
        {"sources": {"web": "web", "more": "other"}, "split": "90,10,0"},
    ):
        assert not plan_blend(config(tmp_path, **settings)).warnings


@pytest.mark.parametrize("entry", ["w.jsonl:3", {"source": "web", "documents": [2]}])
@pytest.mark.parametrize("moved", [False, True])
def test_an_exclusion_whose_document_has_gone(tmp_path, earlier, entry, moved):
    tokens(folder := tmp_path / "a", "web", {"w": (lines := texts(20))})
    old = earlier(config(folder, exclude=[entry]))
    folder = folder.rename(tmp_path / "b") if moved else folder
    tokens(folder, "web", {"w": lines[:2] + lines[3:]})
    for right in ("w.jsonl:7", {"source": "web", "documents": [6]}):
        assert not plan_blend(config(folder, exclude=[right])).warnings
    [warning] = warnings_of(config(folder, exclude=[entry]))
    assert (f"{folder}/w.jsonl:3," if entry == "w.jsonl:3" else "documents 2 of") in warning
    assert os.path.basename(old) in warning


def test_a_blank_line_shifts_an_exclusion_although_the_shards_stay(tmp_path):
    tokens(tmp_path, "web", {"w": texts(20)})
    build_blend(path := config(tmp_path, exclude=["w.jsonl:3"]), workers=1)
    for content, doubts in (jsonl(texts(20)) + b"\n", 0), (b"\n" + jsonl(texts(20)), 1):
        file = write(tmp_path / "w.jsonl", content)
        tokenize(file, tmp_path / "web", tokenizer="bytes", overwrite=True, workers=1)
        assert ["w.jsonl:3" in warning for warning in warnings_of(path)] == [True] * doubts


def test_a_continuation_that_brings_excluded_documents_back(tmp_path, earlier):
    tokens(tmp_path, "web", {"w": texts(20)})
    tokens(tmp_path, "again", {"w": texts(20)}, eos=False)
    old = earlier(config(tmp_path, exclude=["w.jsonl:3-4"]))
    settings = {"continue": {"from": old, "after_step": 2}, "sources": {"new": "again"}}
    [warning] = warnings_of(config(tmp_path, **settings))
    assert "source new brings back 2 documents" in warning
    assert not plan_blend(config(tmp_path, exclude=["w.jsonl:3-4"], **settings)).warnings


def test_lines_stay_right_when_other_data_comes_first_and_numbers_do_not(tmp_path, earlier):
    tokens(tmp_path, "web", {"w": texts(20)})
    tokens(tmp_path, "web2", {"x": texts(20, "x")})
    earlier(config(tmp_path, exclude=(lines := ["w.jsonl:3"])))
    numbers = [{"source": "web", "documents": [2]}]
    assert not plan_blend(config(tmp_path, ["web2", "web"], exclude=lines)).warnings
    assert not plan_blend(config(tmp_path, ["web", "web2"], exclude=numbers)).warnings
    [warning] = plan_blend(config(tmp_path, ["web2", "web"], exclude=numbers)).warnings
    assert "documents 2 of source web" in warning


def test_only_lines_of_a_file_that_changed_are_doubted(tmp_path):
    files = {"a": texts(9), "b": texts(9, "b"), "c": texts(9, "c")}
    tokens(tmp_path, "web", files)
    build_blend(path := config(tmp_path, exclude=["a.jsonl", "b.jsonl:3", "c.jsonl:3"]), workers=1)
    tokens(tmp_path, "web", files | {"a": texts(5), "c": texts(8, "c")}, eos=False)
    [warning] = warnings_of(path)
    assert "c.jsonl:3" in warning


@pytest.mark.parametrize("inner", ["more", "v1.5", "by/year"])
@pytest.mark.parametrize("ours", [True, False])
def test_nested_folders_are_not_left_out_in_silence(tmp_path, inner, ours):
    outer = tokens(tmp_path, "n", {"w": texts(20)})
    build_blend(path := config(tmp_path, "n", cache_dir="n/cache"), workers=1)
    write(outer / "model/weights.bin", b"no shard")
    shutil.move(tokens(tmp_path, "made", {"x": texts(20, "x")}), nested := outer / inner)
    if not ours:
        shutil.rmtree(nested / ".dprep")
        (nested / "manifest.json").unlink()
    what = "is another job's" if ours else "holds other shards"
    expected = [f"{nested} {what}, and was left out"]
    assert warnings_of(path) == convert(outer, tmp_path / "out").warnings == expected
    for spelling in ("n*", "n/manifest.json"):
        assert plan_blend(config(tmp_path, spelling)).warnings == expected
    assert not plan_blend(config(tmp_path, sources={"a": "n", "b": f"n/{inner}"})).warnings

"""`--step` and `--find`: traced text is the source lines, and is what the loaders give."""

import json
import random
import re
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from dprep.formats.blend import search
from dprep.formats.errors import DprepError
from dprep.formats.tokens.megatron import MegatronStore
from dprep.loaders import BlendDataset, RankSampler
from dprep.preprocess import build_blend, convert, find_steps, inspect_steps, tokenize
from dprep.preprocess.inspecting.trace.samples import repetition
from tests.support import (
    EOS,
    GPT2,
    blend_config,
    jsonl,
    megatron_shard,
    megatrons_datasets,
    megatrons_tokenizer,
    prose,
    write,
)

BATCH, STEPS, LENGTH = 4, 30, 24
SOURCES = {"web": {"path": "../web", "weight": 2}, "code": {"path": "../code", "weight": 1}}
PHASES = [{"until_step": 9, "weights": {"web": 1}}, {"weights": {"web": 1, "code": 3}}]
BY_PHASE = {"sources": {"web": "../web", "code": "../code"}, "phases": PHASES}
MEGATRON = {"megatron": {"version": "0.16", "tokenizer_type": "NullTokenizer", "vocab_size": 256}}
KINDS = {
    "concat": {},
    "phases": BY_PHASE,
    "best-fit": {"packing": "best-fit"},
    "nanoset": {"order": "nanoset"},
    "megatron": MEGATRON,
    "megatron-phases": MEGATRON | BY_PHASE,
    "converted": {"sources": {"mixed": "../mixed"}},
    "continued": {
        "continue": {"from": "../concat/blend.yaml", "after_step": 10},
        "skip_steps": "12-13",
        "exclude": ["../text/a.jsonl:1"],
    },
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Three files with blank lines, in several shards and two formats, and every kind of blend."""
    root, rng = tmp_path_factory.mktemp("trace"), random.Random(0)
    for name in "abc":
        texts = ["".join(rng.choices("abc xyz\n", k=rng.randint(1, 70))) for _ in range(12)]
        lines = [jsonl([text]) + b"\n" * rng.choice([0, 0, 2]) for text in texts]
        write(root / f"text/{name}.jsonl", b"".join(lines))
    options = {"tokenizer": "bytes", "workers": 1}
    tokenize([root / "text/[ab].jsonl"], root / "web", shard_size=450, **options)
    tokenize([root / "text/c.jsonl"], root / "code", **options)
    convert(
        [root / "web", root / "code"], root / "mixed", format="nanotron", shuffle=True, workers=1
    )
    for kind, settings in KINDS.items():
        built(root / kind, **settings)
    return root


def built(folder, **settings):
    usual = {"sequence_length": LENGTH, "global_batch_size": BATCH, "steps": STEPS}
    config = blend_config(folder, **usual | {"sources": SOURCES} | settings)
    build_blend(config, workers=1)
    return config


def source_text(file, line):
    return json.loads(Path(file).read_text().split("\n")[line - 1])["text"]


def source_ids(part):
    ids = [*source_text(part.file, part.line).encode(), EOS]
    return ids[part.offset : part.offset + part.length]


def decoded(ids):
    return "".join("<eos>" if token == EOS else chr(token) for token in ids)


def all_lines(root):
    for path in sorted(root.glob("text/*")):
        numbered = enumerate(path.read_text().split("\n"), 1)
        yield from ((str(path), number) for number, line in numbered if line)


@pytest.mark.parametrize("kind", KINDS)
def test_traced_text_is_the_source_lines_and_what_is_trained_on(root, kind):
    config = root / kind / "blend.yaml"
    report, data = inspect_steps(config, 1, STEPS), BlendDataset(config)
    assert [(s.step, s.sample) for s in report.samples] == [
        (sample // BATCH + 1, sample) for sample in range(STEPS * BATCH)
    ]
    for sample in report.samples:
        ids = [token for part in sample.documents for token in source_ids(part)]
        assert sample.text == decoded(ids)
        for part in sample.documents:
            assert sample.text[slice(*part.text_span)] == decoded(source_ids(part))
            assert sample.source in ("mixed", "code" if part.file.endswith("c.jsonl") else "web")
        item = data[sample.sample]
        assert [*item["tokens"].tolist(), int(item["labels"][-1])][: len(ids)] == ids
        assert sample.trained_tokens == item["loss_mask"].sum()
        assert sample.padding == max(0, LENGTH - len(ids))
    assert inspect_steps(report.path, 7).samples == report.samples[6 * BATCH : 7 * BATCH]


@pytest.mark.parametrize("kind", KINDS)
def test_find_is_the_inverse_of_step(root, kind, monkeypatch):
    monkeypatch.setattr(search, "_BLOCK", 7)
    config, expected = root / kind / "blend.yaml", defaultdict(list)
    report = inspect_steps(config, 1, STEPS)
    for sample in report.samples:
        for part in sample.documents:
            expected[part.file, part.line] += [(sample.step, sample.sample, part.offset)]
    for file, line in all_lines(root):
        found = find_steps(report.path, f"{file}:{line}")
        [document] = found.documents
        assert (document.file, document.line) == (file, line)
        assert [(s.step, s.sample, s.offset) for s in document.samples] == expected[file, line]
        assert found.steps == sorted({step for step, _, _ in expected[file, line]})


@pytest.mark.parametrize(("ranks", "micro"), [(1, 4), (2, 1), (2, 3), (3, 2), (4, 3)])
def test_a_rank_gets_what_its_sampler_yields(root, ranks, micro):
    config = root / "concat/blend.yaml"
    for rank in range(ranks):
        flags = {"rank": rank, "world_size": ranks, "micro_batch_size": micro}
        report = inspect_steps(config, 1, 4, global_batch_size=36, **flags)
        batches = RankSampler(STEPS * BATCH, micro, rank, ranks)
        assert [s.sample for s in report.samples] == [n for batch in batches for n in batch]
        assert {s.rank for s in report.samples} == {rank}
        assert "the config's have 4" in report.warnings[0]


def test_find_says_why_nothing_trains_on_a_line(root):
    config = built(root / "held", split="2,1,0", steps=1, exclude=["a.jsonl:1"])
    notes = [find_steps(config, f"{f}:{n}").documents[0].note for f, n in all_lines(root)]
    assert notes[0] == "it is excluded"
    assert notes[-2] == "it is in the valid split"
    assert {None, "the run does not draw it"} < set(notes)


def test_a_source_that_the_run_left_behind_may_be_gone(root):
    shutil.copytree(root / "code", root / "old")
    first = built(root / "before", sources={"old": "../old", "web": "../web"})
    onward = {"continue": {"from": str(first), "after_step": 5}}
    config = built(root / "after", sources={"web": "../web"}, **onward)
    folder = inspect_steps(config, 1).path
    shutil.rmtree(root / "old")
    report = inspect_steps(folder, 1, 6)
    assert {(s.source, s.text is None) for s in report.samples} == {("old", True), ("web", False)}
    assert report.warnings == ["source old is gone or has changed, so it cannot be read"]


def test_a_real_tokenizer_and_a_table(tmp_path):
    texts = [f"{text}\n{number}" for number, text in enumerate(prose(20, longest=12))]
    write(tmp_path / "t.csv", "text\n" + "".join(f'"{text}"\n' for text in texts))
    tokenize([tmp_path / "t.csv"], tmp_path / "t", tokenizer=GPT2, workers=1)
    config = built(tmp_path, sources={"t": "t"}, packing="best-fit", sequence_length=128, steps=2)
    found = {
        part.line: sample.text[slice(*part.text_span)]
        for sample in inspect_steps(config, 1, 2).samples
        for part in sample.documents
    }
    assert found == {2 + 2 * n: f"{text}<|endoftext|>" for n, text in enumerate(texts)}
    with pytest.raises(DprepError, match=r"(?s)starts at line 5 .* One starts at line 4\."):
        find_steps(config, "t.csv:5")


@pytest.mark.parametrize("packing", ["concat", "best-fit"])
def test_a_loss_mask_marks_what_is_trained(tmp_path, packing, dprep):
    texts = [f"ask {n} ANSWER_{'X' * n} more" for n in range(9)]
    rows = [
        {"input_ids": [*t.encode()], "loss_mask": [int("A" <= c <= "_") for c in t]} for t in texts
    ]
    write(tmp_path / "rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    convert([tmp_path / "rows.jsonl"], tmp_path / "t", format="megatron", workers=1)
    sources = {"t": {"path": "t", "tokenizer": "bytes"}}
    config = built(tmp_path, sources=sources, packing=packing, steps=3)
    for sample in inspect_steps(config, 1, 3).samples:
        marked = [at for low, high in sample.trained_spans for at in range(low, high)]
        assert marked == [at for at, c in enumerate(sample.text) if at and "A" <= c <= "_"]
        assert sample.trained_tokens == len(marked)
    assert re.search(r"ask \d ⟦ANSWER_X*⟧ more", dprep("inspect", config, "--step", "1:3").out)


def test_lines_are_found_in_any_block_of_the_origins(tmp_path):
    """A block has 16,384 documents."""
    rng = random.Random(1)
    write(
        tmp_path / "t.jsonl",
        b"".join(jsonl([f"{n}"]) + b"\n" * rng.randint(0, 2) for n in range(45_000)),
    )
    tokenize([tmp_path / "t.jsonl"], tmp_path / "t", tokenizer="bytes", workers=1)
    config = built(tmp_path, sources={"t": "t"}, sequence_length=3, global_batch_size=1)
    for step in range(1, STEPS + 1):
        for part in inspect_steps(config, step).samples[0].documents:
            assert source_text(part.file, part.line) == str(part.document)


def test_repetition():
    rng = np.random.default_rng(0)
    fresh = rng.integers(0, 50_000, 2000)
    assert repetition(fresh) == repetition(fresh[:1]) == repetition(fresh[:0]) == 0
    assert repetition(np.tile(fresh[:1000], 2)) == round(993 / 1993, 4)
    for size in range(1, 200, 7):
        tokens, run = rng.integers(0, 2, size).astype("u2"), max(1, min(8, size // 4))
        runs = [tuple(tokens[at : at + run]) for at in range(size - run + 1)]
        assert repetition(tokens) == pytest.approx(1 - len(set(runs)) / len(runs), abs=1e-4)


def megatron_builds(blend, samples, **settings):
    tokenizer = megatrons_tokenizer(tokenizer_type="NullTokenizer", vocab_size=1000)
    usual = {"random_seed": 5, "sequence_length": 12, "split": "8,2,0", "path_to_cache": "cache"}
    return megatrons_datasets(
        [samples, 2, 0], blend=blend, tokenizer=tokenizer, **usual | settings
    )[0]


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    """Sentence-level shards of two dtypes, with empty documents, by Megatron's own writer."""
    monkeypatch.chdir(tmp_path)
    rng, documents = random.Random(2), {}
    for name, dtype in ("x", np.uint16), ("y", np.int32):
        documents[name] = [
            [rng.choices(range(97, 123), k=rng.randint(1, 20)) for _ in range(rng.randint(0, 3))]
            for _ in range(15)
        ]
        megatron_shard(name, documents[name], dtype)
    return {name: [[t for s in each for t in s] for each in own] for name, own in documents.items()}


@pytest.mark.parametrize("blend", [(["x", "y"], [0.7, 0.3]), (["x", "y"], None), (["y"], None)])
def test_a_cache_that_megatron_wrote(theirs, tmp_path, monkeypatch, blend):
    data = megatron_builds(blend, 60)
    monkeypatch.chdir(tmp_path.parent)  # its paths are relative to where it ran
    cache, steps, expected = tmp_path / "cache", min(60, len(data)) // 3, defaultdict(list)
    report = inspect_steps(cache, 1, steps, global_batch_size=3, tokenizer="bytes")
    assert (len(report.samples), report.warnings) == (3 * steps, [])
    for sample in report.samples:
        item = data[sample.sample]
        ids = [*item["tokens"].tolist(), int(item["labels"][-1])]
        assert sample.text == decoded(ids)
        assert sample.source == blend[0][item.get("dataset_id", 0)]
        for part in sample.documents:
            assert (part.shard, part.file) == (str(tmp_path / sample.source), None)
            whole = theirs[sample.source][part.document_in_shard]
            assert sample.text[slice(*part.text_span)] == decoded(
                whole[part.offset :][: part.length]
            )
            expected[sample.source, part.document_in_shard].append(sample.sample)
    for name in blend[0]:
        for number in range(15):
            [found] = find_steps(cache, f"{name}:{number}", global_batch_size=3).documents
            assert [s.sample for s in found.samples if s.step <= steps] == expected[name, number]


def test_doubtful_caches(theirs, dprep):
    def ask(path="cache", *flags):
        return dprep("inspect", path, "--step", 1, "--global-batch-size", 2, *flags)

    first = megatron_builds((["x", "y"], [1, 1]), 10)
    ran = ask("cache", "--json")
    assert "pass --tokenizer" in ran.err
    assert ran.json["samples"][1]["ids"][:-1] == first[1]["tokens"].tolist()
    assert "Pass the --global-batch-size" in dprep("inspect", "cache", "--step", 1).err
    assert "a blend in this folder" in ask(next(Path("cache").glob("*GPT*-train-desc*"))).err

    second = megatron_builds((["y"], None), 10, random_seed=6)
    ran = ask()
    [choice] = [line.split()[0] for line in ran.err.splitlines() if "seed 6, y" in line]
    assert (ran.code, "training data of 2 runs" in ran.err) == (1, True)
    assert ask(choice, "--json").json["samples"][0]["ids"][:-1] == second[0]["tokens"].tolist()

    megatron_builds((["x"], None), 10, path_to_cache=None)
    assert "caches no blend's order" in ask("x/cache/GPTDataset_indices").err
    store = MegatronStore("y")
    sequences = [[[1] * int(size)] for size in store.read(0, store.documents).sequence_lengths]
    megatron_shard("y", sequences * 4, np.int32)
    assert "may have changed since" in ask(choice).err
    Path("y.idx").unlink()
    assert "names the shard y, which is not there" in ask(choice).err


def test_a_cache_over_dpreps_shards_has_their_lines(root):
    report = inspect_steps(root / "megatron/blend.yaml", 3)
    found = inspect_steps(f"{report.path}/megatron", 3, global_batch_size=BATCH)
    assert [(s.text, [(p.file, p.line) for p in s.documents]) for s in found.samples] == [
        (s.text, [(p.file, p.line) for p in s.documents]) for s in report.samples
    ]


def test_the_command_line(root, dprep, monkeypatch):
    monkeypatch.chdir(root)
    config = "concat/blend.yaml"
    [sample, *_] = dprep("inspect", config, "--step", "5:6", "--json").json["samples"]
    part = sample["documents"][0]
    place = f"text/{Path(part['file']).name}:{part['line']}"
    shown = dprep("inspect", config, "--step", "5:6").out
    assert f"Sample 16, source {sample['source']}, repetition" in shown
    assert f"    {place}, tokens {part['offset']} to" in shown
    in_shard = f"{part['shard']}.bin:{part['document_in_shard']}"
    for name in place, in_shard, f"{sample['source']}:{part['document']}":
        assert 5 in dprep("inspect", config, "--find", name, "--json").json["steps"]
    assert "\n  5 " in dprep("inspect", config, "--find", place).out


def test_documents_stay_text_and_a_terminal_gets_excerpts(tmp_path, dprep, monkeypatch):
    text = "\x1b[2J[bold]x[/]\rover\nStep 9: 1 sample" + "-" * 900 + "end"
    write(tmp_path / "t.jsonl", jsonl([text]))
    tokenize([tmp_path / "t.jsonl"], tmp_path / "t", tokenizer="bytes", workers=1)
    config = built(tmp_path, sources={"t": "t"}, packing="best-fit", sequence_length=1000)
    piped = dprep("inspect", config, "--step", 1).out
    assert "    | \\x1b[2J[bold]x[/]\\rover\n    | Step 9: 1 sample" + "-" * 900 in piped
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "more characters: pass --full]" in dprep("inspect", config, "--step", 1).out
    assert dprep("inspect", config, "--step", 1, "--full").out == piped


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--step 0", 1, "there is no step 0: there are 30, counted from 1"),
        ("--step 29:31", 1, "there is no step 31"),
        ("--step 3:2", 2, "the last step comes before the first"),
        ("--step 1 --rank 1", 2, "both --world-size and --micro-batch-size"),
        ("--step 1 --rank 2 --world-size 2 --micro-batch-size 1", 2, "expected 0 to 1"),
        ("--step 1 --world-size 3 --micro-batch-size 1", 2, "does not divide"),
        ("--step 1 --find a.jsonl:1", 2, "separate questions"),
        ("--rank 1", 2, "--rank goes with --step or --find"),
        ("--find a.jsonl", 2, "expected FILE:LINE"),
        ("--find d.jsonl:1", 1, "no document is known to come from d.jsonl"),
        ("--find a.jsonl:900", 1, "starts at line 900"),
        ("--find shard-00000:0", 1, "Give more of its path"),
        ("--find web:24", 1, "source web has no document 24"),
    ],
)
def test_refusals(root, dprep, flags, code, message):
    ran = dprep("inspect", root / "concat/blend.yaml", *flags.split())
    assert (ran.code, message in ran.err) == (code, True), ran.err


@pytest.mark.parametrize("kind", ["concat", "best-fit", "nanoset", "cache"])
def test_damaged_indices_give_an_answer_or_an_error(root, kind, tmp_path, dprep):
    folder = Path(inspect_steps(root / kind.replace("cache", "megatron") / "blend.yaml", 1).path)
    copy = shutil.copytree(folder / "megatron" if kind == "cache" else folder, tmp_path / "copy")
    rng, codes = random.Random(kind), set()
    for _ in range(4):
        path = rng.choice(sorted(copy.glob("*train-*.npy")))
        values = (whole := np.load(path)).copy()
        if rng.random() < 0.2:
            values = values[: rng.randrange(len(values))].astype(rng.choice([values.dtype, "f4"]))
        else:
            wrong = rng.choice([-1, -9, 0, 3, 9999, np.iinfo(values.dtype).max])
            values.flat[rng.sample(range(values.size), -(-values.size // 9))] = np.array(wrong)
        np.save(path, values)
        for question in (
            ["--step", "1:30"],
            ["--find", "a.jsonl:1"],
            ["--html", tmp_path / "p.html"],
        ):
            codes.add(dprep("inspect", copy, "--global-batch-size", BATCH, *question).code)
        np.save(path, whole)
    assert codes == {0, 1}


@pytest.mark.parametrize("source", ["tokens", "converted"])
def test_a_file_is_found_at_its_new_path_after_the_tree_has_moved(tmp_path, source):
    old, new = tmp_path / "old", tmp_path / "new"
    for name in "web", "code":
        write(old / name / "a.jsonl", jsonl([name * 30]))
    tokenize([old / "web", old / "code"], old / "tokens", tokenizer="bytes", workers=1)
    convert([old / "tokens"], old / "converted", format="nanotron", workers=1)
    old.rename(new)
    config = built(new, sources={"all": source})

    def found(path):
        [document] = find_steps(config, f"{path}:1").documents
        return document.file, document.tokens

    assert found(new / "web/a.jsonl") == (str(old / "web/a.jsonl"), 91)
    assert found(new / "code/a.jsonl") == (str(old / "code/a.jsonl"), 121)
    with pytest.raises(DprepError, match="no document is known"):
        found(write(new / "books/a.jsonl", jsonl(["another file of that name"])))


def test_a_moved_file_is_known_by_its_content_and_never_guessed(tmp_path):
    texts = {"one": "twin", "two": "twin", "three": "single"}
    paths = [write(tmp_path / name / "a.jsonl", jsonl([text * 30])) for name, text in texts.items()]
    tokenize(paths, tmp_path / "tokens", tokenizer="bytes", workers=1)
    config = built(tmp_path, sources={"all": "tokens"})
    twin, single = (path.parent.rename(f"{path.parent}-moved") / "a.jsonl" for path in paths[1:])
    assert find_steps(config, f"{single}:1").documents[0].file == str(paths[2])
    with pytest.raises(DprepError, match=r"could be \S+one/a.jsonl or \S+two/a.jsonl\s"):
        find_steps(config, f"{twin}:1")
    with pytest.raises(DprepError, match="no document is known"):
        find_steps(config, f"{write(tmp_path / 'v2/three/a.jsonl', jsonl('x'))}:1")

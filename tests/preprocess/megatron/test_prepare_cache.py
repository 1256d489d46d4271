"""The installed megatron-core finds our files, and they are the ones that it would write."""

import json
import random
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from dprep.formats.blend.megatron_cache import cache_output
from dprep.formats.errors import DprepError, repeated_flag
from dprep.loaders import BlendDataset
from dprep.preprocess import build_blend, inspect, prepare_cache, tokenize
from dprep.preprocess.indexing.tasks import InterleaveTask
from dprep.preprocess.megatron.data_lists import read_list
from dprep.preprocess.megatron.identifiers import identifiers
from dprep.preprocess.megatron.training_flags import parse_training_flags
from tests.support import (
    GPT2,
    blend_config,
    jsonl,
    megatron_formats,
    megatron_shard,
    megatrons_datasets,
    megatrons_tokenizer,
    shared,
    stamps,
    visible_files,
    write,
)

NULL = "--tokenizer-type", "NullTokenizer", "--vocab-size", 1000
BASE = "--data-cache-path", "ours", "--seq-length", 4, "--global-batch-size", 2
NOT_DATA = (
    "--num-layers",
    2,
    "--lr",
    "1e-4",
    "--bf16",
    "--data-parallel-random-init",
    "--no-data-sharding",
)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def prepare(*flags, version="0.16", **options):
    return prepare_cache(flags, megatron_version=version, **options)


def null_tokenizer():
    return megatrons_tokenizer(tokenizer_type="NullTokenizer", vocab_size=1000)


def blend_from(words):
    megatron_formats()
    from megatron.core.datasets.utils import get_blend_from_list

    return get_blend_from_list(words)


def random_shard(prefix, rng, documents):
    def sequence():
        return rng.choices([1000, *range(1, 12)], k=rng.choice([0, *[rng.randint(1, 30)] * 9]))

    content = [[sequence() for _ in range(rng.choice([0, 1, 1, 1, 3]))] for _ in range(documents)]
    return str(megatron_shard(prefix, content, rng.choice([np.uint16, np.int32])))


def assert_megatron_hits(sizes, **settings):
    """Also that what it builds for itself is the same, file for file."""
    before = stamps(Path("ours"))
    found = megatrons_datasets(sizes, path_to_cache="ours", **settings)
    assert stamps(Path("ours")) == before
    megatrons_datasets(sizes, path_to_cache="theirs", **settings)
    assert visible_files(Path("ours")) == visible_files(Path("theirs"))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_command_lines(seed):
    rng = random.Random(seed)
    prefixes = [
        random_shard(name, rng, rng.randint(90, 300)) for name in ["a", "./b", "ç", "d", "e"]
    ]
    full = seed % 8 == 0

    def words():
        chosen = rng.sample(prefixes, rng.choice([1, 2, 3, 5]))
        if full or rng.random() < 0.3:
            return chosen
        return [w for p in chosen for w in (str(rng.choice([1, 30, rng.random()])), p)]

    batch, iters, interval, evals = (
        rng.randint(low, high) for low, high in [(1, 8), (1, 400), (5, 90), (0, 9)]
    )
    settings = {"random_seed": rng.randrange(2**32), "sequence_length": rng.randint(2, 20)}
    flags = [*NULL, *NOT_DATA, "--data-cache-path=ours", "--global-batch-size", batch]
    flags += ["--seed", settings["random_seed"], "--seq-length", settings["sequence_length"]]
    flags += ["--eval-interval", interval, "--eval-iters", evals, *["--full-validation"] * full]
    flags += ["--train-samples", iters * batch] if seed % 2 else ["--train-iters", iters]
    if seed % 5 < 3:
        listed, split = words(), rng.choice(["80,10,10", "3, 1", "100,0,0", "0.7,0,0.3", "1/1/1"])
        settings |= {"blend": blend_from(listed), "split": split}
        path = write(Path("list.txt"), "\n".join(listed))
        flags += [
            "--split",
            split,
            *(["--data-path", *listed] if seed % 5 else ["--data-args-path", path]),
        ]
    else:
        lists = {"train": words(), "valid": words(), "test": rng.choice([None, words()])}
        settings["blend_per_split"] = list(map(blend_from, lists.values()))
        if full and seed % 16:
            flags.append("--multiple-validation-sets")
            settings |= {"multiple_validation_sets": True, "full_validation": True}
        if seed % 5 == 3:
            flags += [w for split, ws in lists.items() if ws for w in (f"--{split}-data-path", *ws)]
        else:
            lists["train"] = " ".join(lists["train"])
            flags += ["--per-split-data-args-path", write(Path("lists.json"), json.dumps(lists))]
    sizes = [
        iters * batch,
        None if full else (iters // interval + 1) * evals * batch,
        evals * batch,
    ]
    assert prepare(*flags).built
    assert_megatron_hits(sizes, tokenizer=null_tokenizer(), **settings)


def test_large_shuffles_and_many_blocks(monkeypatch):
    monkeypatch.setattr("dprep.preprocess.megatron.gpt_index.BLOCK_ROWS", 999)
    monkeypatch.setattr("dprep.preprocess.indexing.sample_starts.BLOCK_ROWS", 100)
    prefix = random_shard("a", random.Random(0), 9000)
    prepare(*NULL, *BASE, "--data-path", prefix, "--train-iters", 44_000, "--eval-iters", 0)
    settings = {"blend": ([prefix], None), "split": "969, 30, 1", "sequence_length": 4}
    assert_megatron_hits([88_000, 0, 0], tokenizer=null_tokenizer(), random_seed=1234, **settings)


@pytest.fixture
def example():
    megatron_shard("a", [[[1] * size] for size in (5, 3, 7, 4, 6)], np.uint16)
    megatron_shard("b", [[[1] * size] for size in (9, 2, 8)], np.uint16)
    return *BASE, "--split", "100,0,0", "--eval-iters", 0


@pytest.mark.parametrize(
    ("version", "data", "digest"),
    [
        ("0.16", ["--train-iters", 4, "--data-path", "a"], "8ab240b55769d1a98412ded5a4cdc161"),
        (
            "0.16",
            ["--train-iters", 5, "--data-path", 30, "a", 70, "b"],
            "9731a101df55d62e75b894e145920632",
        ),
    ],
)
def test_hashes_that_megatron_gave(example, version, data, digest):
    prepare(*example, *NULL, *data, version=version)
    assert list(Path("ours").glob(f"{digest}-*-train-description.txt"))


def test_every_releases_tokenizer_identifiers(example):
    recorded = json.loads(shared("megatron-tokenizer-identifiers.json").read_text())
    assert len(recorded) == 40
    for entry in recorded:
        flags = *example, *entry["flags"].split(), "--data-path", "a", "--train-iters", 1
        [split] = prepare(*flags, version=entry["megatron_core"]).splits
        described = json.loads(Path(f"ours/{split.name}-description.txt").read_text())
        assert list(described["tokenizer"].items()) == list(entry["identifiers"].items())


def parsed(*flags, version=16):
    return parse_training_flags(list(map(str, [*BASE, "--data-path", "a", *flags])), version)


def test_tokenizer_options_reach_the_key(sentencepiece_model):
    hugging_face = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": GPT2}
    pieces = {"tokenizer_type": "Llama2Tokenizer", "tokenizer_model": str(sentencepiece_model)}
    for settings, switch in (
        (hugging_face, "tokenizer_hf_use_fast"),
        (pieces, "tokenizer_sentencepiece_legacy"),
    ):
        theirs = megatrons_tokenizer(**settings, **{switch: True}, tokenizer_special_tokens=["<x>"])
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
        flags += [f"--{switch.replace('_', '-')}", "--tokenizer-special-tokens", "<x>"]
        ours = identifiers(parsed(*flags, "--train-iters=1", "--eval-iters=0").tokenizer, 16)
        assert list(ours.items()) == list(theirs.unique_identifiers.items())


@pytest.mark.parametrize(
    ("version", "flags", "sizes"),
    [
        (21, "--train-iters 2500", [(5000, 200, 200)]),
        (14, "--train-iters 2500", [(5000, 600, 200)]),
        (16, "--train-samples 41 --eval-interval 10 --eval-iters 3", [(41, 18, 6)]),
        (16, "--train-iters 20 --eval-interval 10 --skip-train", [(40, 200, 200)]),
        (
            18,
            "--train-iters 30 --eval-interval 10 "
            "--start-eval-at-iter 25 --eval-global-batch-size 5",
            [(60, 1000, 500)],
        ),
        (
            16,
            "--train-samples 40 --eval-iters 0 --phase-transition-iterations 3,8",
            [(6, 0, 0), (10, 0, 0), (24, 0, 0)],
        ),
    ],
)
def test_sizes(version, flags, sizes):
    assert parsed(*NULL, *flags.split(), version=version).sizes == sizes


@pytest.mark.parametrize("samples", [500, 30_000])
def test_a_batch_size_ramp_counts_iterations_as_megatron_does(samples):
    megatron_formats()
    from megatron.core.num_microbatches_calculator import RampupBatchsizeNumMicroBatchesCalculator

    calculator = RampupBatchsizeNumMicroBatchesCalculator(32, 1, 1, False, 0, 4, 4, 1000)
    iterations = consumed = 0
    while consumed <= min(1000, samples):
        calculator.update(consumed, False)
        consumed += calculator.get_current_global_batch_size()
        iterations += 1
    iterations += max(0, samples - consumed) // 32
    flags = "--global-batch-size 32 --rampup-batch-size 4 4 1000 --eval-interval 1 --eval-iters 1"
    data = parsed(*NULL, *flags.split(), "--train-samples", samples)
    assert data.sizes == [(samples, (iterations + 1) * 32, 32)]


def test_changed_data_is_rebuilt_and_nothing_else_is(example):
    flags = *example, *NULL, "--train-iters", 5, "--data-path", 30, "a", 70, "b"
    assert prepare(*flags).tasks_run == 3
    before = stamps(Path("ours"))
    assert not prepare(*flags).built
    assert stamps(Path("ours")) == before
    other = prepare(*flags, "--seed", 1)
    assert not prepare(*flags).built
    for path in Path("ours").glob("*description.txt"):
        if '"random_seed": 1,' in path.read_text():
            for file in Path("ours").glob(f"{path.name[:32]}*"):
                file.unlink()

    megatron_shard("b", [[[1] * size] for size in (9, 2, 8) * 4], np.uint16)
    assert prepare(*flags).tasks_run == 2 < other.tasks_run
    settings = {"blend": (["a", "b"], [30.0, 70.0]), "split": "100,0,0", "sequence_length": 4}
    assert_megatron_hits([10, 0, 0], tokenizer=null_tokenizer(), random_seed=1234, **settings)


def test_a_three_column_list_gets_a_copy_that_megatron_can_read(dprep, example):
    listed = write(Path("list.txt"), "0.3 a books\r\n0.7 b web\r\n")
    flags = *example, *NULL, "--train-iters", 5, "--data-args-path", listed
    result = dprep("megatron", "prepare-cache", "--megatron-version", "0.16", *flags)
    [copy] = Path("ours").absolute().glob("data-args-*.txt")
    assert f"--data-args-path {copy}" in result.out
    assert blend_from(copy.read_text().split()) == (["a", "b"], [0.3, 0.7])


@pytest.mark.parametrize("options", [{}, {"overwrite": True}, {"dry_run": True}])
@pytest.mark.parametrize("edited", ["0.4 a\n0.6 b\n", "0.3 a\n0.7 b\n0.5 ./a\n"])
def test_an_edit_to_the_copy_of_a_list_is_never_undone(example, edited, options):
    flags = *example, *NULL, "--train-iters", 5, "--data-args-path"
    listed = write(Path("list.txt"), "0.3 a books\n0.7 b web\n")
    copy = Path(prepare(*flags, listed).flags[1])
    assert not prepare(*flags, listed).built

    write(copy, edited)
    with pytest.raises(DprepError, match=f"{copy.name} has been edited"):
        prepare(*flags, listed, **options)
    assert copy.read_text() == edited
    assert prepare(*flags, copy.rename("edited.txt")).built
    assert prepare(*flags, listed).flags[1] == str(copy)
    assert copy.read_text() == "0.3 a\n0.7 b\n"


@pytest.mark.parametrize(("name", "shards"), [("books", 3), ("dolma", 2419)])
def test_public_lists(name, shards):
    found, copy = read_list(str(shared(f"blends/alcf/{name}.txt")))
    assert len(found.prefixes) == shards
    assert blend_from(copy.split()) == found


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--mock-data"], "cannot honour --mock-data: .*makes up its tokens"),
        (["--fim-data"], "cannot honour --fim-data: .*GPTFIMDataset"),
        (["--sft"], "cannot honour --sft: .*whole records"),
        (["--use-varlen-dataset"], "cannot honour --use-varlen-dataset: .*whole records"),
        (["--train-full-dataset"], "cannot honour --train-full-dataset: .*external data loader"),
        (["--tokenizer-metadata=m.json"], "cannot honour --tokenizer-metadata: .*cache key"),
        (["--use-checkpoint-args"], "replace it with the --tokenizer-type"),
        (["--yaml-cfg", "run.yaml"], "replace it with the flags"),
        (["--step-batch-size-schedule", "0:2"], "0.16 has no --step-batch-size-schedule"),
        (["--data-shuffle-window", 5], "--data-shuffle-window seems to concern data"),
        (["--train-iter", 5], "--train-iter seems to concern data"),
        (["--eval-global-batch-size", 4], "0.16 has no --eval-global-batch-size"),
        (["--tokenizer-type", "SFTTokenizer"], "cache key for SFTTokenizer"),
        (["--train-data-path", "a"], "exactly one of --data-path"),
        (["--data-path", 1, "a", "b"], "a weight before every prefix"),
        (["--data-path", 0, "a", 1, "b"], "weights above 0"),
        (["--data-path", "c"], r"c\.bin is missing"),
        (["--data-path", "a.bin"], "needs each shard's prefix"),
        (["--mid-level-dataset-surplus", "nan"], "expected a share from 0 up"),
        (["--split", "99,1"], "the valid split of a is empty"),
        (["--eval-iters", 1], "needs an --eval-interval"),
        (["--train-iters", 10**13], "of memory"),
    ],
)
@pytest.mark.parametrize("dry_run", [False, True])
def test_refusals(example, flags, message, dry_run):
    with pytest.raises(DprepError, match=message) as refusal:
        prepare(*example, *NULL, "--train-iters", 5, "--data-path", "a", *flags, dry_run=dry_run)
    assert not re.search("leave it out", refusal.value.cure, re.IGNORECASE)
    assert not Path("ours").exists()


@pytest.fixture
def blended(example):
    return *example, *NULL, "--train-iters", 5, "--data-path", 30, "a", 70, "b"


@pytest.mark.parametrize(
    "flag",
    [
        "--sft-mock-dataset-config-json",
        "--varlen-mock-dataset-config-json",
        "--object-storage-cache-path",
    ],
)
def test_flags_that_leave_the_key_alone_are_accepted(blended, flag):
    assert prepare(*blended, flag, "x", version="0.21").built
    assert not prepare(*blended, version="0.21").built


def test_a_repeated_flag_takes_its_last_value_with_a_warning(dprep, blended):
    report = prepare("--seed", 7, "--data-path", "b", "--seq-length", 4, *blended, "--seed=1234")
    assert report.splits[0].name.startswith("9731a101df55d62e75b894e145920632")
    assert report.warnings == [repeated_flag("--seed"), repeated_flag("--data-path")]
    ran = dprep("megatron", "prepare-cache", *blended, "--vocab-size", 9)
    assert ran.err.count(repeated_flag("--vocab-size")) == 1


def misplace_a_sequence():
    index = bytearray(Path("a.idx").read_bytes())
    index[34 + 5 * 4 + 2 * 8] += 2
    Path("a.idx").write_bytes(index)


@pytest.mark.parametrize(
    ("spoil", "place"),
    [
        (lambda: write(Path("ours"), "a file"), "ours"),
        (lambda: write(Path(cache_output("ours").plan_path), "mine"), "plan.json"),
        (misplace_a_sequence, "a.idx"),
    ],
)
def test_a_dry_run_fails_where_the_run_does(blended, spoil, place):
    spoil()
    with pytest.raises(DprepError, match=place) as dry:
        prepare(*blended, dry_run=True)
    with pytest.raises(dry.type, match=place):
        prepare(*blended)


def scheduled(flags, schedule="0:2 40:6,0.1k:10"):
    words = "--data-cache-path ours --seq-length 4 --data-path a --eval-interval 1 --eval-iters 1"
    return [*words.split(), *flags.split(), "--step-batch-size-schedule", schedule]


@pytest.mark.parametrize(
    ("version", "flags", "sizes"),
    [
        # Five batches of 2 reach 10 samples, three of 6 pass 25, and three of 10 pass 50.
        (18, "--train-samples 50 --eval-global-batch-size 3", (50, 12 * 3, 3)),
        (21, "--train-samples 28 --eval-global-batch-size 3", (28, 9 * 3, 3)),
        (21, "--train-samples 3 --eval-iters 0", (3, 0, 0)),
        (21, "--train-samples 50", (50, 12 * 8, 8)),
        (21, "--train-iters 5 --context-parallel-size 2", (20, 6 * 4, 4)),
        (21, "--train-iters 5 --tensor-parallel-num-weight-shards 4", (40, 6 * 8, 8)),
        (19, "--train-iters 5 --tensor-parallel-num-weight-shards 4", (20, 6 * 4, 4)),
    ],
)
def test_sizes_under_a_batch_size_schedule(version, flags, sizes):
    gpus = " --micro-batch-size 2 --tensor-model-parallel-size 2 --prepare-cache-world-size 8"
    flags += gpus * (sizes[2] > 3)
    assert parse_training_flags(scheduled(flags), version).sizes == [sizes]


@pytest.mark.parametrize("schedule", ["", "0", "8:2", "0:0", "0:2 3:4", "0:2:3", "0:inf", "0:x"])
def test_a_schedule_that_megatron_refuses(schedule):
    with pytest.raises(DprepError, match="expected TOKENS:BATCH pairs"):
        parse_training_flags(scheduled("--train-iters 1 --global-batch-size 2", schedule), 21)


def test_megatrons_gpt3_example_and_the_cures_that_it_is_given():
    random_shard("a", random.Random(0), 9000)
    flags = shlex.split(
        "--seq-length 2048 --micro-batch-size 1 --tensor-model-parallel-size 8 "
        "--step-batch-size-schedule '0:16 2.4B:320 4.8B:624 7.2B:928 9.6B:1232 12B:1536' "
        "--pipeline-model-parallel-size 16 --data-path a --vocab-file v --merge-file m "
        "--split 949,50,1 --eval-interval 1000 --eval-iters 10 --data-cache-path ours"
    )

    def plan(more):
        report = prepare(*flags, *more.split(), version="0.21", dry_run=True, memory="1TB")
        return [split.asked for split in report.splits], report.warnings

    asked, [warning] = plan("--train-iters 500000 --global-batch-size 1536")
    assert asked == [768_000_000, 501 * 15_360, 15_360]
    assert warning.startswith("Megatron refuses --global-batch-size")
    with pytest.raises(DprepError, match="as --prepare-cache-world-size"):
        plan("--train-iters 500000")
    with pytest.raises(DprepError, match="a multiple of 128"):
        plan("--train-iters 500000 --prepare-cache-world-size 8")
    asked, [warning] = plan("--train-iters 500000 --prepare-cache-world-size 1024")
    assert asked == [4_000_000, 501 * 80, 80]
    assert "last for 79,305 of 500,000 iterations. Give --train-samples" in warning
    cured = plan("--train-samples 146484375 --prepare-cache-world-size 1024")
    assert cured == ([146_484_375, 173 * 80, 80], [])


@pytest.mark.parametrize("state", [".dprep/megatron", ".dprep"])
def test_a_cache_verifies_after_any_runs_but_an_interrupted_one(dprep, blended, monkeypatch, state):
    first = prepare(*blended)
    for record in Path("ours/.dprep/megatron").iterdir():  # format version 1 has both places
        record.rename(Path("ours", state, record.name))
    assert not prepare(*blended).built
    assert dprep("inspect", "ours", "--verify").code == 0
    prepare(*blended, "--seed", 1)
    report = inspect("ours", verify=True)
    assert (report.kind, len(report.datasets), report.verify.ok) == ("megatron-cache", 6, True)

    def interrupt(task, context):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(InterleaveTask, "run", interrupt)
        with pytest.raises(KeyboardInterrupt):
            prepare(*blended, "--seed", 2, workers=1)
    stopped = dprep("inspect", "ours", "--verify", "--json")
    assert (stopped.code, stopped.json["kind"], stopped.json["tasks"]) == (1, "unfinished", 3)
    assert stopped.json["tasks_done"] == 3 - prepare(*blended, "--seed", 2).tasks_run
    assert inspect("ours", verify=True).verify.ok

    # Another order of the same draws breaks no rule, so only the first run's checksum shows it.
    path = f"ours/{first.splits[0].name}-dataset_index.npy"
    np.save(path, np.load(path)[[1, 0, *range(2, 10)]])
    details = inspect("ours", verify=True).verify.details
    assert [found.rule for found in details if found.file.endswith(path)] == ["checksum"]


def test_a_cache_may_share_a_folder_with_shards_or_another_job(blended):
    for built in (True, False):
        assert prepare(*blended, "--data-cache-path", ".").built == built
    report = inspect(".", verify=True)
    assert {child.kind for child in report.children} == {"megatron", "megatron-cache"}
    assert report.verify.ok

    tokenize(write(Path("in.jsonl"), jsonl(["text"])), "ours", tokenizer="bytes")
    Path("ours/manifest.json").unlink()
    prepare(*blended)
    with pytest.raises(DprepError, match="unfinished tokenize job"):
        inspect("ours")


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"version": "0.16"}, "NullTokenizer needs `vocab_size`"),
        ({"version": "0.11"}, "give it as `version`"),
    ],
)
def test_a_sections_errors_name_its_keys(tmp_path, example, section, message):
    section = section | {"tokenizer_type": "NullTokenizer"}
    settings = {"steps": 2, "global_batch_size": 2, "sources": {"a": "a"}, "megatron": section}
    with pytest.raises(DprepError, match=message):
        build_blend(blend_config(tmp_path, **settings))


def flag_values(flags):
    values = {}
    for word in flags:
        if word.startswith("--"):
            current = values[word[2:]] = []
        else:
            current.append(word)
    return values


OPTIONS = ["eod_mask_loss", "reset_position_ids", "reset_attention_mask", "create_attention_mask"]


@pytest.mark.parametrize(
    ("shards", "options"), [(1, []), (3, OPTIONS), (33, OPTIONS[1::2]), (2, OPTIONS[::2])]
)
def test_a_megatron_section_gives_megatrons_files_and_samples(tmp_path, shards, options):
    rng = random.Random(shards)
    (tmp_path / "web").mkdir()
    web = [random_shard(f"web/{number}", rng, 60) for number in range(shards)]
    sources = {
        "web": {"path": "web", "weight": 7},
        "code": {"path": random_shard("code", rng, 90), "weight": 3},
    }
    section = {"version": "0.16", "tokenizer_type": "NullTokenizer", "vocab_size": 1000}
    settings = {"steps": 50, "global_batch_size": 4, "split": "60,20,20", "eval_samples": 10}
    config = blend_config(tmp_path, sources=sources, megatron=section, **settings)
    report = build_blend(config)
    assert not build_blend(config).built
    assert inspect(config, verify=True).verify.ok

    given = flag_values(report.megatron_flags)
    blend = blend_from(given.get("data-path") or Path(*given["data-args-path"]).read_text().split())
    sizes = [inspect(prefix).tokens for prefix in web]
    assert blend[1] == pytest.approx([0.3, *(0.7 * size / sum(sizes) for size in sizes)])
    iters, batch, evals, interval, seed, length = (
        int(*given[name])
        for name in (
            "train-iters",
            "global-batch-size",
            "eval-iters",
            "eval-interval",
            "seed",
            "seq-length",
        )
    )
    [cache] = given["data-cache-path"]
    assert cache == f"{report.path}/megatron"
    before, options = stamps(Path(cache)), {name: name in options for name in OPTIONS}
    theirs = megatrons_datasets(
        [iters * batch, (iters // interval + 1) * evals * batch, evals * batch],
        blend=blend,
        split=given["split"][0],
        random_seed=seed,
        sequence_length=length,
        path_to_cache=cache,
        tokenizer=null_tokenizer(),
        **options,
    )
    assert stamps(Path(cache)) == before
    for split, dataset in zip(["train", "valid", "test"], theirs, strict=True):
        ours = BlendDataset(config, split, **options)
        assert len(ours) == len(dataset)
        assert report.splits[split].sources[0].samples == (dataset.dataset_index == 0).sum()
        batch = ours.__getitems__(range(len(ours)))
        for sample in range(len(ours)):
            item, expected = ours[sample], dataset[sample]
            assert all(value.equal(batch[sample][key]) for key, value in item.items())
            assert item.pop("dataset_id") == expected.pop("dataset_id")
            assert item.keys() == expected.keys()
            assert all(item[k].dtype == v.dtype and item[k].equal(v) for k, v in expected.items())
            assert sum(span.length for span in ours.index.spans(sample)) == length + 1


def test_a_section_asks_for_the_surplus_that_many_small_shards_need(tmp_path):
    rng = random.Random(0)
    (tmp_path / "small").mkdir()
    for number in range(60):
        random_shard(f"small/{number}", rng, 20)
    sources = {"a": {"path": random_shard("a", rng, 5), "weight": 95}}
    sources["b"] = {"path": "small", "weight": 5}
    section = {"version": "0.16", "tokenizer_type": "NullTokenizer", "vocab_size": 1000}
    settings = {"steps": 20, "global_batch_size": 4, "sources": sources, "megatron": section}
    given = flag_values(build_blend(blend_config(tmp_path, **settings)).megatron_flags)
    before = stamps(Path(*given["data-cache-path"]))
    megatrons_datasets(
        [80, 0, 0],
        blend=blend_from(Path(*given["data-args-path"]).read_text().split()),
        split="100,0,0",
        random_seed=1234,
        sequence_length=8,
        tokenizer=null_tokenizer(),
        path_to_cache=given["data-cache-path"][0],
        mid_level_dataset_surplus=float(*given["mid-level-dataset-surplus"]),
    )
    assert stamps(Path(*given["data-cache-path"])) == before


def test_pretrain_gpts_own_defaults_and_fallbacks():
    flags = "--train-iters=1 --eval-iters=0 --tiktoken-special-tokens <a> --disable-data-sharding"
    tokenizer = parsed(*flags.split()).tokenizer
    assert tokenizer.tokenizer_type == "GPT2BPETokenizer"
    assert tokenizer.tokenizer_special_tokens == ["<a>"]


def test_a_moved_tree_keeps_its_samples_and_gets_new_megatron_files(tmp_path):
    (tmp_path / "tree").mkdir()
    random_shard("tree/a", random.Random(0), 50)
    section = {"version": "0.20", "tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": GPT2}
    settings = {"steps": 5, "global_batch_size": 2, "sources": {"a": "a"}, "megatron": section}
    first = build_blend(config := blend_config(tmp_path / "tree", **settings))
    expected = BlendDataset(config)[list(range(10))]["tokens"]
    config = (tmp_path / "tree").rename(tmp_path / "moved") / "blend.yaml"
    assert BlendDataset(config)[list(range(10))]["tokens"].equal(expected)
    second = build_blend(config)
    assert (second.key, second.built) == (first.key, True)
    assert str(tmp_path / "moved/a") in second.megatron_flags
    assert BlendDataset(config)[list(range(10))]["tokens"].equal(expected)

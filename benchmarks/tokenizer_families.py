"""`dprep tokenize` with each family of tokenizers, beside `tokenizers`' own batch encoding."""

import hashlib
import json
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import tokenizer_models
from benchmarks.harness import Bench, open_bench, options, print_tenfold
from benchmarks.measure import DPREP, Case, print_table, python, run_in_turns
from dprep.formats.tokens.registry import open_store
from dprep.preprocess.runner.threads import available_cores
from dprep.preprocess.tokenizer.hub import hub_folder

PUBLISHED = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "bert": "google-bert/bert-base-uncased",
    "t5": "google-t5/t5-small",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
}
TARGETS = dict.fromkeys([*PUBLISHED, "llama-3", "qwen-2"], 8) | {"llama-2": 5, "metaspace": 5}
TENFOLD = {"smollm2": "BPE", "bert": "WordPiece", "t5": "Unigram"}


def digest(folder: Path) -> str:
    """Of the ids and of the documents' lengths, as the peer makes it."""
    ids, lengths = hashlib.sha256(), hashlib.sha256()
    for index in sorted(folder.glob("*.idx")):
        for batch in open_store(str(index.with_suffix(""))).batches():
            ids.update(batch.tokens.astype(np.uint32))
            lengths.update(batch.sequence_lengths.astype(np.int64))
    return ids.hexdigest() + lengths.hexdigest()


def tokenizer_file(bench: Bench, name: str) -> Path:
    if name in PUBLISHED:
        return Path(hub_folder(PUBLISHED[name]), "tokenizer.json")
    part = bench.corpus()[1]
    train = partial(tokenizer_models.train_all, part)
    return bench.kept(f"tokenizers-{part.stat().st_size}", train) / f"{name}.json"


def dprep(bench: Bench, name: str, tokenizer: Path, inputs: list[Path]) -> Case:
    output, flags = bench.ram / "out", ["--tokenizer", tokenizer, "--no-bos", "--no-eos", "--json"]
    return Case(name, [*DPREP, "tokenize", *inputs, "-o", output, *flags], output)


def compare(bench: Bench, ours: Case, tokenizer: Path) -> list[object]:
    """The peer encodes the corpus once, on every core, for both its time and its ids."""
    everywhere = "env", "TOKENIZERS_PARALLELISM=true", f"RAYON_NUM_THREADS={available_cores()}"
    peer = python("benchmarks.tokenizing_peers", "tokenizers", tokenizer, bench.corpus()[0].parent)
    theirs = Case(f"{ours.name}, tokenizers", [*everywhere, *peer], rounds=1)
    run_in_turns([ours, theirs], bench.rounds)
    told = json.loads(theirs.best.stdout)
    assert digest(ours.output) == told["digest"], f"{ours.name}: the ids differ"
    seconds, cpu = (
        theirs.best.seconds - told["checking"],
        theirs.best.cpu_seconds - told["checking"],
    )
    run = ours.best
    figures = run.seconds, seconds, cpu / seconds, seconds / run.seconds, cpu / run.cpu_seconds
    engine = json.loads(run.stdout)["engine"]
    shown = (f"{figure:.1f}" for figure in figures)
    return [ours.name, engine, *shown, TARGETS[ours.name], f"{run.peak_mb:.0f}"]


def main() -> None:
    parser = options(__doc__, rounds=2)
    parser.add_argument("--only", nargs="+", choices=TARGETS, default=[*TARGETS])
    rows, growth = [], []
    with open_bench(parser) as bench:
        tenfold = bench.repeated("tenfold", bench.corpus())
        for name in bench.flags.only:
            tokenizer = tokenizer_file(bench, name)
            ours = dprep(bench, name, tokenizer, bench.corpus())
            rows.append(compare(bench, ours, tokenizer))
            if name in TENFOLD:
                run_in_turns([large := dprep(bench, f"{name}, tenfold", tokenizer, [tenfold])], 1)
                growth.append((f"{name} ({TENFOLD[name]})", ours.best, large.best))
    header = ["Tokenizer", "Engine", "dprep s", "tokenizers s", "Its cores busy", "Times as fast"]
    print_table([*header, "By CPU time", "Target", "Peak MB"], rows)
    if growth:
        print_tenfold(*growth)


if __name__ == "__main__":
    main()

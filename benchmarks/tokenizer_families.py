"""`dprep tokenize` with each family of tokenizers, beside `tokenizers`' own batch encoding."""

import hashlib
import json
from pathlib import Path

import numpy as np

from benchmarks import tokenizer_models
from benchmarks.measure import DPREP, Case, print_table, python, run_in_turns
from benchmarks.tokenizing import folders, options
from dprep.formats.tokens.registry import open_store
from dprep.preprocess.tokenizer.hub import hub_folder

PUBLISHED = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "bert": "google-bert/bert-base-uncased",
    "t5": "google-t5/t5-small",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
}
TARGETS = dict.fromkeys([*PUBLISHED, "llama-3", "qwen-2"], 8) | {"llama-2": 5, "metaspace": 5}


def digest(folder: Path) -> str:
    """Of the ids and of the documents' lengths, as the peer makes it."""
    ids, lengths = hashlib.sha256(), hashlib.sha256()
    for index in sorted(folder.glob("*.idx")):
        for batch in open_store(str(index.with_suffix(""))).batches():
            ids.update(batch.tokens.astype(np.uint32))
            lengths.update(batch.sequence_lengths.astype(np.int64))
    return ids.hexdigest() + lengths.hexdigest()


def compare(name: str, tokenizer: Path, corpus: Path, output: Path, rounds: int) -> list[object]:
    command = [*DPREP, "tokenize", *sorted(corpus.glob("*.jsonl")), "-o", output]
    ours = Case(
        name, [*command, "--tokenizer", tokenizer, "--no-bos", "--no-eos", "--json"], output
    )
    peer = python("benchmarks.tokenizing_peers", "tokenizers", tokenizer, corpus)
    theirs = Case(f"{name}, tokenizers", peer, rounds=1)
    run_in_turns([ours, theirs], rounds)
    told = json.loads(theirs.best.stdout)
    assert digest(output) == told["digest"], f"{name}: the ids differ"
    seconds, cpu = (
        theirs.best.seconds - told["checking"],
        theirs.best.cpu_seconds - told["checking"],
    )
    figures = ours.best.seconds, seconds, seconds / ours.best.seconds, cpu / ours.best.cpu_seconds
    engine = json.loads(ours.best.stdout)["engine"]
    return [name, engine, *(f"{n:.1f}" for n in figures), TARGETS[name], f"{ours.peak_mb:.0f}"]


def main() -> None:
    parser = options(__doc__, rounds=3)
    parser.add_argument("--only", nargs="+", choices=TARGETS, default=[*TARGETS])
    flags = parser.parse_args()
    with folders(flags) as (corpus, disk, ram):
        files = {name: Path(hub_folder(hub), "tokenizer.json") for name, hub in PUBLISHED.items()}
        if not files.keys() >= set(flags.only):
            files |= tokenizer_models.train_all(sorted(corpus.glob("*.jsonl"))[1], disk)
        rows = [
            compare(name, files[name], corpus, ram / "out", flags.rounds) for name in flags.only
        ]
    header = ["Tokenizer", "Engine", "dprep s", "tokenizers s", "Times as fast", "By CPU time"]
    print_table([*header, "Target", "Peak MB"], rows)


if __name__ == "__main__":
    main()

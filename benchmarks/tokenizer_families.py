"""`dprep tokenize` with each family of tokenizers, beside the batch encoding of its reference."""

import hashlib
import json
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, open_bench, options, print_tenfold
from benchmarks.measure import DPREP, Case, measure, print_table, python, run_in_turns
from benchmarks.tokenizer_models import published, save_structures
from benchmarks.tokenizer_structures import STRUCTURES
from dprep.formats.tokens.registry import open_store
from dprep.preprocess.runner.machine import available_cores

NAMES = [*STRUCTURES, "bert", "t5", "xlm-roberta", "mistral"]
TENFOLD = "llama-3", "bert", "xlm-roberta"


def digest(folder: Path) -> str:
    """Of the ids and of the documents' lengths, as the peer makes it."""
    ids, lengths = hashlib.sha256(), hashlib.sha256()
    for index in sorted(folder.glob("*.idx")):
        for batch in open_store(str(index.with_suffix(""))).batches():
            ids.update(batch.tokens.astype(np.uint32))
            lengths.update(batch.sequence_lengths.astype(np.int64))
    return ids.hexdigest() + lengths.hexdigest()


def take_every(step: int, parts: list[Path], folder: Path) -> None:
    lines = chain.from_iterable(part.read_bytes().splitlines(keepends=True) for part in parts)
    (folder / "sample.jsonl").write_bytes(b"".join(islice(lines, 0, None, step)))


def dprep(bench: Bench, name: str, tokenizer: Path, inputs: list[Path]) -> Case:
    output, flags = bench.ram / name, ["--tokenizer", tokenizer, "--no-bos", "--no-eos", "--json"]
    return Case(name, [*DPREP, "tokenize", *inputs, "-o", output, *flags], output)


def compare(bench: Bench, ours: Case, tokenizer: Path) -> list[object]:
    """The peer encodes a sample on every core. That time is scaled up, but not its start."""
    parts, step = bench.corpus(), bench.flags.peer_takes_every
    size = sum(part.stat().st_size for part in parts)
    sample = bench.kept(f"every-{step}-of-{size}", partial(take_every, step, parts))
    measure((checked := dprep(bench, "sample", tokenizer, [sample])).command)  # and compiles
    library = "tokenizers" if tokenizer.suffix == ".json" else "sentencepiece"
    everywhere = "env", "TOKENIZERS_PARALLELISM=true", f"RAYON_NUM_THREADS={available_cores()}"
    peer = python("benchmarks.tokenizing_peers", library, tokenizer, sample)
    run_in_turns([ours, theirs := Case(library, [*everywhere, *peer], rounds=1)], bench.rounds)
    told, run = json.loads(theirs.best.stdout), ours.best
    assert digest(checked.output) == told["digest"], f"{ours.name}: the ids differ"
    assert json.loads(run.stdout)["engine"] == "numba"
    checked.clear()
    ours.clear()
    scale = size / (sample / "sample.jsonl").stat().st_size
    seconds = told["starting"] + told["encoding"] * scale
    return [
        ours.name,
        f"{run.seconds:.1f}",
        f"{run.peak_mb:.0f}",
        f"{seconds:.0f}",
        f"{seconds / run.seconds:.0f}",
    ]


def main() -> None:
    parser = options(__doc__, rounds=2)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--peer-takes-every", type=int, default=25, help="Nth document")
    rows, growth = [], []
    with open_bench(parser) as bench:
        tenfold = bench.repeated("tenfold", bench.corpus())
        structures = bench.kept("structures", save_structures)
        for name in bench.flags.only:
            tokenizer = structures / f"{name}.json" if name in STRUCTURES else published(name)
            ours = dprep(bench, name, tokenizer, bench.corpus())
            rows.append(compare(bench, ours, tokenizer))
            if name in TENFOLD:
                run_in_turns([large := dprep(bench, "tenfold", tokenizer, [tenfold])], 1)
                growth.append((name, ours.best, large.best))
                large.clear()
    print_table(["Tokenizer", "Seconds", "Peak MB", "The peer's seconds", "Times as fast"], rows)
    if growth:
        print_tenfold(*growth)


if __name__ == "__main__":
    main()

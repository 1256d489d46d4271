"""`dprep tokenize --where`, `--text-template` and `--map`, beside plain tokenizing."""

import json
import random
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import Bench, compared, open_bench, options, print_figures
from benchmarks.measure import DPREP, Case, print_cases, run_in_turns
from benchmarks.tokenizing import GPT2

FILL = Path(__file__).parent.parent / "examples/fill_in_the_middle.py"
FLAGS = {
    "keeping all": ["--where", 'score >= 0 and meta.lang in ["en", "de"]'],
    "keeping 19 in 20": ["--where", "score >= 0.25"],
    "keeping 2 in 5": ["--where", "score >= 3"],
    "with a template": ["--text-template", r"{source}\n\n{text}"],
    "filled in the middle": ["--map", f"{FILL}:fill_in_the_middle"],
}


def score(parts: list[Path], folder: Path) -> None:
    """The corpus in both formats, with scores in no order, so that no row group is skipped."""
    rng = random.Random(0)
    for name in "jsonl", "parquet":
        (folder / name).mkdir()
    for part in parts:
        rows = [
            json.loads(line) | {"score": 5 * rng.random(), "meta": {"lang": "en"}}
            for line in part.read_bytes().splitlines()
        ]
        lines = (json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in rows)
        (folder / "jsonl" / part.name).write_bytes(b"".join(lines))
        path = folder / f"parquet/{part.stem}.parquet"
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=1000)


def case(inputs: Path, name: str, flags: list[str], output: Path) -> Case:
    command = [*DPREP, "tokenize", inputs, "-o", output, "--tokenizer", GPT2, *flags]
    slow = bool(flags) and flags[0] != "--where"
    return Case(f"{inputs.name}, {name}", command, output, 1 if slow else None)


def benchmark(bench: Bench) -> None:
    parts, cases, figures = bench.corpus(), [], []
    scored = bench.kept(f"scored-{sum(p.stat().st_size for p in parts)}", partial(score, parts))
    for inputs in scored / "jsonl", scored / "parquet":
        plain = case(inputs, "plain", [], bench.ram / "out")
        others = [case(inputs, name, flags, bench.ram / "out") for name, flags in FLAGS.items()]
        on_disk = [
            case(inputs, f"{name}, to disk", flags, bench.disk / "out")
            for name, flags in (("plain", []), ("keeping 19 in 20", FLAGS["keeping 19 in 20"]))
        ]
        run_in_turns(own := [plain, *others, *on_disk], bench.rounds)
        cases += own
        for first, second in *((plain, other) for other in others), on_disk:
            target = "at least 0.7" * ("--where" in second.command and first is plain)
            figures += compared(f"Speed of {second.name}", target, first, second)[:1]
    print_cases(cases)
    print_figures(figures)


def main() -> None:
    with open_bench(options(__doc__, rounds=5)) as bench:
        benchmark(bench)


if __name__ == "__main__":
    main()

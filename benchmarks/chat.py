"""`dprep tokenize --chat` beside transformers' `apply_chat_template`, with SmolLM2's tokenizer."""

import hashlib
import json
import random
import sys
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks.harness import Bench, open_bench, options, print_figures, print_tenfold
from benchmarks.measure import DPREP, Case, print_cases, python, run_in_turns

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# SmolLM2's template, but for the generation markers that transformers needs for a mask.
MARKED = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
)
FILES, BYTES = 4, 50_000_000


def make_chats(parts: list[Path], size: int, folder: Path) -> None:
    """Conversations of one to four exchanges, cut from the corpus's text."""
    rng = random.Random(0)
    for number in range(FILES):
        with (
            open(parts[number % len(parts)]) as lines,
            open(folder / f"{number}.jsonl", "w") as out,
        ):
            for line in lines:
                text = iter(json.loads(line)["text"])
                while True:
                    messages = [{"role": "system", "content": "You are a helpful assistant."}]
                    for role, longest in [("user", 400), ("assistant", 1200)] * rng.randint(1, 4):
                        content = "".join(islice(text, rng.randint(20, longest)))
                        messages.append({"role": role, "content": content})
                    if not content:
                        break
                    print(json.dumps({"messages": messages}, ensure_ascii=False), file=out)
                if out.tell() > size / FILES:
                    break


def with_transformers(folder: Path) -> None:
    """In batches on every core, without torch, and into memory only. Prints two digests."""
    sys.modules["torch"] = None
    import numpy as np
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    ids, masks = hashlib.sha256(), hashlib.sha256()
    for path in sorted(folder.iterdir()):
        with open(path) as lines:
            while batch := [json.loads(line)["messages"] for line in islice(lines, 1000)]:
                result = tokenizer.apply_chat_template(
                    batch, chat_template=MARKED, return_assistant_tokens_mask=True
                )
                for row, mask in zip(result["input_ids"], result["assistant_masks"], strict=True):
                    ids.update(np.array(row, np.uint16))
                    masks.update(bytes(mask))
    print(ids.hexdigest(), masks.hexdigest())


def benchmark(bench: Bench) -> None:
    from benchmarks.tokenizing import digest

    size, ram = bench.sized(BYTES), bench.ram
    chats = bench.kept(f"chats-{size}", partial(make_chats, bench.corpus(), size))

    def ours(name: str, source: Path, output: Path, rounds: int | None = 1) -> Case:
        flags = "--tokenizer", SMOL, "--chat", "--json"
        return Case(name, [*DPREP, "tokenize", source, "-o", output, *flags], output, rounds)

    cases = [
        main := ours("dprep", chats, ram / "out", rounds=None),
        on_disk := ours("dprep, to disk", chats, bench.disk / "out"),
        peer := Case("transformers", python("benchmarks.chat", "peer", chats), rounds=1),
        tenfold := ours("dprep, tenfold", bench.repeated("ten", chats.iterdir()), ram / "ten"),
    ]
    run_in_turns(cases, bench.rounds)
    assert peer.best.stdout.split() == [digest(ram / "out", f"*.{end}") for end in ("bin", "loss")]
    report = json.loads(main.best.stdout)
    print(f"{report['input_bytes'] / 1e6:.0f} MB, {report['documents']:,} conversations\n")
    print_cases(cases)
    print_figures(
        [
            ("Speed against transformers", "", peer.best.seconds / main.best.seconds),
            ("The same, to disk", "", peer.best.seconds / on_disk.best.seconds),
        ]
    )
    print_tenfold(("`tokenize --chat`", main.best, tenfold.best))


def main() -> None:
    if sys.argv[1:2] == ["peer"]:
        return with_transformers(Path(sys.argv[2]))
    with open_bench(options(__doc__, rounds=2)) as bench:
        return benchmark(bench)


if __name__ == "__main__":
    main()

"""`dprep tokenize --chat` beside transformers' `apply_chat_template`, with SmolLM2's tokenizer."""

import argparse
import hashlib
import json
import random
import sys
import tempfile
from itertools import islice
from pathlib import Path

from benchmarks import make_corpus
from benchmarks.measure import DPREP, Case, print_cases, print_table, python, run_in_turns

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# SmolLM2's template, but for the generation markers that transformers needs for a mask.
MARKED = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
)
FILES = 4


def make_chats(corpus: Path, folder: Path, megabytes: int) -> None:
    """Conversations of one to four exchanges, cut from the corpus's text."""
    rng, parts = random.Random(0), sorted(corpus.glob("*.jsonl"))
    folder.mkdir()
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
                if out.tell() > megabytes * 1e6 / FILES:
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


def benchmark(corpus: Path, disk: Path, ram: Path, megabytes: int, rounds: int) -> None:
    from benchmarks.tokenizing import digest

    make_chats(corpus, chats := disk / "chats", megabytes)

    def ours(name: str, output: Path) -> Case:
        command = [*DPREP, "tokenize", chats, "-o", output, "--tokenizer", SMOL, "--chat", "--json"]
        return Case(name, command, output)

    main, on_disk = ours("dprep", ram / "out"), ours("dprep, to disk", disk / "out")
    peer = Case("transformers", python("benchmarks.chat", "--peer", chats), rounds=1)
    run_in_turns([main, on_disk, peer], rounds)
    assert peer.best.stdout.split() == [digest(ram / "out", f"*.{end}") for end in ("bin", "loss")]
    report = json.loads(main.best.stdout)
    print(f"{report['input_bytes'] / 1e6:.0f} MB, {report['documents']:,} conversations\n")
    print_cases([main, on_disk, peer])
    speeds = [[c.name, f"{peer.best.seconds / c.best.seconds:.1f}"] for c in (main, on_disk)]
    print_table(["Case", "Speed against transformers"], speeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=Path("build/corpus"), help="made if absent")
    parser.add_argument("--ram", default="/dev/shm", help="a RAM disk")
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", type=Path, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.peer:
        return with_transformers(flags.peer)
    corpus = flags.corpus.resolve()
    if not (corpus / "MANIFEST.txt").exists():
        make_corpus.main(corpus)
    with (
        tempfile.TemporaryDirectory(dir=corpus.parent) as disk,
        tempfile.TemporaryDirectory(dir=flags.ram) as ram,
    ):
        return benchmark(corpus, Path(disk), Path(ram), flags.megabytes, flags.rounds)


if __name__ == "__main__":
    main()

"""Outputs whose fingerprints depend on how dprep reads an option or a tokenizer's file.

An archive is never rewritten. For a new format version, add one from an empty folder:
    python -m tests.stored.test_stored_options FOLDER tests/stored/options/version-N.tar.xz
"""

import base64
import json
import sys
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from dprep import preprocess as jobs
from tests.chat_support import as_lines
from tests.support import blend_config, jsonl, prose, write

TOKENIZING = {
    "ranks": lambda root: {"tokenizer": root / "own.tiktoken", "tokenizer_kind": "qwen"},
    "tekken": lambda root: {"tokenizer": root / "tekken.json"},
    "sentencepiece": lambda root: {"tokenizer": root / "pieces.model"},
    "shaped": lambda root: {
        "tokenizer": "bytes",
        "format": "npy",
        "where": "text > 'b' or not text is null",
        "map": f"{root}/loud.py:loud",
        "text_template": r"{{{text}}}\n",
    },
}


def write_inputs(root):
    from tests.preprocess.tokenizer.test_makers import trained

    write(root / "in.jsonl", jsonl(prose(9, longest=4)))
    write(root / "loud.py", "def loud(record):\n    return {'text': record['text'].upper()}\n")
    tokens = [*(bytes([n]) for n in range(256)), b"th", b"the"]
    tokens = [base64.b64encode(token).decode() for token in tokens]
    write(root / "own.tiktoken", "".join(f"{token} {n}\n" for n, token in enumerate(tokens)))
    config = {"pattern": r"\s?\S+|\s", "default_vocab_size": 278, "default_num_special_tokens": 20}
    vocab = [{"rank": n, "token_bytes": token} for n, token in enumerate(tokens)]
    write(root / "tekken.json", json.dumps({"config": config, "vocab": vocab}))
    model = trained(vocab_size=60, character_coverage=0.98, normalization_rule_name="identity")
    write(root / "pieces.model", model.content)
    pairs = ({"prompt": text, "chosen": "yes", "rejected": "no"} for text in prose(3, longest=3))
    write(root / "pairs.jsonl", as_lines(pairs))
    settings = {"sequence_length": 64, "epochs": 1, "packing": "none", "sources": {"a": "pairs"}}
    blend_config(root, **settings)


def run_jobs(root):
    for name, options in TOKENIZING.items():
        yield jobs.tokenize(root / "in.jsonl", root / name, **options(root))
    yield jobs.tokenize(root / "pairs.jsonl", root / "pairs", tokenizer="bytes", pairs=True)
    yield jobs.build_blend(root / "blend.yaml")
    yield jobs.export_blend(root / "blend.yaml", root / "exported")


def read_outputs(root):
    found = {}
    for name in TOKENIZING:
        shown = (jobs.inspect_document(root / name, number) for number in range(9))
        found[name] = [[each.ids, each.text, each.line] for each in shown]
    return found | {"exported": pq.read_table(root / "exported/shard-00000.parquet").to_pylist()}


@pytest.fixture(params=sorted(Path(__file__).parent.glob("options/*")), ids=lambda path: path.name)
def root(request, tmp_path):
    with tarfile.open(request.param) as tar:
        tar.extractall(tmp_path, filter="data")
    return tmp_path


def test_they_stay_finished_and_give_the_same_data(root):
    for report in run_jobs(root):
        assert not report.built, report.path
        assert jobs.inspect(report.path, verify=True).verify.ok
    assert read_outputs(root) == json.loads((root / "expected.json").read_text())


def test_a_page_is_still_known_as_dpreps_own(root):
    jobs.write_page(jobs.inspect(root / "shaped"), root / "page.html", title="replaced")
    assert "<title>replaced</title>" in (root / "page.html").read_text()


if __name__ == "__main__":
    write_inputs(folder := Path(sys.argv[1]).resolve())
    list(run_jobs(folder))
    jobs.write_page(jobs.inspect(folder / "ranks"), folder / "page.html")
    write(folder / "expected.json", json.dumps(read_outputs(folder)))
    with tarfile.open(sys.argv[2], "x:xz") as tar:
        tar.add(folder, ".")

"""The sbatch scripts, with a stand-in for `sbatch` that runs a small array's elements in turn."""

import json
import os
import shlex
import subprocess

from dprep.preprocess import inspect
from tests.support import ROOT, write

EXAMPLES = ROOT / "examples"

# `dprep` only notes its command line, which the test then runs without starting an interpreter.
SBATCH = """#!/bin/bash
while [[ $1 == --* ]]; do echo "$1" >> "$NOTES/options"; shift; done
export SLURM_ARRAY_TASK_COUNT=2 SLURM_CPUS_PER_TASK=1
for element in 0 1; do SLURM_ARRAY_TASK_ID=$element bash "$@" || exit; done
echo "$(wc -l < "$NOTES/commands");cluster"
"""
DPREP = """#!/bin/bash
echo "$SLURM_ARRAY_TASK_ID ${*@Q}" >> "$NOTES/commands"
"""


def test_each_example_finishes_its_job(dprep, tmp_path, monkeypatch):
    for name, script in (("sbatch", SBATCH), ("dprep", DPREP)):
        write(tmp_path / "bin" / name, script).chmod(0o755)
    environment = os.environ | {"NOTES": str(tmp_path), "PATH": f"{tmp_path}/bin:{os.defpath}"}
    tokens, shuffled, arrays = (tmp_path / name for name in ("to kens", "shuffled", "arrays"))
    for command in (
        ["sbatch", "tokenize.sbatch", EXAMPLES / "corpus/notes.jsonl", tokens, "bytes", "--no-eos"],
        ["./rounds.sh", "2", "convert.sbatch", tokens, shuffled, "--shuffle"],
        ["./rounds.sh", "2", "criteo.sbatch", EXAMPLES / "criteo", arrays, "--ids", "raw"],
    ):
        subprocess.run(command, cwd=EXAMPLES / "slurm", env=environment, check=True)
    waits = [line for line in (tmp_path / "options").read_text().split() if "afterok" in line]
    assert waits == ["--dependency=afterok:4", "--dependency=afterok:8"]

    monkeypatch.setenv("SLURM_ARRAY_TASK_COUNT", "2")
    for element, *arguments in map(shlex.split, (tmp_path / "commands").read_text().splitlines()):
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", element)
        assert dprep(*arguments).code == 0
    assert inspect(shuffled).tokens == inspect(tokens).tokens > 0
    recipe = json.loads((tokens / "manifest.json").read_text())["recipe"]
    assert recipe["options"]["eos"] == []
    assert inspect(arrays).rows == 120

#!/usr/bin/env bash
# What `make demo` shows, with dprep and its python on the PATH: demo.sh NEW_FOLDER
set -euo pipefail
mkdir -p "$1"
for name in corpus criteo blend.yaml load_batch.py; do cp -R "$(dirname "$0")/$name" "$1"; done
cd "$1"

say() { printf '\n== %s\n' "$1"; }
run() { echo "\$ $*"; eval "$*"; }

echo "== 1. Raw files, in JSON Lines and CSV"
grep -n -m 1 ' ' corpus/notes.jsonl corpus/weather.csv

say "2. One recipe, blend.yaml, tokenizes them and fixes the order of the samples"
cat blend.yaml
run "dprep blend build blend.yaml | tail -n 5"

say "3. A loader only opens files. This is its first batch"
run python load_batch.py blend.yaml

say "4. The same step, traced to the lines that it came from"
run "dprep inspect blend.yaml --step 1 | tail -n +3"

say "5. Criteo's click logs become the arrays that torchrec reads"
run "dprep criteo convert criteo -o arrays | grep rows"

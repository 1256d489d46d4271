#!/bin/bash
# rounds.sh ROUNDS SCRIPT ARGUMENT...
# Submits an array ROUNDS times, each round waiting for the one before. A round too many only
# finds the job finished.
set -euo pipefail

after=""
for _ in $(seq "$1"); do
    job=$(sbatch --parsable ${after:+"--dependency=afterok:$after" --kill-on-invalid-dep=yes} "${@:2}")
    after=${job%%;*}
    echo "submitted $after"
done

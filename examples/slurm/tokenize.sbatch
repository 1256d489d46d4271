#!/bin/bash
# sbatch tokenize.sbatch CORPUS OUTPUT TOKENIZER [--chat ...]
# Submit it again after a failure or a time-out: finished shards are kept.
#SBATCH --job-name=dprep-tokenize
#SBATCH --array=0-99
#SBATCH --cpus-per-task=16
#SBATCH --mem=8G
#SBATCH --time=4:00:00
#SBATCH --requeue
set -euo pipefail

dprep tokenize "$1" -o "$2" --tokenizer "$3" "${@:4}" \
    --part auto --workers "$SLURM_CPUS_PER_TASK"

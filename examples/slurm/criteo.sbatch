#!/bin/bash
# ./rounds.sh 5 criteo.sbatch DAYS OUTPUT --preset mlperf
# Any part may draw Terabyte's permutation, which takes 16.8 GB.
#SBATCH --job-name=dprep-criteo
#SBATCH --array=0-25
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=4:00:00
#SBATCH --requeue
set -euo pipefail

dprep criteo convert "$1" -o "$2" "${@:3}" \
    --part auto --workers "$SLURM_CPUS_PER_TASK" --memory 24GB

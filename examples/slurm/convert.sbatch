#!/bin/bash
# sbatch convert.sbatch TOKENS OUTPUT --format nanotron
# With --shuffle it takes two rounds:  ./rounds.sh 2 convert.sbatch TOKENS OUTPUT --shuffle
#SBATCH --job-name=dprep-convert
#SBATCH --array=0-19
#SBATCH --cpus-per-task=4
#SBATCH --mem=20G
#SBATCH --time=4:00:00
#SBATCH --requeue
set -euo pipefail

dprep convert "$1" -o "$2" "${@:3}" \
    --part auto --workers "$SLURM_CPUS_PER_TASK" --memory 16GB

#!/usr/bin/env bash
#SBATCH --job-name=requant-calibrate
#SBATCH --cpus-per-task=32
#SBATCH --mem=32G
#SBATCH --time=12:00:00
# Calibration cannot be split, so it gets the most cores. Requeued, it continues at its last layer.
exec requant calibrate "$@"

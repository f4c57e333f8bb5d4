#!/usr/bin/env bash
#SBATCH --job-name=requant-part
#SBATCH --cpus-per-task=4
#SBATCH --mem=2G
#SBATCH --time=2:00:00
# One task of the array, which writes its share of the shards.
exec requant quantize "$@" --part auto

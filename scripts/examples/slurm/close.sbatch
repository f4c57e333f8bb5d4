#!/usr/bin/env bash
#SBATCH --job-name=requant-close
#SBATCH --cpus-per-task=8
#SBATCH --mem=2G
#SBATCH --time=4:00:00
# The plain run publishes the folder if no part saw the others finish, as can happen on NFS.
set -euo pipefail
requant quantize "$@"
requant verify "$2"

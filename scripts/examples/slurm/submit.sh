#!/usr/bin/env bash
# Quantizes a model as three Slurm jobs: calibration, an array of parts, and a closing run.
#
#   [PARTS=8] [CALIB=FILE] submit.sh SRC DST [QUANTIZE FLAG]...
#
# Every node needs requant on its PATH, and SRC and DST's parent on shared storage. If a job fails,
# submit the same command again: finished work is kept. Prints the three job ids.
set -euo pipefail
here=$(dirname "$0")
src=${1:?give SRC and DST} dst=${2:?give SRC and DST}
stats=${dst%/}.stats
shift 2

submit() {
    sbatch --parsable --requeue --kill-on-invalid-dep=yes "$@" | cut -d';' -f1
}

calibration=$(submit "$here/calibrate.sbatch" "$src" "$stats" ${CALIB:+--calib "$CALIB"})
parts=$(submit --dependency="afterok:$calibration" --array="1-${PARTS:-8}" \
    "$here/part.sbatch" "$src" "$dst" --stats "$stats" "$@")
closing=$(submit --dependency="afterok:$parts" \
    "$here/close.sbatch" "$src" "$dst" --stats "$stats" "$@")
echo "$calibration $parts $closing"

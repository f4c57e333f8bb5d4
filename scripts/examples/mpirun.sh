#!/usr/bin/env bash
# Quantizes a model with Open MPI as the launcher: calibration here, then a part for each rank.
#
#   [PARTS=4] [HOSTFILE=FILE] [CALIB=FILE] mpirun.sh SRC DST [QUANTIZE FLAG]...
#
# Every host needs requant on its PATH, and SRC and DST's parent on shared storage. Start one part
# for each host. If any fails, run the same command again: finished work is kept.
set -euo pipefail
src=${1:?give SRC and DST} dst=${2:?give SRC and DST}
stats=${dst%/}.stats
shift 2
quantize=(requant quantize "$src" "$dst" --stats "$stats" "$@")

requant calibrate "$src" "$stats" ${CALIB:+--calib "$CALIB"}
# Open MPI would bind each rank to one core or socket, and requant would use no more than that.
mpirun -n "${PARTS:-4}" ${HOSTFILE:+--hostfile "$HOSTFILE"} --map-by node --bind-to none \
    "${quantize[@]}" --part auto
# The plain run publishes the folder if no part saw the others finish, as can happen on NFS.
"${quantize[@]}"
requant verify "$dst"

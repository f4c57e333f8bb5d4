#!/usr/bin/env bash
# Runs the mpirun example under a real Open MPI. Usage: mpi.sh BUILD
set -euo pipefail
# shellcheck source=tests/cluster/common.sh
source "$(dirname "$0")/common.sh"

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_oob_tcp_if_include=lo
export OMPI_MCA_plm=isolated # this host only, so it needs no ssh

example() {
    "$examples/mpirun.sh" model "$dst" "${flags[@]}" "$@"
}

test_ranks_publish_by_themselves() {
    mpirun -n "$PARTS" requant convert model "$dst" "${flags[@]}" --part auto
    expect_shares "$dst" "$PARTS"
    expect_same converted "$dst"
}

test_example() {
    example
    expect_shares "$dst" "$PARTS"
    expect_same quantized "$dst"
}

test_example_leaves_a_rank_every_core() {
    local alone
    alone=$(requant convert model "$dst" --dry-run --json | grep -Eo '"threads": ?[0-9]+')
    PARTS=1 example --json | grep '"part"' | grep -w "$alone"
}

test_example_with_a_killed_rank() {
    VICTIM=1 example && fail "mpirun succeeded"
    expect_resumed "$dst" quantized example
}

test_example_compressed() {
    example --compress
    expect_same packed "$dst"
    expect_zstd_restores "$dst"
}

make_references
check ranks_publish_by_themselves
check example
check example_leaves_a_rank_every_core
check example_with_a_killed_rank
check example_compressed

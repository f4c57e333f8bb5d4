#!/usr/bin/env bash
# Runs the Slurm example and srun under a real Slurm. Usage, as root: slurm.sh BUILD
set -euo pipefail

# Slurm listens on every interface, so it gets a network that has only loopback. As process 1 of
# its namespace, this script takes the daemons and their jobs with it however it ends.
if (($$ != 1)); then
    ((EUID == 0)) || { echo "The Slurm test needs root." >&2 && exit 2; }
    unset "${!SLURM_@}" "${!SBATCH_@}"
    exec unshare --net --uts --pid --mount-proc --kill-child "$0" "$@"
fi
# shellcheck source=tests/cluster/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=tests/cluster/slurm_daemons.sh
source "$cluster/slurm_daemons.sh"
export SBATCH_OUTPUT=$scratch/job-%j.log

queue_is_empty() {
    [[ -z $(squeue --noheader) ]]
}

# Sets the ids `parts` and `closing`.
submit_example() {
    local ids
    ids=$("$examples/slurm/submit.sh" model "$dst" "${flags[@]}" "$@")
    read -r _ parts closing <<<"$ids"
}

expect_closing_job() {
    wait_until queue_is_empty
    scontrol show job "$closing" | grep "JobState=$1" || fail "the closing job is not $1"
}

complete_example() {
    submit_example "$@"
    expect_closing_job COMPLETED
}

srun_parts() {
    srun --ntasks="$PARTS" requant convert model "$dst" "${flags[@]}" --part auto
}

test_example() {
    complete_example
    expect_shares "$dst" "$PARTS"
    expect_same quantized "$dst"
}

test_example_with_a_killed_part() {
    VICTIM=2 submit_example
    expect_closing_job CANCELLED
    expect_resumed "$dst" quantized complete_example
}

# As on pre-emption: Slurm ends the part, and later starts it again by itself.
test_example_with_a_requeued_part() {
    VICTIM=2 FAULT=$midway:stop submit_example
    wait_until test -e "$FAULT_LOG"
    expect_unfinished "$dst" 2
    scontrol requeue "${parts}_2"
    expect_closing_job COMPLETED
    scontrol show job "${parts}_2" | grep Restarts=1
    expect_same quantized "$dst"
}

test_example_compressed() {
    complete_example --compress
    expect_same packed "$dst"
    expect_zstd_restores "$dst"
}

test_srun() {
    srun_parts
    expect_shares "$dst" "$PARTS"
    expect_same converted "$dst"
}

test_srun_with_a_killed_task() {
    VICTIM=1 srun_parts && fail "srun succeeded"
    expect_resumed "$dst" converted srun_parts
}

test_srun_in_an_array() {
    sbatch --array=3-7:2 --ntasks=2 --wrap="srun requant convert model $dst ${flags[*]} --part auto"
    wait_until queue_is_empty
    expect_shares "$dst" 6
    expect_same converted "$dst"
}

make_references
start_slurm
check example
check example_with_a_killed_part
check example_with_a_requeued_part
check example_compressed
check srun
check srun_with_a_killed_task
check srun_in_an_array

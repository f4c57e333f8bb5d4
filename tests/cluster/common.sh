# shellcheck shell=bash
# What the launchers' tests share: a scratch folder, a model, one process's output, and checks.

cluster=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck disable=SC2034  # The tests use it.
examples=$cluster/../../scripts/examples
BUILD=$(realpath "${1:?give the build folder}")
scratch=$(mktemp -d)
export BUILD PATH=$cluster/bin:$PATH OMP_WAIT_POLICY=passive
export PARTS=3 CALIB=$scratch/text.jsonl FAULT_LOG=$scratch/struck

# Each part has four shards or more, and so by its sixth rename has finished some but not all.
flags=(--max-shard-size 1M)
midway=rename:6
export FAULT=$midway:kill

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# check NAME: runs test_NAME, which writes to $dst. Its output is shown only if it fails.
check() {
    # shellcheck disable=SC2034  # The tests use it.
    dst=$scratch/$1
    rm -f "$FAULT_LOG"
    "test_$1" >"$scratch/test.log" 2>&1
    echo "ok: ${1//_/ }"
}

exec 3>&2
clean_up() {
    (($? == 0)) || tail -n 20 "$scratch"/*.log >&3 || true
    rm -rf "$scratch"
}
trap clean_up EXIT

# What one process makes of the same commands.
make_references() {
    "$BUILD/tests/make-demo" model
    echo "[$(seq -s, 1 7 900)]" >"$CALIB"
    requant calibrate model stats --calib "$CALIB"
    requant convert model converted "${flags[@]}"
    requant quantize model quantized "${flags[@]}" --stats stats
    requant quantize model packed "${flags[@]}" --stats stats --compress
} &>"$scratch/test.log"

expect_same() {
    diff -r --exclude=.requant "$1" "$2" || fail "$2 differs from one process's output"
}

# expect_shares FOLDER N: the work was dealt among N parts.
expect_shares() {
    grep -Eq "\"parts\": ?$2\b" "$1/.requant/shares.json" || fail "$1 was not made by $2 parts"
}

# expect_unfinished FOLDER K: the fault struck part K, and `verify` names it.
expect_unfinished() {
    local report
    [[ -e $FAULT_LOG ]] || fail "no part met the fault"
    [[ ! -e $1/config.json ]] || fail "$1 looks whole"
    report=$(requant verify "$1" 2>&1) && fail "verify accepts $1"
    echo "$report"
    grep -Eq "\b$2/$PARTS\b" <<<"$report" || fail "verify does not name part $2"
}

# The shards that have a receipt, each with what a rewrite would change.
finished_shards() {
    local receipt
    for receipt in "$1"/.requant/*.receipt; do
        stat -c '%n %i %y' "$1/model-$(basename "$receipt" .receipt)"-of-*
    done
}

# expect_resumed FOLDER REFERENCE COMMAND...: part 2 was killed. The command finishes the folder,
# and keeps the shards that were done.
expect_resumed() {
    local finished
    expect_unfinished "$1" 2
    finished=$(finished_shards "$1")
    "${@:3}"
    [[ $finished && -z $(comm -13 <(finished_shards "$1") <(echo "$finished")) ]] ||
        fail "finished shards of $1 were written again"
    expect_same "$2" "$1"
}

expect_zstd_restores() {
    local shard
    zstd -d --rm --quiet "$1"/*.safetensors.zst
    for shard in quantized/*.safetensors*; do
        cmp "$shard" "$1/${shard##*/}"
    done
    requant verify "$1"
}

cd "$scratch" || exit

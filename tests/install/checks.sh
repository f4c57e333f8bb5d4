# shellcheck shell=bash
# Counted checks, whose output is shown only if they fail.

passed=0 failed=0

# check TITLE COMMAND...
check() {
    if quietly "${@:2}"; then
        passed=$((passed + 1))
        echo "ok      $1"
    else
        failed=$((failed + 1))
        echo "FAILED  $1"
    fi
}

# equal GOT WANTED
equal() {
    diff <(echo "$1") <(echo "$2")
}

# prints REGEX COMMAND...: the command succeeds, and a line of its output matches.
prints() {
    local output
    output=$("${@:2}" 2>&1) && grep -qE -- "$1" <<<"$output" && return
    echo "$output"
    return 1
}

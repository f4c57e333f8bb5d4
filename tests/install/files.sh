# shellcheck shell=bash
# Checks of the installed files.

commands_of() {
    "$1" --help | awk '/^Commands:/ { on = 1; next } !NF { on = 0 } on { print $1 }'
}

flags_of() {
    "$1" "$2" --help | sed '1,/^Flags:/d' | awk '/^  --/ { print $1 }'
}

check_man_page() {
    local program=$1/bin/requant page=$1/share/man/man1/requant.1 entries commands flags
    entries=$(groff -man -Tascii -P-cbou "$page" | sed -n 's/^ \{7\}\([^ ]\+\).*/\1/p')
    commands=$(commands_of "$program" | sort)
    flags=$(for command in $commands; do flags_of "$program" "$command"; done | sort -u)

    check "the man page renders without warnings" equal "$(groff -man -ww -z "$page" 2>&1)" ""
    check "the help has commands and flags" prints 'convert.*--dtype' xargs <<<"$commands $flags"
    check "the man page has every command" \
        equal "$(comm -13 <(sort -u <<<"$entries") - <<<"$commands")" ""
    check "the man page has every flag, and no other" \
        equal "$(grep '^--' <<<"$entries" | sort -u)" "$flags"
}

# offers PREFIX WORD...: the completions of the last word, or "paths" if bash is left to it.
offers() (
    set +e
    # shellcheck source=scripts/completion.bash
    source "$1/share/bash-completion/completions/requant"
    # shellcheck disable=SC2317  # The completion calls it.
    compopt() { printf paths; }
    COMP_WORDS=("$1/bin/requant" "${@:2}")
    COMP_CWORD=$(($# - 1))
    _requant "${COMP_WORDS[0]}" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
    echo "${COMPREPLY[*]}"
)

check_completion() {
    check "completes commands" equal "$(offers "$1" c)" "convert calibrate"
    check "completes a command's own flags" \
        equal "$(offers "$1" eval --max-)" "--max-kl --max-memory"
    check "completes every flag" \
        equal "$(offers "$1" quantize -)" "$(flags_of "$1/bin/requant" quantize | xargs)"
    check "completes schemes" \
        equal "$(offers "$1" quantize --scheme '')" "w8a8 w8a8-static w8a16 fp8 w4a8 w4a16 w8a8s"
    check "completes devices" equal "$(offers "$1" fit --device K)" "K100 K100_AI"
    check "completes after =" equal "$(offers "$1" verify --engine = v)" "vllm vllm-ascend"
    check "completes operands as paths" equal "$(offers "$1" convert --force '')" paths
    check "completes a FILE as a path" equal "$(offers "$1" quantize --calib '')" paths
    check "offers nothing for a number" equal "$(offers "$1" quantize --threads '')" ""
}

# check_files PREFIX
check_files() {
    check_man_page "$1"
    check_completion "$1"
    check "has the licence and the manual" ls "$1"/share/doc/requant/{LICENSE,README.md,docs/commands.md}
}

# check_tarball PREFIX
check_tarball() {
    local headers library
    headers=$(readelf --program-headers --wide "$1/bin/requant")
    check "needs no loader or library" equal "$(grep -E 'INTERP|DYNAMIC' <<<"$headers")" ""
    check "is aligned for 64 KiB pages" \
        equal "$(awk '$1 == "LOAD" { print $NF }' <<<"$headers" | sort -u)" 0x10000
    check "asks only for Linux 3" prints 'ABI: 3\.' readelf --notes "$1/bin/requant"
    for library in libc6 libgcc curl json-c ssl pcre2 utf8proc xxhash zlib zstd; do
        check "has the notice of $library" \
            grep -qi copyright "$1/share/doc/requant/licenses/"*"$library"*.txt
    done
}

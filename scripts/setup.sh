# shellcheck shell=bash
# Set-up shared by the other scripts: system packages, the build and Python environments.
# All of it speaks on stderr, which leaves stdout to the program.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/requant

# Each need is "how to tell that it is there|apt package|dnf package".
tool_needs=(
    "command -v cc|gcc|gcc"
    "test -e /usr/include/stdio.h|libc6-dev|glibc-devel"
    "command -v meson|meson|meson"
    "command -v ninja|ninja-build|ninja-build"
    "command -v pkg-config|pkg-config|pkgconf"
)
build_needs=(
    "${tool_needs[@]}"
    "pkg-config json-c|libjson-c-dev|json-c-devel"
    "pkg-config libxxhash|libxxhash-dev|xxhash-devel"
    "pkg-config libpcre2-8|libpcre2-dev|pcre2-devel"
    "pkg-config libutf8proc|libutf8proc-dev|utf8proc-devel"
    "pkg-config libzstd|libzstd-dev|libzstd-devel"
    "pkg-config zlib|zlib1g-dev|zlib-devel"
    "pkg-config libcurl|libcurl4-openssl-dev|libcurl-devel"
    "pkg-config libcrypto|libssl-dev|openssl-devel"
)

# install_missing NEED...
install_missing() {
    local need probe apt_name dnf_name apt_names=() dnf_names=() sudo="" install
    for need; do
        IFS='|' read -r probe apt_name dnf_name <<<"$need"
        if ! eval "$probe" >/dev/null 2>&1; then
            apt_names+=("$apt_name")
            dnf_names+=("$dnf_name")
        fi
    done
    ((${#apt_names[@]})) || return 0

    ((EUID == 0)) || sudo="sudo "
    if command -v apt-get >/dev/null; then
        install="${sudo}apt-get update && ${sudo}env DEBIAN_FRONTEND=noninteractive"
        install+=" apt-get install -y --no-install-recommends ${apt_names[*]}"
    elif command -v dnf >/dev/null; then
        install="${sudo}dnf install -y ${dnf_names[*]}"
    else
        echo "Neither apt nor dnf is here. Install your system's equivalents of:" >&2
        echo "    apt-get install ${apt_names[*]}" >&2
        return 1
    fi
    echo "Installing missing packages: $install" >&2
    if ! eval "$install" >&2; then
        printf 'Could not install them. Run this, then try again:\n    %s\n' "$install" >&2
        return 1
    fi
}

# quietly COMMAND...: shows the command's output only if it fails.
quietly() {
    local log
    log=$("$@" 2>&1) || {
        echo "$log" >&2
        return 1
    }
}

# build_requant [MESON OPTION]...: builds $root/build/requant.
build_requant() {
    install_missing "${build_needs[@]}" || return
    if [[ ! -e $root/build/build.ninja ]]; then
        echo "Building requant in $root/build" >&2
        quietly meson setup "$root/build" "$root" "$@" || return
    elif (($#)); then
        quietly meson configure "$root/build" "$@" || return
    fi
    quietly ninja -C "$root/build" requant
}

# use_python NAME: puts an environment with scripts/requirements/NAME.txt first on PATH.
use_python() {
    local wanted=$root/scripts/requirements/$1.txt venv=$cache/$1
    if ! cmp -s "$wanted" "$venv/installed.txt"; then
        install_missing "python3 -c 'import ensurepip'|python3-venv|python3" || return
        echo "Installing Python packages in $venv" >&2
        python3 -m venv "$venv" || return
        "$venv/bin/pip" install --quiet --no-compile -r "$wanted" >&2 || return
        cp "$wanted" "$venv/installed.txt"
    fi
    PATH=$venv/bin:$PATH
}

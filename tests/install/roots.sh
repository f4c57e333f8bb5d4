# shellcheck shell=bash
# Other root folders to run in.

# bootstrap SUITE FOLDER: a minimal Debian, which reaches its packages as the host does.
bootstrap() {
    install_missing "command -v debootstrap|debootstrap|debootstrap"
    quietly debootstrap --variant=minbase "$1" "$2"
    cp /etc/hosts "$2/etc/"
    apt-config dump | { grep -E '^Acquire::(Check-|https?::)' || true; } >"$2/etc/apt/apt.conf"
}

# enter FOLDER COMMAND...: with /proc and /dev, whose mounts end with the command.
enter() {
    # shellcheck disable=SC2016  # For the inner shell to expand.
    unshare --mount sh -ec 'mount -t proc proc "$0/proc"; mount --rbind /dev "$0/dev"
        exec chroot "$0" env -i HOME=/root PATH=/usr/sbin:/usr/bin:/sbin:/bin "$@"' "$@"
}

# check_in_root FOLDER PREFIX: without /proc, /sys or a network.
check_in_root() {
    echo "In the root '$1':"
    cp "$2/bin/requant" "$1/"
    copy_real_model "$1/model"
    use_real_model unshare --net chroot "$1" /requant
}

# shellcheck shell=bash
# A scene runs as the first process of new PID, mount, network and host name namespaces, so all that it starts ends
# with it. Its folder is empty but for the programs that the test has put there.
set -Eeuo pipefail
trap 'echo "status $? from: $BASH_COMMAND" >&2' ERR
[ $$ = 1 ]
ip link set lo up

# Repeats a command until it succeeds, for up to two minutes.
eventually() {
    for _ in $(seq 480); do
        if "$@" >/dev/null 2>&1; then return; fi
        sleep 0.25
    done
    echo "never succeeded: $*" >&2
    "$@"
}

as_nobody() {
    setpriv --reuid=nobody --regid=nogroup --clear-groups "$@"
}

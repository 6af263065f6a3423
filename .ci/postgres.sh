#!/usr/bin/env bash
# Runs a temporary PostgreSQL for tests, on a Unix socket only. Needs Debian and root.
#   postgres.sh up [DIR]       create and start it, and print the URL for ARENA_TEST_POSTGRES
#   postgres.sh crash [DIR]    stop it without a clean shutdown
#   postgres.sh start [DIR]    start it again
#   postgres.sh down [DIR]     stop it and delete its data
set -euo pipefail
state=${2:-/tmp/testpostgres}

run_as_nobody() {
    local program
    program=$(printf '%s\n' /usr/lib/postgresql/*/bin/"$1" | sort -V | tail -n 1)
    (cd / && setpriv --reuid=nobody --regid=nogroup --clear-groups "$program" "${@:2}") >&2
}

start() {
    # Without fsync, the data survives a crash of PostgreSQL, but not a crash of the machine.
    run_as_nobody pg_ctl start -s -D "$state/data" -l "$state/log" \
        -o "-k $state -c listen_addresses= -c fsync=off"
}

crash() {
    run_as_nobody pg_ctl stop -s -m immediate -D "$state/data"
}

case ${1:-} in
start | crash)
    "$1"
    ;;
up)
    if ! compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null; then
        apt-get update -qq >&2
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq postgresql >&2
    fi
    install -d -m 700 -o nobody "$state"
    run_as_nobody initdb --no-instructions --no-sync -A trust -U arena -E UTF8 --locale=C -D "$state/data"
    start
    echo "postgresql://arena@/postgres?host=$state"
    ;;
down)
    if [[ -f $state/data/postmaster.pid ]]; then
        crash || true
    fi
    rm -rf "$state"
    ;;
*)
    echo "usage: $0 up | crash | start | down [DIR]" >&2
    exit 2
    ;;
esac

#!/usr/bin/env bash
# Runs SeaweedFS on loopback as a temporary S3-compatible server for tests. Needs micromamba.
#   s3.sh up      start it, and print the URL for ARENA_TEST_S3: http://KEY:SECRET@HOST:PORT/BUCKET
#   s3.sh down    stop it and delete its data (the program is kept)
set -euo pipefail
DIR=${DIR:-/tmp/tests3} PORT=${PORT:-18333}
state=$DIR/state weed=$DIR/pkg/bin/weed

down() {
    local pid
    if pid=$(cat "$state/pid" 2>/dev/null) && grep -qzxF -- "-dir=$state" "/proc/$pid/cmdline" 2>/dev/null; then
        kill -KILL "$pid"
        tail --pid "$pid" -s 0.1 -f /dev/null
    fi
    rm -rf "$state"
}

start_server() {
    [[ -x $weed ]] || micromamba create -y -q -p "$DIR/pkg" -c conda-forge seaweedfs >&2
    down
    install -d -m 700 "$state"
    cd "$state"
    local secret endpoint=127.0.0.1:$PORT
    secret=$(openssl rand -hex 16)
    cat >identities.json <<END
{"identities": [{"name": "test", "actions": ["Admin", "Read", "Write", "List"],
 "credentials": [{"accessKey": "test", "secretKey": "$secret"}]}]}
END
    # Each component also listens for gRPC on its port number plus 10,000.
    setsid "$weed" server "-dir=$state" -ip=127.0.0.1 -master.telemetry=false \
        -master.port=$((PORT + 1)) -master.volumeSizeLimitMB=1024 -master.raftHashicorp \
        -volume.port=$((PORT + 2)) -volume.max=64 -volume.minFreeSpace=100MiB \
        -filer.port=$((PORT + 3)) "-filer.localSocket=$state/filer.sock" \
        -s3 "-s3.port=$PORT" -s3.port.iceberg=0 -s3.config=identities.json \
        "-s3.localSocket=$state/s3.sock" </dev/null &>log &
    echo $! >pid
    local put=(curl -sf -m 5 -o /dev/null --noproxy '*' -X PUT --user "test:$secret"
        --aws-sigv4 aws:amz:us-east-1:s3 -H "x-amz-content-sha256: UNSIGNED-PAYLOAD")
    local deadline=$((SECONDS + 90))
    until { "${put[@]}" "http://$endpoint/arena" || true; } && "${put[@]}" -d ready "http://$endpoint/arena/ready"; do
        ((SECONDS < deadline)) || { tail -n 20 log >&2; down; exit 1; }
        sleep 0.3
    done
    url=http://test:$secret@$endpoint/arena
}

# Prints the CPU time that the server has used, in hundredths of a second.
read_cpu_ticks() {
    awk '{print $14 + $15}' "/proc/$(<"$state/pid")/stat"
}

# Some starts of SeaweedFS 4.18 end in a busy loop, which takes a core from the real-time tests.
up() {
    local url start_ticks
    for _ in {1..5}; do
        start_server
        start_ticks=$(read_cpu_ticks)
        sleep 3
        (($(read_cpu_ticks) - start_ticks < 50)) && break
        echo "SeaweedFS uses CPU time while it is idle." >&2
    done
    echo "$url"
}

case ${1:-} in
up | down) "$1" ;;
*)
    echo "usage: $0 up | down" >&2
    exit 2
    ;;
esac

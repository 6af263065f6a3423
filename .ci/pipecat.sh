#!/usr/bin/env bash
# Installs Pipecat in DIR/pipecat for the adapter's tests. Run `make install` first.
# Pipecat needs a separate environment, because its version pins conflict with the project's.
#
#   .ci/pipecat.sh DIR && ARENA_TEST_MODELS=DIR pytest tests/duplex_sim/adapters
set -euo pipefail

venv=$(realpath -m "${1:?usage: .ci/pipecat.sh DIR}")/pipecat
ci_directory=$(dirname "$(realpath "$0")")
constraints=$ci_directory/pipecat-constraints.txt
bin=$ci_directory/../.venv/bin

if ! cmp --silent "$constraints" "$venv/installed.txt"; then
    echo "Setting up $venv"
    "$bin/python" -m venv --clear --without-pip "$venv"
    "$bin/uv" pip install --quiet --python "$venv" --constraints "$constraints" pipecat-ai
    cp "$constraints" "$venv/installed.txt"
fi

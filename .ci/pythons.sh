#!/usr/bin/env bash
# Installs each Python VERSION from conda-forge, and links it as DIR/bin/pythonVERSION.
# Needs micromamba.
set -euo pipefail
mkdir -p "${1:?usage: $0 DIR VERSION...}/bin"
directory=$(realpath "$1")

for version in "${@:2}"; do
    [[ -x $directory/bin/python$version ]] && continue
    micromamba create -y -q -r "$directory/mamba" -p "$directory/python$version" -c conda-forge \
        "python=$version"
    ln -sf "$directory/python$version/bin/python$version" "$directory/bin/"
done

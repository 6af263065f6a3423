#!/usr/bin/env bash
# Installs packages into .venv with uv, at the versions in constraints.txt.
#
#   scripts/install.sh --editable ".[models]"
#
# If .venv is missing or has another Python than .python-version names, it is created again. uv then
# uses $PYTHON if it is set, and otherwise finds that version on the machine or downloads it.
set -euo pipefail
cd "$(dirname "$0")/.."
required_version=$(<.python-version)
constraints=$PWD/constraints.txt
# Like pip, trust the system's certificates, which a proxy or a private index may need.
export UV_SYSTEM_CERTS=${UV_SYSTEM_CERTS:-1}

exit_with_error() {
    echo "Error: $*" >&2
    exit 1
}

has_required_version() {
    [[ $("$1" --version 2>/dev/null) == "Python $required_version."* ]]
}

# uv does not read pip's settings, so pass on the index that the pip of interpreter $1 would use.
export_pip_index() {
    local index_url=${PIP_INDEX_URL:-$("$1" -m pip config get global.index-url 2>/dev/null)}
    if [[ -n $index_url && -z ${UV_DEFAULT_INDEX:-} ]]; then
        export UV_DEFAULT_INDEX=$index_url
    fi
}

install_uv() {
    "$1" -m pip install --quiet --disable-pip-version-check --constraint "$constraints" uv
}

create_environment() {
    echo "Creating .venv with Python $required_version."
    bootstrap_directory=$(mktemp -d)
    trap 'rm -rf "$bootstrap_directory"' EXIT
    # Any Python can install uv. In the repository, pyenv's python3 would follow .python-version,
    # and fail if that version is not installed.
    (cd "$bootstrap_directory" && python3 -m venv .) ||
        exit_with_error "'python3 -m venv' failed. On Debian and Ubuntu, install python3-venv."
    install_uv "$bootstrap_directory/bin/python"
    export_pip_index "$bootstrap_directory/bin/python"
    "$bootstrap_directory/bin/uv" venv --quiet --clear --seed \
        --python "${PYTHON:-$required_version}" .venv ||
        exit_with_error "Could not create .venv with Python $required_version. If that version is" \
            "missing, install it and run 'make install PYTHON=/path/to/python$required_version'."
}

if [[ -n ${PYTHON:-} ]] && ! has_required_version "$PYTHON"; then
    exit_with_error "PYTHON=$PYTHON is not Python $required_version, which Duplex Arena needs." \
        "Leave PYTHON unset to find or download that version automatically."
fi
has_required_version .venv/bin/python || create_environment
[[ -x .venv/bin/pip ]] || .venv/bin/python -m ensurepip --default-pip >/dev/null
[[ -x .venv/bin/uv ]] || install_uv .venv/bin/python
export_pip_index .venv/bin/python
echo "Installing $* into .venv."
.venv/bin/uv pip install --quiet --python .venv/bin/python --constraints constraints.txt "$@"

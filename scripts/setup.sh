#!/bin/sh
# Makes .venv and installs $1 (pdspec, with or without extras) into it, building csrc/.
# PYTHON and CXX choose the interpreter and the compiler.
set -eu
cd "$(dirname "$0")/.."

fail() {
    echo "setup: $*" >&2
    exit 1
}

recent() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }

command -v "${CXX:-c++}" >/dev/null ||
    fail "no C++ compiler (${CXX:-c++}). Install one: 'apt install g++', or 'xcode-select --install' on macOS."

if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
    python=
    for candidate in ${PYTHON:-python3 python3.12 python3.11 python3.13}; do
        if recent "$candidate"; then python=$candidate && break; fi
    done
    [ -n "$python" ] || fail "Python 3.11 or later is needed. Name one with 'make PYTHON=/path/to/python ...'."
    echo "setup: creating .venv with $("$python" --version)"
    "$python" -m venv --clear .venv || fail "could not create .venv. On Debian and Ubuntu: 'apt install python3-venv'."
fi
.venv/bin/python -c 'import os, sys, sysconfig; sys.exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))' ||
    fail "Python's headers are missing. On Debian and Ubuntu: 'apt install python3-dev'."

pip() { .venv/bin/python -m pip --disable-pip-version-check --quiet "$@"; }

# PyTorch's default Linux build brings gigabytes of CUDA libraries. Without a GPU, try for the CPU build first: from
# wherever pip is set to look, then through uv, which knows where PyTorch publishes it.
torch=$(grep '^torch==' constraints.txt)
if ! .venv/bin/python -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'; then
    echo "setup: installing PyTorch"
    if [ "$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then
        pip install "$torch+cpu" 2>/dev/null ||
            { pip install uv && .venv/bin/uv pip install --python .venv/bin/python --torch-backend cpu "$torch"; } ||
            echo "setup: the CPU build cannot be had; taking the default build"
    fi
    pip install "$torch"
fi

echo "setup: installing pdspec and building its kernels"
pip install --constraint constraints.txt --editable "$1"

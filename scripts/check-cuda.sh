#!/bin/sh
# Runs checks/ with the first Python whose PyTorch sees a GPU. Without one, rehearses it on CPU, in .venv.
set -eu
cd "$(dirname "$0")/.."

for python in ${PYTHON:-.venv/bin/python python3}; do
    if "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' 2>/dev/null; then
        exec "$python" -m checks "$@"
    fi
done

case " $* " in
*" --rehearse "*) ;;
*)
    # A rehearsal that passes must not be taken for a verdict on this host's GPU.
    if [ "${CUDA_VISIBLE_DEVICES-all}" ] && nvidia-smi -L >/dev/null 2>&1; then
        echo "check-cuda: this host has a GPU, but no PyTorch in ${PYTHON:-.venv or python3} sees it." >&2
        echo "check-cuda: name a Python with 'make PYTHON=...', or give --rehearse. CUDA 13 needs driver 580." >&2
        exit 2
    fi
    ;;
esac
"${MAKE:-make}" --no-print-directory --silent setup
exec .venv/bin/python -m checks --rehearse "$@"

#!/bin/sh
# With a GPU: the tests of tests/cuda on it, then the benchmark. That needs no network and no build: only a Python with
# torch, Triton, transformers and pytest. Without one: the same tests under Triton's interpreter, and tensor parallelism.
set -eu
cd "$(dirname "$0")/.."

for python in .venv/bin/python "${PYTHON:-python3}"; do
    if "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' 2>/dev/null; then
        status=0
        "$python" -m pytest --confcutdir tests/cuda tests/cuda -v -rs || status=$?
        "$python" -m benchmarks.gpu
        exit $status
    fi
done

echo "check-cuda: PyTorch sees no GPU, so these checks run on CPU"
make test ARGS="tests/cuda tests/core/test_layout.py tests/engine/test_overlap.py tests/engine/test_ranks.py"
make test-builds ARGS="-k test_compile"
.venv/bin/python -m benchmarks.gpu --rehearse >/dev/null

"""Step times on one GPU, for made-up Llama-3.1-8B and EAGLE-3 weights: `python -m benchmarks.gpu`.

These are the speed sections of `make check-cuda`, and take its flags. With `--rehearse` they run a
toy model on CPU, where the figures mean nothing.
"""

import sys

from checks.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["speed", "speed-graphs", "speed-attention", "speed-quantized", *sys.argv[1:]]))

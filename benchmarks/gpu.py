"""Step and kernel times on one GPU, for made-up weights: `python -m benchmarks.gpu`.

These are the speed sections of `make check-cuda`, and take its flags. With `--rehearse` they run a
toy model on CPU, where the figures mean nothing.
"""

import sys

from checks.__main__ import main
from checks.sections import SECTIONS

if __name__ == "__main__":
    names = [section.name for section in SECTIONS if section.name.startswith("speed")]
    sys.exit(main([*names, *sys.argv[1:]]))

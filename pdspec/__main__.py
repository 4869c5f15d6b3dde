"""`python -m pdspec` is the `pdspec` command."""

import sys

from pdspec.launch.cli import main

if __name__ == "__main__":
    sys.exit(main())

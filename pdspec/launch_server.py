"""`pdspec serve`, under the name that SGLang gives it."""

import sys

from pdspec.launch.cli import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))

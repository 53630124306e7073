"""The same as ``dab-mm train``."""

import sys

from dab_mm.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])

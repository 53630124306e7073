"""The same as ``dab-mm test``."""

import sys

from dab_mm.cli import main

if __name__ == "__main__":
    main(["test", *sys.argv[1:]])

"""`python -m mnnconv` is the `mnnconv` command."""

import sys

from mnnconv.cli import main

if __name__ == "__main__":
    sys.exit(main())

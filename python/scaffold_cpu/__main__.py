"""`python -m scaffold_cpu` is the `scaffold-cpu` command."""

import sys

from scaffold_cpu.cli import main

if __name__ == "__main__":
    sys.exit(main())

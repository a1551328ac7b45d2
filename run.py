"""The `afnlab` command, straight from a clone. Training runs under @hydra.main."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent / "src"))

from afnlab.cli import main

if __name__ == "__main__":
    main()

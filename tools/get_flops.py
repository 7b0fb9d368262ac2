"""Run `mscvit flops` from a source checkout."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from mscvit_mm.cli import main

sys.exit(main(["flops", *sys.argv[1:]]))

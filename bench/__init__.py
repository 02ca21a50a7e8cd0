"""The benchmark, the compiler report and the tile sweep. `python -m bench --help` lists them."""

import sys
from pathlib import Path

# So that an uninstalled checkout works.
ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "kernels")]

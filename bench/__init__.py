"""The benchmarks and the GPU simulator. `python -m bench --help` lists the commands."""

import sys
from pathlib import Path

# So that an uninstalled checkout works.
ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "kernels")]

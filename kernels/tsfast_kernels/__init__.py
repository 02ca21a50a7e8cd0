"""Kernels and their launchers: tensors in, tensors out.

`cpu` (Numba) and `gpu` (Triton) hold the same launchers with the same signatures. The modules
beside them hold what both share. Arguments are validated by the caller.
"""

import os

# Read at import, long before Numba loads, so that a forked child can tell that it is one.
IMPORTING_PROCESS = os.getpid()

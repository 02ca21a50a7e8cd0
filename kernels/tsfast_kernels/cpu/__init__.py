"""Numba kernels for fp32 tensors on the CPU. Each module loads when it is first used."""

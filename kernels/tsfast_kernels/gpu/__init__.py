"""Triton kernels for NVIDIA and AMD GPUs. Each module loads when it is first used."""

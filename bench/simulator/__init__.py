"""Runs and counts the compiled Triton kernels on a machine with no GPU.

`driver` puts Triton's own compiler and launcher on a mock CUDA library, which hands over each
launch. `emulator` computes its results from the PTX, and `counter` its machine instructions.
Time is not modelled. Triton's interpreter must be off, so tests use a process of their own.
"""

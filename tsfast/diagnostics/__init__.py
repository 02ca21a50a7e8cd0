"""Parity and timing, for `tsfast check`, the tests and the benchmark."""

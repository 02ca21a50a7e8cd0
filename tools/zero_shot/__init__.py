"""Trains the member `zero_shot`, on generated series alone: `python -m tools.zero_shot`."""

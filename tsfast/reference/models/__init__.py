"""The models' architectures, in plain PyTorch.

These twins are the parity oracle and the speed baseline. `tsfast.models` subclasses them and
swaps their layers and stages for faster ones, so both load the same state dict.
"""

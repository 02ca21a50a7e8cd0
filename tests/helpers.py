import torch

import tsfast
from tsfast.diagnostics import parity


def assert_parity(op, reference=None, /, **inputs):
    """`op` is a function, or the name of one in both `tsfast` and `tsfast.reference`."""
    if isinstance(op, str):
        op, reference = getattr(tsfast, op), getattr(tsfast.reference, op)
    parity.require(parity.deviations(op, reference, inputs))


def assert_same_bits(op, **inputs):
    first, second = (parity.evaluate(op, inputs) for _ in range(2))
    for name, value in first.items():
        assert torch.equal(value, second[name]), name


def saved_bytes(function):
    """The size of all that autograd keeps of `function()` for the backward pass."""
    storages = {}

    def pack(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        function()
    return sum(storages.values())

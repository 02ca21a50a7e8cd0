import pytest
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


def small_scan_tiles(request, columns):
    """The interpreter scans element by element; small tiles also reach every branch sooner."""
    if "triton" not in request.node.name or torch.cuda.is_available():
        yield
        return
    tiles = pytest.importorskip("tsfast_kernels.gpu.tiles")
    with tiles.override(lambda key, tile: tile._replace(rows=16, columns=columns)):
        yield

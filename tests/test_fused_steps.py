import pytest
import torch
import torch.nn.functional as F

from tsfast.ops import encoder
from tsfast.ops.gated import gated_embedding
from tsfast.ops.linear import linear
from tsfast.reference import encoder as reference

from .helpers import assert_parity, assert_same_bits

SHAPES = [(0, 8), (1, 3), (3, 7, 17), (70, 96), (2, 300)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("p", [0.0, 0.3])
@pytest.mark.parametrize("activation", ["identity", "relu", "gelu"])
def test_activation(kernels, shape, p, activation):
    x = kernels.leaf(3 * torch.randn(shape))
    assert_parity(
        encoder.activation_dropout, reference.activation_dropout, x=x, p=p, activation=activation
    )


def norm_inputs(on, shape, dtype=torch.float32):
    tensors = {"x": shape, "residual": shape, "weight": shape[-1:], "bias": shape[-1:]}
    return {name: on.randn(*sizes, dtype=dtype) for name, sizes in tensors.items()} | {"eps": 1e-5}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("p", [0.0, 0.3])
def test_add_norm(kernels, shape, p):
    inputs = norm_inputs(kernels, shape)
    assert_parity(encoder.dropout_add_norm, reference.dropout_add_norm, **inputs, p=p)
    inputs |= {"bias": None, "x": inputs["x"].detach() + 1000}
    assert_parity(encoder.dropout_add_norm, reference.dropout_add_norm, **inputs, p=p)


def test_dtypes(kernels, dtype):
    inputs = norm_inputs(kernels, (9, 40), dtype)
    assert_parity(encoder.dropout_add_norm, reference.dropout_add_norm, **inputs, p=0.1)
    step = {"x": inputs["x"], "p": 0.1, "activation": "gelu"}
    assert_parity(encoder.activation_dropout, reference.activation_dropout, **step)


def test_add_norm_over_many_rows(kernels):
    torch.set_num_threads(3)
    inputs = norm_inputs(kernels, (200 if kernels.interpreted else 20_000, 96)) | {"p": 0.1}
    assert_parity(encoder.dropout_add_norm, reference.dropout_add_norm, **inputs)
    assert_same_bits(encoder.dropout_add_norm, **inputs)


@pytest.mark.parametrize("sources", [2, 4])
@pytest.mark.parametrize(("size", "pos"), [(1, (1, 1)), (20, (2, 9)), (128, (1, 9))])
def test_gated_embedding(kernels, sources, size, pos):
    assert_parity(
        gated_embedding,
        reference.gated_embedding,
        sources=kernels.leaf(2 * torch.randn(16, 9, sources)),
        gate=kernels.randn(sources - 1, sources + 1, size),
        weight=kernels.randn(size),
        pos=kernels.randn(*pos, size),
    )


@pytest.mark.parametrize("shape", [(3, 5, 64), (4, 300, 128)])
def test_linear_by_either_library(numba, monkeypatch, shape):
    monkeypatch.setattr("tsfast.ops.linear.MKL_IS_SLOW", True)
    layer = {"weight": numba.randn(96, shape[-1]), "bias": numba.randn(96)}
    assert_parity(linear, linear_in_torch, x=numba.randn(*shape), **layer)


def test_linear_under_the_compiler(numba, monkeypatch):
    monkeypatch.setattr("tsfast.ops.linear.MKL_IS_SLOW", True)
    inputs = {
        "x": numba.randn(600, 3, 64).detach().transpose(0, 1),
        "weight": numba.randn(64, 96).T,
    }
    inputs = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    compiled = torch.compile(linear, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_parity(compiled, linear_in_torch, **inputs, bias=None)


def linear_in_torch(x, weight, bias):
    return F.linear(x, weight, bias)

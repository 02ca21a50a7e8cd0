import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tsfast.ops import encoder
from tsfast.ops.dense import dense
from tsfast.ops.gated import gated_embedding
from tsfast.ops.linear import by_onednn, linear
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
@pytest.mark.parametrize("centres", [True, False])
def test_add_norm(kernels, shape, p, centres):
    inputs = norm_inputs(kernels, shape) | {"centres": centres}
    alone = inputs | {"x": None, "p": 0.0}
    assert_parity(encoder.dropout_add_norm, reference.dropout_add_norm, **alone)
    assert_parity(encoder.dropout_add_norm, reference.dropout_add_norm, **inputs, p=p)
    inputs |= {"bias": None, "x": inputs["x"].detach() + 1000}
    assert_parity(encoder.dropout_add_norm, reference.dropout_add_norm, **inputs, p=p)


def test_dtypes(kernels, dtype):
    inputs = norm_inputs(kernels, (9, 40), dtype)
    assert_parity(encoder.dropout_add_norm, reference.dropout_add_norm, **inputs, p=0.1)
    step = {"x": inputs["x"], "p": 0.1, "activation": "gelu"}
    assert_parity(encoder.activation_dropout, reference.activation_dropout, **step)


@pytest.mark.slow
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


@settings(max_examples=120)
@given(st.data())
def test_any_dense_layers(numba, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(data.draw(st.integers(0, 99)))
    torch.set_num_threads(draw(1, 3))
    rows, size, hidden = draw(0, 1, 9, 203, 700), draw(3, 16, 40, 64), draw(0, 0, 5, 48, 100, 300)
    outputs, adds = draw(size, size, 7, 112), draw(None, "x", "other")
    norm, activation = draw(None, "layer", "rms"), draw("gelu", "relu", "identity")
    p, hidden_p = draw(0.0, 0.3), draw(0.0, 0.2) if hidden else 0.0

    def tensor(*shape, present=True):
        values = torch.randn(shape[::-1]).permute(*range(len(shape))[::-1])
        values = values if draw(False, False, True) else values.contiguous()
        scale = shape[-1] ** -0.5 if shape[0] != rows and len(shape) == 2 else 1
        return numba.leaf(values * scale, grad=draw(True, True, False)) if present else None

    inputs = {
        "x": tensor(rows, size),
        "up": tensor(hidden or 1, size, present=hidden),
        "up_bias": tensor(hidden or 1, present=hidden and draw(True, False)),
        "weight": tensor(outputs, hidden or size),
        "bias": tensor(outputs, present=draw(True, False)),
        "residual": tensor(rows, outputs, present=adds == "other"),
        "gain": tensor(outputs, present=norm),
        "shift": tensor(outputs, present=norm and draw(True, False)),
    }
    adds_x = adds == "x" and outputs == size

    def fused(x, up, up_bias, weight, bias, residual, gain, shift):
        first = {"up": (up, up_bias), "activation": activation, "hidden_p": hidden_p}
        last = {"norm": (gain, shift, 1e-2, norm == "layer")} if norm else {}
        return dense(
            x, weight, bias, x if adds_x else residual, p, **(first if hidden else {}), **last
        )

    def plain(x, up, up_bias, weight, bias, residual, gain, shift):
        y = (
            reference.activation_dropout(F.linear(x, up, up_bias), hidden_p, activation)
            if hidden
            else x
        )
        y = reference.activation_dropout(F.linear(y, weight, bias), p)
        y = y + x if adds_x else y if residual is None else y + residual
        return reference.normalised(y, gain, shift, 1e-2, norm == "layer") if norm else y

    assert_parity(fused, plain, **inputs)
    assert_same_bits(fused, **inputs)


@pytest.mark.parametrize("shape", [(3, 5, 64), (4, 300, 128)])
@pytest.mark.parametrize("function", [linear, by_onednn])
def test_linear_by_either_library(numba, function, shape):
    layer = {"weight": numba.randn(96, shape[-1]), "bias": numba.randn(96)}
    assert_parity(function, linear_in_torch, x=numba.randn(*shape), **layer)
    gaps = {name: x.detach().repeat_interleave(2, -1)[..., ::2] for name, x in layer.items()}
    gaps = {name: x.requires_grad_() for name, x in gaps.items()}
    assert_parity(function, linear_in_torch, x=numba.randn(*shape), **gaps)


@pytest.mark.slow
@pytest.mark.parametrize("function", [linear, by_onednn])
def test_linear_under_the_compiler(numba, function):
    inputs = {
        "x": numba.randn(600, 3, 64).detach().transpose(0, 1),
        "weight": numba.randn(64, 96).T,
    }
    inputs = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_parity(compiled, linear_in_torch, **inputs, bias=None)


def linear_in_torch(x, weight, bias):
    return F.linear(x, weight, bias)

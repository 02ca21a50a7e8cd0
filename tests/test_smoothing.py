import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import tsfast

from .helpers import assert_parity, assert_same_bits, saved_bytes, small_scan_tiles


@pytest.fixture(autouse=True)
def _small_tiles(request):
    yield from small_scan_tiles(request, columns=2)


def pooled(x, size, dim=-1):
    """As Autoformer takes its trend."""
    rows = x.movedim(dim, -1)
    padded = F.pad(rows.reshape(-1, 1, rows.shape[-1]), (size // 2, size // 2), "replicate")
    return F.avg_pool1d(padded, size, 1).view(rows.shape).movedim(-1, dim)


def holt_loop(x, alpha, beta, dim=-1, damping=1.0, level=None, slope=None):
    wide = torch.promote_types(x.dtype, torch.float32)
    full = torch.broadcast_tensors(
        *(torch.as_tensor(t, dtype=wide).to(x.device) for t in (x, alpha, beta))
    )
    values, alphas, betas = (t.unbind(dim) for t in full)
    states = []
    for t, (value, a, b) in enumerate(zip(values, alphas, betas, strict=True)):
        if level is None:
            level, slope = value, values[min(t + 1, len(values) - 1)] - value
        else:
            before = level
            level = a * value + (1 - a) * (before + damping * slope)
            slope = b * (level - before) + (1 - b) * damping * slope
        states.append((level, slope))
    return tuple(torch.stack(state, dim).to(x.dtype) for state in zip(*states, strict=True))


def holt(level=None, slope=None, **inputs):
    return tsfast.holt(**inputs, initial=None if level is None else (level, slope))


def holt_inputs(on, shape, dim, alpha=None, beta=None, start=False, damping=1.0):
    inputs = {"x": on.randn(*shape), "dim": dim, "damping": damping}
    inputs["alpha"] = 0.3 if alpha is None else on.rand(*alpha)
    inputs["beta"] = 0.2 if beta is None else on.rand(*beta)
    if start:
        state = list(torch.broadcast_shapes(shape, alpha or (), beta or ()))
        del state[dim]
        inputs |= {"level": on.randn(*state), "slope": on.randn(*state)}
    return inputs


@pytest.mark.parametrize(
    ("shape", "size", "dim"),
    [((3, 40), 25, -1), ((2, 19, 3), 7, 1), ((9, 5), 3, 0), ((2, 6), 11, 1), ((2, 6), 41, 1)],
)
def test_moving_average_equals_pooling(backend, shape, size, dim):
    assert_parity(tsfast.moving_average, pooled, x=backend.randn(*shape), size=size, dim=dim)


@given(
    rows=st.integers(1, 5),
    steps=st.sampled_from([1, 2, 15, 16, 17, 96, 700, 3000]),
    columns=st.sampled_from([1, 2, 7, 16, 21, 130]),
    radius=st.sampled_from([0, 1, 3, 4, 5, 12, 22, 70]),
    order=st.permutations(range(3)),
)
def test_moving_average_of_any_shape(numba, rows, steps, columns, radius, order):
    torch.set_num_threads(2)
    steps = min(steps, 700) if columns > 7 else steps
    x = numba.leaf(torch.randn(rows, steps, columns).permute(order))
    assert_parity(tsfast.moving_average, pooled, x=x, size=2 * radius + 1, dim=order.index(1))


def test_moving_average_of_more_columns_than_a_tile(numba):
    assert_parity(tsfast.moving_average, pooled, x=numba.randn(2, 130, 1400), size=25, dim=1)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
def test_a_bad_value_touches_only_its_windows(backend, bad):
    x = backend.randn(60, grad=False)
    clean = tsfast.moving_average(x, 11)
    x[30] = bad
    changed = tsfast.moving_average(x, 11) != clean
    assert changed.nonzero().flatten().tolist() == list(range(25, 36))


def test_a_huge_window_costs_no_more_than_the_series(backend):
    x = backend.leaf(torch.tensor([1.0, 9.0, 3.0]))
    torch.testing.assert_close(tsfast.moving_average(x, 10**12 + 1), torch.full_like(x, 2.0))


@pytest.mark.parametrize(
    ("shape", "dim", "options"),
    [
        ((3, 19), -1, {}),
        ((2, 1), -1, {}),
        ((2, 1), -1, {"start": True}),
        ((2, 11, 3), 1, {"alpha": (3,), "damping": 0.9}),
        ((2, 11, 3), 1, {"alpha": (3,), "beta": (), "start": True, "damping": 0.5}),
        ((2, 18), 1, {"alpha": (18,)}),
        ((2, 18), 1, {"beta": (2, 18), "start": True}),
        ((2, 1, 9), -1, {"alpha": (3, 1), "beta": (3, 1)}),
    ],
)
def test_holt_equals_the_loop(backend, shape, dim, options):
    assert_parity(holt, holt_loop, **holt_inputs(backend, shape, dim, **options))


@given(
    rows=st.sampled_from([1, 3, 17, 70]),
    steps=st.sampled_from([2, 17, 65, 130]),
    columns=st.sampled_from([1, 2, 7, 16, 21, 50]),
    rates=st.sampled_from(["fixed", "columns", "steps"]),
    start=st.booleans(),
)
def test_holt_of_any_shape(numba, rows, steps, columns, rates, start):
    torch.set_num_threads(2)
    rate = {"fixed": None, "columns": (columns,), "steps": (steps, 1)}[rates]
    inputs = holt_inputs(numba, (rows, steps, columns), 1, rate, rate, start, 0.95)
    assert_parity(holt, holt_loop, **inputs)


def test_holt_of_more_columns_than_a_group(numba):
    assert_parity(holt, holt_loop, **holt_inputs(numba, (5, 2100), 0, (2100,), start=True))


@pytest.mark.parametrize(("alpha", "beta"), [(0.0, 0.0), (1.0, 1.0), (1e-4, 1e-4), (0.9, 0.01)])
def test_holt_over_many_steps_at_a_high_level(numba, alpha, beta):
    x = 1000 + torch.randn(3000).cumsum(0) / 100
    assert_parity(holt, holt_loop, x=x, alpha=alpha, beta=beta)


def test_holt_continues_a_stream_and_keeps_a_nan_from_earlier_steps(backend):
    x = backend.randn(2, 20, grad=False)
    level, slope = tsfast.holt(x, 0.4, 0.1, damping=0.9)
    rest = tsfast.holt(x[:, 9:], 0.4, 0.1, damping=0.9, initial=(level[:, 8], slope[:, 8]))
    torch.testing.assert_close(rest, (level[:, 9:], slope[:, 9:]))
    x[:, 13] = torch.nan
    for got, clean in zip(tsfast.holt(x, 0.4, 0.1, damping=0.9), (level, slope), strict=True):
        assert torch.equal(got[:, :13], clean[:, :13])
        assert got[:, 13:].isnan().all()


def test_every_dtype(kernels, dtype):
    x = kernels.randn(2, 12, 2, dtype=dtype)
    assert_parity("moving_average", x=x, size=5, dim=1)
    assert_parity(holt, holt_loop, x=x, alpha=kernels.rand(2), beta=0.3, dim=1)


def test_slices_and_the_gradient_of_a_sum(kernels):
    def both(library):
        def run(x):
            part = x[:, ::2, 1:].mT
            level, slope = library.holt(part, 0.3, 0.2)
            return library.moving_average(part, 3).sum(-1), level.sum(), slope.mT

        return run

    assert_parity(both(tsfast), both(tsfast.reference), x=kernels.randn(2, 14, 3))


@pytest.mark.parametrize("shape", [(0, 5), (3, 0)])
def test_empty_inputs(backend, shape):
    x = backend.randn(*shape)
    for out in (tsfast.moving_average(x, 3), *tsfast.holt(x, 0.3, 0.3)):
        assert out.shape == shape
        assert torch.autograd.grad(out.sum(), x, retain_graph=True)[0].shape == shape


def test_repeatable_and_frugal(numba):
    torch.set_num_threads(2)
    assert_same_bits(holt, **holt_inputs(numba, (64, 400, 7), 1, (7,), (7,)))
    x = numba.randn(8, 500)
    assert saved_bytes(lambda: tsfast.moving_average(x, 25)) <= x.nbytes + 16


def test_compiled():
    def both(x, alpha):
        return tsfast.moving_average(x, 5, dim=1), *tsfast.holt(x, alpha, 0.2, dim=1)

    x, alpha = torch.randn(4, 9, 3, requires_grad=True), torch.rand(3, requires_grad=True)
    compiled = torch.compile(both, backend="aot_eager", fullgraph=True)
    assert_parity(compiled, both, x=x, alpha=alpha)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tsfast.moving_average(x, 4), "size must be odd"),
        (lambda x: tsfast.moving_average(x, -1), "size must be at least 1"),
        (lambda x: tsfast.moving_average(x, 3.0), "size must be an integer"),
        (lambda x: tsfast.moving_average(x.long(), 3), "x must be a floating"),
        (lambda x: tsfast.moving_average(x, 3, dim=2), "dim must be a dimension"),
        (lambda x: tsfast.holt(x, 0.3, 1.5), "beta must be between"),
        (lambda x: tsfast.holt(x, 0.3, x + 2), "beta must hold values"),
        (lambda x: tsfast.holt(x, x[0, :3], 0.3), "alpha must be broadcastable"),
        (lambda x: tsfast.holt(x, 0.3, 0.3, damping=2), "damping must be between"),
        (lambda x: tsfast.holt(x, 0.3, 0.3, initial=x[:, 0]), "initial must be a pair"),
        (lambda x: tsfast.holt(x, 0.3, 0.3, initial=(x, x)), "initial must be of shape"),
        (lambda x: tsfast.nn.Holt(0.3, 1.0, learn=True), "beta must be strictly"),
        (lambda x: tsfast.nn.Holt(channels=5)(x), "x must be of shape"),
        (lambda x: tsfast.nn.MovingAverage(2), "size must be odd"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(2, 5))


def test_layers():
    x = torch.randn(2, 30, 3)
    torch.testing.assert_close(tsfast.nn.MovingAverage(np.int64(5))(x), pooled(x, 5, 1))
    layer = tsfast.nn.Holt(0.4, 0.1, learn=True, channels=3, damping=0.9)
    level, slope = layer(x)
    torch.testing.assert_close((level, slope), holt_loop(x, 0.4, 0.1, 1, 0.9))
    level.square().sum().backward()
    assert [p.grad.count_nonzero() for p in layer.parameters()] == [3, 3]

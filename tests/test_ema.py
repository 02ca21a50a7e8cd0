import numpy as np
import pandas as pd
import pytest
import scipy.signal
import torch
from hypothesis import given
from hypothesis import strategies as st

import tsfast
from tsfast.diagnostics.parity import evaluate

from .helpers import assert_parity, assert_same_bits, small_scan_tiles


@pytest.fixture(autouse=True)
def _small_tiles(request):
    yield from small_scan_tiles(request, columns=4)


def loop(x, alpha, initial=None):
    ys = [x[..., 0] if initial is None else alpha * x[..., 0] + (1 - alpha) * initial]
    for t in range(1, x.shape[-1]):
        ys.append(alpha * x[..., t] + (1 - alpha) * ys[-1])
    return torch.stack(ys, -1)


class Recurrence(torch.autograd.Function):
    """y[t] = x[t] + decay * y[t - 1] along dim 0, step by step in x's dtype."""

    @staticmethod
    def forward(ctx, x, decay):
        ctx.decay, data = decay, x.cpu().numpy()
        taps = np.array([1, 1, -decay], data.dtype)
        return torch.from_numpy(scipy.signal.lfilter(taps[:1], taps[1:], data, 0)).to(x.device)

    @staticmethod
    def backward(ctx, grad):
        return Recurrence.apply(grad.flip(0), ctx.decay).flip(0), None


def filtered(x, alpha, dim, ignore_nan, initial=None):
    before = x[:1] if initial is None else initial[None]
    return Recurrence.apply(torch.cat([before, alpha * x]), 1 - alpha)[1:]


def with_gaps(on, *shape, share=0.3):
    return on.leaf(torch.randn(shape).masked_fill(torch.rand(shape) < share, torch.nan))


@pytest.mark.parametrize("start", [False, True])
def test_equals_the_loop(backend, start):
    inputs = {"x": backend.randn(3, 37), "alpha": backend.leaf(torch.tensor(0.3))}
    if start:
        inputs["initial"] = backend.randn(3)
    assert_parity(tsfast.ema, loop, **inputs)


@pytest.mark.parametrize(
    ("shape", "alpha", "dim"),
    [
        ((5, 45), None, -1),
        ((5, 45), (5, 1), 1),
        ((2, 45), (45,), 1),
        ((2, 21, 7), None, 1),
        ((2, 21, 7), (7,), 1),
        ((2, 21, 3), (2, 21, 1), 1),
        ((9, 37), (37,), 0),
        ((3, 21, 1), (3,), -2),
        ((2, 9, 7, 1), (7, 3), 1),
        ((2, 21), (3, 1, 1), -1),
        ((2, 1, 3), (5, 1), 1),
        ((33,), (), 0),
    ],
)
def test_parity(kernels, shape, alpha, dim):
    alpha = 0.3 if alpha is None else kernels.rand(*alpha)
    assert_parity("ema", x=kernels.randn(*shape), alpha=alpha, dim=dim)


@pytest.mark.parametrize("dim", [1, 2])
def test_dtypes_keep_fp32_state(kernels, dtype, dim):
    x = kernels.leaf(100 + torch.randn(2, 40, 5), dtype)
    assert_parity("ema", x=x, alpha=kernels.leaf(torch.tensor(0.01)), dim=dim)
    assert tsfast.ema(x, 0.5).dtype == dtype


@given(st.data())
def test_any_layout(kernels, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    sizes = [1, 2, 3, 5] if kernels.interpreted else [1, 2, 3, 7, 19]
    shape = data.draw(st.lists(st.sampled_from(sizes), min_size=1, max_size=4))
    dim = data.draw(st.integers(0, len(shape) - 1))
    order = data.draw(st.permutations(range(len(shape))))
    step, skip = data.draw(st.sampled_from([1, 2])), data.draw(st.booleans())
    stored = with_gaps(kernels, *(shape[d] * step for d in order), share=0.3 * skip)
    x = stored[(slice(None, None, step),) * len(shape)].permute(*np.argsort(order))
    inputs = {
        "x": x.detach().requires_grad_(),
        "alpha": kernels.rand(*(data.draw(st.sampled_from([1, size])) for size in shape)),
    }
    if data.draw(st.booleans()):
        inputs["initial"] = kernels.randn(*shape[:dim], *shape[dim + 1 :])
    assert_parity("ema", **inputs, dim=dim, ignore_nan=skip)


@pytest.mark.parametrize("steps", [0, 1, 2, 15, 16, 17, 31, 32, 33, 49])
@pytest.mark.parametrize("rows", [0, 2])
def test_lengths_around_tiles(kernels, steps, rows):
    assert_parity("ema", x=kernels.randn(rows, steps), alpha=0.2)
    assert_parity("ema", x=kernels.randn(rows, steps), alpha=0.2, initial=kernels.randn(rows))


@pytest.mark.parametrize("columns", [1, 3, 20])
@pytest.mark.parametrize("rate", ["fast", "slow", "learned", "per step", "gaps"])
def test_few_long_series_are_cut_into_chunks(kernels, columns, rate):
    torch.set_num_threads(3)
    steps = (400 if kernels.interpreted else 300_000) // columns + 1
    x = with_gaps(kernels, steps, columns, share=0.5 * (rate == "gaps"))
    if rate == "gaps":
        x.detach()[: steps // 2, 0] = torch.nan
    alpha = {
        "fast": 0.9,
        "slow": 3 / steps,
        "learned": kernels.leaf(torch.rand(columns) * 0.5),
        "per step": kernels.leaf(torch.rand(steps, 1) ** 8),
        "gaps": 0.3,
    }[rate]
    inputs = {"x": x, "alpha": alpha, "dim": 0, "ignore_nan": rate == "gaps"}
    if rate == "slow":  # rounding piles up over 1 / alpha steps, as in any recurrence
        assert_parity(tsfast.ema, filtered, **inputs)
        assert_parity(tsfast.ema, filtered, **inputs, initial=kernels.randn(columns))
    else:
        assert_parity("ema", **inputs)
    if rate == "learned":
        assert_same_bits(tsfast.ema, **inputs)


@pytest.mark.parametrize("shape", [(3, 20, 1100), (70_000, 7, 1), (2, 700, 321)])
def test_wide_and_many(kernels, shape):
    if kernels.interpreted:
        pytest.skip("too slow to interpret")
    assert_parity("ema", x=kernels.randn(*shape), alpha=kernels.rand(shape[2]), dim=1)


@pytest.mark.parametrize("alpha", [0.0, 1.0, 0.9, 0.0001])
@pytest.mark.parametrize("columns", [1, 2])
def test_a_million_steps_with_a_loss_on_the_last(backend, alpha, columns):
    steps = 400 if backend.interpreted else 1_000_000
    x = backend.leaf(3 + torch.randn(steps, columns))
    y = tsfast.ema(x, alpha, dim=0)
    y[-1].sum().backward()
    data = x.detach().double().cpu().numpy()
    exact, _ = scipy.signal.lfilter([alpha], [1, alpha - 1], data, 0, (1 - alpha) * data[:1])
    weights = (1 - alpha) ** np.arange(steps - 1.0, -1, -1) * np.r_[1, np.full(steps - 1, alpha)]
    np.testing.assert_allclose(y.detach().cpu(), exact, rtol=0, atol=2e-5)
    np.testing.assert_allclose(x.grad[:, 0].cpu(), weights, rtol=0, atol=2e-5 * weights.max())


@pytest.mark.parametrize("shape", [(2, 40, 1), (2, 40, 3), (1, 9, 20)])
def test_exact_ends(backend, shape):
    x = backend.leaf(torch.randn(shape) * torch.randn(shape).mul(10).exp())
    assert torch.equal(tsfast.ema(x, 1.0, dim=1), x)
    assert torch.equal(tsfast.ema(x, 0.0, dim=1), x[:, :1].expand(shape))
    assert torch.equal(tsfast.ema(x, 0.37, dim=1)[:, 0], x[:, 0])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("columns", [1, 3])
def test_nan_reaches_later_steps_only(backend, value, columns):
    torch.set_num_threads(3)
    steps = 300 if backend.interpreted else 300_000
    x = backend.randn(steps, columns, grad=False)
    clean = tsfast.ema(x, 0.9, dim=0)
    x[21, 0] = value
    y = tsfast.ema(x, 0.9, dim=0)
    assert torch.equal(y[:21], clean[:21])
    torch.testing.assert_close(y[:, 1:], clean[:, 1:])
    assert not y[21:, 0].isfinite().any()


@pytest.mark.parametrize("dim", [0, 1])
def test_ignore_nan_equals_pandas(backend, dim):
    x = with_gaps(backend, 50, 4, share=0.4).detach()
    x[:20, 0], x[:, 1], x[7, 2] = torch.nan, torch.nan, torch.inf
    expected = pd.DataFrame(x.cpu().numpy()).ewm(alpha=0.2, adjust=False, ignore_na=True).mean()
    y = tsfast.ema(x.movedim(0, dim).contiguous(), 0.2, dim=dim, ignore_nan=True)
    np.testing.assert_allclose(y.movedim(dim, 0).cpu(), expected, atol=1e-6)


@pytest.mark.parametrize("skip", [False, True])
def test_a_stream_in_pieces_equals_one_call(backend, skip):
    def in_pieces(x, alpha, ignore_nan):
        pieces, state = [], None
        for piece in x.split([5, 1, 24], 1):
            pieces.append(tsfast.ema(piece, alpha, dim=1, initial=state, ignore_nan=ignore_nan))
            state = pieces[-1][:, -1]
        return torch.cat(pieces, 1)

    x = with_gaps(backend, 2, 30, 3, share=0.3 * skip)
    if skip:
        x.detach()[0, :8, 0] = torch.nan
    inputs = {"x": x, "alpha": backend.rand(3), "ignore_nan": skip}
    whole = evaluate(tsfast.ema, inputs | {"dim": 1})
    torch.testing.assert_close(evaluate(in_pieces, inputs), whole, equal_nan=True)


@pytest.mark.parametrize("name", ["x", "alpha", "initial"])
def test_one_gradient_alone(kernels, name):
    inputs = {"x": kernels.randn(3, 20), "alpha": kernels.rand(3, 1), "initial": kernels.randn(3)}
    assert_parity("ema", **{key: x.requires_grad_(key == name) for key, x in inputs.items()})


@pytest.mark.parametrize("dim", [1, 2])
def test_expanded_gradient(kernels, dim):
    assert_parity(
        lambda x: tsfast.ema(x, 0.3, dim=dim).sum(),
        lambda x: tsfast.reference.ema(x, 0.3, dim=dim).sum(),
        x=kernels.leaf(torch.rand(2, 20, 5)),
    )


def test_the_result_is_laid_out_like_the_input(kernels):
    x = kernels.randn(2, 9, 5).mT
    assert tsfast.ema(x, 0.3).stride() == x.stride()


def test_offsets_past_two_to_the_31(kernels):
    torch.use_deterministic_algorithms(False)  # or the untouched pages would be filled
    memory = torch.empty(2**31 + 64, device=kernels.device)
    x = memory.as_strided((3, 9), (2**30, 1)).copy_(torch.randn(3, 9)).requires_grad_()
    for dim in (0, 1):
        assert_parity("ema", x=x, alpha=kernels.rand(1), dim=dim)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(3, 4, dtype=torch.int64)}, "x must be a floating-point tensor"),
        ({"x": np.zeros(3)}, "x must be a tensor; got ndarray"),
        ({"x": torch.tensor(1.0)}, "dim must be a dimension"),
        ({"alpha": 1.01}, "alpha must be between 0 and 1; got 1.01"),
        ({"alpha": float("nan")}, "alpha must be between"),
        ({"alpha": "0.3"}, "alpha must be a number"),
        ({"alpha": torch.tensor([0.1, 0.2, -0.5, 1.0])}, "alpha must hold values from 0 to 1"),
        ({"alpha": torch.tensor(torch.nan)}, "alpha must hold values"),
        ({"alpha": torch.zeros(3)}, "alpha must be broadcastable"),
        ({"dim": 2}, "dim must be a dimension"),
        ({"initial": torch.zeros(4)}, "initial must be of shape"),
    ],
)
@pytest.mark.parametrize("name", ["numba", "reference"])
def test_errors_name_the_argument(name, change, message):
    with tsfast.use_backend(name), pytest.raises(ValueError, match=message):
        tsfast.ema(**({"x": torch.zeros(3, 4), "alpha": 0.5} | change))

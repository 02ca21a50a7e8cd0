"""Attention with a window or segments, on every back end."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tsfast

from .helpers import assert_parity, assert_same_bits, saved_bytes
from .test_attention import biases, heads


def segments_of(on, *rows):
    """From each row's lengths."""
    numbers = [torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in rows]
    return on.leaf(torch.stack(numbers))


def by_mask(q, k, v, window=None, segments=None, attn_mask=None, **options):
    """The same call with both spelt out as a dense mask."""
    i, j = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
    distance = i[:, None] + options.get("q_offset", 0) - j
    allowed = distance.abs() <= (torch.inf if window is None else window)
    if segments is not None:
        allowed = allowed & (segments[:, None, :, None] == segments[:, None, None, :])
    if attn_mask is not None and attn_mask.is_floating_point():
        allowed = torch.where(allowed, attn_mask, -torch.inf)
    elif attn_mask is not None:
        allowed = allowed & attn_mask
    return tsfast.reference.attention(q, k, v, allowed, **options)


def check(**inputs):
    assert_parity(tsfast.attention, by_mask, **inputs)


@pytest.mark.parametrize(
    ("kind", "window", "causal", "dropout_p"),
    [
        ("none", 1, False, 0.0),
        ("relative", 9, False, 0.2),
        ("dense", 20, True, 0.0),
        ("both", 5, False, 0.2),
        ("tables", 70, False, 0.0),
    ],
)
def test_window(backend, kind, window, causal, dropout_p):
    inputs = heads(backend, 1, queries=150) | biases(backend, kind, 150)
    check(**inputs, window=window, is_causal=causal, dropout_p=dropout_p)


@pytest.mark.parametrize(("kind", "window"), [("none", None), ("tables", None), ("both", 6)])
def test_segments(backend, kind, window):
    segments = segments_of(backend, [1, 70, 2, 37], [48, 1, 1, 60])
    inputs = heads(backend, 2, queries=110) | biases(backend, kind, 110)
    check(**inputs, segments=segments, window=window, dropout_p=0.1)


@given(st.data())
def test_any_window_and_segments(kernels, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    lengths = (5, 20, 70) if kernels.interpreted else (1, 5, 49, 97, 260)
    batch, queries, segmented = draw(1, 2), draw(*lengths), draw(False, True)
    keys = queries if segmented else draw(*lengths)
    inputs = heads(kernels, batch, 1, queries, keys, draw(8, 24), draw(8, 20))
    inputs |= {"window": draw(3, 17, 60, 1, None, 10**6), "is_causal": draw(False, True)}
    inputs |= {"q_offset": draw(0, keys - queries, -7, 30), "dropout_p": draw(0.0, 0.3)}
    if segmented:
        cuts = torch.rand(draw(1, batch), queries) < draw(0.02, 0.3)
        inputs["segments"] = kernels.leaf(3 * cuts.cumsum(1) - 4)
    if draw(False, True):
        # If all distances shared one entry, its gradient would be zero and only rounding be left.
        inputs["rel_bias"] = kernels.randn(1, 9 + 2 * abs(inputs["q_offset"]))
        inputs["enhance_rel_bias"] = kernels.randn(1, 31)
    inputs["attn_mask"] = draw(
        None,
        kernels.leaf(torch.rand(batch, 1, 1, keys) < 0.8),
        kernels.randn(queries, keys),
    )
    check(**inputs)


@pytest.mark.parametrize("limit", ["window", "segments", "masked"])
def test_window_and_segments_over_several_stretches(numba, limit):
    torch.set_num_threads(2)
    inputs = heads(numba, 1, 1, 1700, size=8) | biases(numba, "tables", 1700, 1)
    if limit == "segments":
        inputs["segments"] = segments_of(numba, [100] * 15 + [80, 1, 119])
    else:
        inputs |= {"window": 40, "q_offset": -11}
    if limit == "masked":
        inputs["attn_mask"] = torch.rand(1700) < 0.9
    check(**inputs, dropout_p=0.1)
    assert_same_bits(tsfast.attention, **inputs, dropout_p=0.1)


def test_a_window_of_zero_returns_the_values(backend):
    inputs = heads(backend, 1, queries=60)
    torch.testing.assert_close(tsfast.attention(**inputs, window=0), inputs["v"])


def test_segments_equal_separate_calls(backend):
    lengths, bias = [30, 1, 55], backend.randn(2, 9)
    inputs = heads(backend, 1, queries=86)
    packed = tsfast.attention(**inputs, rel_bias=bias, segments=segments_of(backend, lengths))
    pieces = zip(*(x.split(lengths, 2) for x in inputs.values()), strict=True)
    apart = [tsfast.attention(*piece, rel_bias=bias) for piece in pieces]
    torch.testing.assert_close(packed, torch.cat(apart, 2))


@pytest.mark.parametrize("segmented", [False, True])
def test_keys_outside_every_window_may_hold_nan(backend, segmented):
    if segmented:  # the offset hides the last four keys of each segment
        inputs = heads(backend, 1, queries=40)
        options = {"segments": segments_of(backend, [20, 20]), "q_offset": -6, "window": 2}
        unseen = [*range(16, 20), *range(36, 40)]
    else:
        inputs, options = heads(backend, 1, queries=9, keys=90), {"q_offset": 40, "window": 5}
        unseen = [*range(35), *range(54, 90)]
    for name in "kv":
        inputs[name].data[:, :, unseen] = torch.nan
    assert tsfast.attention(**inputs, **options).isfinite().all()
    check(**inputs, **options)


@pytest.mark.parametrize("limit", ["window", "segments"])
def test_a_length_that_only_linear_cost_reaches(numba, limit):
    """A quadratic pass over these would take minutes."""
    tokens = 2**19
    inputs = heads(numba, 1, 1, tokens, size=8)
    options = (
        {"window": 16} if limit == "window" else {"segments": torch.arange(tokens)[None] // 32}
    )
    assert saved_bytes(lambda: tsfast.attention(**inputs, **options)) < 5 * inputs["q"].nbytes
    out = tsfast.attention(**inputs, **options)[:, :, -32:]
    tail = {name: x[:, :, -64:] for name, x in inputs.items()}
    if limit == "segments":
        options = {"segments": options["segments"][:, -64:]}
    expected = by_mask(**tail, **options)[:, :, -32:]
    torch.testing.assert_close(out, expected)
    grads = [torch.autograd.grad(y.square().sum(), list(inputs.values())) for y in (out, expected)]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": -1}, "window must be"),
        ({"window": 2.0}, "window must be an integer"),
        ({"segments": torch.zeros(1, 4)}, "segments must be an integer"),
        ({"segments": torch.tensor([0, 0, 1, 1])}, "segments must be of shape"),
        ({"segments": torch.tensor([[0, 1, 0, 1]])}, "segments must not decrease"),
    ],
)
def test_bad_arguments(options, message):
    x = torch.zeros(2, 1, 4, 8)
    with pytest.raises(ValueError, match=message):
        tsfast.attention(x, x, x, **options)


SMALL = {"d_model": 16, "heads": 2, "layers": 3, "d_ff": 24, "dropout": 0.0}


def test_a_windowed_emaformer_reads_its_whole_history():
    """With no smoothing, and a change that leaves the mean and the variance as they are."""
    model = tsfast.models.EMAformer(200, 4, 1, **SMALL, alpha=1.0, window=2).double()
    x = torch.randn(1, 200, 1, dtype=torch.float64)
    swapped = x[:, [1, 0, *range(2, 200)]]
    assert (model(x) - model(swapped)).abs().max() > 1e-9
    model.encoder.layers[-1].self_attn.window = 2
    assert (model(x) - model(swapped)).abs().max() < 1e-13


@pytest.mark.parametrize("name", ["EMAformer", "TSFormerForecaster"])
@pytest.mark.parametrize("window", [0, 3])
def test_checkpointing_in_pieces_changes_nothing(monkeypatch, name, window):
    monkeypatch.setattr("tsfast.models.parts._PIECE", 50)
    model = getattr(tsfast.models, name)(301, 4, 2, **SMALL, patch_len=1, window=window)
    x, results, lengths = torch.randn(2, 301, 2), [], []
    for model.encoder.checkpointing in (False, True):
        loss = model(x).square().mean()
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    model.encoder.layers[0].register_forward_hook(lambda _, args, out: lengths.append(out.shape[1]))
    model(x)
    assert max(lengths) <= 107

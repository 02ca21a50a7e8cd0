import copy

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tsfast
from tsfast.diagnostics.parity import evaluate
from tsfast.reference.transformer import EncoderLayer

from .helpers import saved_bytes


def results(module, call, **inputs):
    """The outputs of `call(module, **inputs)`, and all gradients."""
    parameters = dict(module.named_parameters())

    def run(**given):
        outs = call(module, **{name: given[name] for name in inputs})
        return [out for out in outs if out is not None] if isinstance(outs, tuple) else outs

    return evaluate(run, inputs | parameters)


def assert_alike(ours, theirs, call, **inputs):
    ours.load_state_dict(theirs.state_dict())
    got, expected = results(ours, call, **inputs), results(theirs, call, **inputs)
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        torch.testing.assert_close(
            got[name],
            value,
            rtol=0,
            atol=2e-5 * max(1, value.abs().max().item()),
            msg=lambda text, name=name: f"{name}: {text}",
        )


def draw_masks(draw, on, batch, heads, queries, keys):
    """As torch.nn takes them. The first key stays open, so that no row is empty."""

    def mask(shape, kind):
        blocked = (torch.rand(shape) < 0.3).index_fill(-1, torch.tensor(0), False)
        return (
            blocked if kind == "bool" else torch.randn(shape).masked_fill(blocked, -torch.inf)
        ).to(on.device)

    kind = draw("bool", "float")
    shape = draw(None, (queries, keys), ((batch or 1) * heads, queries, keys))
    padding = draw(None, mask((batch, keys) if batch else (keys,), draw(kind, kind, "bool")))
    return shape and mask(shape, kind), padding


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("forced", [True, False])
@given(st.data())
def test_multihead_attention_equals_torchs(kernels, forced, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(data.draw(st.integers(0, 99)))
    batch, queries, kind = draw(0, 1, 3), draw(1, 9), draw("self", "cross", "other widths")
    keys = queries if kind == "self" else draw(4, 9)
    options = {
        "batch_first": draw(False, True),
        "bias": draw(True, False),
        "device": kernels.device,
    }
    if kind == "other widths":
        options |= {"kdim": 5, "vdim": 7}

    def tokens(count, width):
        shape = (
            (count,) if not batch else (batch, count) if options["batch_first"] else (count, batch)
        )
        return kernels.randn(*shape, width)

    query = tokens(queries, 12)
    key = query if kind == "self" else tokens(keys, options.get("kdim", 12))
    value = tokens(keys, 7) if kind == "other widths" else key
    mask, padding = draw_masks(draw, kernels, batch, 3, queries, keys)
    flags = {"need_weights": draw(False, True), "average_attn_weights": draw(False, True)}
    if draw(False, False, True):
        mask, flags["is_causal"] = (
            torch.ones(queries, keys, device=kernels.device).triu(1).bool(),
            True,
        )
    with tsfast.use_backend(kernels.name if forced else "auto"):
        assert_alike(
            tsfast.nn.MultiheadAttention(12, 3, **options),
            nn.MultiheadAttention(12, 3, **options),
            lambda module, **qkv: module(**qkv, key_padding_mask=padding, attn_mask=mask, **flags),
            query=query,
            key=key,
            value=value,
        )


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@given(st.data())
def test_encoder_layer_equals_torchs(kernels, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(data.draw(st.integers(0, 99)))
    batch = draw(0, 3)
    options = {
        "activation": draw("relu", "gelu", nn.GELU(), nn.GELU("tanh"), torch.tanh),
        "batch_first": draw(False, True),
        "norm_first": draw(False, True),
        "bias": draw(True, False),
        "layer_norm_eps": draw(1e-5, 0.1),
        "device": kernels.device,
    }
    shape = (9,) if not batch else (batch, 9) if options["batch_first"] else (9, batch)
    mask, padding = draw_masks(draw, kernels, batch, 2, 9, 9)
    layers = (
        kind(12, 2, 20, 0.0, **options)
        for kind in (tsfast.nn.TransformerEncoderLayer, nn.TransformerEncoderLayer)
    )
    assert_alike(*layers, lambda layer, x: layer(x, mask, padding), x=kernels.randn(*shape, 12))


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_fully_masked_row_attends_to_nothing(need_weights):
    layer, x = tsfast.nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(2, 5, 8)
    padding = torch.tensor([[False], [True]]).expand(2, 5)
    out, _ = layer(x, x, x, padding, need_weights)
    assert torch.equal(out[1], layer.out_proj.bias.expand(5, 8))


@pytest.mark.parametrize("name", ["src_mask", "src_key_padding_mask"])
@pytest.mark.parametrize("entry", [True, -torch.inf, torch.finfo(torch.float32).min, -0.5])
@pytest.mark.parametrize("keys", [2, 5])
def test_inference_takes_masks_as_training_does(name, entry, keys):
    layer = tsfast.nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    x, mask = torch.randn(5, 5, 8), torch.full((5, 5), type(entry)(0))
    mask[1, :keys] = entry
    with tsfast.use_backend("reference"):
        expected = layer(x, **{name: mask})
    with torch.no_grad():
        torch.testing.assert_close(layer.eval()(x, **{name: mask}), expected)


def test_returned_weights_are_those_after_dropout(numba):
    layer, x = tsfast.nn.MultiheadAttention(8, 1, dropout=0.5, max_distance=2), torch.randn(30, 8)
    out, weights = layer(x, x, x)
    values = nn.functional.linear(x, layer.in_proj_weight[16:], layer.in_proj_bias[16:])
    assert 0.4 < (weights == 0).float().mean() < 0.6
    torch.testing.assert_close(out, layer.out_proj(weights @ values))


@pytest.mark.parametrize("enhance", [None, 11, "relative"])
@pytest.mark.parametrize(("last", "window"), [(None, None), (4, 2), (1, None), (1, 5)])
def test_biased_layer_equals_its_plain_form(kernels, enhance, last, window):
    options = {"dropout": 0.0, "batch_first": True, "max_distance": 3, "enhance": enhance}
    options["window"] = window
    plain = EncoderLayer(12, 3, 20, **options).to(kernels.device)
    for bias in plain.self_attn.biases().values():
        nn.init.normal_(bias)
    ours = tsfast.nn.TransformerEncoderLayer(12, 3, 20, **options).to(kernels.device)
    assert_alike(ours, plain, lambda layer, x: layer(x, last=last), x=kernels.randn(2, 11, 12))


@pytest.mark.parametrize("enhance", [96, "relative"])
def test_added_biases_start_near_neutral_and_torchs_weights_load(enhance):
    ours = tsfast.nn.MultiheadAttention(16, 2, max_distance=95, enhance=enhance)
    ours.load_state_dict(nn.MultiheadAttention(16, 2).state_dict())
    (boost,) = (bias for name, bias in ours.biases().items() if name != "rel_bias")
    assert not ours.rel_bias.any()
    assert 0.005 < 96 * nn.functional.softplus(boost).mean() < 0.0101


def test_hooked_and_replaced_parts_are_called(numba):
    layer, calls = tsfast.nn.TransformerEncoderLayer(8, 2, 16), []
    for name in ("linear1", "dropout", "norm1", "dropout2"):
        getattr(layer, name).register_forward_hook(lambda *_, name=name: calls.append(name))
    layer.norm2 = nn.Identity()
    out = layer(torch.randn(5, 8))
    assert calls == ["norm1", "linear1", "dropout", "dropout2"]
    assert out.mean(-1).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"add_bias_kv": True}, "add_bias_kv"),
        ({"add_zero_attn": True}, "add_zero_attn"),
        ({"max_distance": -1}, "max_distance must be"),
        ({"enhance": True}, "enhance must be"),
        ({"enhance": 2_000_000}, 'GiB; use enhance="relative"'),
    ],
)
def test_unsupported_options_raise_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        tsfast.nn.MultiheadAttention(8, 2, **options)


def test_a_learned_rate_stays_inside_its_range(backend):
    layer = tsfast.nn.EMA(0.3, learn=True, channels=3).to(backend.device)
    torch.testing.assert_close(layer.alpha.cpu(), torch.full((3,), 0.3))
    x = backend.randn(2, 9, 3)
    torch.testing.assert_close(layer(x), tsfast.ema(x, 0.3, dim=1))
    layer.setting.data = torch.tensor([-1e4, 0, 1e4], device=backend.device)
    assert ((layer.alpha > 0) & (layer.alpha < 1)).all()


@pytest.mark.parametrize("gaps", [False, True])
def test_half_life_equals_pandas(backend, gaps):
    pytest.importorskip("pandas", "3", reason="older ones lack ewm with times and adjust=False")
    seconds = 1_700_000_000 + np.cumsum(np.random.default_rng(0).integers(1, 100, 40))
    x = backend.randn(1, 40, 2, grad=False)
    if gaps:
        x[0, [5, 6, 20], 0] = torch.nan
    layer = tsfast.nn.EMA(half_life=60.0, learn=True, ignore_nan=gaps).to(backend.device)
    times = torch.tensor(seconds, device=backend.device)
    y = layer(x, times)
    for column in range(2):
        series = pd.Series(x[0, :, column].cpu().numpy(), pd.to_datetime(seconds, unit="s"))
        present = series.dropna()
        expected = present.ewm(halflife="60s", times=present.index, adjust=False).mean()
        np.testing.assert_allclose(
            y[0, :, column].detach().cpu(), expected.reindex(series.index).ffill(), atol=1e-5
        )
    torch.testing.assert_close(layer(x[:, 30:], times[30:], y[:, 29], times[29]), y[:, 30:])
    y.sum().backward()
    assert layer.setting.grad.abs() > 0


def test_ema_layer_errors():
    x, timed = torch.zeros(1, 3), tsfast.nn.EMA(half_life=1.0)
    for call, message in [
        (lambda: timed(x), "times must be given"),
        (lambda: timed(x, torch.tensor([0, 2, 1])), "steps between times"),
        (lambda: timed(x, torch.arange(4)), "times must be"),
        (lambda: tsfast.nn.EMA(1.0, learn=True), "alpha must be strictly"),
        (lambda: tsfast.nn.EMA(half_life=0), "half_life must be positive"),
        (lambda: tsfast.nn.EMA(channels=2)(x), "x must end in 2 variables"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("alpha", [0.3, (0.2, 0.5, 0.8)])
@pytest.mark.parametrize("options", [{}, {"channels": 3, "mix_channels": True}, {"patch_len": 4}])
def test_gated_embedding_equals_its_plain_form(kernels, alpha, options):
    layers = (
        kind.GatedEMAEmbedding(20, alpha, learn_alpha=True, **options).to(kernels.device)
        for kind in (tsfast.nn, tsfast.reference)
    )
    pos = kernels.randn(2, 13 // options.get("patch_len", 1), 20)
    assert_alike(
        *layers, lambda layer, x, pos: layer(x, pos, True), x=kernels.randn(2, 13, 3), pos=pos
    )


def test_gated_embedding_saves_nothing_of_the_tokens_size(numba):
    layer, x, pos = tsfast.nn.GatedEMAEmbedding(64), torch.randn(200, 96), numba.randn(200, 96, 64)
    assert layer(x).shape == pos.shape
    assert saved_bytes(lambda: layer(x, pos)) < pos.nbytes / 10


def test_patch_embedding_equals_its_plain_form(kernels):
    layers = (
        kind.PatchEmbedding(4, 10, 7, stride=3).to(kernels.device)
        for kind in (tsfast.nn, tsfast.reference)
    )
    keep = tsfast.sample_mask(2, 7, 0.5, device=kernels.device)[0]
    assert_alike(*layers, lambda layer, x: layer(x, keep), x=kernels.randn(2, 24))


def test_revin_round_trip():
    layer, x = tsfast.nn.RevIN(3), torch.randn(2, 50, 3) * 9 + 100
    normalised, statistics = layer(x)
    torch.testing.assert_close(normalised.var(1, correction=0), torch.ones(2, 3))
    nn.init.normal_(layer.weight, 2, 0.1)
    torch.testing.assert_close(copy.deepcopy(layer).inverse(layer(x)[0], statistics), x)

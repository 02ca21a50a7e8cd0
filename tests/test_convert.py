import copy
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import tsfast
from examples.itransformer import FullAttention, Inverted

from .converting import assert_converts, assert_same_model, biased, launches, randomise_biases

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor", "ignore:.*is a subclass")


def stock_encoder(layer_type=nn.TransformerEncoderLayer, **options):
    return nn.TransformerEncoder(layer_type(32, 4, 48, 0.0, batch_first=True, **options), 2)


PADDING = torch.arange(12) >= torch.tensor([[11], [7], [9]])


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(("name", "batch"), [("auto", 3), ("auto", 1500), ("numba", 3)])
def test_outputs_are_unchanged(training, padded, name, batch):
    """The two batches lie on either side of the sizes at which "auto" turns to kernels."""
    model, x = stock_encoder().train(training), torch.randn(batch, 12, 32)
    padding = PADDING.repeat(batch // 3, 1) if padded else None
    converted = tsfast.convert(copy.deepcopy(model))
    assert type(converted.layers[1]) is tsfast.nn.TransformerEncoderLayer
    assert converted.state_dict().keys() == model.state_dict().keys()
    with torch.set_grad_enabled(training), tsfast.use_backend(name), launches() as families:
        torch.testing.assert_close(converted(x, None, padding), model(x, None, padding))
    nested = padded and not training  # torch's encoder then keeps the batch for its own kernel
    if (name, batch) != ("auto", 3) and not nested:
        assert "attention" in families


class Subclassed(nn.TransformerEncoderLayer):
    pass


@pytest.mark.parametrize("layer_type", [nn.TransformerEncoderLayer, Subclassed])
@pytest.mark.parametrize("padding", [None, PADDING])
@pytest.mark.parametrize("enhance", [None, 12])
def test_torchs_fast_path_does_not_bypass_the_biases(layer_type, padding, enhance):
    model, x = stock_encoder(layer_type).eval(), torch.randn(3, 12, 32)
    before = model(x, None, padding)
    randomise_biases(tsfast.convert(model, max_distance=4, enhance=enhance))
    with torch.no_grad():
        inferred = model(x, None, padding)
    torch.testing.assert_close(inferred[~PADDING], model(x, None, padding)[~PADDING])
    assert (inferred - before)[~PADDING].abs().max() > 0.05


def test_a_whole_transformer_survives_an_upgrade(numba):
    model, source, target = (
        nn.Transformer(16, 2, 1, 1, 20, 0.0),
        torch.randn(9, 2, 16),
        torch.randn(6, 2, 16),
    )
    causal = nn.Transformer.generate_square_subsequent_mask(6)
    before = model(source, target, tgt_mask=causal)
    tsfast.convert(model, max_distance=8, enhance="relative")
    assert (model(source, target, tgt_mask=causal) - before).abs().max() < 0.01
    assert model.decoder.layers[0].self_attn.biases()
    assert not model.decoder.layers[0].multihead_attn.biases()


def test_keeps_dtype_mode_hooks_and_frozen_and_tied_weights():
    model, calls = stock_encoder(dtype=torch.float64).eval(), []
    first, second = model.layers
    second.linear1.weight = first.linear1.weight
    first.self_attn.in_proj_weight.requires_grad_(False)
    first.register_forward_hook(lambda *_: calls.append(1))
    parameters = set(model.parameters())
    assert tsfast.convert(model, max_distance=2) is model
    assert parameters < set(model.parameters())
    assert second.linear1.weight is first.linear1.weight
    assert not first.self_attn.in_proj_weight.requires_grad
    assert first.self_attn.rel_bias.dtype == torch.float64
    assert not any(module.training for module in model.modules())
    model(torch.randn(1, 5, 32).double())
    assert calls == [1]


def test_converting_again_keeps_what_was_learned():
    model, x = (
        randomise_biases(tsfast.convert(stock_encoder(), max_distance=3)),
        torch.randn(2, 6, 32),
    )
    expected = model(x)
    for same in (
        tsfast.convert(model, max_distance=3),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert torch.equal(same(x), expected)


def test_says_when_there_is_nothing_to_swap():
    with pytest.warns(UserWarning, match="no layer to swap in Linear"):
        tsfast.convert(nn.Linear(2, 2))


def test_an_attention_with_extra_keys_is_left_alone():
    model = nn.ModuleList(
        [nn.MultiheadAttention(8, 2), nn.MultiheadAttention(8, 2, add_zero_attn=True)]
    )
    with pytest.warns(UserWarning, match="add_zero_attn"):
        tsfast.convert(model)
    assert [type(part) for part in model] == [tsfast.nn.MultiheadAttention, nn.MultiheadAttention]


@pytest.mark.parametrize("option", [{"window": -1}, {"max_distance": 1.5}, {"enhance": 10**7}])
def test_a_refusal_changes_nothing(option):
    model = nn.MultiheadAttention(8, 2)
    with pytest.raises(ValueError, match=next(iter(option))):
        tsfast.convert(model, **option)
    assert type(model) is nn.MultiheadAttention


@pytest.mark.parametrize("mask_flag", [False, True])
@pytest.mark.parametrize("weights", [False, True])
@pytest.mark.parametrize(
    "mask", [None, SimpleNamespace(mask=torch.eye(6).bool().expand(2, 1, 6, 6))]
)
def test_inner_attention(numba, mask_flag, weights, mask):
    options = {"scale": 0.3, "attention_dropout": 0.0, "output_attention": weights}
    ours, theirs = (
        tsfast.nn.FullAttention(mask_flag, 3, **options),
        FullAttention(mask_flag, **options),
    )
    q, k, v = torch.randn(2, 6, 3, 4), torch.randn(2, 6, 3, 4), torch.randn(2, 6, 3, 5)
    by_keyword = ours(queries=q, keys=k, values=v, attn_mask=mask, tau=None, delta=None)
    for got in (ours(q, k, v, mask), by_keyword):
        torch.testing.assert_close(got, theirs(q, k, v, mask))
        assert got[0].is_contiguous()


def test_an_itransformer_is_upgraded(numba):
    model, x = Inverted(24, 8, 32, 4).eval(), torch.randn(2, 24, 5)
    before = model(x)
    torch.testing.assert_close(tsfast.convert(model)(x), before)
    tsfast.convert(model, max_distance=2, enhance=5)
    assert model.layers[0].attention.inner_attention.rel_bias.shape == (4, 5)
    assert 0 < (model(x) - before).abs().max() < 0.02


def test_a_window_is_a_band_mask(numba):
    model, x = stock_encoder(), torch.randn(3, 12, 32)
    outside = (torch.arange(12)[:, None] - torch.arange(12)).abs() > 2
    converted = tsfast.convert(copy.deepcopy(model), window=2)
    assert converted.state_dict().keys() == model.state_dict().keys()
    torch.testing.assert_close(converted(x), model(x, outside))


@pytest.mark.parametrize(
    ("model", "x", "layer"),
    [
        (stock_encoder(), torch.zeros(2, 12, 32), "layers.0.self_attn"),
        (Inverted(24, 8, 32, 4), torch.zeros(2, 24, 12), "layers.0.attention.inner_attention"),
    ],
)
def test_a_dense_bias_of_another_size_names_the_layer(model, x, layer):
    with pytest.raises(ValueError, match=rf"{layer} .* 96 tokens .* 12"):
        tsfast.convert(model, enhance=96)(x)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_decoder_layer(kernels, norm_first, batch_first):
    layer = nn.TransformerDecoderLayer(16, 2, 20, 0.0, "gelu", 1e-3, batch_first, norm_first)
    target, memory = (torch.randn(3, n, 16, device=kernels.device) for n in (5, 12))
    if not batch_first:
        target, memory = target.transpose(0, 1), memory.transpose(0, 1)
    masks = {
        "tgt_mask": torch.ones(5, 5, device=kernels.device).triu(1).bool(),
        "memory_key_padding_mask": PADDING.to(kernels.device),
    }
    converted = assert_converts(
        layer.to(kernels.device), lambda m: m(target, memory, **masks).cpu()
    )
    assert tsfast.conversion_report(converted)[0][2:4] == (True, "")


@pytest.mark.parametrize("change", ["hook", "global hook", "method", "part", "class"])
@pytest.mark.parametrize("batch", [1, 200])
def test_a_change_after_the_conversion_takes_effect(change, batch, monkeypatch, request):
    model = nn.TransformerDecoderLayer(32, 2, 20, 0.0, batch_first=True)
    converted, x = tsfast.convert(copy.deepcopy(model)), torch.randn(batch, 12, 32)
    before = converted(x, x)

    def halve(module, inputs, output):
        return output / 2 if type(module) is nn.Linear else None

    if change == "global hook":
        request.addfinalizer(nn.modules.module.register_module_forward_hook(halve).remove)
    if change == "class":
        monkeypatch.setattr(nn.TransformerDecoderLayer, "forward", lambda m, x, _: m.norm1(x))
    for layer in (model, converted):
        if change == "hook":
            layer.linear2.register_forward_hook(halve)
        if change == "method":
            layer._ff_block = torch.tanh
        if change == "part":
            layer.norm2 = nn.Tanh()
    assert (converted(x, x) - before).abs().max() > 0.01
    assert_same_model(model, converted, lambda layer: layer(x, x))
    assert "runs its original code" in tsfast.conversion_report(converted)[0].reason


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (300, 7, 40), (64, 40, 1, 33)])
def test_dropout(shape):
    dropout = tsfast.convert(nn.Dropout(0.25))
    x = torch.rand(shape).add(1).permute(*range(len(shape))[::-1] or [()]).requires_grad_()
    with launches() as families:
        y = dropout(x)
    assert y.stride() == nn.Dropout(0.25)(x).stride()
    torch.testing.assert_close(y, torch.where(y != 0, x / 0.75, 0))
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], (y != 0) / 0.75)
    if x.numel() > 10**4:
        assert families
        assert abs((y == 0).float().mean() - 0.25) < 0.01
    assert dropout.eval()(x) is x


def test_torchs_tools_take_a_converted_model():
    model = nn.Sequential(Inverted(24, 8, 32, 4), nn.Dropout(0.5)).eval()
    converted, x = tsfast.convert(copy.deepcopy(model)), torch.randn(2, 24, 5)
    for same in (
        pickle.loads(pickle.dumps(converted)),
        torch.export.export(converted, (x,)).module(),
        torch.compile(converted, backend="eager", fullgraph=True),
        lambda x: torch.func.vmap(converted)(x[None])[0],
    ):
        torch.testing.assert_close(same(x), model(x))


def test_torchscript_and_fx_get_the_original_code():
    model = nn.TransformerDecoder(nn.TransformerDecoderLayer(16, 2, 20), 1).eval()
    x = torch.randn(5, 2, 16)
    scripted = torch.jit.script(tsfast.convert(copy.deepcopy(model)))
    torch.testing.assert_close(scripted(x, x), model(x, x))
    with pytest.raises(RuntimeError, match="learned biases"):
        torch.jit.script(tsfast.convert(model, max_distance=2))
    traced = torch.fx.symbolic_trace(tsfast.convert(nn.Sequential(nn.Dropout())))
    assert torch.equal(traced.eval()(x), x)


class Calls(nn.Module):
    """Each attention's name says the opposite of how it is used."""

    def __init__(self):
        super().__init__()
        for name in ("multihead_attn", "cross", "encoder_attn", "self_attn", "pooling"):
            self.add_module(name, nn.MultiheadAttention(8, 2))
        self.decoders = nn.ModuleList([nn.MultiheadAttention(8, 2)])
        self.encoders = nn.ModuleList([nn.MultiheadAttention(8, 2)])
        self.wrapped_cross, self.wrapped_self = Wrapper(), Wrapper()

    def forward(self, x, position):
        memory = self.multihead_attn(x, x, x)[0]
        q = k = x + position
        x = self.cross(query=q, key=k, value=x)[0]
        x = self.encoder_attn(x.tanh(), x.tanh(), x)[0]
        x = self.self_attn(x, memory, memory)[0]
        for first, second in zip(self.decoders, self.encoders, strict=True):
            x = first(x, x, x)[0] + second(x, memory, memory)[0]
        x = self.wrapped_cross(x, x) + self.wrapped_self(x, memory)
        return self.pooling(x[-1:], x, x)[0]


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2)

    def forward(self, x, context):
        return self.attention(x, context, context)[0]


def test_only_self_attention_gets_biases_whatever_its_name():
    expected = {"multihead_attn", "cross", "encoder_attn", "decoders.0", "wrapped_cross.attention"}
    assert biased(tsfast.convert(Calls(), max_distance=2)) == expected
    with pytest.warns(UserWarning, match="no self-attention"):
        wrapper = tsfast.convert(Wrapper(), window=2)
    tsfast.convert(wrapper.attention, window=2)  # its user knows better
    assert biased(wrapper) == {"attention"}


def test_says_when_it_cannot_see_the_call():
    holder = nn.Module()
    holder.attention = nn.MultiheadAttention(8, 2)
    with pytest.warns(UserWarning, match="cannot see how attention is called"):
        assert biased(tsfast.convert(holder, max_distance=2)) == {"attention"}


def test_the_report_has_every_module():
    model = nn.Sequential(nn.Transformer(16, 2, 2, 1, 20, batch_first=True), Subclassed(16, 2))
    assert not any(entry.swapped for entry in tsfast.conversion_report(model))
    report = tsfast.conversion_report(tsfast.convert(model, max_distance=3, window=5))
    entries = {entry.name: entry for entry in report}
    assert list(entries) == [name for name, _ in model.named_modules()]
    assert entries["0.encoder.layers.1.self_attn"].biases == ("rel_bias", "window")
    assert "cross-attention" in entries["0.decoder.layers.0.multihead_attn"].reason
    assert not entries["1"].swapped
    assert "subclass" in entries["1"].reason
    line = next(line for line in str(report).splitlines() if "encoder.layers.*.self_attn" in line)
    assert line.split()[1:4] == ["MultiheadAttention", "2", "swapped"]


@pytest.mark.slow
@pytest.mark.parametrize("first", ["tsfast", "transformers.modeling_utils"])
def test_transformers_knows_our_attention_in_either_order_of_imports(first):
    program = (
        f"import {first}, tsfast, transformers as t\n"
        "t.PatchTSTModel(t.PatchTSTConfig(d_model=8, attn_implementation='tsfast'))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)

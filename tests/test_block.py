"""The block against one made of torch's modules."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tsfast
from tsfast.nn.parts import linear_of, norm_of
from tsfast.ops import block
from tsfast.ops.attention import Options
from tsfast.ops.encoder import dropout

from .test_layers import assert_alike

NORMS = {"layer": nn.LayerNorm, "rms": nn.RMSNorm, "batch": nn.BatchNorm1d}


class Plain(nn.Module):
    def __init__(self, spec, stacked=True, gated=False, bias=True, width=12, inner=8):
        super().__init__()
        self.spec, self.stacked = spec, stacked
        self.qkv, self.out = nn.Linear(width, 3 * inner, bias), nn.Linear(inner, width, bias)
        self.up, self.down = nn.Linear(width, 20, bias), nn.Linear(20, width, bias)
        self.gate = nn.Linear(width, 20, bias) if gated else None
        self.norms = nn.ModuleList(NORMS[spec.norm](width) for _ in range(2))
        self.rel_bias = nn.Parameter(torch.randn(spec.heads, 5))
        for parameter in self.norms.parameters():
            nn.init.normal_(parameter, 1, 0.2)

    def around(self, function, x, number):
        def norm(x):
            return self.norms[number](x.flatten(0, 1)).view(x.shape)

        return x + function(norm(x)) if self.spec.pre_norm else norm(x + function(x))

    def forward(self, x, memory=None, last=None):
        def attend(x):
            q = self.qkv(x).chunk(3, -1)[0]
            _, k, v = self.qkv(x if memory is None else memory).chunk(3, -1)
            heads = [y.unflatten(-1, (self.spec.heads, -1)).transpose(1, 2) for y in (q, k, v)]
            options = self.spec.attention._replace(rel_bias=self.rel_bias)._asdict()
            return self.out(
                tsfast.reference.attention(*heads, **options).transpose(1, 2).flatten(2)
            )

        def feed_forward(x):
            name = self.spec.activation
            hidden = (getattr(F, name) if isinstance(name, str) else name)(self.up(x))
            return self.down(hidden * self.gate(x) if self.gate else hidden)

        out = self.around(feed_forward, self.around(attend, x, 0), 1)
        return out if last is None else out[:, -last:]


class OnBlock(Plain):
    def forward(self, x, memory=None, last=None):
        spec = self.spec._replace(attention=self.spec.attention._replace(rel_bias=self.rel_bias))
        qkv = linear_of(self.qkv) if self.stacked else block.split_qkv(linear_of(self.qkv))
        first, second = (norm_of(norm)[1] for norm in self.norms)
        attention = block.Attention(qkv, linear_of(self.out), first)
        layers = linear_of(self.up), linear_of(self.down)
        feed_forward = block.FeedForward(*layers, second, self.gate and linear_of(self.gate))
        if memory is None:
            return block.block(x, block.Weights(attention, feed_forward), spec, last)
        x = block.attention_sublayer(x, attention, spec, memory)
        return block.feed_forward_sublayer(x, feed_forward, spec)


def check_any_block(on, draw, batch):
    tokens, cross = 7, draw(False, False, True)
    segments = torch.tensor([[0, 0, 0, 1, 1, 2, 2]], device=on.device)
    options = Options(
        attn_mask=draw(None, None, torch.randn(tokens, tokens, device=on.device)),
        is_causal=draw(False, True),
        scale=draw(None, 1.0),
        window=draw(None, 2),
        segments=draw(None, None, segments),
    )
    spec = block.Spec(2, draw(*NORMS), draw(False, True), draw("relu", "gelu", F.silu), options)
    build = {
        "stacked": draw(True, False),
        "gated": draw(False, False, True),
        "bias": draw(True, False),
    }
    training, last = draw(True, False), None if cross else draw(None, 1, 3)
    ours, plain = (kind(spec, **build).to(on.device).train(training) for kind in (OnBlock, Plain))
    inputs = {"x": on.randn(batch, tokens, 12)}
    if cross:
        inputs["memory"] = on.randn(batch, tokens, 12)
    assert_alike(ours, plain, lambda module, **given: module(**given, last=last), **inputs)
    torch.testing.assert_close(dict(ours.named_buffers()), dict(plain.named_buffers()))


def drawer(data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    return lambda *choices: choices[data.draw(st.integers(0, len(choices) - 1))]


@settings(max_examples=80)
@given(st.data())
def test_any_block_at_any_size(numba, data):
    draw = drawer(data)
    with tsfast.use_backend(draw("auto", "numba", "reference")):
        check_any_block(numba, draw, draw(2, 9))


@settings(max_examples=8)
@given(st.data())
def test_any_block_on_triton(triton, data):
    check_any_block(triton, drawer(data), 2)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("last", [None, 1])
def test_all_back_ends_drop_alike(kernels, norm, last):
    rates = {"attention_out_dropout": 0.1, "hidden_dropout": 0.2, "output_dropout": 0.3}
    ours = OnBlock(block.Spec(2, norm, attention=Options(dropout_p=0.4), **rates)).to(
        kernels.device
    )
    formula = copy.deepcopy(ours)

    def call(module, x):
        with tsfast.use_backend("reference" if module is formula else kernels.name):
            return module(x, last=last)

    assert_alike(ours, formula, call, x=kernels.randn(3, 7, 12))


@pytest.mark.parametrize("wrong", ["up", "down", "norm"])
def test_weights_of_the_wrong_shape_are_refused(numba, wrong):
    sizes = {"up": (20, 12), "down": (12, 20), "norm": (12,)}
    up, down, norm = (
        torch.randn(*shape[:-1], shape[-1] - (name == wrong)) for name, shape in sizes.items()
    )
    weights = block.FeedForward(block.Linear(up), block.Linear(down), block.Norm(norm))
    with pytest.raises(ValueError, match="weight must be of shape"):
        block.feed_forward_sublayer(torch.randn(2, 5, 12), weights, block.Spec(2))


@pytest.mark.parametrize("shape", [(), (5000,), (3000, 1), (40, 30, 7), (4, 9, 100)])
@pytest.mark.parametrize("transposed", [False, True])
def test_dropout_keeps_the_layout(numba, shape, transposed):
    x = torch.rand(shape) + 1
    x = x.permute(list(range(x.ndim))[::-1]) if transposed else x
    y = dropout(x, 0.25)
    assert y.is_contiguous() == x.is_contiguous()
    torch.testing.assert_close(y, torch.where(y == 0, 0.0, x / 0.75))
    assert not shape or abs((y == 0).float().mean() - 0.25) < 0.03

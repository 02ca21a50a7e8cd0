"""Chronos-Bolt and Chronos-2, from chronos-forecasting.

Matrix products bound both, so most of the gain is in products that need not be taken.
"""

import contextvars
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops import block
from ..ops.attention import Options, attend
from ..ops.encoder import activation_dropout
from ..ops.linear import linear
from . import t5
from .base import Adapter, Upstream, flaw
from .weights import DROPOUT, LINEAR, activation_of, linear_of, rate_of


class ResidualBlock(Adapter):
    """The embedding of the patches, and the head."""

    _upstream = Upstream(
        ("ResidualBlock",),
        ("ad07b4149824f8db",),
        {
            "hidden_layer": LINEAR,
            "output_layer": LINEAR,
            "residual_layer": LINEAR,
            "dropout": DROPOUT,
        },
        inner=True,
    )

    def _fused(self, x: Tensor) -> Tensor:
        hidden, function = linear(x, *linear_of(self.hidden_layer)), activation_of(self.act)
        hidden = function(hidden) if callable(function) else activation_dropout(hidden, 0, function)
        skip, output = linear(x, *linear_of(self.residual_layer)), linear_of(self.output_layer)
        out = block.project_add(hidden, output, skip, None, "rms", rate_of(self.dropout))
        return self.layer_norm(out) if self.use_layer_norm else out


class Bolt(Adapter):
    _upstream = Upstream(("ChronosBoltModelForForecasting",), ("c69d1ad45cacee1a",))
    _overrides = ("decode",)

    def decode(
        self,
        input_embeds: Tensor,
        attention_mask: Tensor,
        hidden_states: Tensor,
        output_attentions: bool = False,
    ) -> Tensor:
        if output_attentions or attention_mask is None or flaw(self.decoder, t5.Stack):
            inputs = input_embeds, attention_mask, hidden_states, output_attentions
            return self._original.decode(self, *inputs)  # type: ignore[attr-defined]
        start = self.config.decoder_start_token_id
        tokens = torch.full((len(input_embeds), 1), start, device=input_embeds.device)
        return self.decoder._decode_one(tokens, hidden_states, attention_mask)


class Heads(Adapter):
    _upstream = Upstream(("MHA",), ("a0ef2b3ecb0c167e",), t5.PROJECTIONS, inner=True)


_ATTENTION_PARTS = {"self_attention": (Heads,), "layer_norm": (t5.RMSNorm,), "dropout": DROPOUT}


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions on `[B, H, N, D]`, in its own layout. `sin` has its first half negated."""
    x = x.transpose(1, 2)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin).transpose(1, 2)


class TimeAttention(Adapter):
    _upstream = Upstream(
        ("TimeSelfAttention",), ("339e4d081a6429a9",), _ATTENTION_PARTS, inner=True
    )

    def _along_time(self, x: Tensor, valid: Tensor, positions: Tensor, last: int | None) -> Tensor:
        def rotary(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
            cos, sin = (t[:, :, None] for t in self.self_attention.rope_embed(v, positions))
            first, second = sin.chunk(2, -1)
            sin, start = torch.cat([-first, second], -1), k.shape[2] - q.shape[2]
            q, k = _rotate(q, cos[:, start:], sin[:, start:]), _rotate(k, cos, sin)
            return attend(q, k, v, options._replace(q_offset=0))[0]

        weights, spec = t5.sublayer(self, self.self_attention, Options(valid[:, None, None]))
        if self.self_attention.use_rope:
            spec = spec._replace(attend=rotary)
        return block.attention_sublayer(x, weights, spec, last=last)


class GroupAttention(Adapter):
    """Across the series of a group, at each time.

    A token whose whole group is padding there gets the batch's mean value in the original, since
    its mask is finite. No forecast depends on it, but `embed` returns it.
    """

    _upstream = Upstream(
        ("GroupSelfAttention",), ("dbd9403948842504",), _ATTENTION_PARTS, inner=True
    )

    def _alone(self, x: Tensor, valid: Tensor | None) -> Tensor:
        """For series that are each their own group."""
        weights, spec = t5.sublayer(self, self.self_attention, Options())
        if valid is None:
            return t5.attend_to_itself(x, weights, spec)
        mean = block.normalize(x, weights.norm, "rms").mean(0)
        value = block.split_qkv(weights.qkv)[2]
        stray = activation_dropout(
            linear(linear(mean, *value), *weights.out), rate_of(self.dropout)
        )
        return torch.where(valid[..., None], t5.attend_to_itself(x, weights, spec), x + stray)

    def _in_groups(self, x: Tensor, valid: Tensor, groups: Tensor, blind: Tensor | None) -> Tensor:
        """`groups` is sorted. `blind`, `[B, N]`, marks the tokens that see no key."""

        def with_strays(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
            assert blind is not None
            out = attend(q, k, v, options)[0]
            return torch.where(blind.T[:, None, :, None], v.mean(2, keepdim=True), out)

        options = Options(valid.T[:, None, None], segments=groups[None])
        weights, spec = t5.sublayer(self, self.self_attention, options)
        spec = spec._replace(batch_first=False, attend=None if blind is None else with_strays)
        return block.attention_sublayer(x, weights, spec)


class FeedForward(t5.FeedForward):
    _upstream = Upstream(
        ("FeedForward",),
        ("a5dc2649b378fd49",),
        {"mlp": (t5.Dense,), "layer_norm": (t5.RMSNorm,), "dropout": DROPOUT},
        inner=True,
    )

    def _dense(self) -> t5.Dense:
        return self.mlp


class Block(Adapter):
    _upstream = Upstream(
        ("Chronos2EncoderBlock",),
        ("4267340adcdfb9d4",),
        {"layer.0": (TimeAttention,), "layer.1": (GroupAttention,), "layer.2": (FeedForward,)},
        inner=True,
    )

    def _unsuited(self) -> str | None:
        return "its group attention is rotary" if self.layer[1].self_attention.use_rope else None


class _Wanted(NamedTuple):
    encoder: Adapter
    tokens: int


# Set while a model forecasts, and so reads only the last tokens of its encoder's output.
_wanted: contextvars.ContextVar[_Wanted | None] = contextvars.ContextVar("wanted", default=None)


def _is_recording() -> bool:
    """A graph would keep the choices that one batch's groups led to."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


class Encoder(Adapter):
    _upstream = Upstream(
        ("Chronos2Encoder",),
        ("5e4354330326a3cb", "67f4ac8a17145639"),  # 3.0; 2.3
        {"block.*": (Block,), "final_layer_norm": (t5.RMSNorm,), "dropout": DROPOUT},
        inner=True,
    )

    def _fused(
        self,
        inputs_embeds: Tensor,
        *,
        group_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        output_attentions: bool = False,
    ) -> Any:
        if output_attentions or attention_mask is None or position_ids is not None:
            return NotImplemented
        if _is_recording():
            return NotImplemented
        wanted, tokens = _wanted.get(), inputs_embeds.shape[1]
        last = wanted.tokens if wanted is not None and wanted.encoder is self else None
        x, valid = self.dropout(inputs_embeds), attention_mask.bool()
        groups, order = group_ids.sort(stable=True)
        numbers, members = groups.unique_consecutive(return_inverse=True)
        if len(numbers) == len(groups):
            x = self._layers(x, valid, None, last)
        else:
            x = self._layers(x[order], valid[order], members, last)[order.argsort()]
        x = self.dropout(self.final_layer_norm(x))
        if last is not None:  # the model checks the shape
            x = torch.nn.functional.pad(x, (0, 0, tokens - last, 0))
        output = sys.modules[self._original.forward.__module__].Chronos2EncoderOutput
        return output(x, (), ())

    def _layers(self, x: Tensor, valid: Tensor, groups: Tensor | None, last: int | None) -> Tensor:
        """`groups` count up from 0, or are None if no two series share one."""
        positions = torch.arange(x.shape[1], device=x.device)[None]
        blind = None
        if last is None and not valid.all():  # only then does anyone read the padding's tokens
            blind = ~valid
            if groups is not None:
                seen = torch.zeros_like(valid, dtype=torch.int32).index_add_(0, groups, valid.int())
                blind = seen[groups] == 0
        for each in self.block:
            time, group, feed_forward = each.layer
            x = time._along_time(x, valid, positions, last if each is self.block[-1] else None)
            if groups is None:
                x = group._alone(x, None if blind is None else valid)
            else:
                x = group._in_groups(x, valid[:, -x.shape[1] :], groups, blind)
            x = feed_forward._fused(x)
        return x


class Chronos2(Adapter):
    _upstream = Upstream(("Chronos2Model",), ("4e573696b5642476",), {"encoder": (Encoder,)})

    def _fused(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 5 or _is_recording():  # the sixth is num_output_patches
            return NotImplemented
        token = _wanted.set(_Wanted(self.encoder, kwargs.get("num_output_patches", 1)))
        try:
            return self._original.forward(self, *args, **kwargs)
        finally:
            _wanted.reset(token)


ADAPTERS: tuple[type[Adapter], ...] = (
    ResidualBlock,
    Bolt,
    Heads,
    TimeAttention,
    GroupAttention,
    FeedForward,
    Block,
    Encoder,
    Chronos2,
)

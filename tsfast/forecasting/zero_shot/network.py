"""A small Transformer that weights the corrections of a plain forecast."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import ops
from ...nn.parts import project
from .layout import SLOTS
from .tokens import Tokens

_WIDTH, _HEADS, _DECODER_LAYERS = 96, 3, 3
_PAST, _AHEAD, _BY_STEP, _BY_PATCH = 88, 232, 25, 17  # the widths of `Tokens`


def _normed(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-3)


def _heads(x: Tensor) -> Tensor:
    return x.float().unflatten(2, (_HEADS, -1)).transpose(1, 2)


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    (real, imaginary), cos, sin = x.chunk(2, 3), angles[:, None].cos(), angles[:, None].sin()
    return torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], 3)


class Layer(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.mixed = (nn.Linear(_WIDTH, _WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(_WIDTH, 2 * hidden), nn.Linear(hidden, _WIDTH)

    def forward(
        self, x: Tensor, angles: Tensor, past: Tensor, past_angles: Tensor, allowed: Tensor | None
    ) -> Tensor:
        """Without a mask of the `allowed` tokens of the past, attention is causal."""
        q = _rotated(_heads(project(self.query, _normed(x))), angles)
        k = _rotated(_heads(project(self.key, past)), past_angles)
        v = _heads(project(self.value, past))
        with torch.autocast(x.device.type, enabled=False):
            found = ops.attention(q, k, v, allowed, is_causal=allowed is None)
        x = x + project(self.mixed, found.transpose(1, 2).flatten(2))
        gate, hidden = project(self.up, _normed(x)).chunk(2, 2)
        return x + project(self.down, F.silu(gate) * hidden)


class Network(nn.Module):
    """The past is encoded causally. Each patch ahead attends to it, and to no other patch ahead."""

    def __init__(self) -> None:
        super().__init__()
        self.past_up = nn.Linear(_PAST, 2 * _WIDTH)
        self.past_down = nn.Linear(2 * _WIDTH, _WIDTH)
        self.encoder = Layer(3 * _WIDTH // 2)
        self.ahead, self.origin = nn.Linear(_AHEAD, _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.decoder = nn.ModuleList(Layer(2 * _WIDTH) for _ in range(_DECODER_LAYERS))
        self.head = nn.Linear(_WIDTH, SLOTS * (_BY_STEP + _BY_PATCH + 1))

    def forward(self, tokens: Tokens) -> Tensor:
        """`[N, Q, SLOTS]`, in the plain forecast's unit."""
        angles, origins = tokens.past_angles, tokens.origins[..., None]
        past = project(self.past_down, F.silu(project(self.past_up, tokens.past))).float()
        past = _normed(self.encoder(past, angles, _normed(past), angles, None))
        x = project(self.ahead, tokens.ahead).float()
        x = x + project(self.origin, past.gather(1, origins.expand(-1, -1, _WIDTH)))
        allowed = (torch.arange(past.shape[1], device=x.device) <= origins)[:, None]
        for layer in self.decoder:
            x = layer(x, tokens.ahead_angles, past, angles, allowed)
        weights = project(self.head, _normed(x)).float().unflatten(2, (SLOTS, -1))
        by_step, by_patch, own = weights.split([_BY_STEP, _BY_PATCH, 1], 3)
        of_steps = (by_step * tokens.by_step).sum(3)
        of_patches = (by_patch * tokens.by_patch[:, :, None]).sum(3)
        return 0.1 * (of_steps + of_patches) + 0.5 * own[..., 0]

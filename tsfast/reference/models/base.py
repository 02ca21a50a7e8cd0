"""What the models share."""

import dataclasses
import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..transformer import Encoder, EncoderLayer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    d_model: int
    heads: int
    layers: int
    d_ff: int
    dropout: float

    @classmethod
    def of(cls, options: dict[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in options.keys() - known:
            raise ValueError(f"{name} is not an option of this model; it has {', '.join(known)}")
        return cls(**options)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is bool and not isinstance(value, bool):
                raise ValueError(f"{field.name} must be true or false; got {value!r}")
            if field.type is int or (field.type == int | None and value is not None):
                check_sizes(**{field.name: value})
            if field.type is float and not (
                isinstance(value, int | float) and 0 <= value < math.inf
            ):
                raise ValueError(f"{field.name} must be a number of at least 0; got {value!r}")
        if self.dropout >= 1:
            raise ValueError(f"dropout must be below 1; got {self.dropout}")
        if self.d_model % self.heads:
            raise ValueError(
                f"d_model must be a multiple of heads; got {self.d_model} and {self.heads}"
            )


def check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
            raise ValueError(f"{name} must be an integer of at least 1; got {size!r}")


def check_window(x: Tensor, lookback: int | None, channels: int | None) -> None:
    """None allows any size."""
    if not (
        isinstance(x, Tensor)
        and x.ndim == 3
        and x.is_floating_point()
        and (lookback is None or x.shape[1] == lookback)
        and (channels is None or x.shape[2] == channels)
    ):
        got = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        shape = f"[batch, {lookback or 'steps'}, {channels or 'channels'}]"
        raise ValueError(f"x must be a floating-point tensor {shape}; got {got}")


def wave_positions(tokens: int, size: int) -> nn.Parameter:
    """Learned positions that start as waves, about as large as the tokens.

    Where only attention can tell places apart, small random ones take thousands of steps to matter.
    """
    waves = torch.arange(size)
    rates = torch.pi * tokens ** (-(waves // 2 * 2) / size)
    return nn.Parameter((torch.arange(tokens)[:, None] * rates + waves % 2 * torch.pi / 2).sin())


def observed_mean(errors: Tensor, observed: Tensor | None) -> Tensor:
    if observed is None:
        return errors.mean()
    return torch.where(observed, errors, 0.0).sum() / observed.sum().clamp(min=1)


class Model(nn.Module):
    layer_type: Any = EncoderLayer

    def make_encoder(self, c: Config, layers: int | None = None, **biases: Any) -> Encoder:
        sizes = c.d_model, c.heads, c.d_ff, c.dropout
        return Encoder(self.layer_type, layers or c.layers, *sizes, **biases)

    def project(self, layer: Any, x: Tensor) -> Tensor:
        return layer(x)


class Forecasting(Model):
    """`[B, lookback, channels]` to `[B, horizon, channels]`, in the units of the input."""

    def __init__(self, lookback: int, horizon: int, channels: int) -> None:
        super().__init__()
        check_sizes(lookback=lookback, horizon=horizon, channels=channels)
        self.lookback, self.horizon, self.channels = lookback, horizon, channels

    def loss(self, forecast: Tensor, target: Tensor, observed: Tensor | None = None) -> Tensor:
        """The mean over the targets that `observed` marks."""
        return observed_mean((forecast - target).square(), observed)

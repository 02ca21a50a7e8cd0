"""What the models have in common."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..nn import TransformerEncoderLayer
from .configs import EncoderConfig, check_sizes


class Encoder(nn.Module):
    """A stack of post-norm GELU layers. With `checkpointing`, each is recomputed in backward."""

    def __init__(self, config: EncoderConfig, layers: int, **attention: Any) -> None:
        """`attention` holds the layers' `max_distance`, `enhance` and `window`."""
        super().__init__()
        self.checkpointing = False
        sizes = config.d_model, config.heads, config.d_ff, config.dropout
        self.layers = nn.ModuleList(
            TransformerEncoderLayer(*sizes, activation="gelu", batch_first=True, **attention)
            for _ in range(layers)
        )

    def forward(self, x: Tensor, last: int | None = None, **options: Any) -> Tensor:
        """With `last`, the top layer computes only that many tokens from the end."""
        for number, layer in enumerate(self.layers, 1):
            own = {"last": last if number == len(self.layers) else None, **options}
            if self.checkpointing and torch.is_grad_enabled():
                x = checkpoint(layer, x, use_reentrant=False, **own)
            else:
                x = layer(x, **own)
        return x


class Forecasting(nn.Module):
    """`[B, lookback, channels]` to `[B, horizon, channels]`, in the units of the input."""

    def __init__(self, lookback: int, horizon: int, channels: int) -> None:
        super().__init__()
        check_sizes(lookback=lookback, horizon=horizon, channels=channels)
        self.lookback, self.horizon, self.channels = lookback, horizon, channels

    def loss(self, forecast: Tensor, target: Tensor, observed: Tensor | None = None) -> Tensor:
        """The mean squared error over the targets that `observed` marks."""
        return observed_mean((forecast - target).square(), observed)


def observed_mean(errors: Tensor, observed: Tensor | None) -> Tensor:
    if observed is None:
        return errors.mean()
    return torch.where(observed, errors, 0.0).sum() / observed.sum().clamp(min=1)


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

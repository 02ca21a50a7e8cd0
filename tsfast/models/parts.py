"""What the models have in common."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..distributed.exchange import even_slices, length
from ..nn import TransformerEncoderLayer
from .configs import EncoderConfig, check_sizes

_PIECE = 2**13  # the fewest tokens that a windowed layer recomputes at once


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
        recomputes = self.checkpointing and torch.is_grad_enabled()
        for number, layer in enumerate(self.layers, 1):
            own = {"last": last if number == len(self.layers) else None, **options}
            if not recomputes:
                x = layer(x, **own)
            elif all(value is None for value in own.values()):
                x = _recomputed_in_pieces(layer, x)
            else:
                x = checkpoint(layer, x, use_reentrant=False, **own)
        return x


def _recomputed_in_pieces(layer: Any, x: Tensor) -> Tensor:
    """A windowed layer needs only a piece and its margins, which bounds its working memory."""
    window = layer.self_attn.window
    is_local = window is not None and layer.self_attn.dense_tokens() is None
    count = x.shape[1] // max(_PIECE, 32 * window) if is_local else 1
    if count < 2:
        return checkpoint(layer, x, use_reentrant=False)

    def run(before: Tensor, piece: Tensor, after: Tensor) -> Tensor:
        return layer(torch.cat([before, piece, after], 1)).narrow(
            1, before.shape[1], piece.shape[1]
        )

    pieces, nothing = (
        x.split([length(part) for part in even_slices(x.shape[1], count)], 1),
        x.new_empty(x.shape[0], 0, x.shape[2]),
    )
    tails = [nothing, *(piece[:, piece.shape[1] - window :] for piece in pieces[:-1])]
    heads = [*(piece[:, :window] for piece in pieces[1:]), nothing]
    each = zip(tails, pieces, heads, strict=True)
    return torch.cat([checkpoint(run, *three, use_reentrant=False) for three in each], 1)


def token_shares(count: int, group: Any) -> tuple[list[slice], slice]:
    """Each rank's slice of `count` tokens, and this rank's."""
    ranks = dist.get_world_size(group)
    if count < ranks:
        raise ValueError(f"{ranks} ranks need at least as many tokens; got {count}")
    shares = even_slices(count, ranks)
    return shares, shares[dist.get_rank(group)]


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

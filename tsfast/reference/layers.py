"""The layers in plain PyTorch. Those of `tsfast.nn` share their parameters and arguments."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .ema import ema
from .patches import patchify

_MARGIN = 1e-6  # keeps a learned rate off 0 and 1 even when its sigmoid saturates


class EMA(nn.Module):
    """An exponential moving average along `dim`, with fixed or learned rates.

    Args:
        alpha: the rate. Several rates add a last dimension with one average for each.
        learn: train the rates; they stay inside (0, 1).
        channels: keep rates for each variable, in the input's last dimension.
        half_life: one or several, instead of `alpha`, in the units of the `times` that `forward`
            then takes.
    """

    scan = staticmethod(ema)

    def __init__(
        self,
        alpha: float | Sequence[float] = 0.3,
        *,
        learn: bool = False,
        channels: int | None = None,
        half_life: float | Sequence[float] | None = None,
        dim: int = 1,
        ignore_nan: bool = False,
    ) -> None:
        super().__init__()
        given = alpha if half_life is None else half_life
        numbers = list(given) if isinstance(given, Sequence) else [given]
        if not numbers or not all(isinstance(number, Real) for number in numbers):
            name = "alpha" if half_life is None else "half_life"
            raise ValueError(f"{name} must be a number or several; got {given!r}")
        values = torch.tensor(given, dtype=torch.float64, device="cpu")
        self.timed, self.several, self.learn = half_life is not None, values.ndim == 1, learn
        self.channels, self.dim, self.ignore_nan = channels, dim, ignore_nan
        if self.timed and not ((values > 0) & values.isfinite()).all():
            raise ValueError(f"half_life must be positive; got {half_life}")
        margin = 2 * _MARGIN * learn
        if not self.timed and not ((values >= margin) & (values <= 1 - margin)).all():
            raise ValueError(f"alpha must be {'strictly ' * learn}between 0 and 1; got {alpha}")
        if learn:
            values = (
                values.log() if self.timed else ((values - _MARGIN) / (1 - 2 * _MARGIN)).logit()
            )
        values = values.to(torch.get_default_device(), torch.get_default_dtype())
        values = values if channels is None else values.expand(channels, *values.shape).clone()
        # A vector even for one rate: FSDP takes no scalars.
        values = torch.atleast_1d(values)
        self.setting = nn.Parameter(values) if learn else nn.Buffer(values)

    @property
    def alpha(self) -> Tensor:
        """The rates; with a half-life, those of a step of one time unit."""
        return self._rates(self.setting.new_ones(()))

    def _rates(self, elapsed: Tensor) -> Tensor:
        setting = self.setting.to(torch.promote_types(self.setting.dtype, torch.float32))
        if self.timed:
            half_life = setting.exp() if self.learn else setting
            return -torch.expm1(elapsed.to(setting.dtype) * (-math.log(2) / half_life))
        return _MARGIN + (1 - 2 * _MARGIN) * setting.sigmoid() if self.learn else setting

    def _elapsed(self, x: Tensor, dim: int, times: Tensor, before: Tensor | None) -> Tensor:
        if times.shape not in (x.shape[dim : dim + 1], x.shape[: dim + 1]):
            raise ValueError(
                f"times must be [T] or {list(x.shape[: dim + 1])}; got {list(times.shape)}"
            )
        first = times[..., :1] if before is None else before[..., None].expand_as(times[..., :1])
        times = torch.cat([first, times], -1)
        times = times.view(*(1,) * (dim + 1 - times.ndim), *times.shape, *(1,) * (x.ndim - dim - 1))
        now, earlier = times.narrow(dim, 1, x.shape[dim]), times.narrow(dim, 0, x.shape[dim])
        if self.ignore_nan:  # count from the last step that had a value
            start = times.narrow(dim, 0, 1)
            earlier = torch.where(x.isfinite().roll(1, dim), earlier, start).cummax(dim).values
        self.check_elapsed(elapsed := now - earlier)
        return elapsed

    def check_elapsed(self, elapsed: Tensor) -> None:
        """The plain layer takes the order of the times on trust."""

    def forward(
        self,
        x: Tensor,
        times: Tensor | None = None,
        initial: Tensor | None = None,
        initial_time: Tensor | None = None,
        **scan_options: Any,
    ) -> Tensor:
        """`times` is `[T]` or x's shape up to `dim`; give large timestamps as int64 or fp64.

        To continue a stream pass its last average as `initial`, and its time as `initial_time`.
        """
        if not -x.ndim <= self.dim < x.ndim:
            raise ValueError(f"x must have a dimension {self.dim}; got shape {list(x.shape)}")
        dim = self.dim % x.ndim
        if self.channels is not None and (dim == x.ndim - 1 or x.shape[-1] != self.channels):
            raise ValueError(f"x must end in {self.channels} variables; got shape {list(x.shape)}")
        if self.timed != (times is not None):
            raise ValueError("times must be given exactly when the layer has a half_life")
        if self.timed and (initial is None) != (initial_time is None):
            raise ValueError("initial and initial_time must be given together")
        elapsed = x.new_ones(()) if times is None else self._elapsed(x, dim, times, initial_time)
        if self.several:
            x, elapsed = x[..., None], elapsed[..., None]
        options: Any = {"dim": dim, "initial": initial, "ignore_nan": self.ignore_nan}
        return self.scan(x, self._rates(elapsed), **options, **scan_options)


class GatedEMAEmbedding(nn.Module):
    """Embeds a series and its moving averages, and blends them through a learned gate.

    Args:
        alpha, learn_alpha: the rates of the averages; see `EMA`.
        channels: keep rates for each of that many variables.
        patch_len: steps per token. The oldest steps that fill no patch are dropped.
        mix_channels: embed each variable with weights of its own, and sum their tokens.
    """

    average_type = EMA

    def __init__(
        self,
        d_model: int,
        alpha: float | Sequence[float] = 0.3,
        *,
        learn_alpha: bool = False,
        channels: int | None = None,
        patch_len: int = 1,
        mix_channels: bool = False,
    ) -> None:
        super().__init__()
        if mix_channels and channels is None:
            raise ValueError("mix_channels needs channels, the number of variables")
        scales = list(alpha) if isinstance(alpha, Sequence) else [alpha]
        self.patch_len, self.mix_channels, self.sources = patch_len, mix_channels, len(scales) + 1
        self.average = self.average_type(scales, learn=learn_alpha, channels=channels)
        values = [
            nn.Linear(patch_len, d_model) for _ in range(channels or 1 if mix_channels else 1)
        ]
        for value in values:
            nn.init.xavier_uniform_(value.weight)
        self.values = nn.ModuleList(values)
        gates = 1 if self.sources == 2 else self.sources
        self.gate = nn.Linear(self.sources * d_model, gates * d_model)

    def blend(self, value: Any, sources: Tensor, pos: Tensor | None) -> tuple[Tensor, Tensor]:
        """Tokens `[B, C, N, d]` and the raw gate `[B, C, N]`, from sources `[B, C, T, M]`."""
        patches = patchify(sources.mT, self.patch_len, align="end").transpose(2, 3)
        embedded = value(patches)  # [B, C, N, M, d]
        logits = self.gate(embedded.flatten(-2))
        if self.sources == 2:
            raw_gate = logits.sigmoid()
            tokens = raw_gate * embedded[..., 0, :] + (1 - raw_gate) * embedded[..., 1, :]
        else:
            gates = logits.unflatten(-1, (self.sources, -1)).softmax(-2)
            tokens, raw_gate = (gates * embedded).sum(-2), gates[..., 0, :]
        return tokens if pos is None else tokens + pos[:, None], raw_gate.mean(-1)

    def forward(
        self, x: Tensor, pos: Tensor | None = None, return_gate: bool = False, **scan_options: Any
    ) -> Any:
        """`[B, T]` to `[B, N, d]`; `[B, T, C]` to `[B, C, N, d]`, or when mixing to `[B, N, d]`.

        `pos`, `[N, d]` or `[B, N, d]`, is added. `return_gate` also returns the raw value's mean
        share of each token, per variable.
        """
        if x.ndim not in (2, 3) or not x.is_floating_point() or x.shape[1] < self.patch_len:
            raise ValueError(f"x must be floats [B, T] or [B, T, C]; got {x.dtype} {list(x.shape)}")
        token_shape = (x.shape[1] // self.patch_len, self.gate.in_features // self.sources)
        if pos is not None:
            if pos.shape not in (token_shape, (1, *token_shape), (x.shape[0], *token_shape)):
                raise ValueError(
                    f"pos must be {list(token_shape)}, or that per sample; got {list(pos.shape)}"
                )
            pos = pos[None] if pos.ndim == 2 else pos
        series = x[..., None] if x.ndim == 2 else x
        averages = self.average(series, **scan_options)
        sources = torch.cat([series[..., None].transpose(1, 2), averages.transpose(1, 2)], -1)
        if self.mix_channels:
            shares = []
            for value, own in zip(self.values, sources.split(1, 1), strict=True):
                tokens, share = self.blend(value, own, pos)
                pos = tokens = tokens[:, 0]
                shares.append(share)
            gate = torch.cat(shares, 1)
        else:
            tokens, gate = self.blend(self.values[0], sources, pos)
            if x.ndim == 2:
                tokens, gate = tokens.squeeze(1), gate.squeeze(1)
        return (tokens, gate) if return_gate else tokens


class PatchEmbedding(nn.Module):
    """A linear embedding of patches, plus a learned position for each of `num_patches`."""

    def __init__(
        self,
        patch_len: int,
        d_model: int,
        num_patches: int | None = None,
        *,
        stride: int | None = None,
        align: str = "end",
    ) -> None:
        super().__init__()
        self.stride, self.align = stride, align
        self.projection = nn.Linear(patch_len, d_model)
        self.pos: Any = (
            None if num_patches is None else nn.Parameter(0.02 * torch.randn(num_patches, d_model))
        )

    def forward(self, x: Tensor, keep: Tensor | None = None) -> Tensor:
        """`[..., T]` to `[..., N, d]`, or with patch numbers `keep` to `[..., K, d]`."""
        patches = patchify(x, self.projection.in_features, self.stride, keep=keep, align=self.align)
        tokens = self.projection(patches)
        if self.pos is None:
            return tokens
        return tokens + (self.pos if keep is None else F.embedding(keep, self.pos))


def wave_positions(tokens: int, size: int) -> nn.Parameter:
    """Learned positions that start as waves, about as large as the tokens.

    Where only attention can tell places apart, small random ones take thousands of steps to matter.
    """
    waves = torch.arange(size)
    rates = torch.pi * tokens ** (-(waves // 2 * 2) / size)
    return nn.Parameter((torch.arange(tokens)[:, None] * rates + waves % 2 * torch.pi / 2).sin())


def centre(x: Tensor, dim: int, eps: float) -> tuple[Tensor, Tensor]:
    """The mean and the deviation along `dim`, detached. A constant is exactly its own mean."""
    wide = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    first = wide.narrow(dim, 0, 1)
    mean = first + (wide - first).mean(dim, keepdim=True)
    deviation = ((wide - mean).square().mean(dim, keepdim=True) + eps).sqrt()
    return mean.to(x.dtype), deviation.clamp(min=torch.finfo(x.dtype).tiny).to(x.dtype)


class RevIN(nn.Module):
    """Reversible instance normalisation of `[B, T, C]` over time, with detached statistics."""

    def __init__(self, channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__()
        self.channels, self.eps = channels, eps
        self.weight: Any = nn.Parameter(torch.ones(channels)) if affine else None
        self.bias: Any = nn.Parameter(torch.zeros(channels)) if affine else None

    def forward(self, x: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """The normalised series, and the statistics that `inverse` takes."""
        if x.ndim != 3 or (self.weight is not None and x.shape[2] != self.channels):
            raise ValueError(f"x must be [B, T, {self.channels}]; got shape {list(x.shape)}")
        mean, deviation = centre(x, 1, self.eps)
        x = (x - mean) / deviation
        return (x if self.weight is None else x * self.weight + self.bias), (mean, deviation)

    def inverse(self, y: Tensor, statistics: tuple[Tensor, Tensor]) -> Tensor:
        if self.weight is not None:
            y = (y - self.bias) / (self.weight + 1e-10)
        return y * statistics[1] + statistics[0]

"""Layers that hold the settings of `tsfast.moving_average` and `tsfast.holt`."""

from torch import Tensor, nn

from .. import ops
from ..ops import checks
from ..ops.smoothing import check_size
from .layers import EMA


class MovingAverage(nn.Module):
    """The centred mean of `size` steps along `dim`: a trend, which leaves `x - trend`."""

    def __init__(self, size: int, *, dim: int = 1) -> None:
        super().__init__()
        check_size(size)
        self.size, self.dim = size, dim

    def forward(self, x: Tensor) -> Tensor:
        return ops.moving_average(x, self.size, dim=self.dim)

    def extra_repr(self) -> str:
        return f"{self.size}, dim={self.dim}"


class Holt(nn.Module):
    """Holt's smoothing along `dim`, with fixed or learned rates. It returns `(level, slope)`.

    Args:
        learn: train both rates; they stay inside (0, 1).
        channels: keep rates for each variable, in the input's last dimension.
    """

    def __init__(
        self,
        alpha: float = 0.3,
        beta: float = 0.3,
        *,
        learn: bool = False,
        channels: int | None = None,
        damping: float = 1.0,
        dim: int = 1,
    ) -> None:
        super().__init__()
        for name, value in (("alpha", alpha), ("beta", beta), ("damping", damping)):
            checks.check_fraction(name, value)
            if learn and name != "damping" and value in (0, 1):
                raise checks.invalid(name, "strictly between 0 and 1 to be learned", value)
        self.channels, self.damping, self.dim = channels, damping, dim
        # Each is an EMA's rate, and is held as one.
        self.level = EMA(alpha, learn=learn, channels=channels)
        self.slope = EMA(beta, learn=learn, channels=channels)

    @property
    def alpha(self) -> Tensor:
        return self.level.alpha

    @property
    def beta(self) -> Tensor:
        return self.slope.alpha

    def forward(
        self, x: Tensor, initial: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """To continue a stream, pass its last level and slope as `initial`."""
        time_is_last = self.dim in (-1, x.ndim - 1)
        if self.channels is not None and (time_is_last or x.shape[-1] != self.channels):
            raise checks.invalid("x", f"of shape [..., time, ..., {self.channels}]", x)
        return ops.holt(
            x, self.alpha, self.beta, dim=self.dim, damping=self.damping, initial=initial
        )

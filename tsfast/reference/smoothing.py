"""The moving average and Holt's smoothing as their formulas."""

import torch
from torch import Tensor


def moving_average(x: Tensor, size: int, *, dim: int = -1) -> Tensor:
    """The mean of the `size` steps around each, with the first and last step repeated."""
    series = x.to(torch.promote_types(x.dtype, torch.float32)).movedim(dim, -1)
    if series.shape[-1] == 0:
        return x.clone()
    padding = (*series.shape[:-1], size // 2)
    before, after = series[..., :1].expand(padding), series[..., -1:].expand(padding)
    windows = torch.cat([before, series, after], -1).unfold(-1, size, 1)
    return windows.mean(-1).movedim(-1, dim).to(x.dtype)


def holt(
    x: Tensor,
    alpha: float | Tensor,
    beta: float | Tensor,
    *,
    dim: int = -1,
    damping: float = 1.0,
    initial: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The level and the slope, by doubling, in log2(T) passes."""
    state = torch.promote_types(x.dtype, torch.float32)
    rates = [
        rate.to(state) if isinstance(rate, Tensor) else x.new_full((), rate, dtype=state)
        for rate in (alpha, beta)
    ]
    value, a, b = (t.movedim(dim, 0) for t in torch.broadcast_tensors(x.to(state), *rates))
    steps = value.shape[0]
    if steps == 0:
        return value.movedim(0, dim).to(x.dtype).clone(), value.movedim(0, dim).to(x.dtype).clone()
    if initial is None:
        level, slope = value[0], value[min(1, steps - 1)] - value[0]
        value, a, b = value[1:], a[1:], b[1:]
    else:
        level, slope = (t.to(state) for t in initial)
    # A step takes the state s = (level, slope) to s - loss @ s + gain, and the first one sets it.
    # Levels count from the first, so that a large one does not drown the slope.
    origin = level.detach()
    error, ab = value - origin, a * b
    gain = torch.stack([a * error, ab * error], 1)
    gain = torch.cat([torch.stack([level - origin, slope])[None], gain])
    of_level = torch.stack([a, ab], 1)
    of_slope = torch.stack([(a - 1) * damping, (1 - damping) + ab * damping], 1)
    unused = torch.zeros_like(gain[:1])
    # Along dimension 1: the two columns of the loss, and the gain.
    maps = torch.stack([torch.cat([unused, of_level]), torch.cat([unused, of_slope]), gain], 1)
    span = 1
    while span < maps.shape[0]:
        earlier, later = maps[:-span], maps[span:]
        lost = later[:, :1] * earlier[:, :, :1] + later[:, 1:2] * earlier[:, :, 1:]
        maps = torch.cat([maps[:span], later + (earlier - lost)])
        span *= 2
    levels, slopes = maps[maps.shape[0] - steps :, 2].unbind(1)
    return (levels + origin).movedim(0, dim).to(x.dtype), slopes.movedim(0, dim).to(x.dtype)

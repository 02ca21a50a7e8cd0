"""The exponential moving average as its formula."""

import torch
from torch import Tensor


def ema(
    x: Tensor,
    alpha: float | Tensor,
    *,
    dim: int = -1,
    initial: Tensor | None = None,
    ignore_nan: bool = False,
) -> Tensor:
    """`y[t] = alpha * x[t] + (1 - alpha) * y[t - 1]`, by doubling, in log2(T) passes."""
    state = torch.promote_types(x.dtype, torch.float32)
    alpha = alpha.to(state) if isinstance(alpha, Tensor) else x.new_full((), alpha, dtype=state)
    value, rate = (t.movedim(dim, 0) for t in torch.broadcast_tensors(x.to(state), alpha))
    steps = value.shape[0]
    if initial is not None:
        value = torch.cat([initial.to(state)[None], value])
        rate = torch.cat([torch.ones_like(value[:1]), rate])
    valid = value.isfinite() if ignore_nan else torch.ones_like(value, dtype=torch.bool)
    seen = valid.cumsum(0)
    rate = torch.where(valid, torch.where(seen == 1, 1.0, rate), 0.0)
    # Each step is the map y -> y - rate * y + value; compose it with the `span` steps before it.
    value, span = rate * torch.where(valid, value, 0.0), 1
    while span < value.shape[0]:
        value, rate = (
            torch.cat([t[:span], t[span:] + (t[:-span] - rate[span:] * t[:-span])])
            for t in (value, rate)
        )
        span *= 2
    y = torch.where(seen > 0, value, torch.nan)
    return y[y.shape[0] - steps :].movedim(0, dim).to(x.dtype)

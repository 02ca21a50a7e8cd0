"""What the launchers of the moving average and of Holt's smoothing share on both devices.

Kernels see a series as contiguous `[rows, steps, columns]`. Any tensor without gaps or overlaps is
that, for each choice of its time dimension, when its dimensions are taken in the order of memory.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]


class Average(NamedTuple):
    """One call of the moving average. `size` is odd, at least 3, and under twice the steps."""

    x: Tensor
    size: int
    dim: int


class Holt(NamedTuple):
    """One call of Holt's smoothing. `x` and the rates broadcast to the results."""

    x: Tensor
    alpha: Tensor | None
    beta: Tensor | None
    level: Tensor | None  # before the first step, in the results' shape with a time of size 1
    slope: Tensor | None
    fixed_alpha: float  # stands in for no `alpha`
    fixed_beta: float
    damping: float
    dim: int


class Extent(NamedTuple):
    rows: int
    steps: int
    columns: int


def extent_of(out: Tensor, dim: int) -> Extent:
    steps = out.shape[dim]
    columns = out.stride(dim) if steps > 1 else 1
    return Extent(out.numel() // (steps * columns), steps, columns)


def laid_out_like(x: Tensor, out: Tensor) -> Tensor:
    """`x`, broadcast to `out` and with its strides."""
    if x.stride() == out.stride() and x.shape == out.shape:
        return x
    return torch.empty_like(out, dtype=x.dtype).copy_(x)


def empty_state(out: Tensor, dim: int) -> Tensor:
    """One fp32 number a series: `out`'s shape with a time of size 1, as `[rows, columns]`."""
    _, steps, columns = extent_of(out, dim)
    shape = [1 if d == dim else size for d, size in enumerate(out.shape)]
    strides = [stride // steps if stride >= steps * columns else stride for stride in out.stride()]
    return out.new_empty_strided(shape, strides, dtype=torch.float32)


def rates_vary(call: Holt, out: Tensor) -> bool:
    """Whether either rate changes from step to step."""
    from_end = out.ndim - call.dim
    rates = (rate for rate in (call.alpha, call.beta) if rate is not None)
    return any(rate.ndim >= from_end and rate.shape[-from_end] > 1 for rate in rates)


def _holt_inputs(call: Holt, out: Tensor, varies: bool) -> dict[str, Tensor]:
    """The tensors that the kernels read. Rates that vary are both spelt out for every step."""
    inputs = {"x": laid_out_like(call.x, out)}
    for name, fixed in (("alpha", call.fixed_alpha), ("beta", call.fixed_beta)):
        rate = getattr(call, name)
        if varies:
            full = torch.empty_like(out, dtype=torch.float32)
            inputs[name] = full.fill_(fixed) if rate is None else full.copy_(rate)
        elif rate is not None:
            inputs[name] = empty_state(out, call.dim).copy_(rate)
    if call.level is not None and call.slope is not None:
        inputs["first_level"] = empty_state(out, call.dim).copy_(call.level)
        inputs["first_slope"] = empty_state(out, call.dim).copy_(call.slope)
    return inputs


def _holt_gradients(call: Holt, out: Tensor, varies: bool, wanted: list[str]) -> dict[str, Tensor]:
    """What the backward kernels fill: `out` for x; both rates' or neither; so too the states."""
    grads = {"x": out}
    if "alpha" in wanted or "beta" in wanted:
        for name in ("alpha", "beta"):
            per_step = torch.empty_like(out, dtype=torch.float32) if varies else None
            grads[name] = empty_state(out, call.dim) if per_step is None else per_step
    if "level" in wanted or "slope" in wanted:
        grads |= {name: empty_state(out, call.dim) for name in ("level", "slope")}
    return grads


def _holt_backward_tensors(
    call: Holt, outputs: Tensors, grads: Tensors, found: dict[str, Tensor], varies: bool
) -> dict[str, Tensor]:
    """All that the backward kernels read and fill, by the names of their fields."""
    tensors = _holt_inputs(call, found["x"], varies)
    tensors |= {f"d{name}": grad for name, grad in found.items()}
    tensors |= dict(zip(("level", "slope"), outputs, strict=False))
    for name, grad in zip(("level_grad", "slope_grad"), grads, strict=True):
        tensors[name] = laid_out_like(grad, found["x"])
    return tensors


# A device's launch, from the call, a result and the names of the tensors that it will be given.
Planner = Callable[[Holt, Tensor, tuple[str, ...]], Callable[..., None]]


def launch_holt(plan: Planner, call: Holt, level: Tensor, slope: Tensor) -> None:
    tensors = _holt_inputs(call, level, rates_vary(call, level)) | {"level": level, "slope": slope}
    plan(call, level, tuple(tensors))(**tensors)


def launch_holt_backward(
    plan: Planner, call: Holt, outputs: Tensors, grads: Tensors, dx: Tensor, wanted: list[str]
) -> dict[str, Tensor]:
    """The gradients, not yet summed over broadcast dimensions. `outputs` serve the rates'."""
    varies = rates_vary(call, dx)
    found = _holt_gradients(call, dx, varies, wanted)
    tensors = _holt_backward_tensors(call, outputs, grads, found, varies)
    plan(call, dx, tuple(tensors))(**tensors)
    return found

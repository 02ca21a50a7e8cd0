"""The centred moving average, and Holt's smoothing of a level and its slope."""

from types import ModuleType

import torch
from torch import Tensor

from tsfast_kernels.smoothing import Average, Holt

from .. import reference
from . import checks
from .bridge import KernelOp, Tensors, narrow, widen
from .routing import backend_for


class _MovingAverage(KernelOp[Average]):
    family = "moving_average"

    def formula(self, args: Average) -> Tensors:
        return (reference.moving_average(args.x, args.size, dim=args.dim),)

    def allocate(self, args: Average, backend: str) -> Tensors:
        return (torch.empty_like(args.x),)

    def forward(self, kernels: ModuleType, args: Average, outputs: Tensors) -> None:
        kernels.forward(args, outputs[0])

    def unread(self, args: Average, backend: str, wanted: list[str]) -> tuple[str, ...]:
        return ("x", "out")

    def backward(
        self,
        kernels: ModuleType,
        args: Average,
        outputs: Tensors,
        grads: Tensors,
        wanted: list[str],
    ) -> dict[str, Tensor]:
        dx = torch.empty_like(grads[0])
        kernels.backward(args, grads[0], dx)
        return {"x": dx}


def _empty_results(args: Holt, dtype: torch.dtype | None = None) -> Tensors:
    rates = [rate for rate in (args.alpha, args.beta) if rate is not None]
    x = torch.broadcast_tensors(args.x, *rates)[0] if rates else args.x
    return torch.empty_like(x, dtype=dtype), torch.empty_like(x, dtype=dtype)


def _check_rates(alpha: object, beta: object) -> None:
    for name, rate in (("alpha", alpha), ("beta", beta)):
        if isinstance(rate, Tensor):
            checks.check_values(name, rate, 0, 1)


class _Holt(KernelOp[Holt]):
    family = "holt"
    results = 2

    def formula(self, args: Holt) -> Tensors:
        alpha = args.fixed_alpha if args.alpha is None else args.alpha
        beta = args.fixed_beta if args.beta is None else args.beta
        initial = None
        if args.level is not None and args.slope is not None:
            initial = args.level.squeeze(args.dim), args.slope.squeeze(args.dim)
        return reference.holt(
            args.x, alpha, beta, dim=args.dim, damping=args.damping, initial=initial
        )

    def allocate(self, args: Holt, backend: str) -> Tensors:
        return _empty_results(args)

    def forward(self, kernels: ModuleType, args: Holt, outputs: Tensors) -> None:
        _check_rates(args.alpha, args.beta)
        kernels.forward(args, *outputs)

    def unread(self, args: Holt, backend: str, wanted: list[str]) -> tuple[str, ...]:
        learned = "alpha" in wanted or "beta" in wanted
        return () if learned and args.x.dtype == torch.float32 else ("out",)

    def backward(
        self, kernels: ModuleType, args: Holt, outputs: Tensors, grads: Tensors, wanted: list[str]
    ) -> dict[str, Tensor]:
        if "alpha" not in wanted and "beta" not in wanted:
            outputs = ()
        elif args.x.dtype != torch.float32:
            # The forecast's error would lose most of its digits to a half-precision level.
            kernels.forward(args, *(outputs := _empty_results(args, torch.float32)))
        found = kernels.backward(args, outputs, grads, _empty_results(args)[0], wanted)
        return {name: found[name].sum_to_size(getattr(args, name).shape) for name in wanted}


_moving_average = _MovingAverage("moving_average", Average)
_holt = _Holt("holt", Holt)


def check_size(size: int) -> None:
    checks.check_int("size", size, 1)
    if size % 2 == 0:
        raise checks.invalid("size", "odd, so that the window has a centre", size)


def moving_average(x: Tensor, size: int, *, dim: int = -1) -> Tensor:
    """The mean of the `size` steps around each step along `dim`, in `x`'s shape and dtype.

    `size` is odd, and the first and last step stand in for those beyond the ends. That is the
    trend of Autoformer's and DLinear's decomposition. A NaN reaches only the windows that hold it.
    """
    checks.check_float("x", x)
    check_size(size)
    size, dim = checks.plain_int(size), checks.checked_dim(dim, x.shape)
    backend, steps = backend_for(x), x.shape[dim]
    if size == 1 or steps <= 1:
        return x.clone()
    if size > (widest := 2 * steps - 1):  # each step beyond that is another copy of an end
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        ends = (wide.narrow(dim, 0, 1) + wide.narrow(dim, -1, 1)) / 2
        share = widest / size
        return narrow(share * moving_average(wide, widest, dim=dim) + (1 - share) * ends, x.dtype)
    if backend == "reference":
        return reference.moving_average(x, size, dim=dim)
    return narrow(_moving_average(backend, Average(widen(backend, x), size, dim))[0], x.dtype)


def holt(
    x: Tensor,
    alpha: float | Tensor,
    beta: float | Tensor,
    *,
    dim: int = -1,
    damping: float = 1.0,
    initial: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Holt's smoothing along `dim`, from `level[0] = x[0]` and `slope[0] = x[1] - x[0]`:

        level[t] = alpha * x[t] + (1 - alpha) * (level[t - 1] + damping * slope[t - 1])
        slope[t] = beta * (level[t] - level[t - 1]) + (1 - beta) * damping * slope[t - 1]

    Args:
        alpha, beta: from 0 to 1; numbers, or tensors that broadcast with `x`.
        dim: counts in the broadcast shape.
        damping: a number from 0 to 1.
        initial: `(level[-1], slope[-1])`, each in the results' shape without `dim`. It continues
            an earlier call.

    Returns:
        The level and the slope, in the broadcast shape and `x`'s dtype.
    """
    checks.check_float("x", x)
    alpha, shape = checks.checked_rate("alpha", alpha, x, x.shape)
    beta, shape = checks.checked_rate("beta", beta, x, shape)
    checks.check_fraction("damping", damping)
    dim = checks.checked_dim(dim, shape)
    if initial is not None:
        if not isinstance(initial, tuple | list) or len(initial) != 2:
            raise checks.invalid("initial", "a pair of tensors, (level, slope)", initial)
        for state in initial:
            checks.check_float("initial", state, x)
            checks.check_shape(
                "initial", state, shape[:dim] + shape[dim + 1 :], "result without dim"
            )
    backend = backend_for(x)
    if backend == "reference":
        _check_rates(alpha, beta)
        return reference.holt(x, alpha, beta, dim=dim, damping=damping, initial=initial)
    rates = [widen(backend, rate) if isinstance(rate, Tensor) else None for rate in (alpha, beta)]
    fixed = [0.0 if isinstance(rate, Tensor) else float(rate) for rate in (alpha, beta)]
    states = [widen(backend, s).unsqueeze(dim) for s in initial] if initial else [None, None]
    call = Holt._make([widen(backend, x), *rates, *states, *fixed, float(damping), dim])
    level, slope = _holt(backend, call)
    return narrow(level, x.dtype), narrow(slope, x.dtype)

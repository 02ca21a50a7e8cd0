"""The exponential moving average."""

from types import ModuleType

import torch
from torch import Tensor

from tsfast_kernels.ema import Scan

from .. import reference
from . import checks
from .bridge import KernelOp, Tensors, narrow, widen
from .routing import backend_for


def _empty_result(scan: Scan, dtype: torch.dtype | None = None) -> Tensor:
    x = scan.x if scan.alpha is None else torch.broadcast_tensors(scan.x, scan.alpha)[0]
    return torch.empty_like(x, dtype=dtype)


class _Ema(KernelOp[Scan]):
    family = "ema"

    def allocate(self, args: Scan, backend: str) -> Tensors:
        return (_empty_result(args),)

    def forward(self, kernels: ModuleType, args: Scan, outputs: Tensors) -> None:
        if args.alpha is not None:
            checks.check_values("alpha", args.alpha, 0, 1)
        kernels.forward(args, outputs[0])

    def formula(self, args: Scan) -> Tensors:
        x, rates, initial, rate, dim, ignore_nan = args
        alpha = rate if rates is None else rates
        return (reference.ema(x, alpha, dim=dim, initial=initial, ignore_nan=ignore_nan),)

    def unread(self, args: Scan, backend: str, wanted: list[str]) -> tuple[str, ...]:
        if "alpha" not in wanted and not args.ignore_nan:
            return ("out",)
        return () if args.x.dtype == torch.float32 else ("out",)

    def backward(
        self, kernels: ModuleType, args: Scan, outputs: Tensors, grads: Tensors, wanted: list[str]
    ) -> dict[str, Tensor]:
        y = outputs[0] if "alpha" in wanted or args.ignore_nan else None
        if y is not None and y.dtype != torch.float32:
            # x[t] - y[t - 1] would lose most of its digits to a half-precision y.
            kernels.forward(args, y := _empty_result(args, torch.float32))
        found = kernels.backward(args, y, grads[0], _empty_result(args), wanted)
        return {name: _sum_to(grad, getattr(args, name)) for name, grad in found.items()}


def _sum_to(grad: Tensor, like: Tensor) -> Tensor:
    return grad if grad.shape == like.shape else grad.sum_to_size(like.shape)


_ema = _Ema("ema", Scan)


def ema(
    x: Tensor,
    alpha: float | Tensor,
    *,
    dim: int = -1,
    initial: Tensor | None = None,
    ignore_nan: bool = False,
) -> Tensor:
    """`y[t] = alpha * x[t] + (1 - alpha) * y[t - 1]` along `dim`, from `y[0] = x[0]`.

    Args:
        x: any shape and strides.
        alpha: from 0 to 1; a number, or a tensor that broadcasts with `x`. That gives a rate per
            variable, per step, or several scales from one read.
        dim: counts in the broadcast shape.
        initial: `y[-1]`, in the result's shape without `dim`. It continues an earlier call.
        ignore_nan: steps that are not finite repeat the average before them, as in pandas'
            `ewm(adjust=False, ignore_na=True)`. Otherwise a NaN reaches all later steps.

    Returns:
        The broadcast shape, in `x`'s dtype.
    """
    checks.check_float("x", x)
    alpha, shape = checks.checked_rate("alpha", alpha, x, x.shape)
    dim = checks.checked_dim(dim, shape)
    if initial is not None:
        checks.check_float("initial", initial, x)
        checks.check_shape("initial", initial, shape[:dim] + shape[dim + 1 :], "result without dim")
    backend = backend_for(x, alpha if isinstance(alpha, Tensor) else None, initial)
    if backend == "reference":
        if isinstance(alpha, Tensor):
            checks.check_values("alpha", alpha, 0, 1)
        return reference.ema(x, alpha, dim=dim, initial=initial, ignore_nan=ignore_nan)
    rates, rate = (
        (widen(backend, alpha), 0.0) if isinstance(alpha, Tensor) else (None, float(alpha))
    )
    scan = Scan(widen(backend, x), rates, widen(backend, initial), rate, dim, bool(ignore_nan))
    return narrow(_ema(backend, scan)[0], x.dtype)

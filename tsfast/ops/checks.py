"""Validation that several ops share. Each error names the argument, the rule and what came."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import compat


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return repr(value) if isinstance(value, numbers.Number | str | None) else type(value).__name__


def invalid(name: str, expected: str, value: Any) -> ValueError:
    return ValueError(f"{name} must be {expected}; got {describe(value)}")


def check_tensor(name: str, value: Any, beside: Tensor | None = None) -> None:
    if not isinstance(value, Tensor):
        raise invalid(name, "a tensor", value)
    if value.is_nested or value.layout != torch.strided:
        raise ValueError(f"{name} must be a dense tensor; got a sparse or nested one")
    if (
        beside is not None
        and not (value.is_cpu and beside.is_cpu)
        and value.device != beside.device
    ):
        raise ValueError(f"{name} must be on {beside.device} like the input; got {value.device}")


def check_float(name: str, value: Any, beside: Tensor | None = None) -> None:
    check_tensor(name, value, beside)
    if not value.dtype.is_floating_point:
        raise invalid(name, "a floating-point tensor", value)


def check_shape(name: str, value: Tensor, shape: Sequence[int], meaning: str) -> None:
    if value.shape != tuple(shape):
        raise invalid(name, f"of shape {meaning} = {list(shape)}", value)


def check_broadcasts(name: str, value: Tensor, shape: Sequence[int], meaning: str) -> None:
    sizes = value.shape
    if sizes == shape:
        return
    fits = len(sizes) <= len(shape)
    for size, full in zip(reversed(sizes), reversed(shape), strict=False):
        fits = fits and (size == 1 or size == full)
    if not fits:
        raise invalid(name, f"broadcastable to {meaning} = {list(shape)}", value)


def check_int(name: str, value: Any, least: int | None = None) -> None:
    if type(value) is not int and (
        isinstance(value, bool) or not isinstance(value, numbers.Integral | torch.SymInt)
    ):
        raise invalid(name, "an integer", value)
    if least is not None and value < least:
        raise invalid(name, f"at least {least}", value)


def plain_int(value: Any) -> Any:
    """A NumPy integer as Python's, which is what launchers take. Symbolic ones stay symbolic."""
    return value if isinstance(value, int | torch.SymInt) else int(value)


def check_number(name: str, value: Any) -> None:
    if type(value) is not float and not isinstance(value, numbers.Real | torch.SymFloat):
        raise invalid(name, "a number", value)


def check_fraction(name: str, value: Any) -> None:
    check_number(name, value)
    if not 0 <= value <= 1:
        raise invalid(name, "between 0 and 1", value)


def _range_rule(name: str, low: float, high: float) -> str:
    return f"{name} must hold values from {low} to {high}"


def is_readable(values: Tensor) -> bool:
    """Whether there are real values to look at, and no tracer that would record the look."""
    if torch.compiler.is_compiling() or compat.is_transforming() or compat.is_intercepted():
        return False
    return type(values) in compat.PLAIN_TYPES and (values.is_cpu or values.is_cuda)


def check_values(name: str, values: Tensor, low: float, high: float) -> None:
    """On a GPU this is a device-side assertion: the host does not wait for the values.

    While tracing it does nothing, so ops call it from inside their launch as well.
    """
    if not is_readable(values) or values.numel() == 0:
        return
    ends = torch.aminmax(values.detach() if values.requires_grad else values)
    if values.is_cuda:
        inside = (ends.min >= low) & (ends.max <= high)
        compat.assert_on_device(inside, _range_rule(name, low, high))
    elif not low <= ends.min.item() <= ends.max.item() <= high:
        raise ValueError(
            f"{_range_rule(name, low, high)}; got values from {ends.min:g} to {ends.max:g}"
        )


def checked_dim(dim: int, shape: Sequence[int]) -> int:
    check_int("dim", dim)
    if not -len(shape) <= dim < len(shape):
        raise invalid("dim", f"a dimension of the shape {list(shape)}", dim)
    return plain_int(dim) % len(shape)


def checked_rate(
    name: str, rate: float | Tensor, x: Tensor, shape: Sequence[int]
) -> tuple[float | Tensor, tuple[int, ...]]:
    """The rate on `x`'s device, and `shape` broadcast with it."""
    if not isinstance(rate, Tensor):
        check_fraction(name, rate)
        return rate, tuple(shape)
    if rate.ndim == 0 and rate.is_cpu and not x.is_cpu:  # as torch's own ops allow
        rate = rate.to(x.device, non_blocking=True)
    check_float(name, rate, x)
    result = [1] * (rate.ndim - len(shape)) + list(shape)
    for d, size in enumerate(rate.shape, len(result) - rate.ndim):
        if result[d] == 1:
            result[d] = size
        elif size != 1 and size != result[d]:
            raise invalid(name, f"broadcastable with x's shape {list(shape)}", rate)
    return rate, tuple(result)

"""Validation that several ops share. Each error names the argument, the rule and what came."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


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
    if beside is not None and value.device != beside.device:
        raise ValueError(f"{name} must be on {beside.device} like the input; got {value.device}")


def check_float(name: str, value: Any, beside: Tensor | None = None) -> None:
    check_tensor(name, value, beside)
    if not value.is_floating_point():
        raise invalid(name, "a floating-point tensor", value)


def check_shape(name: str, value: Tensor, shape: Sequence[int], meaning: str) -> None:
    if value.shape != tuple(shape):
        raise invalid(name, f"of shape {meaning} = {list(shape)}", value)


def check_broadcasts(name: str, value: Tensor, shape: Sequence[int], meaning: str) -> None:
    pairs = zip(reversed(value.shape), reversed(shape), strict=False)
    if value.ndim > len(shape) or any(size != 1 and size != full for size, full in pairs):
        raise invalid(name, f"broadcastable to {meaning} = {list(shape)}", value)


def check_int(name: str, value: Any, least: int | None = None) -> None:
    if type(value) is not int and (
        isinstance(value, bool) or not isinstance(value, numbers.Integral | torch.SymInt)
    ):
        raise invalid(name, "an integer", value)
    if least is not None and value < least:
        raise invalid(name, f"at least {least}", value)


def check_number(name: str, value: Any) -> None:
    if type(value) is not float and not isinstance(value, numbers.Real | torch.SymFloat):
        raise invalid(name, "a number", value)


def check_fraction(name: str, value: Any) -> None:
    check_number(name, value)
    if not 0 <= value <= 1:
        raise invalid(name, "between 0 and 1", value)


def check_values(name: str, values: Tensor, low: float, high: float) -> None:
    """On a GPU this is a device-side assertion: the host does not wait for the values.

    While tracing it does nothing, so ops call it from inside their launch as well.
    """
    if values.numel() == 0 or values.is_meta or torch.compiler.is_compiling():
        return
    if torch._C._are_functorch_transforms_active():
        return
    least, most = torch.aminmax(values.detach())
    rule = f"{name} must hold values from {low} to {high}"
    if not values.is_cpu:
        if values.is_cuda:
            torch._assert_async((least >= low) & (most <= high), rule)
    elif not low <= least.item() <= most.item() <= high:
        raise ValueError(f"{rule}; got values from {least.item():g} to {most.item():g}")

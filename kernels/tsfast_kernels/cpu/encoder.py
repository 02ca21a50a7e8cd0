"""Activations and norms, each with its dropout, on the CPU.

Tensors are `[rows, size]` and contiguous.
"""

from typing import Any

from torch import Tensor

from ..block import AddNorm
from ..dropout import IDENTITY
from ..integers import round_up
from .compiler import inline
from .matrix import clear
from .rows import (
    Dropout,
    Norm,
    activate,
    activate_backward,
    add_columns,
    draw_column_keys,
    dropout_of,
    normalise,
    normalise_backward,
)
from .runtime import Address, Kernel, Struct, View, parts_for, scratch, share, vectors
from .simd import LANES, Pointer, floats_at

_RUN = 32  # rows at a time


class Args(Struct):
    results = ("out", "dresidual")
    x: Address
    residual: Address
    grad: Address
    out: Address
    dresidual: Address
    memory: View  # rows of whole vectors: the column keys, then what the kernel needs
    norm: Norm
    drop: Dropout
    rows: int
    size: int
    function: int


@inline
def _start(a: Args, part: int) -> Pointer:
    memory = floats_at(a.memory.address) + part * a.memory.s0
    draw_column_keys(memory, a.drop, a.size)
    return memory


@Kernel
def _activation(a: Args, part: int, parts: int) -> None:
    """With `grad`, the backward pass."""
    keys, size = _start(a, part), a.size
    first, stop = share(a.rows, part, parts)
    x, out, rows = floats_at(a.x) + first * size, floats_at(a.out) + first * size, stop - first
    if a.grad:
        grad, function = floats_at(a.grad) + first * size, a.function
        activate_backward(
            out, grad, out, size, x, size, 0, False, function, a.drop, keys, first, rows, size
        )
    else:
        activate(out, size, x, size, 0, 0, 0, a.function, a.drop, keys, first, rows, size)


@inline
def _total(a: Args, spare: Pointer, keys: Pointer, first: int, rows: int) -> Pointer:
    """`residual + dropout(x)`."""
    size = a.size
    if not a.x:
        return floats_at(a.residual) + first * size
    x = floats_at(a.x) + first * size
    activate(spare, size, x, size, 0, 0, a.residual, IDENTITY, a.drop, keys, first, rows, size)
    return spare


@Kernel
def _add_norm(a: Args, part: int, parts: int) -> None:
    keys, size = _start(a, part), a.size
    start, stop = share(a.rows, part, parts)
    for first in range(start, stop, _RUN):
        rows = min(_RUN, stop - first)
        total = _total(a, keys + vectors(size) * LANES, keys, first, rows)
        normalise(floats_at(a.out) + first * size, total, size, a.norm, rows, size)


@Kernel
def _add_norm_backward(a: Args, part: int, parts: int) -> None:
    keys, size, width = _start(a, part), a.size, vectors(a.size) * LANES
    totals, sums, spare = keys + width, keys + 3 * width, keys + 5 * width
    start, stop = share(a.rows, part, parts)
    for first in range(start, stop, _RUN):
        rows, at = min(_RUN, stop - first), first * size
        total, dtotal = _total(a, spare, keys, first, rows), floats_at(a.dresidual) + at
        clear(sums, 2 * width)
        grad = floats_at(a.grad) + at
        normalise_backward(dtotal, size, grad, total, size, a.norm, sums, width, rows, size)
        add_columns(totals, sums, 0, 1, 2 * width)
        if a.out:
            dx = floats_at(a.out) + at
            activate(dx, size, dtotal, size, 0, 0, 0, IDENTITY, a.drop, keys, first, rows, size)


def _launch(
    kernel: Kernel, like: Tensor, seed: Tensor | None, p: float, spare_rows: int, **fields: Any
) -> Tensor:
    """Returns the scratch memory: per thread, a row of column keys and `spare_rows` more."""
    rows, size = like.shape
    parts = parts_for(2 * rows * size, rows)
    memory = scratch(parts, (1 + spare_rows) * round_up(size, LANES))
    kernel(parts, **fields, drop=dropout_of(seed, p), rows=rows, size=size, memory=memory)
    return memory


def activation(
    x: Tensor, grad: Tensor | None, seed: Tensor | None, p: float, function: int, out: Tensor
) -> None:
    """`out = dropout(f(x))`, or with `grad` the gradient of `x`."""
    _launch(_activation, x, seed, p, 0, x=x, grad=grad, function=function, out=out)


def add_norm(given: AddNorm, out: Tensor) -> None:
    x, residual, weight, bias, seed, p, eps, centres = given
    norm = Norm.pack(weight, bias, centres, eps)
    _launch(
        _add_norm,
        residual,
        seed,
        p,
        0 if x is None else _RUN,
        x=x,
        residual=residual,
        norm=norm,
        out=out,
    )


def add_norm_backward(given: AddNorm, grad: Tensor, dx: Tensor | None, dresidual: Tensor) -> Tensor:
    """Fills `dx` and `dresidual`. Returns `[2, size]`: the gradients of weight and bias."""
    x, residual, weight, _, seed, p, eps, centres = given
    inputs = {"x": x, "residual": residual, "norm": Norm.pack(weight, None, centres, eps)}
    memory = _launch(
        _add_norm_backward,
        grad,
        seed,
        p,
        4 + _RUN,
        **inputs,
        grad=grad,
        out=dx,
        dresidual=dresidual,
    )
    size = grad.shape[1]
    width = round_up(size, LANES)
    return memory[:, width : 3 * width].sum(0).view(2, width)[:, :size]

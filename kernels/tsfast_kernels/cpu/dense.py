"""One or two linear layers and the steps around them, on the CPU. See `block.Dense`.

A thread takes a run of rows through all steps while it is in the cache. The hidden activations
never reach memory: the backward pass makes them again from their inputs.
"""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from ..attention import sum_leading
from ..block import Dense
from ..dropout import IDENTITY
from ..integers import ceil_div, round_up
from .compiler import inline, subroutine
from .matrix import TILE_ROWS, TILE_VECTORS, clear, matmul, matmul_onto, pack, unpack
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
from .runtime import Address, Kernel, Struct, View, parts_for, share, vectors
from .simd import LANES, Pointer, floats_at

_PANEL = TILE_VECTORS * LANES  # columns of a weight that lie together
_DEPTH = 256  # terms of a sum that are taken in one go
_RUN_FLOATS, _FEWEST_ROWS, _MOST_ROWS = 2**16, 128, 192


class Scratch(Struct):
    """Offsets into a thread's memory."""

    up: int  # in panels, for the forward product
    down: int
    up_back: int  # and for the backward one
    down_back: int
    hidden_keys: int
    keys: int
    inputs: int  # this and the following hold a run of rows
    hidden: int
    dhidden: int
    outputs: int
    dtotal: int
    run_sums: int


class Args(Struct):
    results = ("out", "before", "total", "dx", "dresidual")
    x: Address
    up_weight: View
    up_bias: Address
    weight: View
    bias: Address
    residual: Address
    norm: Norm
    hidden_drop: Dropout
    drop: Dropout
    out: Address
    before: Address  # the activation's input, if it is kept
    total: Address  # the norm's input
    grad: Address
    dx: Address
    dresidual: Address
    dup: View  # [parts, hidden, inputs in whole vectors]
    dweight: View
    sums: View  # per part: the gradients of norm_weight, norm_bias, bias and up_bias
    memory: View
    at: Scratch
    rows: int
    run: int
    inputs: int
    hidden: int  # 0 without `up`
    outputs: int
    function: int
    adds_x: int


@inline
def _stride(size: int) -> int:
    """An odd number of vectors, which spreads a column over all sets of the cache."""
    return (vectors(size) | 1) * LANES


@subroutine
def _pack_panels(
    target: Pointer, address: int, step: int, column_step: int, depth: int, columns: int
) -> None:
    for start in range(0, columns, _PANEL):
        source, count = floats_at(address) + start * column_step, min(_PANEL, columns - start)
        pack(target + start * depth, _PANEL, source, step, column_step, depth, count, 1.0)


@subroutine
def _product(
    c: Pointer,
    ldc: int,
    addend: Pointer,
    lda: int,
    x: Pointer,
    ldx: int,
    panels: Pointer,
    rows: int,
    columns: int,
    depth: int,
) -> None:
    """`c = addend + x @ panels`, in whole vectors. An `lda` of 0 adds nothing."""
    for k in range(0, depth, _DEPTH):
        terms = min(_DEPTH, depth - k)
        for start in range(0, columns, _PANEL):
            b, width = panels + (start * depth + k * _PANEL), vectors(min(_PANEL, columns - start))
            matmul_onto(
                c + start, ldc, addend + start, lda, x + k, ldx, 1, b, _PANEL, rows, width, terms
            )
        addend, lda = c, ldc


@inline
def _start(a: Args, part: int) -> Pointer:
    memory = floats_at(a.memory.address) + part * a.memory.s0
    draw_column_keys(memory + a.at.hidden_keys, a.hidden_drop, a.hidden)
    draw_column_keys(memory + a.at.keys, a.drop, a.outputs)
    return memory


@inline
def _pack_up(a: Args, memory: Pointer) -> None:
    w = a.up_weight
    _pack_panels(memory + a.at.up, w.address, w.s1, w.s0, a.inputs, a.hidden)


@inline
def _own_rows(a: Args, part: int, parts: int) -> tuple[int, int]:
    start, stop = share((a.rows + TILE_ROWS - 1) // TILE_ROWS, part, parts)
    return start * TILE_ROWS, min(stop * TILE_ROWS, a.rows)


@Kernel
def _forward(a: Args, part: int, parts: int) -> None:
    memory, size, inner = _start(a, part), a.outputs, a.hidden or a.inputs
    hidden, ldh = memory + a.at.hidden, _stride(a.hidden)
    y, ldy, keys = memory + a.at.outputs, _stride(size), memory + a.at.keys
    _pack_up(a, memory)
    _pack_panels(memory + a.at.down, a.weight.address, a.weight.s1, a.weight.s0, inner, size)
    start, stop = _own_rows(a, part, parts)
    for first in range(start, stop, a.run):
        rows = min(a.run, stop - first)
        x, ldx = floats_at(a.x) + first * a.inputs, a.inputs
        if a.hidden:
            _product(hidden, ldh, x, 0, x, ldx, memory + a.at.up, rows, a.hidden, a.inputs)
            activate(
                hidden, ldh, hidden, ldh, a.up_bias, a.before, 0,
                a.function, a.hidden_drop, memory + a.at.hidden_keys, first, rows, a.hidden,
            )  # fmt: skip
            x, ldx = hidden, ldh
        _product(y, ldy, x, 0, x, ldx, memory + a.at.down, rows, size, inner)
        out = floats_at(a.out) + first * size
        total, ldt = out, size
        if a.total:
            total = floats_at(a.total) + first * size
        elif a.norm.weight:
            total, ldt = y, ldy
        activate(
            total, ldt, y, ldy, a.bias, 0, a.residual, IDENTITY, a.drop, keys, first, rows, size
        )
        if a.norm.weight:
            normalise(out, total, ldt, a.norm, rows, size)


@inline
def _add_outer(
    sums: View, part: int, left: Pointer, ldl: int, right: Pointer, ldr: int,
    rows: int, outputs: int, inputs: int, is_first: bool,
) -> None:  # fmt: skip
    """`sums[part] += left.T @ right`, if that gradient is wanted."""
    if sums.address:
        own = floats_at(sums.address) + part * sums.s0
        matmul(own, sums.s1, left, 1, ldl, right, ldr, outputs, vectors(inputs), rows, not is_first)


@inline
def _back_to_outputs(
    a: Args, memory: Pointer, sums: Pointer, first: int, rows: int
) -> tuple[Pointer, int]:
    """Fills the gradient of the last layer's outputs, and returns that of the residual."""
    size, width, ld = a.outputs, vectors(a.outputs) * LANES, _stride(a.outputs)
    dtotal, ldt = floats_at(a.grad) + first * size, size
    if a.norm.weight:
        grad, total, run_sums = dtotal, floats_at(a.total) + first * size, memory + a.at.run_sums
        dtotal, ldt = memory + a.at.dtotal, ld
        if a.dresidual:
            dtotal, ldt = floats_at(a.dresidual) + first * size, size
        clear(run_sums, 2 * width)
        normalise_backward(dtotal, ldt, grad, total, size, a.norm, run_sums, width, rows, size)
        add_columns(sums, run_sums, 0, 1, 2 * width)
    dy, keys = memory + a.at.outputs, memory + a.at.keys
    activate(dy, ld, dtotal, ldt, 0, 0, 0, IDENTITY, a.drop, keys, first, rows, size)
    add_columns(sums + 2 * width, dy, ld, rows, size)
    return dtotal, ldt


@inline
def _back_through_activation(a: Args, memory: Pointer, first: int, rows: int) -> None:
    """Fills the hidden activations, and the gradient of their inputs."""
    hidden, dhidden, ld = memory + a.at.hidden, memory + a.at.dhidden, _stride(a.hidden)
    dy, keys = memory + a.at.outputs, memory + a.at.hidden_keys
    _product(
        dhidden,
        ld,
        dy,
        0,
        dy,
        _stride(a.outputs),
        memory + a.at.down_back,
        rows,
        a.hidden,
        a.outputs,
    )
    before, ldb = floats_at(a.before) + first * a.hidden, a.hidden
    if not a.before:
        before, ldb, x = hidden, ld, memory + a.at.inputs
        _product(before, ld, x, 0, x, _stride(a.inputs), memory + a.at.up, rows, a.hidden, a.inputs)
    activate_backward(
        dhidden, dhidden, hidden, ld, before, ldb, 0 if a.before else a.up_bias, True,
        a.function, a.hidden_drop, keys, first, rows, a.hidden,
    )  # fmt: skip


@Kernel
def _backward(a: Args, part: int, parts: int) -> None:
    memory, size, inputs, inner = _start(a, part), a.outputs, a.inputs, a.hidden or a.inputs
    x, ldx = memory + a.at.inputs, _stride(inputs)
    hidden, ldh = memory + a.at.hidden, _stride(a.hidden)
    dy, ldy = memory + a.at.outputs, _stride(size)
    sums, up = floats_at(a.sums.address) + part * a.sums.s0, a.up_weight
    clear(sums, a.sums.s0)
    clear(hidden, a.run * ldh if a.hidden else 0)  # the ends of its rows are read
    if a.hidden or a.dx:
        _pack_panels(
            memory + a.at.down_back, a.weight.address, a.weight.s0, a.weight.s1, size, inner
        )
    if a.hidden and a.dx:
        _pack_panels(memory + a.at.up_back, up.address, up.s0, up.s1, a.hidden, inputs)
    if not a.before:
        _pack_up(a, memory)
    start, stop = _own_rows(a, part, parts)
    for first in range(start, stop, a.run):
        rows, is_first = min(a.run, stop - first), first == start
        dtotal, ldt = _back_to_outputs(a, memory, sums, first, rows)
        pack(x, ldx, floats_at(a.x) + first * inputs, inputs, 1, rows, inputs, 1.0)
        # The gradient of the first layer's outputs.
        dfirst, ldf, count, panels = dy, ldy, size, memory + a.at.down_back
        if a.hidden:
            _back_through_activation(a, memory, first, rows)
            _add_outer(a.dweight, part, dy, ldy, hidden, ldh, rows, size, a.hidden, is_first)
            dfirst, ldf, count, panels = memory + a.at.dhidden, ldh, a.hidden, memory + a.at.up_back
            add_columns(sums + 3 * vectors(size) * LANES, dfirst, ldf, rows, count)
        dweight = a.dup if a.hidden else a.dweight
        _add_outer(dweight, part, dfirst, ldf, x, ldx, rows, count, inputs, is_first)
        if not a.dx:
            continue
        dx, lda = floats_at(a.dx) + first * inputs, ldt if a.adds_x else 0
        if inputs % LANES == 0:
            _product(dx, inputs, dtotal, lda, dfirst, ldf, panels, rows, inputs, count)
        else:
            if a.adds_x:
                pack(x, ldx, dtotal, ldt, 1, rows, inputs, 1.0)
            _product(x, ldx, x, ldx if a.adds_x else 0, dfirst, ldf, panels, rows, inputs, count)
            unpack(dx, inputs, x, ldx, rows, inputs)


@functools.lru_cache(256)
def _layout(inputs: int, hidden: int, outputs: int, run: int) -> tuple[bytes, int]:
    def panels(depth: int, columns: int) -> int:
        return depth * round_up(columns, _PANEL)

    def stride(size: int) -> int:
        return (ceil_div(size, LANES) | 1) * LANES

    inner = hidden or inputs
    sizes = {
        "up": panels(inputs, hidden),
        "up_back": panels(hidden, inputs),
        "down": max(panels(inner, outputs), panels(outputs, inner)),
        "hidden_keys": hidden,
        "keys": outputs,
        "inputs": run * stride(inputs),
        "hidden": run * stride(hidden),
        "dhidden": run * stride(hidden),
        "outputs": run * stride(outputs),
        "dtotal": run * stride(outputs),
        "run_sums": 2 * stride(outputs),
    }
    starts = [0, *itertools.accumulate(round_up(size, 16) for size in sizes.values())]
    offsets = dict(zip(sizes, starts, strict=False))
    return Scratch.pack(**offsets, down_back=offsets["down"]), starts[-1]


def _plan(given: Dense) -> tuple[int, dict[str, Any]]:
    """The number of threads, and the fields that both kernels read."""
    x, (outputs, inner) = given.x, given.weight.shape
    inputs, hidden = x.shape[-1], 0 if given.up_weight is None else inner
    rows, weights = x.numel() // inputs, inputs * hidden + inner * outputs
    parts = parts_for(rows * (weights // 16 + hidden + outputs), ceil_div(rows, TILE_ROWS))
    most = min(max(_RUN_FLOATS // (inputs + 2 * hidden + outputs), _FEWEST_ROWS), _MOST_ROWS)
    own = ceil_div(rows, parts)
    run = round_up(ceil_div(own, ceil_div(own, most)), TILE_ROWS)
    offsets, floats = _layout(inputs, hidden, outputs, run)
    return parts, {
        "x": x,
        "up_weight": given.up_weight,
        "up_bias": given.up_bias,
        "weight": given.weight,
        "bias": given.bias,
        "norm": Norm.pack(given.norm_weight, given.norm_bias, given.centres, given.eps),
        "hidden_drop": dropout_of(given.hidden_seed, given.hidden_p),
        "drop": dropout_of(given.seed, given.p),
        "memory": x.new_empty(parts, floats),
        "at": offsets,
        "rows": rows,
        "run": run,
        "inputs": inputs,
        "hidden": hidden,
        "outputs": outputs,
        "function": given.function,
        "adds_x": given.adds_x,
    }


def _kept(x: Tensor) -> Tensor | None:
    return x if x.numel() else None


def forward(given: Dense, out: Tensor, before: Tensor, total: Tensor) -> None:
    """All but the two weights are contiguous. `before` and `total` may be empty."""
    parts, fields = _plan(given)
    residual = given.x if given.adds_x else given.residual
    _forward(parts, **fields, residual=residual, out=out, before=_kept(before), total=_kept(total))


def backward(
    given: Dense, before: Tensor, total: Tensor, grad: Tensor, wanted: list[str]
) -> dict[str, Tensor]:
    parts, fields = _plan(given)
    found = {}
    if "x" in wanted:
        found["x"] = fields["dx"] = torch.empty_like(given.x)
    if "residual" in wanted and given.norm_weight is not None:
        found["residual"] = fields["dresidual"] = torch.empty_like(grad)
    elif "residual" in wanted:
        found["residual"] = grad
    weights = {"up_weight": "dup", "weight": "dweight"}
    shapes = {name: getattr(given, name).shape for name in weights if name in wanted}
    for name, (outputs, inputs) in shapes.items():
        fields[weights[name]] = grad.new_empty(parts, outputs, round_up(inputs, LANES))
    size, width = grad.shape[-1], round_up(grad.shape[-1], LANES)
    sums = grad.new_empty(parts, round_up(3 * width + fields["hidden"], 16))
    _backward(parts, **fields, before=_kept(before), total=_kept(total), grad=grad, sums=sums)
    for name, (_, inputs) in shapes.items():
        copies = fields[weights[name]]
        found[name] = sum_leading(copies if copies.shape[2] == inputs else copies[..., :inputs])
    for place, name in enumerate(("norm_weight", "norm_bias", "bias", "up_bias")):
        if name in wanted:
            count = fields["hidden"] if name == "up_bias" else size
            found[name] = sums.narrow(1, place * width, count).sum(0)
    return found

"""Tensor-core products, and the loads and stores of their operands.

Across a warp, one register holds a matrix of 8 rows: four lanes a row, in order. Sums are taken
in fp64 and rounded once, where the hardware rounds on the way.
"""

from typing import Any

import numpy as np

from .memory import SEVERAL_WARPS, Array
from .ptx import Instruction
from .threads import UNSIGNED, Threads, emulates, floats_of


@emulates("ldmatrix")
def _load_matrices(t: Threads, op: Instruction, outs: list[str], place: str) -> None:
    """Each of the first lanes gives the address of one row."""
    rows = t.load("shared", t.address(place, "shared"), 16, t.on & (t.lane < 8 * len(outs)))
    matrices = rows.view(np.uint16).reshape(-1, 4, 8, 8).swapaxes(0, 1)
    if "trans" in op.modifiers:
        matrices = matrices.swapaxes(2, 3)
    t.put_each(outs, np.ascontiguousarray(matrices).view(np.uint32).reshape(4, -1))


@emulates("stmatrix")
def _store_matrices(t: Threads, op: Instruction, place: str, names: list[str]) -> None:
    matrices = np.zeros((t.count // 32, 4, 8, 8), np.uint16)
    for n, name in enumerate(names):
        matrices[:, n] = t.get(name, "u32").view(np.uint16).reshape(-1, 8, 8)
    if "trans" in op.modifiers:
        matrices = matrices.swapaxes(2, 3)
    gives_a_row = t.on & (t.lane < 8 * len(names))
    t.store("shared", t.address(place, "shared"), matrices.reshape(t.count, 8), gives_a_row)


def _fragments(t: Threads, names: list[str], kind: str) -> list[Array]:
    """Each as `[warps, 8, columns]`."""
    return [floats_of(t.get(name, "u32"), kind).reshape(t.count // 32, 8, -1) for name in names]


def _left_operand(t: Threads, names: list[str], kind: str) -> Array:
    """`[warps, 16, K]`. The registers go down the rows first."""
    parts = _fragments(t, names, kind)
    return np.block([parts[0::2], parts[1::2]])


def _accumulate(t: Threads, outs: list[str], a: Array, b: Array, addends: Array) -> None:
    """`a` is `[warps, 16, K]` and `b` is `[warps, N, K]`."""
    product = a.astype(np.float64) @ b.astype(np.float64).swapaxes(1, 2)
    # By warp, half of the rows, row, block of 8 columns, lane in the row, and column in the lane.
    parts = product.reshape(-1, 2, 8, len(outs) // 4, 4, 2)
    by_register = parts.transpose(3, 1, 5, 0, 2, 4).reshape(len(outs), -1)
    t.put_each(outs, (by_register + addends).astype(np.float32))


@emulates("mma")
def _warp_product(t: Threads, op: Instruction, *vectors: list[str]) -> None:
    (outs, a, b, addends), kind = vectors, op.modifiers[-2]
    right = np.concatenate(_fragments(t, b, kind), 2)
    _accumulate(t, outs, _left_operand(t, a, kind), right, t.vector(addends, "f32").T)


def _described(t: Threads, name: str, rows: int, kind: str, transposed: bool) -> Array:
    """`[groups of four warps, rows, K]`, from a descriptor of shared memory."""
    leaders = np.flatnonzero(t.on[::128]) * 128
    descriptors = t.get(name, "s64")[leaders, None, None]
    start, leading, stride = ((descriptors >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    swizzle = (16, 128, 64, 32)[int(descriptors[0, 0, 0]) >> 62 & 3]  # bytes
    size = 4 if kind == "tf32" else 2
    row, k = np.arange(rows)[:, None], np.arange(32 // size)
    if transposed and swizzle == 16:
        raise NotImplementedError("transposed operands without a swizzle are not emulated")
    along, across = (row * size, k) if transposed else (k * size, row)
    at = start + along % swizzle + along // swizzle * leading
    at = at + across % 8 * swizzle + across // 8 * stride
    at ^= (at >> 7 & (swizzle // 16 - 1)) << 4
    who = leaders.repeat(rows * len(k))
    memory, addresses = t.find("shared", at.ravel(), size, who)
    data = memory.read(addresses, size, t.stamps[who] | SEVERAL_WARPS)
    values = np.zeros((t.count // 128, rows, len(k)), np.float32)
    values[leaders // 128] = floats_of(data.view(UNSIGNED[size]), kind).reshape(at.shape)
    return values


@emulates("wgmma")
def _group_product(t: Threads, op: Instruction, *operands: Any) -> None:
    """The product is finished at once, so its fences and waits have nothing to do."""
    if op.modifiers[0] != "mma_async":
        return
    outs, a, b, accumulates, _, _, *transposed = operands
    if isinstance(a, list):
        left = _left_operand(t, a, op.type)
    else:
        left = _described(t, a, 64, op.type, transposed[:1] == ["1"])
    right = _described(t, b, 2 * len(outs), op.type, transposed[-1:] == ["1"])
    addends = np.where(t.get(accumulates, "pred"), t.vector(outs, "f32").T, 0)
    _accumulate(t, outs, left.reshape(t.count // 32, 16, -1), right.repeat(4, 0), addends)

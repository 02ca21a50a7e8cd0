"""Instructions that read and write a thread's own registers.

Approximate ones, such as `ex2.approx`, are computed to full precision.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .memory import Array
from .ptx import Instruction
from .threads import HALVES, TYPES, Threads, emulates, half_bits

Function = Callable[..., Array]


def _divide(a: Array, b: Array) -> Array:
    """Integers round towards zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _fused(a: Array, b: Array, c: Array) -> Array:
    return (a.astype(np.float64) * b + c).astype(a.dtype)


FUNCTIONS: dict[str, Function] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "rem": np.fmod},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert},
    **{"neg": np.negative, "abs": np.abs, "min": np.fmin, "max": np.fmax, "fma": _fused},
    **{"ex2": np.exp2, "lg2": np.log2, "sqrt": np.sqrt, "tanh": np.tanh, "rcp": np.reciprocal},
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "mad": lambda a, b, c: a * b + c,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "cvta": lambda address: address,
}
_PASSING_NAN: dict[str, Function] = {"min": np.minimum, "max": np.maximum}
_ROUNDINGS: dict[str, Function] = {
    **{"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil},
    "sat": lambda x: np.fmin(np.fmax(x, 0), 1),
}
_ORDERED: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b),
    "num": lambda a, b: (a == a) & (b == b),
}
# These also hold where an operand is NaN: each denies an ordered comparison.
_OPPOSITES = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt"}
_OPPOSITES["nan"] = "num"


def _long_product(t: Threads, op: Instruction, a: str, b: str, addend: str | None = None) -> Array:
    """`wide` keeps all of an integer product, and `hi` its upper half."""
    letter, bits = op.type[0], int(op.type[1:])
    double = TYPES.get(f"{letter}{2 * bits}", object)
    product = t.get(a, op.type).astype(double) * t.get(b, op.type).astype(double)
    if "hi" in op.modifiers:
        product = (product >> bits).astype(TYPES[op.type])
    return product + t.get(addend, f"{letter}{8 * product.itemsize}") if addend else product


@emulates(*FUNCTIONS)
def _elementwise(t: Threads, op: Instruction, out: str, *operands: str) -> None:
    if "wide" in op.modifiers or "hi" in op.modifiers:
        t.put(out, _long_product(t, op, *operands))
        return
    function = (_PASSING_NAN if "NaN" in op.modifiers else FUNCTIONS)[op.name]
    values = [t.number(name, op.type) for name in operands]
    result = functools.reduce(function, values) if op.name in _PASSING_NAN else function(*values)
    if "sat" in op.modifiers:
        result = _ROUNDINGS["sat"](result)
    t.put(out, half_bits(result, op.type).view(TYPES[op.type]) if op.type in HALVES else result)


@emulates("mov")
def _move(t: Threads, op: Instruction, out: Any, source: Any) -> None:
    """With a vector on either side, it packs or unpacks."""
    if isinstance(out, list):
        parts = t.get(source, op.type).view(TYPES[f"u{int(op.type[1:]) // len(out)}"])
        t.put_each(out, parts.reshape(t.count, -1).T)
    elif isinstance(source, list):
        parts = t.vector(source, f"u{int(op.type[1:]) // len(source)}")
        t.put(out, parts.view(TYPES[op.type])[:, 0])
    else:
        t.put(out, t.get(source, op.type))


@emulates("selp")
def _select(t: Threads, op: Instruction, out: str, a: str, b: str, which: str) -> None:
    t.put(out, np.where(t.get(which, "pred"), t.get(a, op.type), t.get(b, op.type)))


@emulates("setp")
def _compare(t: Threads, op: Instruction, out: str, a: str, b: str, other: str = "") -> None:
    relation, operands = op.modifiers[0], (t.number(a, op.type), t.number(b, op.type))
    holds = _ORDERED[_OPPOSITES.get(relation, relation)](*operands) ^ (relation in _OPPOSITES)
    results = list(holds.reshape(-1, 2).T) if op.type.endswith("x2") else [holds, ~holds]
    if other:
        results = [FUNCTIONS[op.modifiers[1]](x, t.get(other, "pred")) for x in results]
    t.put_each(out.split("|"), results)


@emulates("cvt")
def _convert(t: Threads, op: Instruction, out: str, source: str, lower: str = "") -> None:
    target, x = op.modifiers[-2], t.number(source, op.type)
    for name in _ROUNDINGS.keys() & op.modifiers:
        x = _ROUNDINGS[name](x)
    if lower:
        upper = half_bits(x, target).astype(np.uint32)
        t.put(out, upper << 16 | half_bits(t.number(lower, op.type), target))
    elif target == "tf32":
        t.put(out, np.where(np.isfinite(x), x.view(np.uint32) + 0x1000 & 0xFFFFE000, x.view("u4")))
    else:
        t.put(out, half_bits(x, target) if target in HALVES else x.astype(TYPES[target]))


@emulates("shl", "shr")
def _shift(t: Threads, op: Instruction, out: str, source: str, distance: str) -> None:
    x = t.get(source, op.type)
    by = np.minimum(t.get(distance, "u32"), 64).astype(x.dtype)
    t.put(out, x << by if op.name == "shl" else x >> by)


@emulates("shf")
def _funnel_shift(t: Threads, op: Instruction, out: str, low: str, high: str, by: str) -> None:
    both, asked = t.vector([low, high], "u32").view(np.uint64)[:, 0], t.get(by, "u32")
    distance = asked & 31 if "wrap" in op.modifiers else np.minimum(asked, 32)
    shifted = both << distance >> 32 if "l" in op.modifiers else both >> distance
    t.put(out, shifted.astype(np.uint32))


@emulates("bfe")
def _extract_bits(t: Threads, op: Instruction, out: str, source: str, at: str, size: str) -> None:
    x, width = t.get(source, op.type), int(op.type[1:])
    start, length = (t.get(name, "u32").astype(x.dtype) for name in (at, size))
    t.put(out, x << (width - start - length) >> (width - length))


@emulates("bfi")
def _insert_bits(
    t: Threads, op: Instruction, out: str, field: str, base: str, at: str, size: str
) -> None:
    mask = TYPES[op.type]((2 ** int(size) - 1) << int(at))
    t.put(out, t.get(field, op.type) << int(at) & mask | t.get(base, op.type) & ~mask)


@emulates("lop3")
def _truth_table(t: Threads, op: Instruction, out: str, *operands: str) -> None:
    *names, table = operands
    a, b, c = ((~t.get(name, op.type), t.get(name, op.type)) for name in names)
    rows = [row for row in range(8) if int(table, 0) >> row & 1]
    t.put(out, np.bitwise_or.reduce([a[row >> 2] & b[row >> 1 & 1] & c[row & 1] for row in rows]))


@emulates("prmt")
def _permute_bytes(t: Threads, op: Instruction, out: str, a: str, b: str, selector: str) -> None:
    """Each nibble picks one of eight bytes; its top bit asks for that byte's sign instead."""
    nibbles = t.get(selector, "u32")[:, None] >> np.arange(0, 16, 4, dtype=np.uint32) & 15
    picked = np.take_along_axis(t.vector([a, b], "u32").view(np.uint8), nibbles & 7, 1)
    t.put(out, np.where(nibbles > 7, (picked >> 7) * 255, picked).view(np.uint32)[:, 0])

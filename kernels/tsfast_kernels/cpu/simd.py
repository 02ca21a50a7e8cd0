"""Vector registers as Numba values, over LLVM's vector types, which serve any processor.

`Vec` holds LANES fp32 numbers, `Ints` as many int32 and `Mask` as many booleans. Operators work
lane by lane, a scalar operand is broadcast, and `pointer + n` moves a pointer by n elements.
No fast-math flag is set: NaN and infinity keep their meaning.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.extending import lower_cast, models, register_model

from .compiler import FEATURES, WIDE, define

Vec: TypeAlias = Any
Ints: TypeAlias = Any
Mask: TypeAlias = Any
Pointer: TypeAlias = Any

LANES = 16 if WIDE else 8

I32, I64 = ir.IntType(32), ir.IntType(64)


class _VectorType(types.Type):
    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(name=f"{element}x{LANES}")

    def can_convert_from(self, context: Any, other: Any) -> Any:
        """A number is broadcast."""
        return Conversion.safe if isinstance(other, types.Number) else None


_ELEMENTS = {"f32": ir.FloatType(), "i32": I32, "i1": ir.IntType(1)}


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(_ELEMENTS[vector.element], LANES))


VEC, INTS, MASK = _VectorType("f32"), _VectorType("i32"), _VectorType("i1")
FLOATS, LONGS, BYTES = (types.CPointer(t) for t in (types.float32, types.int64, types.uint8))
INT32S, INDEX = types.CPointer(types.int32), types.int64
IR_VEC, IR_INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
_LANE_NUMBERS = ir.Constant(IR_INTS, list(range(LANES)))


# Emitters: they write LLVM IR, for the primitives below and for the matrix product.


def emit_splat(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), None)
    first = builder.insert_element(empty, scalar, I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(IR_INTS, None))


def _emit_call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _emit_call(builder, f"llvm.fmuladd.v{LANES}f32", IR_VEC, a, b, c)


def emit_load(builder: Any, pointer: Any, vector: Any = IR_VEC) -> Any:
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=4)


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=4)


def emit_first(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", _LANE_NUMBERS, emit_splat(builder, builder.trunc(count, I32)))


def emit_load_masked(builder: Any, pointer: Any, mask: Any) -> Any:
    name = f"llvm.masked.load.v{LANES}f32.p0"
    return _emit_call(builder, name, IR_VEC, pointer, I32(4), mask, IR_VEC(None))


def emit_store_first(builder: Any, pointer: Any, value: Any, count: Any) -> None:
    if LANES == 16:
        name, mask = "llvm.masked.store.v16f32.p0", emit_first(builder, count)
        _emit_call(builder, name, ir.VoidType(), value, pointer, I32(4), mask)
        return
    # Before AVX-512 a masked store is many times slower than a few plain ones.
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES))) as (whole, part):
        with whole:
            emit_store(builder, pointer, value)
        with part, builder.if_then(builder.icmp_signed(">", count, I64(0))):
            for size in (4, 2, 1):
                numbers = ir.VectorType(I32, size)
                low, high = (
                    builder.shuffle_vector(value, value, numbers(list(range(at, at + size))))
                    for at in (0, size)
                )
                step = builder.and_(count, I64(size))
                with builder.if_then(needed := builder.icmp_signed("!=", step, I64(0))):
                    emit_store(builder, pointer, low)
                pointer, value = builder.gep(pointer, [step]), builder.select(needed, high, low)


@lower_cast(types.Number, _VectorType)
def _broadcast(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    element = types.float32 if target == VEC else types.int32
    return emit_splat(builder, context.cast(builder, value, source, element))


def _define(function: Any, signature: Any, emit: Any, applies: Any = lambda args: True) -> None:
    def signature_for(args: Any) -> Any:
        return signature if len(args) == len(signature.args) and applies(args) else None

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        value = emit(builder, *args)
        return context.get_dummy_value() if value is None else value

    define(function, signature_for, lower, *signature.args)


def primitive(signature: Any) -> Callable[[Any], Callable[..., Any]]:
    """Turns `emit(builder, *args)` into a function that compiled code calls with `args`."""

    def register(emit: Any) -> Any:
        _define(emit, signature, emit)
        return emit

    return register


def _operator(name: str, signature: Any, method: str, *leading: str) -> None:
    def emit(builder: Any, *args: Any) -> Any:
        return getattr(builder, method)(*leading, *args)

    for spelling in (f"__{name}__", f"__i{name}__"):
        if function := getattr(operator, spelling, None):
            _define(function, signature, emit, lambda args: signature.args[0] in args)


for _name, _method in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _operator(_name, VEC(VEC, VEC), _method)
for _name, _method in {"add": "add", "sub": "sub", "mul": "mul", "xor": "xor", "or": "or_"}.items():
    _operator(_name, INTS(INTS, INTS), _method)
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _operator(_name, MASK(VEC, VEC), "fcmp_ordered", _symbol)
    _operator(_name, MASK(INTS, INTS), "icmp_signed", _symbol)
_operator("rshift", INTS(INTS, INTS), "lshr")
_operator("lshift", INTS(INTS, INTS), "shl")
_operator("neg", VEC(VEC), "fneg")
_operator("and", MASK(MASK, MASK), "and_")
_operator("invert", MASK(MASK), "not_")
for _pointer, _add in itertools.product((FLOATS, LONGS, BYTES), (operator.add, operator.iadd)):
    _define(
        _add,
        _pointer(_pointer, INDEX),
        lambda builder, pointer, count: builder.gep(pointer, [count]),
        lambda args, pointer=_pointer: args[0] == pointer,
    )

fma = primitive(VEC(VEC, VEC, VEC))(emit_fma)
load = primitive(VEC(FLOATS))(emit_load)
store = primitive(types.void(FLOATS, VEC))(emit_store)
store_first = primitive(types.void(FLOATS, VEC, INDEX))(emit_store_first)
first_lanes = primitive(MASK(INDEX))(emit_first)


def _address_as(pointer: Any, element: Any) -> Callable[..., Any]:
    return primitive(pointer(INDEX))(lambda b, address: b.inttoptr(address, element.as_pointer()))


floats_at = _address_as(FLOATS, ir.FloatType())
ints_at = _address_as(INT32S, I32)
longs_at = _address_as(LONGS, I64)
bytes_at = _address_as(BYTES, ir.IntType(8))


@primitive(INT32S(FLOATS))
def as_int_pointer(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, I32.as_pointer())


@primitive(FLOATS(types.int32))
def stack_vectors(builder: Any, count: Any) -> Any:
    """Room for `count` vectors on the stack. Call it outside loops."""
    return builder.bitcast(builder.alloca(IR_VEC, count), ir.FloatType().as_pointer())


@primitive(LONGS(types.int32))
def stack_longs(builder: Any, count: Any) -> Any:
    return builder.alloca(I64, count)


@primitive(VEC(VEC))
def splat(builder: Any, value: Any) -> Any:
    return value


@primitive(INTS())
def lane_numbers(builder: Any) -> Any:
    return _LANE_NUMBERS


@primitive(VEC(FLOATS, INDEX))
def load_first(builder: Any, pointer: Any, count: Any) -> Any:
    """The first `count` lanes, then zeros. Reads nothing past them.

    At an address that is not mapped it is safe, but takes hundreds of cycles.
    """
    return emit_load_masked(builder, pointer, emit_first(builder, count))


@primitive(types.void(FLOATS, VEC, INDEX))
def store_few(builder: Any, pointer: Any, value: Any, count: Any) -> None:
    """`store_first` for counts that are often small: half a vector straddles fewer cache lines."""
    if LANES == 8:
        return emit_store_first(builder, pointer, value, count)
    with builder.if_else(builder.icmp_signed("<=", count, I64(8))) as (few, many):
        with few:
            half = ir.VectorType(I32, 8)(list(range(8)))
            low, mask = (
                builder.shuffle_vector(x, x, half) for x in (value, emit_first(builder, count))
            )
            _emit_call(
                builder, "llvm.masked.store.v8f32.p0", ir.VoidType(), low, pointer, I32(4), mask
            )
        with many:
            emit_store_first(builder, pointer, value, count)


@primitive(types.void(FLOATS))
def prefetch(builder: Any, pointer: Any) -> None:
    """Asks for a cache line. The address need not be valid."""
    _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


@primitive(VEC(FLOATS, LONGS, INDEX))
def gather_first(builder: Any, pointer: Any, offsets: Any, count: Any) -> Any:
    """`pointer[offsets[lane]]` in the first `count` lanes, then zeros."""
    longs = ir.VectorType(I64, LANES)
    distances = builder.shl(emit_load(builder, offsets, longs), longs([2] * LANES))
    addresses = builder.add(emit_splat(builder, builder.ptrtoint(pointer, I64)), distances)
    pointers = builder.inttoptr(addresses, ir.VectorType(pointer.type, LANES))
    name, mask = f"llvm.masked.gather.v{LANES}f32.v{LANES}p0", emit_first(builder, count)
    return _emit_call(builder, name, IR_VEC, pointers, I32(4), mask, IR_VEC(None))


@primitive(MASK(BYTES, INDEX))
def load_flags(builder: Any, pointer: Any, count: Any) -> Any:
    """The first `count` booleans, then False."""
    flags, name = ir.VectorType(ir.IntType(8), LANES), f"llvm.masked.load.v{LANES}i8.p0"
    loaded = _emit_call(
        builder, name, flags, pointer, I32(1), emit_first(builder, count), flags(None)
    )
    return builder.icmp_unsigned("!=", loaded, flags(None))


@primitive(INTS(LONGS))
def load_longs(builder: Any, pointer: Any) -> Any:
    """LANES int64, cut to 32 bits."""
    return builder.trunc(emit_load(builder, pointer, ir.VectorType(I64, LANES)), IR_INTS)


@primitive(VEC(VEC, INTS))
def permute(builder: Any, value: Any, lanes: Any) -> Any:
    """`value[lanes % LANES]`."""
    if "+avx512f" in FEATURES:
        return _emit_call(builder, "llvm.x86.avx512.permvar.sf.512", IR_VEC, value, lanes)
    if "+avx2" in FEATURES and LANES == 8:
        return _emit_call(builder, "llvm.x86.avx2.permps", IR_VEC, value, lanes)
    lanes, result = builder.and_(lanes, IR_INTS([LANES - 1] * LANES)), IR_VEC(None)
    for lane in map(I32, range(LANES)):
        picked = builder.extract_element(value, builder.extract_element(lanes, lane))
        result = builder.insert_element(result, picked, lane)
    return result


def _slide(lanes: int) -> Callable[..., Any]:
    order = IR_INTS(list(range(lanes, lanes + LANES)))
    return primitive(VEC(VEC, VEC))(lambda builder, a, b: builder.shuffle_vector(a, b, order))


# SLIDES[n](a, b) is the LANES numbers from lane n on, of a followed by b.
SLIDES = [_slide(lanes) for lanes in range(LANES + 1)]


@primitive(VEC(MASK, VEC, VEC))
def where(builder: Any, mask: Any, a: Any, b: Any) -> Any:
    return builder.select(mask, a, b)


@primitive(VEC(VEC, VEC))
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """The larger one; `b` if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@primitive(VEC(VEC))
def absolute(builder: Any, value: Any) -> Any:
    return _emit_call(builder, f"llvm.fabs.v{LANES}f32", IR_VEC, value)


@primitive(INTS(VEC))
def as_ints(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, IR_INTS)


@primitive(VEC(INTS))
def as_floats(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, IR_VEC)


@primitive(types.boolean(MASK))
def any_lane(builder: Any, mask: Any) -> Any:
    bits = ir.IntType(LANES)
    return builder.icmp_unsigned("!=", builder.bitcast(mask, bits), bits(0))


@primitive(types.float32(VEC))
def lane_sum(builder: Any, value: Any) -> Any:
    for level in range(LANES.bit_length() - 1):
        partners = IR_INTS([lane ^ (1 << level) for lane in range(LANES)])
        value = builder.fadd(value, builder.shuffle_vector(value, value, partners))
    return builder.extract_element(value, I32(0))

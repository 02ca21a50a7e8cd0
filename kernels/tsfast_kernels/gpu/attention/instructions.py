"""NVIDIA instructions that Triton's own operations would turn into many."""

import triton
import triton.language as tl

from ..runtime import Value

_LOAD_8 = tl.constexpr("ld.global.nc.u8 $0, [$1];")
_LOAD_16 = tl.constexpr("ld.global.nc.b16 $0, [$1];")
_LOAD_32 = tl.constexpr("ld.global.nc.f32 $0, [$1];")
_COPY = tl.constexpr("mov.f32 $0, $1;")
_LOG2 = tl.constexpr("lg2.approx.ftz.f32 $0, $1;")
_RECIPROCAL = tl.constexpr("rcp.approx.ftz.f32 $0, $1;")
_ZERO_BELOW = tl.constexpr(
    "{ .reg .pred p; setp.ge.s32 p, $2, $3; selp.f32 $0, $1, 0f00000000, p; }"
)


@triton.jit
def load_in_place(c: tl.constexpr, pointers: Value) -> Value:
    """`tl.load` for a tile of biases, which no program of the kernel writes.

    Triton's load keeps an address for each element, and rearranges what it read through shared
    memory. This one happens where the scores lie, and a thread reads a repeated address once.
    """
    kind: tl.constexpr = pointers.dtype.element_ty
    if not c.NVIDIA:
        return tl.load(pointers)
    elif kind.primitive_bitwidth == 32:
        return tl.inline_asm_elementwise(_LOAD_32, "=f,l", [pointers], tl.float32, True, 1)
    elif kind.primitive_bitwidth == 16:
        bits = tl.inline_asm_elementwise(_LOAD_16, "=h,l", [pointers], tl.int16, True, 1)
        return bits.to(kind, bitcast=True)
    else:
        return tl.inline_asm_elementwise(_LOAD_8, "=r,l", [pointers], tl.int32, True, 1)


@triton.jit
def laid_like(c: tl.constexpr, x: Value, other: Value) -> Value:
    """`x`, which Triton then deals to threads as it does `other`. The assembler drops the copy."""
    if c.NVIDIA:
        x = tl.inline_asm_elementwise(_COPY, "=f,f,f", [x, other], tl.float32, True, 1)
    return x


@triton.jit
def rough_log2(c: tl.constexpr, x: Value) -> Value:
    """To 22 bits, which is ample for half types."""
    if c.NVIDIA:
        return tl.inline_asm_elementwise(_LOG2, "=f,f", [x], tl.float32, True, 1)
    else:
        return tl.log2(x)


@triton.jit
def reciprocal(c: tl.constexpr, x: Value) -> Value:
    """To one rounding error, for x of 1 or more."""
    if c.NVIDIA:
        return tl.inline_asm_elementwise(_RECIPROCAL, "=f,f", [x], tl.float32, True, 1)
    else:
        return 1 / x


@triton.jit
def zero_below(c: tl.constexpr, x: Value, draws: Value, threshold: Value) -> Value:
    """`x` where the draw is at least the threshold. LLVM would pack the comparisons into bits."""
    if c.NVIDIA:
        return tl.inline_asm_elementwise(
            _ZERO_BELOW, "=f,f,r,r", [x, draws, threshold], tl.float32, True, 1
        )
    else:
        return tl.where(draws >= threshold, x, 0.0)

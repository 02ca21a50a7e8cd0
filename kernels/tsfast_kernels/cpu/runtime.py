"""Launching CPU kernels.

A kernel is `f(args, part, parts)`: it does share `part` of `parts` of the work. `args` is a C
struct of addresses, strides and sizes, declared as a subclass of `Struct`. So a kernel compiles
once for every layout, a launch converts no tensor, and one parallel loop runs all kernels.

A `planned` function makes a `Launch` once for each geometry. A call then only fills in addresses.
"""

import array
import ctypes
import functools
import os
import struct
import threading
from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar

import numba
import numpy as np
import torch
from numba import types
from torch import Tensor

from .. import IMPORTING_PROCESS
from ..plans import by_geometry
from .compiler import compile_kernel, fingerprint, inline
from .pages import LARGE, prefer_huge_pages
from .simd import I64, INDEX, LANES, ir, primitive

# Below this many element operations, waking a thread costs more than it saves.
WORK_PER_THREAD = 1 << 16
_SMALL_SCRATCH = 1 << 16  # floats
_VIEW_PACKERS = [struct.Struct(f"{1 + ndim}q").pack for ndim in range(8)]


class Address(int):
    """A struct field that is given a tensor, or None for 0."""


class Struct:
    """A C struct. Its annotated fields are `int`, `float`, `Address` or other structs."""

    dtype: ClassVar[np.dtype]
    # The struct's bytes, from keywords. Fields that are left out or None are zero.
    pack: ClassVar[Callable[..., bytes]]
    # The fields that a kernel fills, if they can be large.
    results: ClassVar[tuple[str, ...]] = ("out",)
    # How a field of this type is encoded. By default it is given the result of `pack`.
    encoding: ClassVar[str] = "{0} or b''"

    def __init_subclass__(cls) -> None:
        # Per kind: NumPy's type, struct's code, and the expression that encodes a value.
        scalars: dict[Any, tuple[Any, str, str]] = {
            int: ("i8", "q", "{0} or 0"),
            float: ("f4", "f", "0.0 if {0} is None else {0}"),
            Address: ("i8", "q", "0 if {0} is None else {0}.data_ptr()"),
        }
        fields = {
            name: scalars.get(kind) or (kind.dtype, f"0q{kind.dtype.itemsize}s", kind.encoding)
            for name, kind in cls.__annotations__.items()
        }
        cls.dtype = np.dtype([(name, field[0]) for name, field in fields.items()], align=True)
        packer = struct.Struct("".join(field[1] for field in fields.values()) + "0q")
        # Written out as `dataclasses` does: a loop over the fields outlasts a small kernel.
        names = ", ".join(f"{name}=None" for name in fields)
        values = ", ".join(field[2].format(name) for name, field in fields.items())
        scope = {"_pack": packer.pack, "_views": _VIEW_PACKERS}
        cls.pack = eval(f"lambda {names}, **_: _pack({values})", scope)


class View(Struct):
    """A strided tensor of up to seven dimensions. As a field, it is given the tensor."""

    address: Address
    s0: int
    s1: int
    s2: int
    s3: int
    s4: int
    s5: int
    s6: int

    encoding = "b'' if {0} is None else _views[{0}.ndim]({0}.data_ptr(), *{0}.stride())"


@primitive(types.void(INDEX, INDEX, INDEX, INDEX))
def _call(builder: Any, kernel: Any, *args: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [I64] * 3)
    builder.call(builder.inttoptr(kernel, signature.as_pointer()), args)


def _spread(kernel: int, args: int, parts: int) -> None:
    for part in numba.prange(parts):
        _call(kernel, args, part, parts)


class _Pool(threading.local):
    """Numba's thread count, which it keeps for each calling thread."""

    threads = 0


_pool = _Pool()
# Numba's fallback threading layer aborts when two threads enter it at once.
_pool_lock = threading.Lock()


@functools.cache
def _parallel_loop() -> Callable[[int, bytes, int], None]:
    address = compile_kernel(_spread, types.void(INDEX, INDEX, INDEX), parallel=True)
    return ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64)(address)


def _run_parallel(kernel: int, args: bytes, parts: int) -> None:
    with _pool_lock:
        threads = torch.get_num_threads()
        if _pool.threads != threads:
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
            if torch.get_num_threads() != threads:  # Numba's start resets OpenMP's count
                torch.set_num_threads(threads)
            _pool.threads = threads
        _parallel_loop()(kernel, args, parts)


S = TypeVar("S", bound=Struct)


class Kernel(Generic[S]):
    """Decorates a kernel. It is compiled, or read from the disk cache, at its first launch."""

    def __init__(self, function: Callable[[S, int, int], None]) -> None:
        fingerprint(function.__module__)
        self._function = function
        self.struct: type[S] = next(iter(function.__annotations__.values()))

    @functools.cached_property
    def _address(self) -> int:
        signature = types.void(numba.from_dtype(self.struct.dtype), INDEX, INDEX)
        return compile_kernel(self._function, signature)

    @functools.cached_property
    def _serial(self) -> Callable[[bytes, int, int], None]:
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
        return prototype(self._address)

    def __call__(self, parts: int, /, **fields: Any) -> None:
        for name in self.struct.results:
            if (x := fields.get(name)) is not None and x.nbytes >= LARGE:
                prefer_huge_pages(x)
        self.run(parts, self.struct.pack(**fields))

    def run(self, parts: int, args: bytes) -> None:
        # OpenMP's threads do not survive a fork.
        if parts > 1 and os.getpid() == IMPORTING_PROCESS:
            _run_parallel(self._address, args, parts)
        else:
            for part in range(parts):
                self._serial(args, part, parts)


planned = by_geometry(torch.get_num_threads)
# In a plan, it stands for a tensor that does not exist yet, in a field that is an `Address`.
TENSOR: Any = object()


class Launch:
    """A kernel with its arguments, but for the addresses of the tensors among `fields`.

    A call supplies tensors of the same strides by the same keywords, and may add others, which are
    ignored. With `scratch`, each part gets that many zeroed floats in the field `memory`.
    """

    def __init__(self, kernel: Kernel[Any], parts: int, scratch: int = 0, **fields: Any) -> None:
        self.parts, self._run = parts, kernel.run
        places = kernel.struct.dtype.fields or {}
        tensors = {
            name: x
            for name, x in fields.items()
            if name in places and (x is TENSOR or isinstance(x, Tensor))
        }
        known = {name: x for name, x in fields.items() if x is not TENSOR}
        self._words = array.array("q", kernel.struct.pack(**known))
        self._slots = [(name, places[name][1] // 8) for name in tensors]
        self._large = [
            name
            for name in kernel.struct.results
            if isinstance(tensors.get(name), Tensor) and tensors[name].nbytes >= LARGE
        ]
        self._floats = parts * _own_lines(scratch) + 16 if scratch else 0
        if scratch:
            self._memory_at = places["memory"][1] // 8
            self._words[self._memory_at + 1] = _own_lines(scratch)

    def __call__(self, **tensors: Any) -> None:
        words = self._words[:]
        for name, at in self._slots:
            words[at] = tensors[name].data_ptr()
        for name in self._large:
            prefer_huge_pages(tensors[name])
        if self._floats:
            _owner, address = _zeros(self._floats)
            words[self._memory_at] = address + -address % 64
        self._run(self.parts, words.tobytes())


def _zeros(floats: int) -> tuple[object, int]:
    """An owner of memory, and the address. A small tensor would cost more than its kernel."""
    if floats <= _SMALL_SCRATCH:
        numbers = (ctypes.c_char * 4096 * (floats // 1024 + 1))()
        return numbers, ctypes.addressof(numbers)
    tensor = torch.zeros(floats, dtype=torch.float32, device="cpu")
    return tensor, tensor.data_ptr()


def _own_lines(floats: int) -> int:
    return (floats + 31) // 16 * 16


def parts_for(work: int, items: int) -> int:
    """How many threads to give `work` element operations that split into at most `items`."""
    if work < 2 * WORK_PER_THREAD:
        return 1
    return max(1, min(torch.get_num_threads(), items, work // WORK_PER_THREAD))


def scratch(parts: int, floats: int) -> Tensor:
    """Zeroed working memory: one row per part, each on cache lines of its own."""
    return torch.zeros(parts, _own_lines(floats), dtype=torch.float32, device="cpu")


@inline
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """Start and stop of one part's share of `count` items."""
    return count * part // parts, count * (part + 1) // parts


@inline
def vectors(count: int) -> int:
    """How many vectors hold `count` numbers."""
    return (count + LANES - 1) // LANES

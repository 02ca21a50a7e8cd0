"""Launching Triton kernels.

A kernel takes two named tuples: `a`, its tensors and numbers, and `c`, its compile-time constants.
It starts with `a = args`: Triton 3.6 loses a 1 in a nested tuple unless an assignment rebuilds it.

A launcher has a `planned` function that makes its `Launch`es, once for each geometry. A call then
only supplies the tensors.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..plans import by_geometry

# Any value inside a kernel: numbers, pointers, or a tuple of them. Triton evaluates annotations,
# and admits only its own types there.
Value: TypeAlias = tl.tensor

_IS_AMD = torch.version.hip is not None
_HUGE = 2**30  # leaves room for the padding of tiles


class Gpu(NamedTuple):
    name: str
    multiprocessors: int
    shared_memory: int  # bytes that one block may use
    model: str = ""  # of a card that is really there

    def dot_precision(self, dtype: torch.dtype) -> str:
        """fp32 keeps its accuracy unless torch's setting allows TF32, which is Triton's default.

        Three TF32 products keep it, on tensor cores. AMD has no such mode.
        """
        is_ampere_or_later = self.name.startswith("sm_") and int(self.name[3:]) >= 80
        if dtype != torch.float32:
            return "ieee"
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            return "tf32" if is_ampere_or_later or self.name == "gfx942" else "ieee"
        return "tf32x3" if is_ampere_or_later else "ieee"


# The interpreter runs one program after another, so it poses as a small GPU.
_INTERPRETER = Gpu("interpreter", 2, 2**20)


class Tile(NamedTuple):
    """A kernel's block shape, whose two sizes it defines itself, and its launch options."""

    rows: int
    columns: int
    warps: int = 4
    stages: int = 2


class View(NamedTuple):
    ptr: Value
    strides: Value


def view(x: Tensor | None) -> View | None:
    return None if x is None else View(x, x.stride())


_posed: list[Gpu] = []


@contextlib.contextmanager
def posing_as(gpu: Gpu) -> Iterator[None]:
    """For simulators, which supply Triton's driver: CPU tensors pass for those of `gpu`."""
    _posed.append(gpu)
    try:
        yield
    finally:
        _posed.pop()


def takes_cpu_tensors() -> bool:
    return triton.knobs.runtime.interpret or bool(_posed)


@functools.cache
def _installed(index: int) -> Gpu:
    card = torch.cuda.get_device_properties(index)
    name = card.gcnArchName.split(":")[0] if _IS_AMD else f"sm_{card.major}{card.minor}"
    shared = triton.runtime.driver.active.utils.get_device_properties(index)["max_shared_mem"]
    return Gpu(name, card.multi_processor_count, shared, card.name)


def gpu_of(x: Tensor) -> Gpu:
    if x.is_cuda:
        return _installed(x.get_device())
    return _posed[-1] if _posed else _INTERPRETER


@functools.lru_cache(1024, typed=True)
def _as_constants(constants: Any) -> Any:
    return constants._make(map(tl.constexpr, constants))


def _settings() -> Hashable:
    return torch.backends.cuda.matmul.fp32_precision, _INTERPRETER, *_posed


planned = by_geometry(_settings)


def is_huge(count: int) -> bool:
    """Whether so many things must be numbered in 64 bits, which are slow to divide."""
    return count >= _HUGE


class Varying(int):
    """An integer argument for all of whose values one compiled kernel serves.

    Triton compiles anew for a plain integer that is 1, or a multiple of 16.
    """

    def stand_in(self) -> int:
        """A value of the same width, of which the compiler can assume nothing."""
        return 3 if -(2**31) <= self < 2**31 else 2**31 + 3


# In a plan, it marks the place of a tensor that does not exist yet.
TENSOR: Any = object()


class _Slot(str):
    """The place of a tensor, by the keyword that supplies it."""


def _mapped(change: Callable[[Any, tuple[str, ...]], Any], value: Any, *path: str) -> Any:
    """Nested tuples with each leaf replaced by `change(leaf, the fields that lead to it)`."""
    if not isinstance(value, tuple):
        return change(value, path)
    fields = getattr(value, "_fields", None) or map(str, range(len(value)))
    items = [_mapped(change, item, *path, name) for name, item in zip(fields, value, strict=True)]
    return getattr(value, "_make", tuple)(items)


def _filler(template: Any, names: list[str]) -> Callable[[list[int]], Any]:
    """A function from the addresses of the tensors `names` to the nested arguments.

    A walk over the tuples would outlast a small kernel. So all values stand in one list, and each
    tuple that holds an address is picked from it in one step, inner tuples first.
    """
    fixed: list[Any] = []
    picks: list[tuple[int, Callable[[list[Any]], Any]]] = []

    def has_slot(value: Any) -> bool:
        return any(map(has_slot, value)) if isinstance(value, tuple) else isinstance(value, _Slot)

    def place_of(value: Any) -> int:
        if isinstance(value, _Slot):
            return names.index(value)
        items = [place_of(item) for item in value] if has_slot(value) else []
        place = len(names) + len(fixed)
        fixed.append(value)
        if len(items) == 1:
            picks.append((place, lambda values: (values[items[0]],)))
        elif items:
            picks.append((place, operator.itemgetter(*items)))
        return place

    place_of(template)

    def fill(addresses: list[int]) -> Any:
        values: list[Any] = addresses + fixed
        for place, pick in picks:
            values[place] = pick(values)
        return values[-1]

    return fill


class Launch:
    """A kernel with its grid, tile and arguments. It keeps none of the tensors in `args`.

    A call supplies each of them by keyword: the fields that lead to it, joined by "_" and without
    "ptr". So `args.q.ptr` is `q`, `args.stats_ptr` is `stats` and `args.dropout.seed_ptr` is
    `dropout_seed`. Keywords for which the plan has no tensor are ignored.

    All programs lie on the one grid axis that does not end at 65,535.
    """

    def __init__(self, kernel: Any, programs: int, tile: Tile, args: Any, constants: Any) -> None:
        self.kernel, self.programs, self.tile, self.constants = kernel, programs, tile, constants
        self._is_interpreted = not isinstance(kernel, triton.JITFunction)
        self._names: list[str] = []
        self._template = _mapped(self._without_tensor, args)
        self._fill = _filler(self._template, self._names)
        self._variants: dict[Hashable, Any] = {}

    def _without_tensor(self, value: Any, path: tuple[str, ...]) -> Any:
        if value is not TENSOR and not isinstance(value, Tensor):
            return value
        name = "_".join(field.removesuffix("_ptr") for field in path if field != "ptr")
        self._names.append(sys.intern(name))  # as keywords are, which speeds up their look-up
        return _Slot(name)

    def _arguments(self, tensors: dict[str, Any], number: Callable[[Varying], int]) -> Any:
        """As Triton's own front end takes them."""

        def filled(value: Any, _: object) -> Any:
            if isinstance(value, _Slot):
                return tensors[value]
            return number(value) if isinstance(value, Varying) else value

        return _mapped(filled, self._template), _as_constants(self.constants)

    def _compile(self, tensors: dict[str, Any], **options: int) -> Any:
        return self.kernel.warmup(
            *self._arguments(tensors, Varying.stand_in),
            grid=(self.programs,),
            num_warps=self.tile.warps,
            num_stages=self.tile.stages,
            enable_fp_fusion=True,
            debug=True,  # keeps tl.device_assert
            sanitize_overflow=False,
            **options,
        )

    def _load(self, tensors: dict[str, Any]) -> tuple[Any, Any, Any]:
        """The compiled kernel's launcher, function and metadata."""
        compiled = self._compile(tensors)
        _ = compiled.run  # loads the function, and reads its use of registers
        # NVIDIA's assembler may spill to fit more warps, unless it is told its allowance.
        allowance = min(255, 2**16 // (32 * self.tile.warps))
        if compiled.n_spills and compiled.n_regs < allowance and not _IS_AMD:
            compiled = self._compile(tensors, maxnreg=allowance)
        return compiled.run, compiled.function, compiled.packed_metadata

    def __call__(self, **tensors: Any) -> None:
        if self._is_interpreted:
            self.kernel[self.programs,](*self._arguments(tensors, int))
            return
        device, driver = tensors[self._names[0]].get_device(), triton.runtime.driver.active
        if device >= 0 and device != driver.get_current_device():
            with torch.cuda.device(device):
                return self(**tensors)
        # The key is what Triton specialises on, besides the numbers, which are the plan's own.
        addresses, key = [], [device]
        for name in self._names:
            x = tensors[name]
            addresses.append(address := x.data_ptr())
            key.append((x.dtype, "misaligned") if address % 16 else x.dtype)
            if _IS_AMD:
                key.append(x.untyped_storage().nbytes() < 2**31)
        loaded = self._variants.get(variant := tuple(key))
        if loaded is None:
            loaded = self._variants[variant] = self._load(tensors)
        run, function, metadata = loaded
        stream, args = driver.get_current_stream(device), self._fill(addresses)
        # The three Nones stand for a profiler's metadata and hooks.
        run(self.programs, 1, 1, stream, function, metadata, None, None, None, args, self.constants)

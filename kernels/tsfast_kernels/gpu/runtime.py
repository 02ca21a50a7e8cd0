"""Launching Triton kernels, and compiling them for a GPU that is not there.

A kernel takes two named tuples: `a`, its tensors and numbers, and `c`, its compile-time constants.
It starts with `a = args`: Triton 3.6 loses a 1 in a nested tuple unless an assignment rebuilds it.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget

# Any value inside a kernel: numbers, pointers, or a tuple of them. Triton evaluates annotations,
# and admits only its own types there.
Value: TypeAlias = tl.tensor


class Gpu(NamedTuple):
    name: str
    multiprocessors: int
    shared_memory: int  # bytes that one block may use


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("sm_80", 108, 163 * 1024),
        Gpu("sm_86", 82, 99 * 1024),
        Gpu("sm_90", 132, 227 * 1024),
        Gpu("gfx942", 304, 64 * 1024),
    )
}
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


class Compiled(NamedTuple):
    kernel: Any
    programs: int
    constants: Any


class _Rehearsal:
    """Stands in for Triton's driver."""

    active: "_Rehearsal | None" = None

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.compiled: list[Compiled] = []

    def get_current_device(self) -> str:
        return self.gpu.name

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        name = self.gpu.name
        return (
            GPUTarget("cuda", int(name[3:]), 32) if name[:2] == "sm" else GPUTarget("hip", name, 64)
        )


@contextlib.contextmanager
def rehearse(name: str) -> Iterator[list[Compiled]]:
    """Launches on CPU tensors compile for the GPU `name`, as real ones would, and run nothing.

    Triton is left without a driver, so use it in a process that launches nothing for real.
    """
    _Rehearsal.active = rehearsal = _Rehearsal(GPUS[name])
    triton.runtime.driver.set_active(rehearsal)
    try:
        yield rehearsal.compiled
    finally:
        _Rehearsal.active = None


def takes_cpu_tensors() -> bool:
    return triton.knobs.runtime.interpret or _Rehearsal.active is not None


@functools.cache
def _installed(index: int) -> Gpu:
    card = torch.cuda.get_device_properties(index)
    name = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    shared = triton.runtime.driver.active.utils.get_device_properties(index)["max_shared_mem"]
    return Gpu(name, card.multi_processor_count, shared)


def gpu_of(x: Tensor) -> Gpu:
    if x.is_cuda:
        return _installed(x.get_device())
    return _INTERPRETER if _Rehearsal.active is None else _Rehearsal.active.gpu


def dot_precision(dtype: torch.dtype) -> str:
    """fp32 products follow torch's setting; Triton's own default would be TF32."""
    relaxed = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if relaxed else "ieee"


@functools.lru_cache(1024, typed=True)
def _as_constants(constants: Any) -> Any:
    return constants._make(map(tl.constexpr, constants))


def launch(kernel: Any, programs: int, tile: Tile, like: Tensor, args: Any, constants: Any) -> None:
    """On `like`'s device, with all programs on the one grid axis that does not end at 65,535."""
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True}
    rehearsal, index = _Rehearsal.active, like.get_device()
    with torch.cuda.device(index) if like.is_cuda else contextlib.nullcontext():
        if rehearsal is None:
            kernel[programs,](args, _as_constants(constants), **options)
        else:
            compiled = kernel.warmup(args, _as_constants(constants), grid=(programs,), **options)
            rehearsal.compiled.append(Compiled(compiled, programs, constants))

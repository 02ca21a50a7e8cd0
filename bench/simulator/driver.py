"""Makes CPU tensors pass for those of a GPU, behind Triton's real compiler and launcher."""

import contextlib
import ctypes
import dataclasses
import functools
import itertools
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia

import tsfast
from tsfast_kernels.gpu import runtime
from tsfast_kernels.gpu.runtime import Gpu

T = TypeVar("T")

GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("sm_80", 108, 163 * 1024),
        Gpu("sm_86", 82, 99 * 1024),
        Gpu("sm_90", 132, 227 * 1024),
        Gpu("gfx942", 304, 64 * 1024),
    )
}


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    files: dict[str, Path]  # in Triton's cache, by suffix

    @functools.cached_property
    def ptx(self) -> str:
        return self.files[".ptx"].read_text()

    @functools.cached_property
    def parameter_sizes(self) -> list[int]:
        header = self.ptx.partition(".entry")[2].partition(")")[0]
        return [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", header)]

    @functools.cached_property
    def divisors(self) -> list[int]:
        """What the compiler took each parameter to be a multiple of."""
        (signature,) = re.findall(r"tt\.func public.*", self.files[".ttir"].read_text())
        found = [re.search(r"divisibility = (\d+)", text) for text in signature.split("%")[1:]]
        return [int(match[1]) if match else 1 for match in found]


class Launch(NamedTuple):
    kernel: Kernel
    programs: int
    threads: int
    shared: int  # bytes
    parameters: list[int]  # their bits
    storages: list[torch.UntypedStorage]  # of the tensors among them


_handles: dict[int, Kernel] = {}
_Callback = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, *[ctypes.c_uint] * 3, ctypes.POINTER(ctypes.c_void_p)
)


def _note_kernel(module: int, handle: int, name: str, files: dict[str, str], key: str) -> None:
    _handles[handle] = Kernel(name, {Path(path).suffix: Path(path) for path in files.values()})


@functools.cache
def _library() -> Any:
    if triton.knobs.runtime.interpret or torch.cuda.is_available():
        raise RuntimeError("the simulator needs TRITON_INTERPRET unset and no visible GPU")
    folder = tempfile.TemporaryDirectory(prefix="libcuda")
    built, source = Path(folder.name, "libcuda.so.1"), Path(__file__).with_name("libcuda.c")
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{built.name}", f"-I{nvidia.include_dirs[0]}"]
    subprocess.check_call([os.environ.get("CC", "cc"), *flags, source, "-o", built])
    os.environ["TRITON_LIBCUDA_PATH"] = folder.name
    library: Any = ctypes.CDLL(str(built), ctypes.RTLD_GLOBAL)
    library.folder = folder  # Triton links its launchers against it, so it stays until exit
    triton.knobs.runtime.kernel_load_end_hook.add(_note_kernel)
    return library


@functools.cache
def usage(cubin: bytes) -> tuple[int, int]:
    """A thread's registers, and its bytes of spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        listing = subprocess.check_output(command, text=True)
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", listing)[0]
    return int(registers), int(stack)


def _nvidia_driver(gpu: Gpu) -> Any:
    driver = nvidia.CudaDriver()
    real = driver.utils

    def load_binary(name: str, cubin: bytes, *others: int) -> tuple[int, ...]:
        module, function, _, _, threads = real.load_binary(name, cubin, *others)
        registers, spilled = usage(cubin)
        return module, function, registers, spilled // 4, threads

    driver.utils = SimpleNamespace(**vars(real) | {"load_binary": load_binary})
    driver.get_device_capability = lambda device: divmod(int(gpu.name.removeprefix("sm_")), 10)
    return driver


def _amd_driver(gpu: Gpu) -> Any:
    """Its kernels are compiled and checked against the shared memory, and never run."""
    handles = itertools.count(-1, -1)
    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": gpu.shared_memory},
        load_binary=lambda *_: (1, next(handles), 0, 0, 1024),
        unload_module=lambda module: None,
    )
    return SimpleNamespace(
        utils=utils,
        launcher_cls=lambda *_: lambda *_: None,
        get_current_target=lambda: GPUTarget("hip", gpu.name, 64),
    )


@functools.cache
def _driver(name: str) -> Any:
    driver = (_amd_driver if name.startswith("gfx") else _nvidia_driver)(GPUS[name])
    driver.get_current_device = lambda: list(GPUS).index(name)  # Triton's caches go by device
    driver.get_current_stream = lambda device: 0
    return driver


@contextlib.contextmanager
def posing_as(name: str, multiprocessors: int | None = None) -> Iterator[None]:
    """Ops compile their kernels for that GPU, and launches do nothing.

    With few `multiprocessors`, small problems get the long loops of large ones.
    """
    gpu = GPUS[name]._replace(multiprocessors=multiprocessors or GPUS[name].multiprocessors)
    ctypes.c_int.in_dll(_library(), "mock_shared_memory").value = gpu.shared_memory
    triton.runtime.driver.set_active(_driver(name))
    with runtime.posing_as(gpu), tsfast.use_backend("triton"):
        yield


def compiled() -> list[Kernel]:
    """Every kernel that this process has launched."""
    return list(_handles.values())


def _parameters(kernel: Kernel, addresses: Any) -> list[int]:
    values = [
        int.from_bytes(ctypes.string_at(addresses[n], size), "little")
        for n, size in enumerate(kernel.parameter_sizes)
    ]
    # Triton appends pointers to scratch memory, of which it assumes nothing.
    for n, (value, divisor) in enumerate(zip(values, kernel.divisors, strict=False)):
        if value % divisor:
            raise RuntimeError(f"{kernel.name} was compiled for {divisor} to divide argument {n}")
    return values


@contextlib.contextmanager
def launches(handle: Callable[[Launch], T]) -> Iterator[list[T]]:
    """Calls `handle` in place of each launch, and yields the list of its results."""
    results: list[T] = []
    errors: list[BaseException] = []
    storages: list[torch.UntypedStorage] = []
    address_of = torch.Tensor.data_ptr

    def noting(x: torch.Tensor) -> int:
        storages.append(x.untyped_storage())
        return address_of(x)

    def on_launch(function: int, programs: int, threads: int, shared: int, addresses: Any) -> int:
        try:
            kernel, given = _handles[function], storages.copy()
            storages.clear()
            parameters = _parameters(kernel, addresses)
            results.append(handle(Launch(kernel, programs, threads, shared, parameters, given)))
        except BaseException as error:  # it cannot pass through the C launcher
            errors.append(error)
        return len(errors)

    callback, slot = _Callback(on_launch), ctypes.c_void_p.in_dll(_library(), "mock_launch")
    previous, slot.value = slot.value, ctypes.cast(callback, ctypes.c_void_p).value
    try:
        with mock.patch.object(torch.Tensor, "data_ptr", noting):
            yield results
    finally:
        slot.value = previous
        if errors:
            raise errors[0] from None

"""Which back end runs an op."""

import contextlib
import functools
import importlib
import importlib.util
import os
import threading
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

BACKENDS = ("auto", "triton", "numba", "reference")
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_PACKAGES = {"triton": "tsfast_kernels.gpu", "numba": "tsfast_kernels.cpu"}
_HAS_TRITON = importlib.util.find_spec("triton") is not None


def _known(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}; got {name!r}")
    return name


_DEFAULT = _known(os.environ.get("TSFAST_BACKEND") or "auto", "TSFAST_BACKEND")


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = _DEFAULT


_forced = _Choice()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs every op that this thread calls inside the block on one back end, or raises.

    An op's backward pass runs on the back end of its forward pass.
    """
    previous = _forced.name
    _forced.name = _known(name, "the back end's name")
    try:
        # Activation checkpointing repeats forward passes during backward(): keep them here.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _forced.name = previous


def is_forced() -> bool:
    return _forced.name != "auto"


def backend_for(x: Tensor) -> str:
    """The back end for an op whose main input is `x`."""
    name = _forced.name
    if name == "auto":
        if x.dtype not in KERNEL_DTYPES or torch.compiler.is_exporting() or torch.jit.is_tracing():
            return "reference"
        return "numba" if x.is_cpu else "triton" if x.is_cuda and _HAS_TRITON else "reference"
    if name != "reference":
        _check_forced(name, x)
    return name


def _check_forced(name: str, x: Tensor) -> None:
    if x.dtype not in KERNEL_DTYPES:
        raise ValueError(f"the {name} back end takes float32, float16 or bfloat16; got {x.dtype}")
    if name == "numba" and not x.is_cpu:
        raise ValueError(f"the numba back end takes CPU tensors; got a tensor on {x.device}")
    if name == "triton" and not _HAS_TRITON:
        raise ValueError("the triton back end needs the triton package, which is not installed")
    if name == "triton" and not (x.is_cuda or (x.is_cpu and _triton_takes_cpu_tensors())):
        raise ValueError(
            "the triton back end takes GPU tensors, or CPU tensors under TRITON_INTERPRET=1; "
            f"got a tensor on {x.device}"
        )


def _triton_takes_cpu_tensors() -> bool:
    return torch.compiler.is_compiling() or launchers("triton", "runtime").takes_cpu_tensors()


@functools.cache
def launchers(backend: str, family: str) -> ModuleType:
    return importlib.import_module(f"{_PACKAGES[backend]}.{family}")

"""The one place that decides what runs an op: a kernel, torch's own op, or the formula.

Under "auto" the choice changes the speed and nothing else. A forced back end runs, or raises.
"""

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

from . import compat

BACKENDS = ("auto", "triton", "numba", "reference")
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_PACKAGES = {"triton": "tsfast_kernels.gpu", "numba": "tsfast_kernels.cpu"}
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_OLDEST_GPU = (8, 0)  # earlier ones lack the kernels' tensor-core instructions
_THREADS_AT_IMPORT = torch.get_num_threads()
_gpus_with_kernels: dict[torch.device, bool] = {}

# F.linear calls MKL, which reaches under half the peak of AMD's AVX-512 processors. oneDNN, which
# torch also holds, comes close to it.
MKL_IS_SLOW = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
)
# Numbers in a CPU input below which torch's C++ is done before our Python has paid off.
_SMALL_IN_INFERENCE = 2**14 if MKL_IS_SLOW else 2**17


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


def backend_for(x: Tensor, *others: Tensor | None, beyond: str | None = None) -> str:
    """The back end for an op whose main input is `x`.

    `beyond` describes a limit of the kernels that this call exceeds.
    """
    name = _forced.name
    if name == "reference":
        return name
    for tensor in (x, *others):
        unusual = tensor is not None and type(tensor) not in compat.PLAIN_TYPES
        if unusual and compat.is_foreign(tensor):  # type: ignore[arg-type]
            beyond = f"takes ordinary tensors; got a {type(tensor).__name__}"
    if name != "auto":
        _check_forced(name, x, beyond)
        return name
    if beyond or x.dtype not in KERNEL_DTYPES or compat.is_transforming() or is_exporting():
        return "reference"
    if x.is_cpu:
        return "numba"
    return "triton" if x.is_cuda and _HAS_TRITON and _has_kernels(x.device) else "reference"


def is_exporting() -> bool:
    """Whether a graph is being recorded that will run where our kernels do not exist."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def _has_kernels(device: torch.device) -> bool:
    if torch.compiler.is_compiling():
        return _is_recent(device)
    if device not in _gpus_with_kernels:
        _gpus_with_kernels[device] = _is_recent(device)
    return _gpus_with_kernels[device]


def _is_recent(device: torch.device) -> bool:
    if torch.version.hip or not torch.cuda.is_available():  # fake tensors need no GPU
        return True
    card = torch.cuda.get_device_properties(device)
    return (card.major, card.minor) >= _OLDEST_GPU


def torch_wins(x: Tensor, dropout_p: float) -> bool:
    """Whether attention with no learned bias is better left to torch's own kernels.

    Those use tensor cores and half-precision units; on a CPU they have no fused dropout. They lack
    rules for `torch.func` and second derivatives, so where ours has them, no size decides.
    """
    if is_forced() or compat.is_transforming():
        return False
    if not x.is_cpu:
        return True
    if not (dropout_p or torch.is_grad_enabled()) and is_small(x, _SMALL_IN_INFERENCE):
        return True
    half = x.dtype != torch.float32 or torch.is_autocast_enabled("cpu")
    return (half and not dropout_p) or backend_for(x) == "reference"


def cpu_threads() -> int:
    """torch.compile cannot trace the question, so it gets the answer from the time of import."""
    return _THREADS_AT_IMPORT if torch.compiler.is_compiling() else torch.get_num_threads()


def is_small(x: Tensor, least: int) -> bool:
    """Whether torch's ops are to run, since `x` has too few numbers to repay a CPU kernel's launch.

    An export leaves sizes open, so it must not compare them.
    """
    return _forced.name == "auto" and x.is_cpu and not is_exporting() and x.numel() < least


def step_backend(x: Tensor, *others: Tensor | None, least: int, beyond: str | None = None) -> str:
    """The back end, or "torch", for a step that torch has ops of its own for."""
    if is_small(x, least):
        return "torch"
    backend = backend_for(x, *others, beyond=beyond)
    return "torch" if backend == "reference" and not is_forced() else backend


def _check_forced(name: str, x: Tensor, beyond: str | None) -> None:
    if beyond:
        raise ValueError(f"the {name} back end {beyond}")
    if compat.is_transforming():
        raise RuntimeError(
            f"the {name} back end supports neither torch.func nor forward-mode gradients; "
            'use the back end "auto" or "reference"'
        )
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

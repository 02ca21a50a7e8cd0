"""How kernels and their helpers become machine code, and how that is cached on disk."""

import contextlib
import functools
import hashlib
import importlib.util
import inspect
import logging
import os
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import llvmlite.binding
import numba
from numba import types
from numba.extending import lower_builtin, register_jitable, type_callable

try:
    from . import internals
except (ImportError, AttributeError, TypeError):
    internals = None  # type: ignore[assignment]

F = TypeVar("F", bound=Callable[..., Any])


def _features() -> str:
    """Those of the processor that Numba compiles for."""
    if numba.config.CPU_FEATURES is not None:
        return numba.config.CPU_FEATURES
    return llvmlite.binding.get_host_cpu_features().flatten() if numba.config.ENABLE_AVX else ""


FEATURES = _features()
# The variable lets tests run the kernels for AVX-512, slowly, on any processor.
WIDE = "+avx512f" in FEATURES or "TSFAST_TEST_WIDE" in os.environ

_RELATIVE_IMPORT = re.compile(rb"^ *from (\.[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@functools.cache
def _source(name: str) -> bytes:
    module: Any = sys.modules[name]
    return module.__loader__.get_data(module.__file__)


def modules_behind(name: str) -> list[str]:
    """A module, and those of its own package that it imports, directly or not."""
    found = [name]
    for current in found:
        for relative, names in _RELATIVE_IMPORT.findall(_source(current)):
            parent = importlib.util.resolve_name(
                relative.decode(), sys.modules[current].__package__
            )
            for member in re.findall(r"\w+", names.decode()):
                module = f"{parent}.{member}" if sys.modules.get(f"{parent}.{member}") else parent
                if module in sys.modules and module not in found:
                    found.append(module)
    return sorted(found)


@functools.cache
def fingerprint(module: str) -> str:
    """Numba's cache watches only a function's own file, not the helpers that it calls.

    Call it while the module is imported: by a kernel's first launch, its files may have changed.
    """
    sources = b"".join(map(_source, modules_behind(module)))
    return hashlib.sha256(sources + bytes(WIDE)).hexdigest()[:12]


@functools.cache
def _report_no_cache() -> None:
    logging.getLogger("tsfast").warning(
        "Numba's cache cannot be written, so each process compiles its CPU kernels anew; "
        "set NUMBA_CACHE_DIR to a folder that can"
    )


def compile_kernel(function: Any, signature: Any, **options: Any) -> int:
    """The address of `function` as a C function. A closure's constants must be integers."""
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    variant = "".join(f"_{int(constant)}" for constant in constants)
    function.__qualname__ = f"{function.__name__}{variant}_{fingerprint(function.__module__)}"

    def build(cache: bool) -> int:
        compiled = numba.cfunc(signature, cache=cache, error_model="numpy", **options)(function)
        function.compiled = compiled  # keeps the machine code alive
        return compiled.address

    try:
        return build(cache=True)
    except numba.NumbaError:
        raise
    except OSError:  # a full disk, or files of another user
        pass
    except Exception:  # no folder can be written, or a damaged file raised anything at all
        if internals is not None:
            with contextlib.suppress(Exception):
                internals.forget_cached(function)
                return build(cache=True)
    address = build(cache=False)
    _report_no_cache()
    return address


def define(function: Any, signature_for: Callable[[Any], Any], lower: Any, *args: Any) -> None:
    """Lets compiled code call `function` on arguments of the types `args`."""

    def typer(*given: Any) -> Any:
        return signature_for(tuple(map(types.unliteral, given)))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(f"argument_{n}", kind) for n in range(len(args))]
    typer.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    type_callable(function)(lambda context: typer)
    lower_builtin(function, *args)(lower)


def _helper(function: F, always_inline: bool) -> F:
    fingerprint(function.__module__)
    if internals is None:
        return register_jitable(error_model="numpy", forceinline=always_inline)(function)

    @functools.cache
    def compiled(args: tuple[Any, ...]) -> Any:
        return internals.compile_to_ir(function, args, always_inline)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return internals.emit_call(context, builder, compiled(signature.args), signature, args)

    any_types = [types.Any] * function.__code__.co_argcount
    define(function, lambda args: compiled(args).signature, lower, *any_types)
    return function


def inline(function: F) -> F:
    """A helper that is merged into the code that calls it."""
    return _helper(function, always_inline=True)


def subroutine(function: F) -> F:
    """A helper that kernels call."""
    return _helper(function, always_inline=False)

"""How kernels and their helpers become machine code, and how that is cached on disk."""

import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba import types
from numba.core import codegen, compiler, config, cpu, registry
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

F = TypeVar("F", bound=Callable[..., Any])

FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# The variable lets tests run the kernels for AVX-512, slowly, on any processor.
WIDE = "+avx512f" in FEATURES or "TSFAST_TEST_WIDE" in os.environ

# Numba's cache watches only a function's own file, not the helpers that it calls.
_PACKAGE = Path(__file__).parents[1]
_FILES = sorted([*_PACKAGE.glob("cpu/**/*.py"), _PACKAGE / "dropout.py", _PACKAGE / "ema.py"])
_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, _FILES)) + bytes(WIDE)).hexdigest()[:12]


def compile_kernel(function: Any, signature: Any, **options: Any) -> int:
    """The address of `function` as a C function. A closure's constants must be integers."""
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    variant = "".join(f"_{int(constant)}" for constant in constants)
    function.__qualname__ = f"{function.__name__}{variant}_{_SOURCES}"
    function.compiled = numba.cfunc(signature, cache=True, error_model="numpy", **options)(function)
    return function.compiled.address


def define(function: Any, signature_for: Callable[[Any], Any], lower: Any, *args: Any) -> None:
    """Lets compiled code call `function` on arguments of the types `args`."""

    class Template(AbstractTemplate):
        key = staticmethod(function)

        def generic(self, args: Any, keywords: Any) -> Any:
            return None if keywords else signature_for(tuple(map(types.unliteral, args)))

    infer_global(function, types.Function(Template))
    lower_builtin(function, *args)(lower)


def _helper(function: F, always_inline: bool) -> F:
    """Like `numba.njit`, but stops at LLVM IR, which is optimised once, inside the kernel.

    `njit` optimises and assembles a helper again at every level of calls above it, and once per
    constant argument. That triples the time of the first call.
    """

    @functools.cache
    def compiled(args: tuple[Any, ...]) -> Any:
        typing, target = registry.cpu_target.typing_context, registry.cpu_target.target_context
        library = target.codegen().create_library(function.__qualname__)
        library._optimize_final_module = lambda: None
        library._finalize_final_module = lambda: setattr(library, "_finalized", True)
        flags = compiler.Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        flags.error_model, flags.forceinline = "numpy", always_inline
        flags.auto_parallel = cpu.ParallelOptions(False)
        return compiler.compile_extra(typing, target, function, args, None, flags, {}, library)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = compiled(signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal_no_propagate(builder, result.fndesc, signature, args)[1]

    define(function, lambda args: compiled(args).signature, lower, types.VarArg(types.Any))
    return function


def inline(function: F) -> F:
    """A helper that is merged into the code that calls it."""
    return _helper(function, always_inline=True)


def subroutine(function: F) -> F:
    """A helper that kernels call."""
    return _helper(function, always_inline=False)

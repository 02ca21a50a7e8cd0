"""Every call into Numba's private parts. They save time, and `compiler` can do without them.

If Numba has moved one, importing this module raises ImportError, AttributeError or TypeError.
"""

import inspect
from typing import Any

from numba.core import base, caching, codegen, compiler, cpu, registry

_TYPING, _TARGET = registry.cpu_target.typing_context, registry.cpu_target.target_context


def _flags(always_inline: bool) -> Any:
    flags = compiler.Flags()  # it refuses a name that it does not know
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model, flags.forceinline = "numpy", always_inline
    flags.auto_parallel = cpu.ParallelOptions(False)
    return flags


def compile_to_ir(function: Any, args: tuple[Any, ...], always_inline: bool) -> Any:
    """Like `numba.njit`, but stops at LLVM IR, which is optimised once, inside the kernel.

    `njit` optimises and assembles a helper again at every level of calls above it, and once per
    constant argument. That triples the time of the first call.
    """
    library = _TARGET.codegen().create_library(function.__qualname__)
    library._optimize_final_module = lambda: None
    library._finalize_final_module = lambda: setattr(library, "_finalized", True)
    flags = _flags(always_inline)
    return compiler.compile_extra(_TYPING, _TARGET, function, args, None, flags, {}, library)


def emit_call(context: Any, builder: Any, compiled: Any, signature: Any, args: Any) -> Any:
    """A call of a result of `compile_to_ir`."""
    context.add_linking_libs([compiled.library])
    return context.call_internal_no_propagate(builder, compiled.fndesc, signature, args)[1]


def forget_cached(function: Any) -> None:
    """Empties the function's index on disk, so that Numba writes its files anew."""
    caching.FunctionCache(function).flush()


def _require(function: Any, arguments: int) -> None:
    inspect.signature(function).bind(*range(arguments))


_flags(False)
_require(compiler.compile_extra, 8)
_require(codegen.JITCodeLibrary._optimize_final_module, 1)
_require(codegen.JITCodeLibrary._finalize_final_module, 1)
_require(base.BaseContext.add_linking_libs, 2)
_require(base.BaseContext.call_internal_no_propagate, 5)
_require(caching.FunctionCache.flush, 1)

"""Autograd and torch.compile for every op, written once.

An eager call on plain tensors launches directly, since a registered op costs more than a small
kernel takes. All else goes through the custom ops `tsfast::<name>` and `<name>_backward`, which run
the same code: torch.compile and dispatch modes see them, and the dispatcher hands them real values
in place of negated views and zero tensors.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from . import compat
from .routing import is_forced, launchers

A = TypeVar("A", bound=tuple[Any, ...])
Tensors = tuple[Tensor, ...]
_SCHEMA_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", int: "SymInt", float: "float"}
_HALF = (torch.float16, torch.bfloat16)


def _launches_directly(tensors: Sequence[Tensor | None]) -> bool:
    if torch.compiler.is_compiling() or compat.is_intercepted():
        return False
    for tensor in tensors:  # noqa: SIM110, since a generator takes twice as long
        if tensor is not None and not compat.is_plain(tensor):
            return False
    return True


def _stand_in(x: Tensor) -> Tensor:
    return x.new_empty_strided(x.shape, (0,) * x.ndim)


class KernelOp(Generic[A]):
    """An op on kernels. `A` is a named tuple of its arguments, tensors first."""

    family: ClassVar[str]  # the module of its launchers
    results: ClassVar[int] = 1  # its first outputs; the others serve the backward pass

    def allocate(self, args: A, backend: str) -> Tensors:
        """The outputs, not yet filled. It also runs on fake tensors of symbolic sizes."""
        raise NotImplementedError

    def forward(self, kernels: ModuleType, args: A, outputs: Tensors) -> None:
        raise NotImplementedError

    def backward(
        self, kernels: ModuleType, args: A, outputs: Tensors, grads: Tensors, wanted: list[str]
    ) -> dict[str, Tensor]:
        """The gradients of the `wanted` arguments, from those of the results."""
        raise NotImplementedError

    def formula(self, args: A) -> Tensors:
        """The results in plain PyTorch, for the gradients that no kernel gives: second ones, say.

        It may be given stand-ins for the `unread` arguments.
        """
        raise RuntimeError(
            f"tsfast's {self._name} kernel has no second derivative (create_graph=True) and takes "
            'only ordinary gradients; use the back end "reference"'
        )

    def is_empty(self, args: A, out: Tensor) -> bool:
        """Whether there is nothing to compute, so that all outputs and gradients are zero."""
        return out.numel() == 0

    def unread(self, args: A, backend: str, wanted: list[str]) -> tuple[str, ...]:
        """The arguments, and perhaps "out", whose values the backward pass does not read.

        They are not kept alive: it gets stand-ins of their shape and type.
        """
        return ("out",)

    def __init__(self, name: str, arguments: Any) -> None:
        self._name, self._make, self._fields = name, arguments._make, arguments._fields
        kinds = [_SCHEMA_TYPES.get(kind, "bool") for kind in arguments.__annotations__.values()]
        self._tensor_count = sum(kind.startswith("Tensor") for kind in kinds)
        self._eager = self._autograd_function()
        listed = ", ".join(
            f"{kind} {field}" for kind, field in zip(kinds, self._fields, strict=True)
        )
        self.registered, self._registered_backward = self._register(listed)

    def __call__(self, backend: str, args: A) -> Tensors:
        """The results. `backend` comes from `routing.backend_for`."""
        tensors = args[: self._tensor_count]
        if not _launches_directly(tensors):
            return tuple(self.registered(*args, backend)[: self.results])
        if torch.is_grad_enabled():
            for tensor in tensors:
                if tensor is not None and tensor.requires_grad:
                    return self._eager(*tensors, args, backend)
        return self.run(args, backend)[: self.results]

    def run(self, args: A, backend: str) -> Tensors:
        outputs = self.allocate(args, backend)
        if self.is_empty(args, outputs[0]):
            return tuple(output.zero_() for output in outputs)
        self.forward(launchers(backend, self.family), args, outputs)
        return outputs

    def _run_backward(
        self, args: A, outputs: Tensors, grads: Tensors, needs: Sequence[bool], backend: str
    ) -> list[Tensor]:
        wanted = self._wanted(needs)
        if self.is_empty(args, outputs[0]):
            return [torch.zeros_like(getattr(args, name)) for name in wanted]
        found = self.backward(launchers(backend, self.family), args, outputs, grads, wanted)
        return [found[name] for name in wanted]

    def _wanted(self, needs: Sequence[bool]) -> list[str]:
        return [name for name, needed in zip(self._fields, needs, strict=False) if needed]

    def _save(self, ctx: Any, args: A, outputs: Sequence[Tensor], backend: str) -> None:
        count = self._tensor_count
        ctx.backend, ctx.scalars = backend, args[count:]
        saved = [*args[:count], *outputs]
        for name in self.unread(args, backend, self._wanted(ctx.needs_input_grad)):
            at = count if name == "out" else self._fields.index(name)
            if saved[at] is not None:
                saved[at] = _stand_in(saved[at])
        ctx.save_for_backward(*saved)
        if self.results == 1:
            ctx.set_materialize_grads(False)

    def _differentiate(
        self, ctx: Any, *grads: Tensor, eager: bool = True
    ) -> tuple[Tensor | None, ...]:
        needs, saved, count = ctx.needs_input_grad, ctx.saved_tensors, self._tensor_count
        if grads[0] is None:
            return (None,) * len(needs)
        args, outputs = self._make(saved[:count] + ctx.scalars), saved[count:]
        if _needs_formula(grads):
            found = self._formula_backward(args, grads, needs[:count])
        elif eager and _launches_directly(grads):
            found = self._run_backward(args, outputs, grads, needs, ctx.backend)
        else:
            lists = list(outputs), list(grads), list(needs[:count])
            found = self._registered_backward(*args, *lists, ctx.backend)
        remaining = iter(found)
        return tuple([next(remaining) if needed else None for needed in needs])

    def _formula_backward(self, args: A, grads: Tensors, needs: Sequence[bool]) -> list[Tensor]:
        if is_forced():
            KernelOp.formula(self, args)  # raises
        create_graph, values = torch.is_grad_enabled(), list(args)
        wanted = [at for at, needed in enumerate(needs) if needed]
        with torch.enable_grad(), torch.autocast(grads[0].device.type, enabled=False):
            for at in wanted:  # an alias each, since one tensor may be several arguments
                x = values[at]
                values[at] = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
            results = self.formula(self._make(values))
        inputs = [values[at] for at in wanted]
        pairs = [pair for pair in zip(results, grads, strict=True) if pair[0].requires_grad]
        results, grads = zip(*pairs, strict=True)
        return list(torch.autograd.grad(results, inputs, grads, create_graph=create_graph))

    def _autograd_function(self) -> Callable[..., Tensors]:
        def forward(ctx: Any, *inputs: Any) -> Tensors:
            args, backend = inputs[-2:]  # the tensors come first as well, for autograd to see
            outputs = self.run(args, backend)
            self._save(ctx, args, outputs, backend)
            return outputs[: self.results]

        methods = {"forward": staticmethod(forward), "backward": staticmethod(self._differentiate)}
        name = type(self).__name__.lstrip("_")
        return compat.bare_apply(type(name, (torch.autograd.Function,), methods))

    def _register(self, listed: str) -> tuple[Callable[..., list[Tensor]], ...]:
        def forward(*inputs: Any) -> list[Tensor]:
            *values, backend = inputs
            return list(self.run(self._make(values), backend))

        def fake_forward(*inputs: Any) -> list[Tensor]:
            *values, backend = inputs
            return list(self.allocate(self._make(values), backend))

        def save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
            *values, backend = inputs
            self._save(ctx, self._make(values), output, backend)
            ctx.mark_non_differentiable(*output[self.results :])

        def fake_backward(*inputs: Any) -> list[Tensor]:
            *values, _, _, needs, _ = inputs
            return [torch.empty_like(x) for x, needed in zip(values, needs, strict=False) if needed]

        def backward(*inputs: Any) -> list[Tensor]:
            *values, outputs, grads, needs, backend = inputs
            found = self._run_backward(self._make(values), outputs, grads, needs, backend)
            # The compiler relies on the layout that the fake promised, and on memory of its own.
            taken, results = {grad.untyped_storage().data_ptr() for grad in grads}, []
            for grad, promised in zip(found, fake_backward(*inputs), strict=True):
                address = grad.untyped_storage().data_ptr()
                as_promised = _same_layout(grad, promised) and address not in taken
                results.append(grad if as_promised else promised.copy_(grad))
                taken.add(address)
            return results

        name = f"tsfast::{self._name}"
        schema = f"({listed}, Tensor[] outputs, Tensor[] grads, bool[] needs, str backend)"
        backward_op = torch.library.custom_op(
            f"{name}_backward", backward, mutates_args=(), schema=f"{schema} -> Tensor[]"
        )
        backward_op.register_fake(fake_backward)

        op = torch.library.custom_op(
            name, forward, mutates_args=(), schema=f"({listed}, str backend) -> Tensor[]"
        )
        op.register_fake(fake_forward)
        op.register_autograd(
            lambda ctx, grads: self._differentiate(ctx, *grads[: self.results], eager=False),
            setup_context=save,
        )
        return op, backward_op


def _needs_formula(grads: Tensors) -> bool:
    if torch.is_grad_enabled() or compat.is_transforming():
        return True
    grad = grads[0]
    if type(grad) not in compat.PLAIN_TYPES:
        return compat.is_foreign(grad)
    return not torch.compiler.is_compiling() and compat.is_batched(grad)


def _same_layout(a: Tensor, b: Tensor) -> bool:
    return a.stride() == b.stride() and a.dtype == b.dtype and a.storage_offset() == 0


T = TypeVar("T", Tensor, Tensor | None)


def widen(backend: str, x: T) -> T:
    """`x` in a type that the back end reads: the CPU kernels take half types through fp32."""
    if x is None or x.dtype == torch.float32 or not x.is_floating_point():
        return x
    if backend == "triton" and x.dtype in _HALF:
        return x
    if x.requires_grad:
        return x.float()
    stored = x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]
    return stored.float().expand(x.shape)


def narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The type in which torch would multiply matrices of `x` here."""
    if not compat.any_autocast():
        return x.dtype
    device = x.device.type
    if x.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return x.dtype

"""Autograd and torch.compile for every op, written once.

Eager calls launch directly, since a registered op costs more than a small kernel takes. Under
torch.compile the same code runs inside the custom ops `tsfast::<name>` and `<name>_backward`.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .backends import launchers

A = TypeVar("A", bound=tuple[Any, ...])
Tensors = tuple[Tensor, ...]
_SCHEMA_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", int: "SymInt", float: "float"}
_HALF = (torch.float16, torch.bfloat16)
_REFERENCE_HINT = 'run it under tsfast.use_backend("reference")'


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
        self.registered = self._register(listed)

    def __call__(self, backend: str, args: A) -> Tensors:
        if torch.compiler.is_compiling():
            return tuple(self.registered(*args, backend))
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            raise RuntimeError(
                f"tsfast's {self._name} kernel supports neither torch.func nor forward-mode "
                f"gradients; {_REFERENCE_HINT}"
            )
        if torch.is_grad_enabled():
            for tensor in args[: self._tensor_count]:
                if tensor is not None and tensor.requires_grad:
                    return self._eager(*args, backend)
        return self.run(args, backend)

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

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        count, ctx.backend = self._tensor_count, inputs[-1]
        ctx.scalars = inputs[count:-1]
        saved = [*inputs[:count], *output]
        wanted = self._wanted(ctx.needs_input_grad)
        for name in self.unread(self._make(inputs[:-1]), ctx.backend, wanted):
            at = count if name == "out" else self._fields.index(name)
            if (tensor := saved[at]) is not None:
                saved[at] = tensor.new_empty_strided(tensor.shape, (0,) * tensor.ndim)
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*output[self.results :])
        if self.results == 1:
            ctx.set_materialize_grads(False)

    def _differentiate(self, ctx: Any, grads: Sequence[Any], run: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"tsfast's {self._name} kernel has no second derivative (create_graph=True); "
                + _REFERENCE_HINT
            )
        needs, saved, count = ctx.needs_input_grad, ctx.saved_tensors, self._tensor_count
        if grads[0] is None:
            return (None,) * len(needs)
        args = self._make((*saved[:count], *ctx.scalars))
        found = iter(run(args, saved[count:], grads[: self.results], needs[:count], ctx.backend))
        return tuple(next(found) if needed else None for needed in needs)

    def _autograd_function(self) -> Any:
        def forward(ctx: Any, *inputs: Any) -> Tensors:
            outputs = self.run(self._make(inputs[:-1]), inputs[-1])
            self._save(ctx, inputs, outputs)
            return outputs

        def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
            return self._differentiate(ctx, grads, self._run_backward)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(type(self).__name__.lstrip("_"), (torch.autograd.Function,), methods)
        # Function.apply only adds the handling of torch.func, which __call__ has ruled out.
        return super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def _register(self, listed: str) -> Any:
        def forward(*inputs: Any) -> list[Tensor]:
            return list(self.run(self._make(inputs[:-1]), inputs[-1]))

        def fake_backward(*inputs: Any) -> list[Tensor]:
            wanted = [x for x, needed in zip(inputs, inputs[-2], strict=False) if needed]
            return [torch.empty_like(x) for x in wanted]

        def backward(*inputs: Any) -> list[Tensor]:
            found = self._run_backward(self._make(inputs[:-4]), *inputs[-4:])
            # The compiler relies on the layout that the fake promised.
            return [
                grad if _same_layout(grad, promised) else promised.copy_(grad)
                for grad, promised in zip(found, fake_backward(*inputs), strict=True)
            ]

        name = f"tsfast::{self._name}"
        schema = f"({listed}, Tensor[] outputs, Tensor[] grads, bool[] needs, str backend)"
        backward_op = torch.library.custom_op(
            f"{name}_backward", backward, mutates_args=(), schema=f"{schema} -> Tensor[]"
        )
        backward_op.register_fake(fake_backward)

        def run_backward(args: A, outputs: Any, grads: Any, needs: Any, backend: str) -> Any:
            return backward_op(*args, list(outputs), list(grads), list(needs), backend)

        op = torch.library.custom_op(
            name, forward, mutates_args=(), schema=f"({listed}, str backend) -> Tensor[]"
        )
        op.register_fake(lambda *inputs: list(self.allocate(self._make(inputs[:-1]), inputs[-1])))
        op.register_autograd(
            lambda ctx, grads: self._differentiate(ctx, grads, run_backward),
            setup_context=self._save,
        )
        return op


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
    if not torch._C._is_any_autocast_enabled():
        return x.dtype
    device = x.device.type
    if x.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return x.dtype

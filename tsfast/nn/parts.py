"""Reading a module's parts for the block, which stands in for them only while they are stock."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops import compat
from ..ops.block import Activation, Linear, Norm, NormKind
from ..ops.linear import linear
from .biases import LearnedBiases

_LIBRARIES = ("torch.", "tsfast.")


def keep_forward(module: nn.Module, args: tuple[Any, ...]) -> None:
    """A hook that does nothing. In inference, torch's encoder layer skips parts without one."""


def _methods(kind: type) -> frozenset[str]:
    return frozenset(name for name in dir(kind) if callable(getattr(kind, name, None)))


_cached_methods: Callable[[type], frozenset[str]] = functools.cache(_methods)


def is_patched(module: nn.Module) -> bool:
    """Whether one of its methods has been replaced on this very object."""
    if torch.compiler.is_compiling():
        return any(name in module.__dict__ for name in ("forward", "_sa_block", "_ff_block"))
    return not _cached_methods(type(module)).isdisjoint(module.__dict__)


@functools.lru_cache(256)
def _is_original(function: Callable[..., Any]) -> bool:
    return getattr(function, "__globals__", {}).get("__name__", "").startswith(_LIBRARIES)


def is_rewritten(kind: type, method: str) -> bool:
    """Whether that method has been replaced on a class of torch's or of ours."""
    if torch.compiler.is_compiling() or _is_original(getattr(kind, method)):
        return False
    return kind.__module__.startswith(_LIBRARIES)


def is_stock(module: Any, *kinds: type) -> bool:
    """Whether calling `module` does no more than one of the classes `kinds` does."""
    if type(module) not in kinds or compat.has_global_hooks() or is_patched(module):
        return False
    if is_rewritten(type(module), "forward"):
        return False
    hooks = compat.hooks_of(module)
    return not hooks or all(hook is keep_forward for hook in hooks)


def project(layer: Any, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias) if is_stock(layer, nn.Linear) else layer(x)


def linear_of(layer: Any) -> Linear:
    return Linear(layer.weight, layer.bias)


def rate(dropout: Any) -> float:
    return dropout.p if dropout.training else 0.0


def activation_of(function: Any) -> Activation:
    """Its name, if the kernels have it."""
    if function is F.gelu or (is_stock(function, nn.GELU) and function.approximate == "none"):
        return "gelu"
    return "relu" if function is F.relu or is_stock(function, nn.ReLU) else function


def norm_of(module: Any) -> tuple[NormKind, Norm]:
    """Of a LayerNorm, RMSNorm or BatchNorm1d. It counts a batch as a call of the module would."""
    if isinstance(module, nn.LayerNorm):
        return "layer", Norm(module.weight, module.bias, module.eps)
    weight = module.weight
    if isinstance(module, nn.RMSNorm):
        wide = weight is not None and weight.dtype == torch.float64
        default = torch.finfo(torch.float64 if wide else torch.float32).eps
        return "rms", Norm(weight, None, default if module.eps is None else module.eps)
    momentum, statistics = module.momentum, (module.running_mean, module.running_var)
    if module.training and not module.track_running_stats:
        statistics = None, None
    elif module.training and module.num_batches_tracked is not None:
        module.num_batches_tracked.add_(1)
        if momentum is None:
            momentum = 1 / float(module.num_batches_tracked)
    by_batch = module.training or module.running_mean is None
    return "batch", Norm(weight, module.bias, module.eps, *statistics, momentum or 0.0, by_batch)


class Factors(NamedTuple):
    """`tokens = linear(source, weight, bias)`, of a narrow source."""

    tokens: Tensor
    source: Tensor
    weight: Tensor
    bias: Tensor

    def fold(self, layer: Linear) -> Linear:
        """A further layer of the tokens, as one of the source."""
        folded = linear(layer.weight, torch.cat([self.weight.T, self.bias[None]]))
        offset = folded[:, -1] if layer.bias is None else folded[:, -1] + layer.bias
        return Linear(folded[:, :-1], offset)


def on_padded(src: Any, tokens: int | None, run: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`run(padded, padding mask)` for a nested tensor, padded to `tokens` or to its longest."""
    lengths = [len(sample) for sample in src.unbind()]
    tokens = tokens or max(lengths)
    padded = src.to_padded_tensor(0.0, (len(lengths), tokens, src.size(2)))
    ends = padded.new_tensor(lengths, dtype=torch.int64)
    out = run(padded, torch.arange(tokens, device=src.device) >= ends[:, None])
    samples = [sample[:length] for sample, length in zip(out, lengths, strict=True)]
    return torch.nested.as_nested_tensor(samples, layout=src.layout)


def traced_as_leaf(module: nn.Module, first: torch.fx.Proxy, *others: Any) -> Any:
    """Makes `torch.fx.symbolic_trace` record one call, as it does for the layers of torch.nn."""
    tracer: Any = first.tracer
    return tracer.create_proxy("call_module", tracer.path_of_module(module), (first, *others), {})


def scriptable(module: nn.Module) -> nn.Module:
    """The torch.nn layer that `module` stands for, with its parts. TorchScript has no kernels."""
    if any(isinstance(part, LearnedBiases) and part.biases() for part in module.modules()):
        raise RuntimeError(
            "torch.jit.script cannot compile a layer with tsfast's learned biases or window; use "
            "torch.export or torch.jit.trace"
        )
    original = copy.copy(module)
    original.__class__ = next(k for k in type(module).__mro__ if k.__module__.startswith("torch."))
    original._modules = dict(module._modules)  # torch replaces the parts in turn
    return original

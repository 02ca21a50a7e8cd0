"""What all adapters share: how one is joined to another package's class, and when it steps aside.

A converted module's class derives from its original class and from an adapter. Its `forward` runs
the adapter's `_fused` if that would skip nothing of its owner's, and the original code otherwise.
"""

import functools
from collections.abc import Iterable, Mapping
from types import CodeType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..nn.biases import LearnedBiases
from ..nn.parts import is_patched, is_stock, scriptable
from ..ops.routing import is_forced
from . import recognition

# Tokens times their width squared. Below these, a CPU layer's time goes to Python, not arithmetic.
_LEAST_WORK, _LEAST_WORK_IN_INFERENCE = 2**20, 2**21


class Upstream(NamedTuple):
    """The classes that an adapter stands in for."""

    names: tuple[str, ...]
    # Of each version whose code the adapter was checked against, by `recognition.fingerprint`.
    fingerprints: tuple[str, ...] = ()
    # The submodules that `_fused` reads and does not call, with the classes that each may have.
    # A path may end in "*", for every child.
    parts: Mapping[str, tuple[type, ...]] = {}
    # A package of which every release will do, since checkpoints pin what these classes compute.
    released_in: str | None = None
    # Swapped only as a part of another adapter's module.
    inner: bool = False


class Adapter(nn.Module):
    """Its names start with an underscore, since they share a namespace with the original's."""

    _upstream: ClassVar[Upstream]
    _overrides: ClassVar[tuple[str, ...]] = ()  # methods that take the place of the original's
    _original: ClassVar[type[nn.Module]]
    _adapter: ClassVar[type["Adapter"]]
    _known_forward: ClassVar[tuple[Any, CodeType]]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def _fused(self, *args: Any, **kwargs: Any) -> Any:
        """The result of `forward`, or `NotImplemented` to leave this call to the original."""
        return NotImplemented

    def _gains_nothing(self, first: Tensor) -> bool:
        """Whether the original is faster for this first argument; asked before any other check."""
        return False

    def _unsuited(self) -> str | None:
        """A setting that `_fused` does not cover. All parts are of their classes by now."""
        return None

    def _prepare(self) -> None:
        """Runs once, when the module is swapped."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The joined class has no importable name, so a pickle names its two halves."""
        return _rebuild, (self._original, self._adapter), self.__getstate__()

    def __prepare_scriptable__(self) -> nn.Module:
        original = scriptable(self)
        original.__class__ = self._original
        return original


def is_tiny(tokens: Tensor) -> bool:
    if not tokens.is_cpu or tokens.is_nested or torch.compiler.is_compiling() or is_forced():
        return False
    least = _LEAST_WORK if torch.is_grad_enabled() else _LEAST_WORK_IN_INFERENCE
    return tokens.numel() * tokens.shape[-1] < least


class Layer(Adapter):
    """Of a Transformer. Its attention has an adapter too, so both routes give the same result."""

    def _gains_nothing(self, first: Tensor) -> bool:
        return is_tiny(first)


def parts_at(module: nn.Module, path: str) -> Iterable[tuple[str, nn.Module | None]]:
    """The submodules that a path of `Upstream.parts` stands for; None for a missing one."""
    if "." not in path:
        return [(path, module._modules.get(path))]
    first, rest = path.split(".", 1)
    holder = module._modules.get(first)
    if holder is None:
        return [(path, None)]
    found = holder._modules.items() if rest == "*" else parts_at(holder, rest)
    return [(f"{first}.{name}", part) for name, part in found]


def flaw(module: Any, *kinds: type) -> str | None:
    """Why reading the module's weights would differ from calling it; it follows the part's name."""
    kind = type(module)
    swapped = kind not in kinds
    if swapped and not (isinstance(module, Adapter) and isinstance(module, kinds)):
        return " is missing" if module is None else f" is an unknown {kind.__name__}"
    if not is_stock(module, kind):
        return " has a hook or a patched method"
    if nn.Dropout in kinds and getattr(module, "p", 0) == 1:
        return " drops everything"
    reason = _obstacle_within(module) if swapped else None
    return reason and f": {reason}"


def _obstacle_within(module: Adapter) -> str | None:
    forward, code = module._known_forward
    if module._original.forward is not forward or forward.__code__ is not code:  # as by autoreload
        return "its class was patched after the conversion"
    for path, kinds in module._upstream.parts.items():
        for name, part in parts_at(module, path):
            if reason := flaw(part, *kinds):
                return name + reason
    return module._unsuited()


def obstacle(module: Adapter) -> str | None:
    """Why a swapped module has to run its original code, or None."""
    if is_patched(module) and "forward" not in vars(module):  # a wrapper of `forward` calls ours
        return "one of its methods is patched"
    return _obstacle_within(module)


@functools.cache
def _joined(original: Any, adapter: Any, known_forward: Any, code: CodeType) -> type:
    @functools.wraps(known_forward)  # trainers read its signature
    def forward(self: Adapter, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else next(iter(kwargs.values()), None)
        if type(first) is Tensor and self._gains_nothing(first):
            return original.forward(self, *args, **kwargs)
        symbolic = isinstance(first, torch.fx.Proxy)
        reason = "torch.fx is tracing it" if symbolic else obstacle(self)
        if reason is None:
            result = self._fused(*args, **kwargs)
            if result is not NotImplemented:
                return result
        elif isinstance(self, LearnedBiases) and self.biases():
            raise RuntimeError(f"{original.__name__} cannot apply its learned biases: {reason}")
        return original.forward(self, *args, **kwargs)

    # Other libraries know classes by name: transformers' configs, FSDP's policies, fx's leaves.
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    halves = {
        "_original": original,
        "_adapter": adapter,
        "_known_forward": (known_forward, code),
    }
    methods = {name: getattr(adapter, name) for name in adapter._overrides}
    if adapter._fused is not Adapter._fused:  # some adapters only serve the one that holds them
        methods["forward"] = forward
    return type(original.__name__, (original, adapter), {**names, **halves, **methods})


def joined(original: Any, adapter: Any) -> type:
    """The class of a module that this adapter has swapped."""
    return _joined(original, adapter, original.forward, original.forward.__code__)


def runs_known_code(kind: type, adapter: type[Adapter]) -> bool:
    """Raises `recognition.Unreadable` if that cannot be told."""
    upstream = adapter._upstream
    if upstream.released_in and recognition.is_as_released(kind, upstream.released_in):
        return kind.__name__ in upstream.names
    return recognition.fingerprint(kind) in upstream.fingerprints


def _rebuild(original: Any, adapter: Any) -> nn.Module:
    """For pickle. The original's code may have changed since the model was saved."""
    if not _still_known(original, adapter, getattr(original.forward, "__code__", None)):
        raise RuntimeError(
            f"{original.__name__} has changed since this converted model was pickled; load it "
            "with the earlier code and save its state dict"
        )
    kind = joined(original, adapter)
    return kind.__new__(kind)  # type: ignore[call-overload]


@functools.cache
def _still_known(original: type, adapter: type[Adapter], code: object) -> bool:
    try:
        return runs_known_code(original, adapter)
    except recognition.Unreadable:
        return False

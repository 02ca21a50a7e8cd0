"""Which class, if any, takes the place of a module's."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from ..nn import FullAttention, MultiheadAttention
from . import chronos, hugging_face, neuralforecast, t5, time_series_library, torch_nn
from .base import Adapter, joined, parts_at, runs_known_code
from .recognition import Unreadable, fingerprint, is_as_released

FAMILIES = (torch_nn, time_series_library, neuralforecast, hugging_face, t5, chronos)
OWN_LAYERS: tuple[type, ...] = (FullAttention, *torch_nn.TWINS.values())


class Choice(NamedTuple):
    kind: type | None  # the class to give the module, which it may have already
    reason: str = ""  # why there is none, for a module that looks as if there should be


@functools.cache
def _by_name() -> dict[str, list[type[Adapter]]]:
    found: dict[str, list[type[Adapter]]] = {}
    for family in FAMILIES:
        for adapter in family.ADAPTERS:
            for name in adapter._upstream.names:
                found.setdefault(name, []).append(adapter)
    return found


def _has_parts(module: nn.Module, adapter: type[Adapter]) -> bool:
    paths = adapter._upstream.parts
    return all(part is not None for path in paths for _, part in parts_at(module, path))


def _twin(module: nn.Module, original: type) -> Choice:
    if type(module) is not original:
        return Choice(None, f"it is a subclass of nn.{original.__name__}, which may differ from it")
    if not is_as_released(original, "torch"):
        return Choice(None, f"nn.{original.__name__} is patched")
    attention = getattr(module, "self_attn", module)
    if type(attention) not in (nn.MultiheadAttention, MultiheadAttention):
        return Choice(None, f"its attention is a {type(attention).__name__}")
    if attention.bias_k is not None or attention.add_zero_attn:
        return Choice(None, "add_bias_kv and add_zero_attn are not supported")
    return Choice(torch_nn.TWINS[original])


class Chooser:
    """Remembers its verdicts on classes, which can be patched between two conversions."""

    def __init__(self) -> None:
        self._verdict: Callable[..., Choice] = functools.cache(self._judge)

    @staticmethod
    def _judge(kind: type[nn.Module], adapters: tuple[type[Adapter], ...]) -> Choice:
        try:
            for adapter in adapters:
                if runs_known_code(kind, adapter):
                    return Choice(joined(kind, adapter))
            if adapters[0]._upstream.released_in == "torch":
                return Choice(None, "it is a subclass of torch's, or patched")
            mark = fingerprint(kind)
        except Unreadable as error:
            return Choice(None, str(error))
        return Choice(
            None, f"its code is edited, or of a version that tsfast does not know ({mark})"
        )

    def choose(self, module: nn.Module, inside: bool) -> Choice:
        """`inside` says that one of the modules that hold this one has an adapter."""
        kind = type(module)
        if isinstance(module, (Adapter, *OWN_LAYERS)):
            return Choice(kind)
        original = next((known for known in torch_nn.TWINS if isinstance(module, known)), None)
        named = [a for base in kind.__mro__ for a in _by_name().get(base.__name__, ())]
        adapters = [a for a in named if (inside or not a._upstream.inner) and _has_parts(module, a)]
        if original is None and not adapters:
            return Choice(None)
        if "forward" in vars(module):
            return Choice(None, "its forward is patched")
        return _twin(module, original) if original else self._verdict(kind, tuple(adapters))


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("tsfast.")


def plan(model: nn.Module) -> dict[str, Choice]:
    """For each named module, holders before their parts."""
    modules, chooser = dict(model.named_modules()), Chooser()
    choices = {"": chooser.choose(model, inside=False)}
    inside = {"": False}
    for name, module in list(modules.items())[1:]:
        holder = name.rpartition(".")[0]
        held_by = choices[holder].kind
        inside[name] = inside[holder] or held_by is not None
        # Our own layers and models fuse their dropouts, for which those must stay torch's.
        fused = type(module) is nn.Dropout and _is_ours(held_by or type(modules[holder]))
        choices[name] = Choice(None) if fused else chooser.choose(module, inside[name])
    return choices

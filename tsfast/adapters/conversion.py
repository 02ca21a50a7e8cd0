"""Swapping the layers of an existing model."""

import warnings
from typing import TypeVar

import torch
from torch import nn

from ..nn import MultiheadAttention, TransformerEncoderLayer
from ..nn.biases import LearnedBiases
from ..ops import checks
from ..reference.biases import Enhance, check_bias_options, check_dense_fits
from . import hugging_face, registry, saving
from .base import Adapter
from .roles import Role, role_of

M = TypeVar("M", bound=nn.Module)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        holder = next((name for name in ("model", "models") if hasattr(model, name)), None)
        advice = {"model": "; pass its .model", "models": "; pass each of its .models", None: ""}
        raise ValueError(
            f"model must be a torch.nn.Module; got {type(model).__name__}{advice[holder]}"
        )


def attention_role(modules: dict[str, nn.Module], path: str, kind: type) -> Role:
    takes_tokens = issubclass(kind, MultiheadAttention | hugging_face.PatchAttention)
    return role_of(modules, path, projected=not takes_tokens)


def _warn(message: str) -> None:
    warnings.warn(f"tsfast.convert {message}; see tsfast.conversion_report", stacklevel=4)


def _warn_of_the_rest(model: nn.Module, choices: dict[str, registry.Choice]) -> None:
    kinds = {name: type(module).__name__ for name, module in model.named_modules()}
    left = {
        f"{kinds[name]}, since {choice.reason}" for name, choice in choices.items() if choice.reason
    }
    remarks = [f"left {remark}" for remark in sorted(left)]
    if not any(choice.kind for choice in choices.values()):
        remarks.insert(0, f"found no layer to swap in {type(model).__name__}")
    if remarks:
        _warn("; it ".join(remarks))


def _self_attentions(modules: dict[str, nn.Module], kinds: dict[str, type]) -> list[str]:
    attentions = {name: kind for name, kind in kinds.items() if issubclass(kind, LearnedBiases)}
    roles = {name: attention_role(modules, name, kind) for name, kind in attentions.items()}
    if unknown := [name for name, role in roles.items() if role == "unknown"]:
        _warn(
            f"cannot see how {', '.join(unknown)} is called, and gives it biases as self-attention"
        )
    chosen = [name for name, role in roles.items() if role != "cross"]
    if not chosen:
        _warn("found no self-attention that can take a bias or a window")
    return chosen


def upgrade(
    modules: dict[str, nn.Module],
    name: str,
    max_distance: int | None,
    enhance: Enhance,
    window: int | None,
) -> None:
    """Gives one swapped attention its options."""
    module = modules[name]
    assert isinstance(module, LearnedBiases)
    module.path = name or None
    if isinstance(module, MultiheadAttention):
        module.upgrade(max_distance, enhance, window)
        return
    # An inner attention has no weights and does not know its heads; its holder does.
    nearest = [module, modules[name.rpartition(".")[0]], modules[""]]
    counts = (getattr(each, own, None) for each in nearest[:2] for own in ("num_heads", "n_heads"))
    heads = next((count for count in counts if count), 1)
    like = next((weight for each in nearest for weight in each.parameters()), torch.empty(0))
    module.set_window(window)
    module.add_biases(heads, max_distance, enhance, like)


def convert(
    model: M, max_distance: int | None = None, enhance: Enhance = None, window: int | None = None
) -> M:
    """Puts a model's layers on kernels, in place, and returns it.

    It knows torch.nn, Time-Series-Library and its copies, NeuralForecast, the time-series models
    of transformers, and Chronos. Modules keep their identity, and so their parameters, hooks,
    device and mode. `conversion_report` shows what was swapped or left, and why.

    `max_distance`, `enhance` and `window` apply to each self-attention, as for
    `tsfast.nn.MultiheadAttention`. Biases are new parameters: create the optimiser afterwards.
    """
    check_model(model)
    check_bias_options(max_distance, enhance)
    if window is not None:
        checks.check_int("window", window, 0)
    modules, choices = dict(model.named_modules()), registry.plan(model)
    kinds = {name: choice.kind for name, choice in choices.items() if choice.kind}
    _warn_of_the_rest(model, choices)
    has_options = (max_distance, enhance, window) != (None, None, None)
    upgraded = _self_attentions(modules, kinds) if has_options and kinds else []
    if isinstance(enhance, int):
        check_dense_fits(enhance, len(upgraded), next(model.parameters(), torch.empty(0)).device)

    for name, kind in kinds.items():
        module = modules[name]
        if type(module) is not kind:
            module.__class__ = kind
            if isinstance(module, Adapter):
                module._prepare()
    for name in upgraded:
        upgrade(modules, name, max_distance, enhance, window)
    finish_upgrade(model)
    return model


def finish_upgrade(model: nn.Module) -> None:
    """Keeps other code from dropping the biases and windows that a model now has."""
    if not any(isinstance(each, LearnedBiases) and each.biases() for each in model.modules()):
        return
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            # Only our own layer can take nested tensors through the biases.
            module.use_nested_tensor &= isinstance(module.layers[0], TransformerEncoderLayer)
    saving.mark(model)

"""Swapping the layers of an existing model."""

import copy
import warnings
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import nn

from ..ops import use_backend
from ..reference.biases import Enhance, check_bias_options, check_dense_fits
from .attention import FullAttention, MultiheadAttention
from .biases import LearnedBiases
from .transformer import TransformerEncoderLayer

M = TypeVar("M", bound=nn.Module)

# torch's and Time-Series-Library's decoders: distances between two sequences mean nothing.
_CROSS_ATTENTION = {"multihead_attn", "cross_attention"}


def _acts_as_full_attention(module: nn.Module) -> bool:
    """That class is copied from project to project and often edited, so its name is not enough."""
    settings = ("mask_flag", "scale", "output_attention", "dropout")
    if type(module).__name__ != "FullAttention" or module.state_dict():
        return False
    if (
        not all(hasattr(module, name) for name in settings)
        or type(module.dropout) is not nn.Dropout
    ):
        return False
    theirs, ours = copy.deepcopy(module).eval(), copy.deepcopy(module).eval()
    ours.__class__ = FullAttention
    q, k, v, tau = torch.randn(4, 2, 5, 3, 4, generator=torch.Generator(), device="cpu")
    mask = SimpleNamespace(mask=torch.eye(5, dtype=torch.bool, device="cpu").expand(2, 1, 5, 5))
    try:
        with use_backend("reference"):
            for args in ((None,), (mask, tau[:, :1, 0, 0], tau[:, :, 0, 0])):
                torch.testing.assert_close(ours(q, k, v, *args), theirs(q, k, v, *args))
    except (AssertionError, TypeError, RuntimeError, ValueError):
        return False
    return True


def _replacement(module: Any) -> type | None:
    """Subclasses are left alone, since their `forward` may differ; their parts are not."""
    kind = type(module)
    if kind is nn.MultiheadAttention:
        MultiheadAttention.check_supported(module)
        return MultiheadAttention
    if kind is nn.TransformerEncoderLayer:
        attention = type(module.self_attn)
        return (
            TransformerEncoderLayer
            if attention in (nn.MultiheadAttention, MultiheadAttention)
            else None
        )
    if kind.__module__.startswith("transformers.models.patchtst."):
        from .patchtst import REPLACEMENTS

        return REPLACEMENTS.get(kind)
    if isinstance(module, LearnedBiases):
        return kind if kind.__module__.startswith(__package__) else None
    return FullAttention if _acts_as_full_attention(module) else None


def convert(model: M, max_distance: int | None = None, enhance: Enhance = None) -> M:
    """Puts a model's layers on kernels, in place, and returns it.

    It swaps `nn.MultiheadAttention`, `nn.TransformerEncoderLayer`, Time-Series-Library's
    `FullAttention`, and the patching, masking and attention of Hugging Face's PatchTST. Modules
    keep their identity, and so their parameters, hooks, device and mode.

    `max_distance` and `enhance` add learned biases to each self-attention, as for
    `tsfast.nn.MultiheadAttention`. They are new parameters: create the optimiser afterwards.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    check_bias_options(max_distance, enhance)
    modules: dict[str, Any] = dict(model.named_modules())
    swaps = {name: kind for name, module in modules.items() if (kind := _replacement(module))}
    if not swaps:
        warnings.warn(
            f"tsfast.convert found no layer to swap in {type(model).__name__}", stacklevel=2
        )
        return model
    weight = next(model.parameters(), torch.empty(0))
    if isinstance(enhance, int):
        check_dense_fits(
            enhance, sum(issubclass(kind, LearnedBiases) for kind in swaps.values()), weight.device
        )
    for name, kind in swaps.items():
        module = modules[name]
        module.__class__ = kind
        if not isinstance(module, LearnedBiases) or _CROSS_ATTENTION & set(name.split(".")):
            continue
        if isinstance(module, MultiheadAttention):
            module.upgrade(max_distance, enhance)
        else:
            owner = modules[name.rpartition(".")[0]] if kind is FullAttention else module
            heads = getattr(owner, "n_heads", getattr(owner, "num_heads", 1))
            module.add_biases(heads, max_distance, enhance, next(owner.parameters(), weight))
    for module in modules.values():
        if isinstance(module, nn.TransformerEncoder) and (max_distance is not None or enhance):
            # Only our own layer can take nested tensors through the biases.
            module.use_nested_tensor &= isinstance(module.layers[0], TransformerEncoderLayer)
    return model

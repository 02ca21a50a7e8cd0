"""Calls of each op and steps of each model, beside what a PyTorch user would write instead."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import models, nn, ops, reference
from ..nn.graphs import Replayed
from ..reference.transformer import EncoderLayer, plain_attention
from . import parity
from .parity import Function, Inputs


@dataclasses.dataclass
class Case:
    inputs: Inputs
    ours: Function
    reference: Function
    peers: dict[str, Function]  # they compute the same
    yardsticks: dict[str, Function] = dataclasses.field(default_factory=dict)  # they do less
    # Peers that do the same job in another form, and any further tensors that get gradients.
    unchecked: dict[str, Function] = dataclasses.field(default_factory=dict)
    others: list[Tensor] = dataclasses.field(default_factory=list)

    def deviations(self) -> list[parity.Deviation]:
        return parity.deviations(self.ours, self.reference, self.inputs)

    def detached(self) -> Inputs:
        return {name: x.detach() if isinstance(x, Tensor) else x for name, x in self.inputs.items()}

    def call(self, function: Function, backward: bool = True) -> Callable[[], object]:
        """One forward pass, or one forward and backward, ready to be timed."""
        if not backward:
            return functools.partial(function, **self.detached())
        given = (*self.inputs.values(), *self.others)
        leaves = [x for x in given if isinstance(x, Tensor) and x.requires_grad]
        grads = [torch.randn_like(out) for out in parity.as_tuple(function(**self.inputs))]
        return lambda: torch.autograd.grad(
            function(**self.inputs), leaves, grads, allow_unused=True
        )


@dataclasses.dataclass(frozen=True)
class Where:
    device: str = "cpu"
    dtype: torch.dtype = torch.float32

    def randn(self, *shape: int, grad: bool = True) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype, requires_grad=grad)

    def parameter(self, *shape: int) -> Tensor:
        return Where(self.device).randn(*shape)


def ema_loop(x: Tensor, alpha: Any, dim: int) -> Tensor:
    steps = x.unbind(dim)
    ys = [steps[0] + 0 * alpha]
    for step in steps[1:]:
        ys.append(torch.lerp(ys[-1], step.to(ys[-1].dtype), alpha))
    return torch.stack(ys, dim).to(x.dtype)


def ema_case(on: Where, shape: tuple[int, ...], rate: str = "fixed") -> Case:
    """Over dimension 1. `rate` is "fixed", "learned" or "scales"."""
    alpha: Any = 0.3
    if rate == "learned":
        alpha = torch.full(shape[2:] or (1,), 0.3, device=on.device, requires_grad=True)
    elif rate == "scales":
        shape, alpha = (*shape, 1), torch.tensor([0.2, 0.5, 0.8], device=on.device)
    inputs = {"x": on.randn(*shape), "alpha": alpha, "dim": 1}
    return Case(inputs, ops.ema, reference.ema, {"doubling in torch": reference.ema})


def attention_case(
    on: Where, shape: tuple[int, int, int, int], bias: str, dropout_p: float = 0.0
) -> Case:
    """`bias` is "relative", "enhanced", "both", or "tables" for both in relative form."""
    _, heads, tokens, _ = shape
    width = 2 * min(tokens - 1, 512) + 1
    inputs: Inputs = {name: on.randn(*shape) for name in "qkv"} | {"dropout_p": dropout_p}
    if bias != "enhanced":
        inputs["rel_bias"] = on.parameter(heads, width)
    if bias == "tables":
        inputs["enhance_rel_bias"] = on.parameter(heads, width)
    elif bias != "relative":
        inputs["enhance_bias"] = on.parameter(tokens, tokens)
    peers: dict[str, Function] = {"eager formula": functools.partial(plain_attention, sdpa=False)}
    if bias == "relative" or not dropout_p:  # else SDPA cannot drop from the sum of both terms
        peers["split SDPA"] = plain_attention
    no_bias = {"SDPA with no bias": lambda q, k, v, **_: F.scaled_dot_product_attention(q, k, v)}
    return Case(inputs, ops.attention, reference.attention, peers, no_bias)


def unfold_case(on: Where, rows: int, steps: int, length: int) -> Case:
    """Patches of a variables-last series, three quarters of them zeroed."""
    hide = ops.sample_mask(rows, steps // length, device=on.device)[1]
    inputs = {
        "x": on.randn(steps, rows).detach().T.requires_grad_(),
        "patch_len": length,
        "hide": hide,
    }
    return Case(inputs, ops.patchify, reference.patchify, {"unfold and fill": reference.patchify})


def patch_case(on: Where, rows: int, steps: int, length: int, stride: int, size: int) -> Case:
    """Embedding the kept quarter of the patches, and scoring a prediction of the others."""
    total = (steps - length) // stride + 1
    keep, hide = ops.sample_mask(rows, total, device=on.device)
    inputs = {
        "x": on.randn(rows, steps, grad=False),
        "weight": on.randn(size, length),
        "bias": on.randn(size),
        "pos": on.randn(total, size),
        "pred": on.randn(*hide.shape, length),
    }

    def fused(library: Any, x: Tensor, pred: Tensor, **layer: Tensor) -> tuple[Tensor, Tensor]:
        tokens = library.patch_embed(x, **layer, stride=stride, keep=keep.to(x.device))
        return tokens, library.patch_loss(pred, x, hide.to(x.device), stride=stride)

    def pick(patches: Tensor, index: Tensor) -> Tensor:
        return patches.gather(1, index[..., None].expand(-1, -1, patches.shape[2]))

    def embed_first(x: Tensor, weight: Tensor, bias: Tensor, pos: Tensor, pred: Tensor) -> Any:
        patches = x.unfold(1, length, stride)
        return pick(F.linear(patches, weight, bias) + pos, keep), F.l1_loss(
            pred, pick(patches, hide)
        ).float()

    def gather_first(x: Tensor, weight: Tensor, bias: Tensor, pos: Tensor, pred: Tensor) -> Any:
        patches = x.unfold(1, length, stride)
        tokens = F.linear(pick(patches, keep), weight, bias) + F.embedding(keep, pos)
        return tokens, F.l1_loss(pred, pick(patches, hide)).float()

    peers: dict[str, Function] = {
        "embed, then gather": embed_first,
        "gather, then embed": gather_first,
    }
    return Case(inputs, functools.partial(fused, ops), functools.partial(fused, reference), peers)


def _with_state(module: torch.nn.Module) -> Function:
    def run(x: Tensor, **state: Tensor) -> Tensor:
        return torch.func.functional_call(module, state, (x,))

    return run


def _layer_case(on: Where, x: Tensor, ours: torch.nn.Module, plain: torch.nn.Module) -> Case:
    state = {
        name: value.detach().to(on.device, on.dtype).requires_grad_(value.requires_grad)
        for name, value in plain.state_dict(keep_vars=True).items()
    }
    formula = _with_state(plain)
    return Case({"x": x, **state}, _with_state(ours), formula, {"plain layer": formula})


def gated_case(on: Where, rows: int, steps: int, size: int, **options: Any) -> Case:
    ours, plain = (library.GatedEMAEmbedding(size, **options) for library in (nn, reference))
    return _layer_case(on, on.randn(rows, steps, grad=False), ours, plain)


def encoder_case(on: Where, shape: tuple[int, int, int], heads: int, hidden: int) -> Case:
    """Without dropout, since torch draws other masks."""
    sizes: Any = {
        "dim_feedforward": hidden,
        "dropout": 0.0,
        "activation": "gelu",
        "batch_first": True,
    }
    ours, plain = (
        kind(shape[2], heads, **sizes, max_distance=8)
        for kind in (nn.TransformerEncoderLayer, EncoderLayer)
    )
    return _layer_case(on, on.randn(*shape), ours, plain)


def model_pair(name: str, shape: tuple[int, int, int], **options: Any) -> tuple[Any, Any]:
    """A model for inputs of that shape, and its twin with the same weights."""
    sizes = shape[1:2] if name == "TSFormer" else (shape[1], min(shape[1], 96), shape[2])
    ours, twin = (getattr(library, name)(*sizes, **options) for library in (models, reference))
    twin.load_state_dict(ours.state_dict())
    return ours, twin


def loss_of(model: Any, x: Tensor, forward: Any = None) -> Tensor:
    """A training loss. `forward` may be a compiled form of the model."""
    out = (model if forward is None else forward)(x)
    return (
        out.loss
        if isinstance(out, models.Reconstruction)
        else model.loss(out.float(), x[:, : model.horizon])
    )


def training_step(
    model: Any,
    x: Tensor,
    dtype: torch.dtype = torch.float32,
    forward: Any = None,
    graph: bool = False,
) -> Callable[[], object]:
    """Half types mean autocast. Both sides of a comparison get torch's fused optimiser."""
    optimizer = torch.optim.AdamW(model.to(x.device).parameters(), 1e-4, fused=True)

    def differentiate(x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, dtype, dtype != torch.float32):
            loss = loss_of(model, x, forward)
        loss.backward()
        return loss.detach()

    passes = Replayed(differentiate, list(model.parameters())) if graph else differentiate

    def step() -> None:
        passes(x)
        optimizer.step()
        optimizer.zero_grad()

    return step

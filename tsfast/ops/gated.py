"""Gate, blend and position embedding in one kernel. It serves `nn.GatedEMAEmbedding`."""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from ..reference import encoder as reference
from .bridge import KernelOp, Tensors, narrow
from .routing import backend_for


class _Args(NamedTuple):
    sources: Tensor
    gate: Tensor
    weight: Tensor
    pos: Tensor

    def dense(self) -> list[Tensor]:
        """The small arguments. None of them grows with both the tokens and their size."""
        return [x.contiguous() for x in self[:3]]


class _Gated(KernelOp[_Args]):
    family = "gated"
    results = 2

    def allocate(self, args: _Args, backend: str) -> Tensors:
        tokens = args.sources.shape[:2]
        return args.sources.new_empty(*tokens, args.weight.shape[0]), args.sources.new_empty(tokens)

    def forward(self, kernels: ModuleType, args: _Args, outputs: Tensors) -> None:
        pos = args.pos.contiguous().expand(-1, args.sources.shape[1], -1)
        kernels.forward(*args.dense(), pos, *outputs)

    def formula(self, args: _Args) -> Tensors:
        return reference.gated_embedding(*args)

    def unread(self, args: _Args, backend: str, wanted: list[str]) -> tuple[str, ...]:
        return ("out", "pos")

    def backward(
        self, kernels: ModuleType, args: _Args, outputs: Tensors, grads: Tensors, wanted: list[str]
    ) -> dict[str, Tensor]:
        grad, share_grad = grads
        found = {"sources": grad.new_empty(args.sources.shape)} if "sources" in wanted else {}
        if wanted != ["pos"]:
            rows = grad.flatten(0, 1)
            sums = kernels.backward(
                *args.dense(), rows, share_grad.contiguous(), found.get("sources")
            )
            found |= {"gate": sums[:-1].view(args.gate.shape), "weight": sums[-1].clone()}
        if "pos" in wanted:
            found["pos"] = (
                grad.unflatten(0, (args.pos.shape[0], -1)).sum(1).sum_to_size(args.pos.shape)
            )
        return found


_gated = _Gated("gated_embedding", _Args)


def gated_embedding(
    sources: Tensor, gate: Tensor, weight: Tensor, pos: Tensor
) -> tuple[Tensor, Tensor]:
    """See `tsfast.reference.encoder.gated_embedding`. The kernels work in fp32."""
    backend = backend_for(weight, sources, gate, pos)
    if backend == "reference":
        return reference.gated_embedding(sources, gate, weight, pos)
    args = _Args(*[narrow(x, torch.float32) for x in (sources, gate, weight, pos)])
    tokens, raw_share = _gated(backend, args)
    return narrow(tokens, weight.dtype), narrow(raw_share, weight.dtype)

"""A forward and backward pass as a CUDA graph, which launches all of its kernels in one call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Inputs = Sequence[Tensor | None]


class _Recording(NamedTuple):
    graph: Any
    inputs: Inputs  # every replay reads these tensors, and writes the next two
    loss: Tensor
    grads: list[Tensor | None]


class Replayed:
    """Stands in for `function`, which calls `backward()` and returns the loss, detached.

    It is recorded once for each set of input shapes, with all of its Python values fixed.
    Gradients are overwritten, not added to.
    """

    def __init__(self, function: Callable[..., Tensor], parameters: Sequence[Tensor]) -> None:
        self._function, self._parameters = function, parameters
        self._recordings: dict[object, _Recording] = {}

    def _record(self, given: Inputs) -> _Recording:
        inputs = [None if x is None else x.clone() for x in given]
        # Kernels compile, and libraries take their workspaces, in a call that is not recorded.
        torch.cuda.synchronize()
        with torch.random.fork_rng(_gpus(inputs)), torch.cuda.stream(torch.cuda.Stream()):
            self._function(*inputs)
            torch.cuda.synchronize()
        for parameter in self._parameters:
            parameter.grad = None
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            loss = self._function(*inputs)
        return _Recording(graph, inputs, loss, [p.grad for p in self._parameters])

    def __call__(self, *given: Tensor | None) -> Tensor:
        shapes = tuple(None if x is None else x.shape for x in given)
        if shapes not in self._recordings:
            self._recordings[shapes] = self._record(given)
        recording = self._recordings[shapes]
        for kept, x in zip(recording.inputs, given, strict=True):
            if kept is not None and x is not None:
                kept.copy_(x)
        recording.graph.replay()
        for parameter, grad in zip(self._parameters, recording.grads, strict=True):
            parameter.grad = grad
        return recording.loss.clone()


def _gpus(inputs: Inputs) -> set[torch.device]:
    return {x.device for x in inputs if x is not None and x.is_cuda}


def check_recordable(device: torch.device) -> None:
    if device.type != "cuda":
        raise ValueError(f"cuda_graph needs a GPU; this run is on {device}")

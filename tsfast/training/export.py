"""Models as ONNX files with a dynamic batch."""

import copy
import importlib.util
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..ops import use_backend
from .runs import Run
from .storage import write_atomically


def export_model(
    model: nn.Module, inputs: dict[str, Tensor], path: Path, output: str = "forecast"
) -> None:
    """`inputs` are examples of at least two samples, named as the model's `forward` names them."""
    if importlib.util.find_spec("onnxscript") is None:
        raise ValueError('export needs the onnx extra: in the clone, run pip install ".[onnx]"')
    from onnxscript import optimizer

    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    shapes = {name: {0: "batch"} for name in inputs}
    with use_backend("reference"), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            copy.deepcopy(model).cpu().eval(),
            kwargs=inputs,
            dynamic_shapes=shapes,
            output_names=[output],
            dynamo=True,
            verbose=False,
            optimize=False,
        )
    # The full optimiser's search for patterns takes a minute on a blend, and runtimes repeat it.
    optimizer.fold_constants(program.model)
    optimizer.remove_unused_nodes(program.model)
    write_atomically(
        path, lambda partial: partial.write_bytes(program.model_proto.SerializeToString())
    )


class InDataUnits(nn.Module):
    """Gives `call` a run's model and a window, which it scales in fp64 as training does."""

    def __init__(self, run: Run, call: Callable[[Any, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self._call = run.model, call
        scaler = next(iter(run.scalers.values()))
        self.mean = nn.Buffer(torch.from_numpy(scaler.mean))
        self.scale = nn.Buffer(torch.from_numpy(scaler.scale))
        # An example. With many series, each window brings its own scaler.
        self.inputs = {"x": torch.zeros(2, run.model.lookback, len(scaler.mean))}
        if run.schema.id:
            self.inputs |= {name: torch.ones(2, len(scaler.mean)) for name in ("mean", "scale")}

    def forward(self, x: Tensor, mean: Tensor | None = None, scale: Tensor | None = None) -> Tensor:
        mean = self.mean if mean is None else mean[:, None]
        scale = self.scale if scale is None else scale[:, None]
        return self._call(self.model, ((x.double() - mean) / scale).float())


def export_run(run: Run, path: Path) -> list[str]:
    """Returns the names of the inputs."""
    module, inputs, output = run.exported()
    export_model(module, inputs, path, output)
    return list(inputs)

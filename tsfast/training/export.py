"""Models as ONNX files with a dynamic batch."""

import copy
import importlib.util
import logging
import warnings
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
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    shapes = {name: {0: "batch"} for name in inputs}
    with use_backend("reference"), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            copy.deepcopy(model).cpu().eval(),
            kwargs=inputs,
            dynamic_shapes=shapes,
            output_names=[output],
            dynamo=True,
            verbose=False,
        )
    write_atomically(
        path, lambda partial: partial.write_bytes(program.model_proto.SerializeToString())
    )


class _InDataUnits(nn.Module):
    """A run's model inside its scaler, which works in fp64 as it does in training."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.model, self.task = run.model, run.task
        scaler = next(iter(run.scalers.values()))
        self.mean, self.scale = (nn.Buffer(torch.from_numpy(part)) for part in scaler)

    def forward(
        self,
        x: Tensor,
        calendar: Tensor | None = None,
        mean: Tensor | None = None,
        scale: Tensor | None = None,
    ) -> Tensor:
        mean, scale = (
            (self.mean, self.scale)
            if mean is None or scale is None
            else (mean[:, None], scale[:, None])
        )
        scaled = ((x.double() - mean) / scale).float()
        if self.task == "pretrain":
            return self.model.embed(scaled)
        out = self.model(scaled) if calendar is None else self.model(scaled, calendar)
        return out.softmax(1) if self.task == "classify" else (out.double() * scale + mean).float()


def export_run(run: Run, path: Path) -> list[str]:
    """Returns the names of the inputs."""
    channels, options = len(next(iter(run.scalers.values())).mean), run.arguments
    inputs = {"x": torch.zeros(2, options["lookback"], channels)}
    if options.get("calendar"):
        inputs["calendar"] = torch.zeros(
            2, options["lookback"], 4 + options["holiday"], dtype=torch.int64
        )
    if run.schema.id is not None:
        inputs |= {"mean": torch.zeros(2, channels), "scale": torch.ones(2, channels)}
    output = {"forecast": "forecast", "classify": "probabilities", "pretrain": "tokens"}[run.task]
    export_model(_InDataUnits(run), inputs, path, output)
    return list(inputs)

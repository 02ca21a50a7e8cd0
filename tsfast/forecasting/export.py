"""A forecaster as one function of windows in the data's units, for ONNX."""

import torch
from torch import Tensor, nn

from .known import features
from .run import ForecastRun


class Exported(nn.Module):
    """The scaling works in fp64, as it does in training. docs/runs.md describes the inputs."""

    def __init__(self, run: ForecastRun) -> None:
        super().__init__()
        self.model, self._blended = run.model, run.blended
        scaler, effects = next(iter(run.scalers.values())), run.facts.effects
        self.mean = nn.Buffer(torch.from_numpy(scaler.mean)[None])
        self.scale = nn.Buffer(torch.from_numpy(scaler.scale)[None])
        signed = {column for columns in run.facts.signed.values() for column in columns}
        self.signed = nn.Buffer(torch.tensor([n in signed for n in range(len(scaler.mean))]))

        lookback, channels = run.model.lookback, len(scaler.mean)
        self.inputs = {"x": torch.zeros(2, lookback, channels)}  # an example
        if run.arguments.get("calendar"):
            shape = 2, lookback, 4 + run.arguments["holiday"]
            self.inputs["calendar"] = torch.zeros(shape, dtype=torch.int64)
        if run.schema.id:
            self.inputs |= {name: torch.ones(2, channels) for name in ("mean", "scale")}
        if effects is not None:
            self.marks, self.slopes = (
                nn.Buffer(torch.tensor([part[key] for key in run.scalers], dtype=torch.float64))
                for part in (effects.marks, effects.slopes)
            )
            self.inputs["known"] = torch.zeros(2, lookback + run.model.horizon, self.marks.shape[2])
            if run.schema.id:
                self.inputs["series"] = torch.zeros(2, dtype=torch.int64)

    def forward(
        self,
        x: Tensor,
        calendar: Tensor | None = None,
        mean: Tensor | None = None,
        scale: Tensor | None = None,
        known: Tensor | None = None,
        series: Tensor | None = None,
    ) -> Tensor:
        mean = (self.mean if mean is None else mean)[:, None].double()
        scale = (self.scale if scale is None else scale)[:, None].double()
        scaled, ahead = (x.double() - mean) / scale, torch.zeros_like(mean)
        if known is not None:
            own = 0 if series is None else series
            effect = features(known.double(), self.marks[own]) @ self.slopes[own]
            scaled, ahead = scaled - effect[:, : x.shape[1]], effect[:, x.shape[1] :]
        if not self._blended:
            forecast = self.model(scaled.float(), *([] if calendar is None else [calendar]))
            return ((forecast.double() + ahead) * scale + mean).float()
        signed = self.signed | (x < 0).any(1)
        floor = torch.where(signed, -torch.inf, (-mean / scale)[:, 0].float())
        forecast = (self.model(scaled.float(), floor).double() + ahead) * scale + mean
        return torch.where(signed[:, None], forecast, forecast.clamp(min=0)).float()

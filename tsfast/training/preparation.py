"""From a table to the windows of its splits, and from a pretrained run to a new model."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from ..data.series import Series, Table
from ..data.splits import Scaler, Split, TooShortError, split_rows
from ..data.windows import Store, Windows
from .runs import Run
from .settings import Settings
from .team import Team


class Parts(NamedTuple):
    train: Windows
    validation: Windows
    test: Windows


def split_series(
    table: Table, settings: Settings, lookback: int, horizon: int, team: Team
) -> list[tuple[Series, Split]]:
    """Series that are too short are left out, with a note; all of them, with an error."""
    found, errors = [], []
    for series in sorted(table.series, key=len, reverse=True):
        try:
            found.append((series, split_rows(len(series), settings.split, lookback, horizon)))
        except TooShortError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    if errors:
        team.console.print(f"note: {len(errors)} series are too short and were left out")
    return found


def fit_scalers(table: Table, splits: list[tuple[Series, Split]]) -> dict[str, Scaler]:
    return {series.key: Scaler.of(series[: split.train], table.columns) for series, split in splits}


def windows_of(run: Run, splits: list[tuple[Series, Split]], horizon: int, team: Team) -> Parts:
    series = [one[: split.test] for one, split in splits]
    store = Store(series, list(map(run.scaler_for, series)), team.device)
    ranges = (
        [(n, *(0, *split)[part : part + 2]) for n, (_, split) in enumerate(splits)]
        for part in range(3)
    )
    return Parts(*(Windows(store, own, run.arguments["lookback"], horizon) for own in ranges))  # type: ignore[arg-type]


def report_notes(table: Table, team: Team) -> None:
    for note in table.notes:
        team.console.print(f"note: {note}")


def encoder_options(pretrained: Run) -> dict[str, Any]:
    pretrained.require("pretrain", to="finetune")
    return {name: value for name, value in pretrained.arguments.items() if name != "lookback"}


def adopt_encoder(run: Run, pretrained: Run, unfreeze: bool) -> list[torch.Tensor]:
    """Copies the embedding and encoder into the run's model, and returns their parameters."""
    model, source = run.model, pretrained.model.state_dict()
    weights = {
        name: x.cpu() for name, x in source.items() if name.startswith(("embedding.", "encoder."))
    }
    pos = weights["embedding.pos"]
    # Windows are aligned at their newest step; a longer one stretches the positions.
    stretched = F.interpolate(
        pos.T[None], max(model.patches, len(pos)), mode="linear", align_corners=True
    )
    weights["embedding.pos"] = stretched[0].T[-model.patches :]
    own = model.state_dict()
    if any(name not in own or own[name].shape != x.shape for name, x in weights.items()) or len(
        weights
    ) != sum(name.startswith(("embedding.", "encoder.")) for name in own):
        raise ValueError("the encoder's sizes come from the pretrained run and cannot be changed")
    model.load_state_dict(weights, strict=False)
    digest = hashlib.sha256(b"".join(x.contiguous().numpy().tobytes() for x in weights.values()))
    run.facts["pretrained"] = f"{digest.hexdigest()[:16]}, {'unfrozen' if unfreeze else 'frozen'}"
    return [
        p.requires_grad_(unfreeze)
        for part in (model.embedding, model.encoder)
        for p in part.parameters()
    ]


def resolve_patch_len(
    options: dict[str, Any], splits: list[tuple[Series, Split]], lookback: int
) -> dict[str, Any]:
    """A `patch_len` of "auto" becomes the training rows' dominant period that leaves 4 patches."""
    if options.get("patch_len") != "auto":
        return options
    series, split = splits[0]
    values = pd.DataFrame(series.values[: min(split.train, 2**18)]).ffill().bfill().to_numpy(float)
    values = (values - values.mean(0)) / np.maximum(values.std(0), 1e-300)
    power = (np.abs(np.fft.rfft(values, axis=0)) ** 2).sum(1)[1:]
    periods = len(values) / np.arange(1, len(power) + 1)  # a peak at index k is a period of T / k
    if not (fits := periods < lookback / 4 + 0.5).any():
        raise ValueError(f'a patch_len of "auto" needs a lookback of at least 8; got {lookback}')
    # Power per octave, or a drifting series would always peak at the longest period.
    return options | {"patch_len": round(periods[fits][(power / periods)[fits].argmax()])}


def index_of(table: Table, axes: list[pd.Index]) -> pd.Index:
    """One time axis for each series, as the index of a result."""
    name = table.schema.time or "step"
    while name in table.columns:
        name += "_"
    times = axes[0].append(axes[1:]).rename(name)
    if table.schema.id is None:
        return times
    ids = pd.Index([one.id for one in table.series]).repeat(list(map(len, axes)))
    return pd.MultiIndex.from_arrays([ids, times], names=[table.schema.id, name])

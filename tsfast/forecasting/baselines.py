"""The linear baseline of a Transformer alone: it reads the same windows, as they are."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..data.windows import Batch, Windows

MAX_RIDGE_STEPS = 2048  # of the lookback and of the horizon
_RIDGE_NUMBERS = 2**24  # in the windows that it is fitted to
_PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)  # per window


def _centred(windows: Windows) -> tuple[Tensor, Tensor]:
    length = windows.lookback + windows.horizon
    batch = windows[
        windows.spread(max(1, _RIDGE_NUMBERS // (length * len(windows.store.scalers[0].mean))))
    ]
    x, y = (part.cpu().double().mT.flatten(0, 1) for part in (batch.x, batch.y))
    mean = x.mean(1, keepdim=True)
    return x - mean, y - mean


def ridge(train: Windows, validation: Windows) -> Callable[[Batch], Tensor]:
    """One linear map for all columns, on mean-removed windows; validation picks the penalty."""
    (x, y), (held_x, held_y) = _centred(train), _centred(validation)
    values, vectors = torch.linalg.eigh(x.T @ x / len(x))
    projected = vectors.T @ (x.T @ y / len(x))
    candidates = [vectors @ (projected / (values[:, None] + penalty)) for penalty in _PENALTIES]
    weight = min(candidates, key=lambda w: (held_x @ w - held_y).square().mean().item())
    weight = weight.T.float().to(train.store.device)

    def predict(batch: Batch) -> Tensor:
        mean = batch.x.mean(1, keepdim=True)
        return weight @ (batch.x - mean) + mean

    return predict

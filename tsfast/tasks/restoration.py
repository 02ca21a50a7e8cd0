"""How well a pretrained TSFormer restores each step from both sides of it."""

import numpy as np
import torch
from torch import Tensor

from tsfast_kernels.integers import ceil_div

from ..data.series import Series
from ..data.windows import Store
from ..training.runs import Run
from ..training.team import Team

_SIGMAS = 3
_BATCH_NUMBERS = 2**17


def _masks(run: Run, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """Masks like those of training, which between them hide every step."""
    config, numbers = run.model.config, torch.arange(run.model.patches, device=device)
    block = max(config.mask_block, ceil_div(config.patch_len, config.step))
    block = min(block, len(numbers) // 2)
    turns = min(
        max(2, round(1 / min(config.mask_ratio, 1 - config.mask_ratio))), len(numbers) // block
    )
    picked = [numbers // block % turns == turn for turn in range(turns)]
    shown = picked if config.mask_ratio >= 0.5 else [~own for own in picked]
    return [(numbers[own], numbers[~own]) for own in shown]


@torch.no_grad()
def step_errors(run: Run, series: Series, device: torch.device) -> np.ndarray:
    """Each step's absolute error when hidden: the mean over windows, masks and columns."""
    model, lookback = run.model, run.model.lookback
    store = Store([series], [run.scaler_for(series)], device)
    patch_steps = model.patch_steps(device)
    # Patches are aligned at a window's end, so the first window is moved to cover the first step.
    unused = int(patch_steps[0, 0])
    hop = max(1, (lookback - unused) // 4 - 1)
    starts = torch.tensor([*range(-unused, len(series) - lookback, hop), len(series) - lookback])
    sums = torch.zeros(2, len(series), dtype=torch.float64)
    for own in starts.split(max(1, _BATCH_NUMBERS // (lookback * series.values.shape[1]))):
        x, observed, _ = store.gather(own + unused, lookback - unused)
        x, observed = (
            torch.cat([t[:, :1].expand(-1, unused, -1), t], 1)
            for t in (x, torch.ones_like(x, dtype=torch.bool) if observed is None else observed)
        )
        for keep, hide in _masks(run, device):
            mask = tuple(index.expand(len(x), x.shape[2], -1) for index in (keep, hide))
            steps = patch_steps[hide]
            errors = (model(x, mask).reconstruction[:, :, hide] - x.mT[:, :, steps]).abs()
            scored = model.scored_steps(mask[0], observed)[:, :, steps]
            both = torch.stack([(errors * scored).sum(1), scored.sum(1)]).flatten(1)
            sums.index_add_(1, (own[:, None, None] + steps.cpu()).flatten(), both.cpu().double())
    return (sums[0] / sums[1]).numpy()


def threshold(run: Run, training: list[Series], team: Team) -> float:
    """The mean of the training errors, plus three standard deviations."""
    errors = np.concatenate([step_errors(run, one, team.device) for one in training])
    return float(np.nanmean(errors) + _SIGMAS * np.nanstd(errors))

"""Ridge regression that chooses its own penalty."""

import torch
from torch import Tensor

_PENALTIES = torch.logspace(-4, 1, 11).tolist()  # per feature


def ridge(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weight, bias and leave-one-out predictions, at the penalty where those are best."""
    centre, mean = features.mean(0), targets.mean(0)
    left, singular, right = torch.linalg.svd(features - centre, full_matrices=False)
    projected = left.T @ (targets - mean)

    def left_out_errors(penalty: float) -> Tensor:
        kept = singular**2 / (singular**2 + penalty)
        errors = targets - mean - left @ (kept[:, None] * projected)
        leverage = 1 / len(targets) + left.square() @ kept
        return errors / (1 - leverage[:, None])

    penalties = [penalty * features.shape[1] for penalty in _PENALTIES]
    best = min(penalties, key=lambda penalty: left_out_errors(penalty).square().mean().item())
    weight = projected.T * (singular / (singular**2 + best)) @ right
    return weight, mean - weight @ centre, targets - left_out_errors(best)

"""Starting a new model from a pretrained run's encoder."""

import hashlib

import torch.nn.functional as F
from torch import Tensor

from ..training.runs import Run
from ..training.settings import Arguments

_SHARED = ("embedding.", "encoder.")


def encoder_options(pretrained: Run) -> Arguments:
    return {name: value for name, value in pretrained.arguments.items() if name != "lookback"}


def adopt_encoder(run: Run, pretrained: Run, unfreeze: bool) -> list[Tensor]:
    """Copies the embedding and encoder into the run's model, and returns their parameters."""
    model, source = run.model, pretrained.model.state_dict()
    weights = {name: x.cpu() for name, x in source.items() if name.startswith(_SHARED)}
    # Windows are aligned at their newest step; a longer one stretches the positions.
    positions = weights["embedding.pos"].T[None]
    count = max(model.patches, positions.shape[2])
    stretched = F.interpolate(positions, count, mode="linear", align_corners=True)
    weights["embedding.pos"] = stretched[0].T[-model.patches :]
    shapes = {name: x.shape for name, x in model.state_dict().items() if name.startswith(_SHARED)}
    if shapes != {name: x.shape for name, x in weights.items()}:
        raise ValueError("the encoder's sizes come from the pretrained run and cannot be changed")
    model.load_state_dict(weights, strict=False)
    digest = hashlib.sha256(b"".join(x.contiguous().numpy().tobytes() for x in weights.values()))
    run.facts.pretrained = f"{digest.hexdigest()[:16]}, {'unfrozen' if unfreeze else 'frozen'}"
    shared = [p for name, p in model.named_parameters() if name.startswith(_SHARED)]
    return [p.requires_grad_(unfreeze) for p in shared]

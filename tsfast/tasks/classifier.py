"""A linear head on an encoder's pooled tokens, solved exactly, and the baseline that it faces."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models.tsformer import Backbone
from .ridge import ridge

_PARTS = 4  # of the series, each with a mean token of its own
_LEVEL_WEIGHT = 8.0  # or two features would drown among hundreds
_LEAST_SPREAD = 1e-3  # a feature that varies less is rounding noise, and is not blown up
_SHARPNESSES = torch.logspace(-1, 2, 40).tolist()
_BATCH_NUMBERS = 2**15


class RidgeClassifier(Backbone):
    """`[B, lookback, 1]` to `[B, classes]` logits. It keeps `examples` series for the baseline.

    The tokens get no positions, so a shape counts wherever it occurs; the means of the series'
    parts tell roughly where that is.
    """

    def __init__(self, lookback: int, classes: int, examples: int, **options: object) -> None:
        super().__init__()
        features = (4 + _PARTS) * self.add_backbone(lookback, options).d_model + 2
        self.centre, self.spread = nn.Buffer(torch.zeros(features)), nn.Buffer(torch.ones(features))
        self.head = nn.Linear(features, classes)
        self.examples = nn.Buffer(torch.zeros(examples, lookback))
        self.example_classes = nn.Buffer(torch.zeros(examples, dtype=torch.int64))

    def drop_positions(self) -> None:
        self.embedding.pos.requires_grad_(False).zero_()

    def features(self, x: Tensor) -> Tensor:
        tokens, count = self.embed(x)[:, 0].float(), self.patches
        parts = [
            tokens[:, n * count // _PARTS : -(-(n + 1) * count // _PARTS)].mean(1)
            for n in range(_PARTS)
        ]
        deviation = (tokens.var(1, correction=0) + 1e-12).sqrt()
        pooled = [tokens.mean(1), tokens.amax(1), tokens.amin(1), deviation, *parts]
        # The encoder sees each series normalised, but classes may differ in level or size alone.
        level, size = x.mean(1), (x.std(1, correction=0) + _LEAST_SPREAD).log()
        return torch.cat([*pooled, level, size], 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head((self.features(x) - self.centre) / self.spread)

    @torch.no_grad()
    def solve(self, x: Tensor, classes: Tensor) -> Tensor:
        """Fits the head. Returns each series' logits under a head fitted to the others alone."""
        self.eval()
        batches = x.split(max(1, _BATCH_NUMBERS // self.lookback))
        features = torch.cat([self.features(batch).cpu() for batch in batches]).double()
        centre, spread = features.mean(0), features.std(0).clamp(min=_LEAST_SPREAD)
        spread[-2:] /= _LEVEL_WEIGHT
        targets = F.one_hot(classes.cpu(), self.head.out_features).double()
        weight, bias, left_out = ridge((features - centre) / spread, targets)
        # The targets are softened, or a few series without a mistake would claim certainty.
        softening = targets.shape[1] / (len(targets) + 2 * targets.shape[1])
        sharpness = min(
            _SHARPNESSES,
            key=lambda s: F.cross_entropy(s * left_out, targets, label_smoothing=softening).item(),
        )
        self.centre.copy_(centre.float())
        self.spread.copy_(spread.float())
        self.head.load_state_dict(
            {"weight": (sharpness * weight).float(), "bias": (sharpness * bias).float()}
        )
        return (sharpness * left_out).float()


def nearest_rows(series: Tensor, examples: Tensor, rank: int = 0) -> Tensor:
    """For each series the nearest example by Euclidean distance, or with `rank` 1 the second."""
    examples = examples.cpu().double()
    return torch.cat(
        [
            torch.cdist(batch.double(), examples).topk(rank + 1, largest=False).indices[:, rank]
            for batch in series.cpu().split(256)
        ]
    )

"""How unlike all that came before the latest few steps of a series are."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

SPAN = 16  # steps in the stretches that are compared; a power of two
HISTORY = 8192  # steps back that are searched, so that time grows linearly
USUAL = 0.95  # the quantile that counts as a usual error or distance
LEAST_USUAL = 1e-3  # in standard deviations; a series that repeats exactly has none
_LEAST_HISTORY = 48  # distances, before their quantile means anything
_BLOCK = 128  # steps at a time


def nearest_distances(values: Tensor, present: Tensor) -> Tensor:
    """For each step: from the stretch that ends there to the nearest one wholly before it.

    `values` is `[T, C]`, and a distance is a root mean square. A step that is not `present` adds
    nothing to its own stretch's distance. With no earlier stretch, the distance is NaN.
    """
    steps, columns = values.shape
    values = values.double()  # a distance is a small difference of large squares
    squares, found = values.square().sum(1), torch.full((steps,), torch.nan)
    for start in range(2 * SPAN - 1, steps, _BLOCK):
        stop = min(start + _BLOCK, steps)
        own, past = slice(start - SPAN + 1, stop), slice(max(0, start - HISTORY), stop - SPAN)
        sums = torch.addmm(squares[past], values[own], values[past].T, alpha=-2)
        sums = sums.add_(squares[own, None]).float()
        sums[~present[own]] = 0
        for doubling in range(SPAN.bit_length() - 1):  # from pairs of steps to pairs of stretches
            shift = 2**doubling
            sums = sums[shift:, shift:] + sums[:-shift, :-shift]
        count = stop - start
        too_late = torch.ones(count, count, dtype=torch.bool).triu(1)
        sums[:, -count:].masked_fill_(too_late, torch.inf)
        found[start:stop] = sums.amin(1)
    return (found.clamp(min=0) / (SPAN * columns)).sqrt()


def novelty(values: Tensor, present: Tensor) -> np.ndarray:
    """Each step's distance over the usual one before it; 1 while there is too little history."""
    distances = pd.Series(nearest_distances(values, present).numpy())[present.numpy()]
    usual = distances.rolling(HISTORY, min_periods=_LEAST_HISTORY).quantile(USUAL).shift()
    ratios = distances / usual.clip(lower=LEAST_USUAL)
    return ratios.reindex(range(len(values))).fillna(1.0).to_numpy()

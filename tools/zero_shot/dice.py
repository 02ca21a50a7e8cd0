"""Random numbers and random processes. The processes have a standard deviation near 1."""

import math

import numpy as np
from scipy.signal import lfilter


def standardised(x: np.ndarray) -> np.ndarray:
    return (x - x.mean()) / (x.std() + 1e-9)


class Dice:
    """For one series of so many `steps`."""

    def __init__(self, rng: np.random.Generator, steps: int) -> None:
        self.rng, self.steps, self.times = rng, steps, np.arange(steps)

    def chance(self, share: float) -> bool:
        return self.rng.random() < share

    def between(self, low: float, high: float) -> float:
        return low + (high - low) * self.rng.random()

    def size(self, low: float, high: float) -> float:
        """Uniform in its logarithm."""
        return low * (high / low) ** self.rng.random()

    def below(self, end: int) -> int:
        return int(self.rng.integers(end))

    def sign(self, positive: float) -> int:
        return 1 if self.chance(positive) else -1

    def shocks(self, count: int) -> np.ndarray:
        """Independent, and at times heavy-tailed or skewed."""
        shocks = self.rng.standard_normal(count)
        if self.chance(0.5):
            shocks *= np.exp(self.between(0.1, 0.6) * self.rng.standard_normal(count))
        if self.chance(0.3):
            skew = self.between(-0.3, 0.4)
            shocks = np.expm1(skew * shocks.clip(-5, 5)) / skew
            shocks -= shocks.mean()
        return shocks / (shocks.std() + 1e-9)

    def wander(
        self, memory: float, smoothing: float = 0, shocks: np.ndarray | None = None
    ) -> np.ndarray:
        """Forgets in about `memory` steps, and turns in about `smoothing` steps."""
        shocks = self.rng.standard_normal(self.steps) if shocks is None else shocks
        kept = math.exp(-1 / memory)
        start = [kept * self.rng.standard_normal()]
        path, _ = lfilter([math.sqrt(1 - kept**2)], [1, -kept], shocks, zi=start)
        if not smoothing:
            return path
        kept = math.exp(-1 / smoothing)
        path, _ = lfilter([1 - kept], [1, -kept], path, zi=[kept * path[0]])
        return path * math.sqrt(1 + smoothing / memory)

    def wave(self, period: float) -> np.ndarray:
        """A cycle whose phase and height drift."""
        kept = math.exp(-1 / (period * self.size(0.3, 4)))
        shocks = self.rng.standard_normal(self.steps + int(3 * period))
        path = lfilter([1], [1, -kept * np.exp(2j * np.pi / period)], shocks)
        return path.real[-self.steps :] * math.sqrt(2 * (1 - kept**2))

    def events(self, count: float, longest: float) -> np.ndarray:
        """About `count` spells, which end at once or fade."""
        path, upward, fading = np.zeros(self.steps), self.rng.random(), self.rng.random()
        for start in self.rng.integers(self.steps, size=self.rng.poisson(count)):
            height, length = self.sign(upward) * self.size(0.3, 2.5), self.size(1, longest)
            if self.chance(fading):
                ages = self.times[: min(self.steps - start, int(8 * length) + 1)]
                onset = np.minimum(1, (ages + 1) / max(1, length * self.size(0.02, 0.5)))
                path[start : start + len(ages)] += height * onset * np.exp(-ages / length)
            else:
                path[start : start + round(length)] += height
        return path

    def shifts(self, count: float) -> np.ndarray:
        """About `count` lasting jumps."""
        jumps = np.zeros(self.steps)
        starts = self.rng.integers(self.steps, size=self.rng.poisson(count))
        jumps[starts] = self.rng.standard_normal(len(starts))
        return jumps.cumsum()

    def smooth_shape(self, period: int) -> np.ndarray:
        orders = np.arange(1, min(period // 2, 12) + 1)
        heights = self.rng.standard_normal((2, len(orders))) * orders ** -self.between(1, 2.8)
        return standardised(np.fft.irfft(np.r_[0, heights[0] + 1j * heights[1]], period))

    def rough_shape(self, period: int) -> np.ndarray:
        """One in which neighbouring phases need not be alike, such as the months of sales."""
        if self.chance(0.4):
            return self.smooth_shape(period)
        own, tails = self.rng.standard_normal((2, period))
        swell = np.cos(2 * np.pi * (np.arange(period) / period + self.rng.random()))
        return standardised(
            own * np.exp(self.between(0, 0.8) * tails) + self.between(0, 2.5) * swell
        )

    def shape(self, period: int) -> np.ndarray:
        """Smooth, or like opening hours with a few rushes."""
        if self.chance(0.5):
            return self.smooth_shape(period)
        phases, edge = np.arange(period) / period, self.size(0.005, 0.05)
        opens, closes = self.between(0.2, 0.4), self.between(0.65, 0.97)
        shape = np.tanh((phases - opens) / edge) - np.tanh(
            (phases - closes) / edge / self.size(1, 3)
        )
        shape *= self.between(0.2, 1)
        for _ in range(self.below(4)):
            distances = (phases - self.between(opens, closes)) / self.size(0.02, 0.14)
            shape += self.between(0, 1.5) * np.exp(-(distances**2) / 2)
        return standardised(shape)

"""A generated series, for the demo and the tests."""

import numpy as np
import pandas as pd


def generated_frame(rows: int = 3000, seed: int = 0) -> pd.DataFrame:
    """Hourly readings with daily and weekly cycles, a slow drift and noise."""
    random, hours = np.random.default_rng(seed), np.arange(rows)
    day, week = 2 * np.pi * hours / 24, 2 * np.pi * hours / 168
    drift = pd.DataFrame(random.normal(size=(rows, 3))).ewm(alpha=0.02).mean().to_numpy()
    noise = random.normal(size=(rows, 3)) * 0.3 + 2 * drift
    return pd.DataFrame(
        {
            "date": pd.date_range("2024-01-01", periods=rows, freq="h"),
            "load": 500
            + 80 * (np.sin(day) + 0.4 * np.sin(2 * day) + 0.5 * np.sin(week) + noise[:, 0]),
            "temperature": 12 + 4 * (np.sin(day - 2) + noise[:, 1]),
            "price": 40 + 9 * (np.abs(np.sin(day / 2)) * 2 + 0.5 * np.cos(week) + noise[:, 2]),
        }
    )

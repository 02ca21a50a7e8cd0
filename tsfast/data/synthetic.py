"""Generated series, for the demo and the tests."""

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


def generated_sales(days: int = 1100, ahead: int = 28, seed: int = 0) -> pd.DataFrame:
    """Daily sales of three shops, with weekly and yearly cycles, growth and weeks on offer.

    The last `ahead` days of each shop have a price and no sales yet.
    """
    random, times, shops = np.random.default_rng(seed), np.arange(days + ahead), []
    for name, level in (("north", 200), ("centre", 900), ("south", 60)):
        price = np.where(random.random(len(times) // 7 + 1) < 0.2, 8.0, 10.0)[times // 7]
        week = random.normal([0, 0, 0, 0.05, 0.2, 0.4, -0.3], 0.05)[times % 7]
        year = 0.25 * np.cos(2 * np.pi * times / 365.25) + 0.5 * (times % 365 > 350)
        drift = random.normal(0.0003, 0.005, len(times)).cumsum()
        sales = random.poisson(level * np.exp(week + year + drift) * (10 / price) ** 1.5)
        columns = {"shop": name, "price": price, "sales": np.where(times < days, sales, np.nan)}
        shops.append(
            pd.DataFrame({"date": pd.date_range("2022-01-03", periods=len(times))} | columns)
        )
    return pd.concat(shops, ignore_index=True)

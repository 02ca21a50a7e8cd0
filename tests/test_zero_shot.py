import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tools.zero_shot import batches
from tools.zero_shot.series import generate
from tsfast.forecasting.blend import Blend
from tsfast.forecasting.seasons import Seasons
from tsfast.forecasting.zero_shot import ZeroShot
from tsfast.forecasting.zero_shot.decay import by_products, decayed
from tsfast.forecasting.zero_shot.layout import Layout
from tsfast.forecasting.zero_shot.tokens import tokens_of
from tsfast.forecasting.zero_shot.tracks import track

from .test_members import noise

SEASONS = [
    Seasons(1),
    Seasons(4),
    Seasons(11),
    Seasons(52),
    Seasons(24, 168),
    Seasons(7, None, 365.25),
]
CALENDAR_KINDS = [kind for kind, share in batches.KINDS.items() if share > 5]


def forecast(x, horizon, seasons, member="zero_shot"):
    model = Blend(x.shape[1], horizon, 1, members=[member], **seasons._asdict())
    return model(x[..., None])[..., 0]


def from_origin(x, seasons, origin):
    layout, skips = Layout.of(seasons), torch.arange(70).expand(len(x), -1)
    tracks, floor = track(x, torch.ones_like(x), layout), torch.full((len(x), 1), -torch.inf)
    tokens, plain = tokens_of(tracks, floor, layout, torch.full_like(skips, origin), skips)
    return plain.forecast + plain.unit * ZeroShot(1, 1, seasons).network(tokens)


@settings(max_examples=12)
@given(st.sampled_from(SEASONS), st.integers(1, 20), st.integers(0, 9))
def test_an_origin_in_training_sees_what_a_window_that_ends_there_does(seasons, origin, seed):
    layout = Layout.of(seasons)
    x = noise(2, layout.tokens * layout.patch, seed=seed).cumsum(1)
    ending = from_origin(x[:, : -origin * layout.patch], seasons, 0)
    torch.testing.assert_close(from_origin(x, seasons, origin), ending, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("seasons", SEASONS, ids=str)
def test_scale_and_offset_carry_over(seasons):
    x = noise(3, 500).cumsum(1)
    moved = forecast(5 * x - 40, 30, seasons)
    torch.testing.assert_close((moved + 40) / 5, forecast(x, 30, seasons), atol=5e-3, rtol=0)


@pytest.mark.parametrize("kind", CALENDAR_KINDS, ids=lambda kind: str(kind.seasons))
def test_it_beats_theta_on_new_generated_series(kind):
    rng, layout, horizon = np.random.default_rng(1), Layout.of(kind.seasons), kind.horizon // 2
    steps = layout.tokens * layout.patch + horizon
    series = torch.tensor(np.stack([generate(rng, kind, steps) for _ in range(100)])).float()
    series = (series - series.mean(1, keepdim=True)) / (series.std(1, keepdim=True) + 1e-9)
    x, y = series.tensor_split([-horizon], 1)
    ours, theta = (
        (forecast(x, horizon, kind.seasons, name) - y).abs().mean(1).add(0.01).log().mean()
        for name in ("zero_shot", "theta")
    )
    assert (ours - theta).exp() < 0.95


@settings(max_examples=20)
@given(st.integers(1, 300), st.lists(st.floats(1, 5000), min_size=1, max_size=3))
def test_the_exported_averages_are_the_scans(steps, spans):
    x = noise(2, 3, steps)
    torch.testing.assert_close(by_products(x, spans), decayed(x, spans))


def test_the_weights_of_stored_runs_still_mean_the_same():
    walk, got = noise(1, 1300).cumsum(1) / 20, []
    for seasons in SEASONS:
        x = walk + torch.arange(1300) % seasons.season / seasons.season
        got += forecast(x, 40, seasons)[0, [0, 39]].tolist()
    expected = [2.1831, 2.3746, 2.1805, 3.1745, 2.3578, 2.9268]
    expected += [2.2788, 2.9505, 2.3082, 2.8371, 2.9051, 2.4859]
    assert got == pytest.approx(expected, abs=5e-4)


def test_a_holiday_of_earlier_years_lowers_its_day():
    days = torch.arange(1150)
    series = (days % 7 < 5) * 2.0 + 0.1 * noise(1150)
    holidays = [41, 407, 772, 1137]  # the first year was a leap year
    series[holidays] -= 3
    got = forecast(series[None, :1130], 20, Seasons(7, None, 365.25))[0]
    assert got[7] < min(got[0], got[14]) - 0.5  # five times the noise, though only part of the dip


def test_past_its_reach_the_last_cycle_repeats():
    x = noise(2, 120).cumsum(1)
    far, reach = forecast(x, 5000, Seasons(12)), Layout.of(Seasons(12)).reach
    torch.testing.assert_close(far[:, :10], forecast(x, 10, Seasons(12)), atol=1e-4, rtol=0)
    assert torch.equal(far[:, reach:], far[:, reach - 12 : -12])


def test_a_training_batch_makes_the_plain_error_about_one(monkeypatch):
    monkeypatch.setattr(batches, "_SHUFFLED", 1)
    for batch in next(iter(batches.Steps(seed=1))):
        assert all(part.isfinite().all() for part in batch.tokens)
        errors = (batch.targets.abs() * batch.weights).mean((1, 2))
        assert 0.8 < errors.median() < 1

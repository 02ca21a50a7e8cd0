import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tsfast.data.grid import Clock, Months, Units
from tsfast.data.splits import Scaler
from tsfast.forecasting.blend import CHEAP, Blend, choose_weights, prior_weights
from tsfast.forecasting.cleaning import Root, without_jump, without_spikes
from tsfast.forecasting.intervals import calibrate
from tsfast.forecasting.seasons import default_horizon, find_seasons

WEEK = torch.tensor([3.0, 1, 0, -1, 2, -5, 0])


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def forecast(member, x, horizon=14, season=7):
    model = Blend(x.shape[-1], horizon, 1, members=[member], season=season)
    return model(x.reshape(-1, x.shape[-1], 1))[..., 0]


@pytest.mark.parametrize("member", CHEAP)
@pytest.mark.parametrize("missing", [0, 60])
def test_a_pure_season_is_continued(member, missing):
    series = WEEK.repeat(20)
    x = series[3:103].clone()
    x[:missing] = torch.nan
    torch.testing.assert_close(forecast(member, x)[0], series[103:117], atol=1e-3, rtol=0)


def test_theta_takes_half_of_a_trend_and_holt_damps_it():
    line, steps = torch.arange(120.0) / 10, torch.arange(1.0, 15)
    theta, holt = (forecast(name, line, season=1)[0] - line[-1] for name in ("theta", "holt"))
    torch.testing.assert_close(theta, steps / 20, atol=0.02, rtol=0)
    assert (holt.diff(n=2) < 0).all()
    assert 0.7 * 1.4 < holt[-1] < 1.4


@pytest.mark.parametrize("member", ["theta", "holt"])
def test_each_series_gets_its_own_rate(member):
    steady, walk = noise(200, 120), noise(200, 120, seed=1).cumsum(1)
    got = forecast(member, torch.cat([steady, walk]), season=1)[:, 0]
    assert got[:200].std() < 0.5  # the last value would give 1
    assert (got[200:] - walk[:, -1]).std() < 1.3  # the mean would give 6


@settings(max_examples=25)
@given(
    st.integers(1, 60), st.integers(1, 13), st.integers(1, 20), st.floats(0, 1), st.integers(0, 9)
)
def test_any_window_gives_a_finite_forecast_of_its_own(lookback, season, horizon, blank, seed):
    model = Blend(max(lookback, season), horizon, 2, members=list(CHEAP), season=season)
    x = noise(3, model.lookback, 2, seed=seed).cumsum(1)
    x[noise(*x.shape, seed=seed + 1).sigmoid() < blank] = torch.nan
    whole = model(x)
    assert whole.isfinite().all()
    torch.testing.assert_close(model(x[1:2].flip(2)).flip(2), whole[1:2], atol=1e-3, rtol=1e-3)


@given(st.floats(-1e6, -4), st.integers(0, 9))
@settings(max_examples=10)
def test_the_root_keeps_its_digits_and_its_floor(floor, seed):
    x = noise(2, 50, seed=seed).clamp(min=-4)
    root = Root.of(x, torch.full((2, 1), floor))
    torch.testing.assert_close(root.undo(root.apply(x)), x, atol=1e-5, rtol=0)
    assert (root.undo(torch.full((2, 1), -1e7)) >= floor * (1 + 1e-6)).all()


def test_ordinary_series_have_no_spikes_and_no_jumps():
    x = torch.cat([noise(300, 140), noise(300, 140, seed=1).cumsum(1)]) + WEEK.repeat(20)
    x = torch.cat([x, x + torch.arange(140.0), (noise(50, 140) > 2.3) * 9.0])
    assert torch.equal(without_spikes(x), x)
    moved = (without_jump(x, torch.ones_like(x), 7) != x).any(1)
    assert moved.float().mean() < 0.01


def test_a_jump_that_came_back_is_left_alone():
    x = noise(20, 140)
    x[:, 120:130] += 30
    assert torch.equal(without_jump(x, torch.ones_like(x), 7), x)


def test_an_odd_hour_of_a_long_season_is_no_jump():
    day = 20 * torch.sin(torch.pi * torch.arange(288) / 288) ** 4
    x = day.repeat(6)[None, : 5 * 288 + 170] + 0.1 * noise(1, 5 * 288 + 170)
    shaded, raised, observed = x.clone(), x.clone(), torch.ones_like(x)
    shaded[:, -20:] -= 12
    raised[:, -20:] += 12
    assert torch.equal(without_jump(shaded, observed, 288), shaded)
    assert (without_jump(raised, observed, 288) - x).min() > 10  # it has never been so high


def test_weights_follow_the_evidence_and_without_it_are_nearly_equal():
    errors = noise(3, 2000) * torch.tensor([[1.0], [1.3], [1.6]])
    equal = prior_weights(["theta", "holt", "ridge"])
    much, little = choose_weights(errors, 1000, equal), choose_weights(errors, 0.5, equal)
    precisions = 1 / torch.tensor([1.0, 1.3, 1.6]) ** 2  # the best for independent errors
    torch.testing.assert_close(much, precisions / precisions.sum(), atol=0.04, rtol=0)
    assert little.std() < 0.85 * much.std()
    assert little.sum() == pytest.approx(1)


def test_zero_shot_leads_until_the_evidence_is_against_it():
    prior = prior_weights(["theta", "zero_shot", "holt"])
    assert prior.tolist() == pytest.approx([0.15, 0.7, 0.15])
    errors = noise(3, 2000) * torch.tensor([[1.0], [3.0], [1.0]])
    assert choose_weights(errors, 1000, prior)[1] < 0.1
    assert prior_weights(["zero_shot"]).tolist() == [1]


def test_calibration_finds_the_quantiles_of_each_step():
    deviations = torch.arange(1.0, 21).sqrt()[:, None]
    offsets = calibrate(noise(4000, 20, 1) * deviations, 4000).offsets([0.1, 0.5, 0.975], 20)
    expected = torch.tensor([-1.282, 0, 1.96])[:, None, None] * deviations
    # The margin is for errors to come, which tend to exceed those that were seen.
    torch.testing.assert_close(offsets, 1.05 * expected, rtol=0.05, atol=0)


@settings(max_examples=25)
@given(
    st.lists(st.floats(1e-9, 1 - 1e-9), min_size=2, max_size=6), st.integers(1, 9), st.floats(-3, 3)
)
def test_quantiles_never_cross(levels, windows, bias):
    offsets = calibrate(noise(windows, 4, 2) + bias, windows / 4).offsets(sorted(levels), 9)
    assert offsets.isfinite().all()
    assert (offsets.diff(dim=0) >= 0).all()


@pytest.mark.parametrize("period", [5, 12, 24, 37, 100])
def test_a_cycle_is_found_without_dates(period):
    times = np.arange(12 * period + 60)
    values = np.sin(2 * np.pi * times / period) + times / 200 + 0.3 * noise(len(times)).numpy()
    found = find_seasons(Units(size=1), [values[:, None]], len(times)).season
    assert found == pytest.approx(period, rel=0.02)


def test_noise_and_drift_have_no_cycle():
    for seed in range(20):
        values = noise(300, 1, seed=seed).numpy()
        for own in (values, values.cumsum(0), 0 * values, np.nan * values):
            assert find_seasons(Units(size=1), [own], 300).season == 1


@pytest.mark.parametrize(
    ("step", "rows", "seasons", "horizon"),
    [
        (Clock(size=300), 5000, (288, None, None), 288),
        (Clock(size=3600), 5000, (24, 168, None), 24),
        (Clock(size=3600), 300, (24, None, None), 24),
        (Clock(size=86400), 1000, (7, None, 365.25), 14),
        (Months(size=1), 60, (12, None, None), 12),
        (Months(size=1), 18, (12, None, None), 6),
        (Months(size=12), 30, (1, None, None), 3),
    ],
)
def test_seasons_and_horizon_come_from_the_step(step, rows, seasons, horizon):
    assert find_seasons(step, [noise(rows, 1).numpy()], rows) == pytest.approx(seasons, abs=0.01)
    assert default_horizon(step, seasons[0], rows) == horizon


def test_only_wild_values_are_left_out_of_the_scale():
    heavy = np.exp(2 * noise(5000, 1).double().numpy() / 1.5)
    sparse = (np.arange(5000) % 500 == 0)[:, None] * 7.0
    plain = pd.DataFrame(np.hstack([heavy, sparse, 20 + noise(5000, 1).numpy()]))
    spoilt = plain.copy()
    spoilt.loc[[3, 900], 2] = 999_999, -999_999
    plain.loc[[3, 900], 2] = np.nan
    np.testing.assert_allclose(Scaler.measure(spoilt.to_numpy()), [plain.mean(), plain.std(ddof=0)])

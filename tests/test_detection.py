import io

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tsfast.data.options import Spelling
from tsfast.data.synthetic import generated_frame
from tsfast.tasks import novelty, pretraining
from tsfast.training import folders
from tsfast.training.settings import Options, Output
from tsfast.training.team import Team

from .test_commands import run  # noqa: F401
from .test_runs import STORED

FRAME = generated_frame(1500)


def pretrained(frame, output=None, **options):
    options = Options.of(**{"max_steps": 5, "d_model": 16, "d_ff": 16, "layers": 1} | options)
    return pretraining.fit(frame, 96, None, options, output or Output())


def detect(stored, frame, **options):
    found = stored.detect(stored.read(frame, Spelling(), Team()), Team(), **options)
    return found.reset_index(drop=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pretrained(FRAME, Output(path := tmp_path_factory.mktemp("encoder")))
    return path


@pytest.fixture(scope="module")
def stored(folder):
    return folders.load(folder, Team().device, pretraining.PretrainedRun, to="detect")


@pytest.mark.parametrize("stride", [None, 5])
def test_no_later_row_changes_a_score(stored, stride):
    stored = pretrained(FRAME, stride=stride) if stride else stored
    whole = detect(stored, FRAME[:700])["error"]
    for end in (96, 97, 401, 408, 699):
        spoilt = FRAME[:700].copy()
        spoilt.iloc[end:, 1:] *= 50
        for frame in (FRAME[:end], spoilt):
            np.testing.assert_allclose(detect(stored, frame)["error"][:end], whole[:end], atol=2e-3)
    assert whole.notna().tolist() == [False] * 84 + [True] * 616


@pytest.mark.parametrize("fault", ["spike", "shift", "regime", "out of phase"])
def test_a_fault_is_flagged_from_its_start_and_not_for_long(stored, fault):
    frame = FRAME.set_index("date")
    if fault == "spike":
        frame.iloc[1200] += 5 * frame.std()
    elif fault == "shift":
        frame.iloc[1200:] += 3 * frame.std()
    elif fault == "regime":
        frame.iloc[1200:] *= 5
    else:
        frame.iloc[1200:1224] = frame.iloc[1212:1236].to_numpy()
    flagged = np.flatnonzero(detect(stored, frame)["anomaly"])
    assert 1200 <= flagged[0] <= 1205
    assert flagged[-1] < 1270


def test_gaps_have_no_score_and_raise_no_flag(stored):
    found = detect(stored, FRAME.drop(range(1000, 1060)))
    assert found.index[84:][found["error"][84:].isna()].tolist() == list(range(1000, 1060))
    assert not found["anomaly"].any()


def test_each_series_has_its_own_usual_error():
    steps, noise = np.arange(600), np.random.default_rng(0).normal(size=600)
    sites = {"quiet": np.sin(steps / 4) + noise / 100, "loud": noise, "flat": np.ones(600)}
    frame = pd.concat(pd.DataFrame({"t": steps, "y": y, "site": name}) for name, y in sites.items())
    frame = frame.reset_index(drop=True)
    stored = pretrained(frame, id="site", time="t")
    frame.loc[550, "y"] += 0.5
    frame = pd.concat([frame, frame[:20].assign(site="short")])
    found = stored.detect(stored.read(frame, Spelling(), Team()), Team())
    flagged = found.index[found["anomaly"] == 1]
    assert flagged[0] == ("quiet", 550)
    assert set(flagged.get_level_values(0)) == {"quiet"}
    assert found.loc["short", "error"].isna().all()


@given(st.integers(1, 330), st.integers(1, 3))
def test_distances_equal_a_search_of_all_stretches(steps, columns):
    values, present = torch.randn(steps, columns) + 1000, torch.rand(steps) > 0.1
    expected = torch.full((steps,), torch.nan)
    for end in range(32, steps + 1):
        earlier = values[: end - 16].unfold(0, 16, 1)
        squares = (earlier - values[end - 16 : end].T).square() * present[end - 16 : end]
        expected[end - 1] = squares.mean((1, 2)).min().sqrt()
    torch.testing.assert_close(novelty.nearest_distances(values, present), expected, equal_nan=True)


def test_the_search_forgets_the_distant_past(monkeypatch):
    values, present = torch.randn(400, 1).repeat(2, 1), torch.ones(800, dtype=torch.bool)
    assert novelty.nearest_distances(values, present)[420:].max() < 1e-3
    monkeypatch.setattr(novelty, "HISTORY", 200)
    assert novelty.nearest_distances(values, present)[420:].min() > 0.1


def test_the_command(run, folder, tmp_path):  # noqa: F811
    frame = FRAME.copy()
    frame.iloc[1300:1304, 1:] *= 2
    frame.to_csv(path := tmp_path / "faulty.csv", index=False)

    def flags(*options):
        return pd.read_csv(io.StringIO(run("detect", folder, path, *options)))

    for options in (["--plot", tmp_path / "flags.png"], ["--both-sides"]):
        found = flags(*options)["anomaly"]
        assert found[1300:1304].all()
        assert found[:1200].mean() < 0.02
    assert (tmp_path / "flags.png").exists()
    found = flags("--threshold", 0.50005)
    assert found["anomaly"].equals((found["error"] > 0.50005).astype(int))
    assert found["anomaly"].mean() > 0.2


def test_an_encoder_of_format_1_still_detects(run):  # noqa: F811
    got = pd.read_csv(io.StringIO(run("detect", STORED / "pretrained", STORED / "data.csv")))
    pd.testing.assert_frame_equal(got, pd.read_csv(STORED / "pretrained.csv"), atol=2e-4)

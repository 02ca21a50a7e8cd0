"""The training loop and its settings."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tsfast.training import loop, team
from tsfast.training.settings import Settings

from . import toy
from .test_forecaster import FRAME, tiny


def test_very_many_windows_are_still_a_permutation(monkeypatch):
    monkeypatch.setattr(loop, "_MOST_SHUFFLED", 0)
    assert sorted(loop._order(3000, 12345)(0, 3000).tolist()) == list(range(3000))


def test_memory_options_change_nothing_else():
    frame, options = FRAME.copy(), {"dropout": 0.0, "batch_size": 10, "max_steps": 12}
    frame.loc[100:130, "load"] = np.nan
    plain = tiny(**options).fit(frame)
    for other, tolerance in (
        ({"accumulate": 3, "checkpointing": True}, 1e-4),
        ({"precision": "bf16"}, 0.02),
    ):
        got = tiny(**options, **other).fit(frame).metrics["history"][0]
        assert got == pytest.approx(plain.metrics["history"][0], rel=tolerance)


def test_early_stopping():
    assert len(toy.fit(epochs=50, patience=2, learning_rate=0.0).metrics["history"]) == 3


def test_rates_and_the_average_by_hand(monkeypatch):
    rates, weights, step = [], [], loop.Loop.step

    def recording(self, batch):
        rates.append(self.optimizer.param_groups[0]["lr"])
        loss = step(self, batch)
        weights.append(self.parameters[0].detach().clone())
        return loss

    monkeypatch.setattr(loop.Loop, "step", recording)
    run = toy.fit(epochs=1, batch_size=3, average=0.2)  # 42 steps, of which two warm up
    cosine = 0.5 + 0.5 * np.cos(np.pi * np.arange(40) / 40)
    assert rates == pytest.approx(0.01 * np.array([0.5, 1, *cosine]))
    average = weights[0]
    for number, own in enumerate(weights):
        average = average.lerp(own, max(1 / (0.2 * 42), 4 / (number + 4)))
    torch.testing.assert_close(next(run.model.parameters()), average)


def test_the_callers_state_neither_matters_nor_changes(monkeypatch):
    plain, generator = toy.fit(), torch.get_rng_state()
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    with torch.no_grad(), torch.autocast("cpu"):
        other = toy.fit()
        assert not torch.is_grad_enabled()
    assert toy.same_weights(other, plain)
    assert other.metrics["history"] == plain.metrics["history"]
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.slow
def test_accelerate_and_training_leave_each_other_alone():
    pytest.importorskip("accelerate")
    program = """
from accelerate import Accelerator
from tests import toy
before = toy.fit()
own = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=4)
assert toy.same_weights(toy.fit(), before)
assert own.gradient_accumulation_steps == 4 and own.mixed_precision == "bf16"
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)


def test_devices_are_those_of_the_machine(monkeypatch):
    monkeypatch.setattr(team, "default_device", lambda: torch.device("mps"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    assert team.find_device(None).type == team.find_device("mps:0").type == "mps"
    assert next(toy.fit(device=torch.device("cpu")).model.parameters()).is_cpu
    with pytest.raises(ValueError, match="device must be cpu or mps or mps:0 on this machine"):
        toy.fit(device="cuda")


def test_training_needs_no_foreach_kernels(monkeypatch):
    """Apple GPUs have none, and torch raises there if they are demanded."""
    for name in ("_has_foreach_support", "_device_has_foreach_support"):
        monkeypatch.setattr(torch.nn.utils.clip_grad, name, lambda *_: False)
    assert np.isfinite(toy.fit(max_steps=3).metrics["history"][0]["validation"])


def test_a_huge_model_is_refused_before_it_is_allocated():
    with pytest.raises(ValueError, match=r"GiB to train.* lower width \(1000000000000\)"):
        toy.fit(width=10**12)


ODD = [None, True, -1, 0, 1.5, 10**30, 1e300, np.nan, np.inf, "x", (), (1, 2, 3), np.int64(2)]


@pytest.mark.parametrize("name", Settings.model_fields)
def test_any_setting_works_or_is_refused_by_name(name):
    for value in ODD:
        message = ""
        try:
            toy.fit(**{"max_steps": 1, name: value})
        except ValueError as error:
            message = str(error)
        assert "\n" not in message
        assert not message or any(word in message for word in (name, "loss became", "batch_size"))


@given(st.integers(1, 500), st.integers(1, 20), st.sampled_from(["cosine", "halving"]))
def test_the_rate_peaks_at_the_given_one_and_is_never_zero(per_epoch, epochs, schedule):
    total, settings = per_epoch * epochs, Settings(schedule=schedule)
    factors = [settings.rate_factor(step, per_epoch, total) for step in range(total)]
    assert 0 < min(factors) <= max(factors) == 1

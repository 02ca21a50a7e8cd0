"""Tests that pose as a GPU. `make test-simulated` runs them, or by hand:

pytest --confcutdir=tests/simulated tests/simulated/parity.py
"""

import contextlib
import os

import pytest
import torch

GPU = os.environ.get("TSFAST_SIMULATED_GPU", "sm_90")


@pytest.fixture(autouse=True)
def _repeatable():
    """Also fills every fresh buffer with NaN, which shows any element that a kernel skips."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)


@pytest.fixture
def gpu():
    return GPU


@pytest.fixture
def emulating():
    """A context in which kernels run. It yields their launches, and allows none of their faults."""
    from bench.simulator import driver, emulator, machine_code

    def run(launch):
        emulator.run(launch)
        return launch

    @contextlib.contextmanager
    def context():
        with driver.posing_as(GPU, multiprocessors=2), driver.launches(run) as launches:
            yield launches
        assert launches
        assert not [fault for launch in launches for fault in machine_code.faults(launch)]

    return context

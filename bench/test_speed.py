"""The benchmark, on pytest-benchmark. A wrong result fails a case; a slow one never does."""

from pathlib import Path
from typing import Any

import pytest

from tsfast.diagnostics.cases import Where
from tsfast.diagnostics.timing import timed

from .measure import OURS, measure
from .rows import store
from .shapes import Spec


def test_speed(benchmark: Any, request: pytest.FixtureRequest, spec: Spec, on: Where) -> None:
    """Ratios come from turns taken with the peers. The table that pytest prints is ours alone."""
    row, calls = measure(spec, on, seconds=1.5, compiled=request.config.getoption("full"))
    store(Path(request.config.getoption("rows")), row)
    benchmark.group, benchmark.extra_info = spec.family, row
    benchmark.pedantic(timed, (calls[OURS],), rounds=3, warmup_rounds=1)

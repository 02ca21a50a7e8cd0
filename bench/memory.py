"""The memory that a call takes beyond what was there before it."""

import itertools
import os
import warnings
from collections.abc import Callable

import torch


def peak_bytes(function: Callable[[], object], device: str) -> int:
    """Of torch's allocator, which the kernels' scratch memory comes from too."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    activities = [torch.profiler.ProfilerActivity.CPU]
    with (
        warnings.catch_warnings(action="ignore"),
        torch.profiler.profile(activities=activities, profile_memory=True) as profile,
    ):
        function()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes), default=0)

"""Timing several contenders in turns, so that a machine's moods fall on all alike."""

import time
from collections.abc import Callable

import torch

_TURN_SECONDS = 0.03


def timed(function: Callable[[], object], calls: int = 1) -> float:
    """Seconds per call, including the work that it leaves queued on a GPU."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    wait()
    return (time.perf_counter() - start) / calls


def race(
    contenders: dict[str, Callable[[], object]], seconds: float, least_turns: int = 3
) -> dict[str, list[float]]:
    """Each one's seconds per call, in each turn. Calls that compile or warm up do not count."""
    first = {}
    for name, function in contenders.items():
        timed(function)
        first[name] = timed(function)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    end, turns = time.perf_counter() + seconds, 0
    while turns < least_turns or time.perf_counter() < end:
        for name, function in contenders.items():
            calls = max(1, min(200, int(_TURN_SECONDS / first[name])))
            if calls > 1:  # the turn before left its own data in the caches
                function()
            times[name].append(timed(function, calls))
        turns += 1
    return times

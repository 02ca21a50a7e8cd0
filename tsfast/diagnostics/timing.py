"""Timing several contenders in turns, so that a machine's moods fall on all alike."""

import time
from collections.abc import Callable

import torch

_TURN_SECONDS = 0.03


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()


def timed(function: Callable[[], object], calls: int = 1) -> float:
    """Seconds per call, including the work that it leaves queued on a GPU."""
    _wait_for_gpu()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    _wait_for_gpu()
    return (time.perf_counter() - start) / calls


def race(
    contenders: dict[str, Callable[[], object]], seconds: float, least_turns: int = 3
) -> dict[str, list[float]]:
    """Each one's seconds per call, in each turn. Calls that compile or warm up do not count."""
    calls: dict[str, int] = {}
    times: dict[str, list[float]] = {}
    for function in contenders.values():
        timed(function)
    for name, function in contenders.items():
        once = timed(function)
        calls[name] = max(1, min(200, int(_TURN_SECONDS / once)))
        times[name] = [once] if calls[name] == 1 else []  # a long call is a turn already
    end = time.perf_counter() + seconds
    while True:
        in_time = time.perf_counter() < end
        due = [name for name in contenders if in_time or len(times[name]) < least_turns]
        if not due:
            return times
        for name in due:
            if calls[name] > 1:  # the turn before left its own data in the caches
                contenders[name]()
            times[name].append(timed(contenders[name], calls[name]))

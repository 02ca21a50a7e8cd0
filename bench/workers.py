"""Child processes for work that may crash or hang."""

import concurrent.futures
import multiprocessing
import os
from collections.abc import Callable
from typing import Any

import psutil


class Worker:
    """One process. Any failure may have spoilt its GPU context, so a new one takes its place."""

    def __init__(self) -> None:
        self._pool: concurrent.futures.ProcessPoolExecutor | None = None
        self._process: Any = None

    def run(self, limit: float, function: Callable[..., object], *args: object) -> str | None:
        """Returns what went wrong, if `function(*args)` has not succeeded in `limit` seconds."""
        if self._pool is None:
            context = multiprocessing.get_context("spawn")
            self._pool = concurrent.futures.ProcessPoolExecutor(1, context)
            self._process = psutil.Process(self._pool.submit(os.getpid).result())
        future = self._pool.submit(function, *args)
        if concurrent.futures.wait([future], limit).not_done:
            failure = f"no result in {limit:g} s"
        elif error := future.exception():
            failure = f"{type(error).__name__}: {error}"
        else:
            return None
        self.close()
        return failure

    def close(self) -> None:
        if self._pool is None:
            return
        if self._process.is_running():
            self._process.kill()
        self._pool.shutdown()
        self._pool = None

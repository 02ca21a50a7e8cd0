"""Measures the rows of docs/benchmarks.md on this CPU, and rewrites the docs' tables."""

import argparse
import functools
import re
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from tsfast.diagnostics.cases import Where

from . import interfaces, tables
from .machine import keep_memory
from .measure import contenders, measure
from .rows import Row, read, results, write
from .shapes import CASES, Spec

_SECONDS = 0.7  # of turns for each case; a slow one takes three turns, however long


def _speed_row(spec: Spec, warm: bool) -> Row:
    if not warm:
        return measure(spec, Where(), _SECONDS)[0]
    calls, _, skipped = contenders(spec, Where())
    for call in calls.values():
        call()
    return {"not_run": skipped}


def _jobs(folder: Path, warm: bool) -> Iterator[tuple[str, str, Callable[[], Row]]]:
    """Each row's topic and name, and what measures it."""
    for spec in CASES:
        if not (spec.heavy or spec.gpu_only):
            yield "speed", spec.name, functools.partial(_speed_row, spec, warm)
    for name, job in interfaces.jobs(folder).items():
        yield "interfaces", name, job


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m bench refresh", description=__doc__)
    parser.add_argument("--only", default="", help="a pattern to find in 'topic: name'")
    parser.add_argument("--warm", action="store_true", help="only fill the compilers' caches")
    args = parser.parse_args(argv)
    keep_memory()
    failed, start = [], time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        jobs = list(_jobs(Path(folder), args.warm))
        for topic, name, job in jobs:
            if not re.search(args.only, f"{topic}: {name}"):
                continue
            print(f"{time.monotonic() - start:4.0f} s  {name}", flush=True)
            rows = {row["name"]: row for row in read(results(topic))}
            try:
                rows[name] = job()
            except Exception:  # the other rows are still worth having
                traceback.print_exc()
                failed.append(name)
                rows.pop(name, None)
            for peer, reason in rows.get(name, {}).get("not_run", {}).items():
                print(f"        {peer} did not run: {reason}")
            if not args.warm:
                # In the order of the cases, and without the rows of cases that are gone.
                write(results(topic), [rows[own] for _, own, _ in jobs if own in rows])
    if not args.warm:
        tables.rewrite()
    print(f"{time.monotonic() - start:4.0f} s  done; failed: {'; '.join(failed) or 'none'}")
    return int(bool(failed))

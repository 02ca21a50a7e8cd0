"""Everything worth knowing from a few minutes on a GPU, most important first.

Work is done by child processes, a few at a time for parity and one at a time for timing, so that
a crash or a hang costs one case. Results are written as they come.
"""

import concurrent.futures
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

import tsfast
from tsfast.diagnostics import parity
from tsfast.diagnostics.cases import Where

from . import ROOT
from .measure import checked_case, environment, measure, store
from .shapes import MODELS, OPS, TINY, Spec

_PARITY_SHARE = 0.35  # of the time


def jobs() -> list[tuple[Spec, Where]]:
    """Without a GPU, a rehearsal in Triton's interpreter."""
    if not torch.cuda.is_available():
        return [(spec, Where()) for spec in TINY]
    specs = sorted((*OPS, *MODELS), key=lambda spec: (not spec.quick, not spec.gpu_only))
    return [
        (spec, Where("cuda", dtype)) for spec in specs for dtype in (torch.bfloat16, torch.float32)
    ]


def _append(path: Path, row: dict[str, object]) -> None:
    with path.open("a") as file:
        file.write(json.dumps(row) + "\n")


def _log(out: Path, stage: str, number: int, **outcome: object) -> None:
    spec, on = jobs()[number]
    _append(
        out / "log.jsonl",
        {"stage": stage, "job": number, "name": spec.name, "dtype": str(on.dtype), **outcome},
    )


def work(out: Path, stage: str, numbers: list[int]) -> None:
    """In a child. It ends at the first failure, which may have spoilt the GPU's context."""
    for number in numbers:
        spec, on = jobs()[number]
        try:
            with tsfast.use_backend("triton"):
                if stage == "parity":
                    parity.require(checked_case(spec, on).deviations())
                else:
                    row, _ = measure(
                        spec, on, 0.3 * (on.device == "cuda"), compiled=stage == "compiled"
                    )
                    store(out / "rows.jsonl", row | {"interpreted": on.device == "cpu"})
        except Exception as error:
            _log(
                out, stage, number, ok=False, error=f"{type(error).__name__}: {str(error)[-1500:]}"
            )
            return
        _log(out, stage, number, ok=True)


def _outcomes(out: Path) -> list[dict[str, object]]:
    return [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]


def _supervise(out: Path, stage: str, numbers: list[int], end: float) -> None:
    interpret = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    while numbers and (left := end - time.monotonic()) > 0:
        command = [sys.executable, "-m", "bench", "work", str(out), stage, *map(str, numbers)]
        try:
            status = subprocess.run(
                command, cwd=ROOT, env=os.environ | interpret, timeout=left
            ).returncode
        except subprocess.TimeoutExpired:
            return
        done = {row["job"] for row in _outcomes(out) if row["stage"] == stage}
        numbers = [number for number in numbers if number not in done]
        if status and numbers:
            _log(
                out,
                stage,
                numbers.pop(0),
                ok=False,
                error=f"the process ended with status {status}",
            )


def run(out: Path, seconds: float) -> int:
    """Returns the number of failures."""
    start, out = time.monotonic(), out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    (out / "log.jsonl").write_text("")
    listed = jobs()
    print(json.dumps(environment(listed[0][1].device)), flush=True)
    checked = [n for n, (spec, _) in enumerate(listed) if spec.backward and spec.family != "model"]
    workers = max(1, min(6, (os.cpu_count() or 2) // 2))  # compiling is what takes the time
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        end = start + seconds * _PARITY_SHARE
        list(
            pool.map(lambda n: _supervise(out, "parity", checked[n::workers], end), range(workers))
        )
    # Compiled peers take long to build, so every case is first timed without them.
    everything = list(range(len(listed)))
    _supervise(out, "timing", everything, start + seconds * 0.75)
    if torch.cuda.is_available():
        _supervise(
            out,
            "compiled",
            [n for n in everything if listed[n][0].family != "ema"],
            start + seconds,
        )
    outcomes = _outcomes(out)
    for stage, planned in (("parity", checked), ("timing", everything), ("compiled", [])):
        own = [row for row in outcomes if row["stage"] == stage]
        left = max(0, len(planned) - len(own))
        passed = sum(bool(row["ok"]) for row in own)
        print(f"{stage}: {passed} ok, {len(own) - passed} failed, {left} not reached")
    failures = [row for row in outcomes if not row["ok"]]
    for row in failures:
        print(f"FAILED {row['stage']} {row['name']} {row['dtype']}: {str(row['error'])[-300:]}")
    return len(failures)

"""Checks and times every case on a GPU, most important first. Without one, it rehearses.

Cases go in batches: several processes compile a batch, and then one checks and times each case.
The exit status is 1 if any case failed, and otherwise 2 if the time ran out before the last.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import tsfast
from tsfast.diagnostics import cases, parity
from tsfast.diagnostics.cases import Case, Where

from . import tables
from .machine import environment
from .measure import checked_case, contenders, measure
from .rows import Row, read, store
from .shapes import MODELS, OPS, TINY, Spec
from .workers import Worker

# How far all of a model's gradients may lie from the reference back end's, for their length.
_MODEL_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.1}


class Job(NamedTuple):
    spec: Spec
    on: Where

    @property
    def name(self) -> str:
        return f"{self.spec.name}, {str(self.on.dtype).removeprefix('torch.')}"

    @property
    def on_gpu(self) -> bool:
        return self.on.device == "cuda"


def jobs() -> list[Job]:
    if not torch.cuda.is_available():
        return [Job(spec, Where()) for spec in TINY]
    specs = sorted((*OPS, *MODELS), key=lambda spec: (not spec.quick, not spec.gpu_only))
    return [Job(spec, Where("cuda", dtype)) for spec in specs for dtype in _MODEL_TOLERANCE]


@contextlib.contextmanager
def _first_launches() -> Iterator[list[str]]:
    """The names of the compiled kernels that this process has never launched before."""
    import triton  # only now, since a rehearsal must first turn its interpreter on

    names: list[str] = []

    def note(module: int, function: int, name: str, *_: object) -> None:
        names.append(name)

    triton.knobs.runtime.kernel_load_end_hook.add(note)
    try:
        yield names
    finally:
        triton.knobs.runtime.kernel_load_end_hook.remove(note)


def _fits_in_fp64(case: Case) -> bool:
    with contextlib.suppress(torch.OutOfMemoryError):
        parity.evaluate(case.reference, parity.in_fp64(case.inputs))
        return True
    torch.cuda.empty_cache()
    return False


def _check_op(job: Job) -> None:
    """At the size that is timed, or failing that at a smaller one that takes the same kernels."""
    timed = job.spec.build(job.on)
    if not job.spec.backward:
        timed.inputs = timed.detached()
    if _fits_in_fp64(timed):
        parity.require(timed.deviations())
        return
    parity.require(checked_case(job.spec, job.on).deviations())
    with _first_launches() as unchecked:
        timed.call(timed.ours, job.spec.backward)()
    if unchecked:
        raise AssertionError(f"no case that fits the memory checks this {', '.join(unchecked)}")


def _check_model(job: Job) -> None:
    """The reference back end draws the same dropout masks, which the twin does not."""
    name, shape, dropout = job.spec.args
    model = cases.model_pair(name, shape, dropout=dropout)[0].to(job.on.device)
    x, gradients = torch.randn(shape, device=job.on.device), []
    for backend in ("triton", "reference"):
        torch.manual_seed(0)
        with tsfast.use_backend(backend):
            with torch.autocast(x.device.type, job.on.dtype, job.on.dtype != torch.float32):
                loss = cases.loss_of(model, x)
            found = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        gradients.append(torch.cat([grad.flatten() for grad in found]))
    ours, expected = gradients
    error = float((ours - expected).norm() / expected.norm())
    if not error <= _MODEL_TOLERANCE[job.on.dtype]:
        raise AssertionError(f"the gradients are off by {error:.3g} of their length")


def check(job: Job) -> None:
    (_check_model if job.spec.family == "model" else _check_op)(job)


def compile_job(job: Job) -> None:
    """Fills Triton's and Inductor's caches on disk. Other processes may leave too little memory."""
    with tsfast.use_backend("triton"), contextlib.suppress(torch.OutOfMemoryError):
        for call in contenders(job.spec, job.on, compiled=job.on_gpu)[0].values():
            call()
    torch.cuda.empty_cache()


def time_job(job: Job, out: Path) -> None:
    with tsfast.use_backend("triton"):
        check(job)
        row, _ = measure(job.spec, job.on, 0.3 if job.on_gpu else 0.0, compiled=job.on_gpu)
    store(out / "rows.jsonl", row | {"interpreted": not job.on_gpu})
    torch.cuda.empty_cache()


def _outcomes(
    due: list[Job], compiling: Callable[..., None], timing: Callable[..., None], args: Any
) -> Iterator[Row]:
    """Of each job that is started before the time runs out."""
    end = time.monotonic() + args.seconds
    timer, *compilers = workers = [Worker() for _ in range(1 + args.processes)]

    def compile_with(worker: Worker, job: Job) -> str | None:
        return worker.run(args.limit, compiling, job)

    with contextlib.ExitStack() as stack:
        threads = stack.enter_context(concurrent.futures.ThreadPoolExecutor(args.processes))
        for worker in workers:
            stack.callback(worker.close)
        while due and time.monotonic() < end:
            batch, due = due[: args.processes], due[args.processes :]
            failures = list(threads.map(compile_with, compilers, batch))
            for job, failure in zip(batch, failures, strict=True):
                yield {"name": job.name, "error": failure or timer.run(args.limit, timing, job)}


def run(args: Any, compiling: Callable[..., None], timing: Callable[..., None]) -> int:
    log = args.out / "log.jsonl"
    passed = {row["name"] for row in read(log) if not row["error"]} if args.resume else set()
    due = [job for job in jobs() if args.only in job.name and job.name not in passed]
    if not due and not passed:
        raise SystemExit(f"no case's name holds {args.only!r}")
    args.out.mkdir(parents=True, exist_ok=True)
    errors = []
    with log.open("a" if args.resume else "w", buffering=1) as file:
        for outcome in _outcomes(due, compiling, timing, args):
            file.write(json.dumps(outcome) + "\n")
            errors.append(outcome["error"])
            verdict = f"FAILED: {errors[-1][-600:]}" if errors[-1] else "ok"
            print(f"{outcome['name']}: {verdict}", flush=True)
    failed, left = sum(map(bool, errors)), len(due) - len(errors)
    print(f"{len(errors) - failed} ok, {failed} failed, {left} not reached")
    if left:
        print("add --resume to go on from here")
    return 1 if failed else 2 if left else 0


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench gpu", description=__doc__)
    add, processes = parser.add_argument, min(8, max(1, (os.cpu_count() or 2) // 2))
    add("--out", type=Path, required=True, help="a folder")
    add("--only", default="", help="cases whose names hold this text")
    add("--seconds", type=float, default=float("inf"), help="start no batch after so long")
    add("--limit", type=float, default=300, help="seconds to compile a case, and to time it")
    add("--processes", type=int, default=processes, help="that compile at once")
    add("--resume", action="store_true", help="skip the cases that have passed in this folder")
    return parser.parse_args(argv)


def main(argv: list[str]) -> int:
    args = parse(argv)
    # The children inherit these. Each has one core's worth of compiling to do, and no pool.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    print(json.dumps(environment(jobs()[0].on.device)), flush=True)
    status = run(args, compile_job, functools.partial(time_job, out=args.out))
    if (rows := args.out / "rows.jsonl").exists():
        (args.out / "tables.md").write_text(tables.everything(rows))
    return status

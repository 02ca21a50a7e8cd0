"""Time and memory of a training step against the lookback, and against the ranks that share it."""

import argparse
import json
import os
import resource
import subprocess
import sys
from typing import Any

import psutil
import torch
import torch.distributed as dist

from tsfast import models, reference
from tsfast.diagnostics.cases import loss_of, training_step
from tsfast.diagnostics.timing import timed
from tsfast.training.team import leave_process_group

from . import ROOT, tables
from .machine import environment
from .memory import peak_bytes
from .rows import results, store

LENGTHS = {"EMAformer": [2**n for n in range(9, 16)], "TSFormer": [2**n for n in range(14, 21)]}
_PATCH_LEN = 64
_SHARED_LENGTH = 8192


def _model(library: Any, name: str, steps: int) -> Any:
    return (
        library.TSFormer(steps, _PATCH_LEN)
        if name == "TSFormer"
        else library.EMAformer(steps, 96, 1)
    )


def _one_step(name: str, side: str, steps: int) -> dict[str, Any]:
    """In a process of its own, whose peak is what the system saw: libraries and all."""
    room = psutil.Process().memory_info().vms + int(0.7 * psutil.virtual_memory().available)
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    library = models if side == "tsfast" else reference
    warm, step = (
        training_step(_model(library, name, n), torch.randn(1, n, 1)) for n in (512, steps)
    )
    warm()
    try:
        seconds = timed(step)
    except RuntimeError as error:
        if "allocate" not in str(error):
            raise
        return {"out_of_memory": True}
    return {"seconds": seconds, "mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


def _one_rank() -> dict[str, Any]:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, x = _model(models, "EMAformer", _SHARED_LENGTH), torch.randn(1, _SHARED_LENGTH, 1)
    model.sequence_group = dist.group.WORLD if dist.get_world_size() > 1 else None
    loss_of(model, x).backward()
    peak = torch.tensor(peak_bytes(lambda: loss_of(model, x).backward(), "cpu"))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return {"mib": peak.item() / 2**20}


def in_a_process(*args: object) -> dict[str, Any]:
    """With the system's own allocator: one that keeps memory would blur the peak."""
    variables = {name: value for name, value in os.environ.items() if "MALLOC_" not in name}
    variables["GLOO_SOCKET_IFNAME"] = "lo"
    output = subprocess.check_output(
        [sys.executable, "-m", *map(str, args)], cwd=ROOT, text=True, env=variables
    )
    return json.loads(output.splitlines()[-1])


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m bench scaling", description=__doc__)
    parser.add_argument("--only", default="", help="EMAformer, TSFormer or ranks")
    only = parser.parse_args(argv).only

    def keep(name: str, **fields: Any) -> None:
        print(name, fields, flush=True)
        store(results("scaling"), {"name": name, **fields, **environment("cpu")})

    for name, lengths in LENGTHS.items():
        for side in ("tsfast", "twin") if name.startswith(only) else ():
            for steps in lengths:
                found = in_a_process("bench.scaling", name, side, steps)
                keep(
                    f"{name} {side} {steps}",
                    family="length",
                    model=name,
                    side=side,
                    steps=steps,
                    **found,
                )
                if "out_of_memory" in found:
                    break
    for ranks in (1, 2, 4) if "ranks".startswith(only) else ():
        local = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
        found = in_a_process(
            "torch.distributed.run", *local, f"--nproc-per-node={ranks}", "-m", "bench.scaling"
        )
        keep(f"ranks {ranks}", family="ranks", ranks=ranks, steps=_SHARED_LENGTH, **found)
    tables.rewrite()


if __name__ == "__main__":
    result = _one_step(sys.argv[1], sys.argv[2], int(sys.argv[3])) if sys.argv[1:] else _one_rank()
    if leave_process_group():
        print(json.dumps(result))

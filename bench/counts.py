"""Counts the machine instructions of the GPU kernels, without a GPU.

With no options it counts every case for sm_90 and sm_80, stores the rows and rewrites the docs'
tables. It repeats that under the Triton in the folder `TSFAST_OLDEST_TRITON`, if that is set.
"""

import argparse
import functools
import math
import os
import random
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch import Tensor

from tsfast.diagnostics import cases, parity
from tsfast.diagnostics.cases import Case, Where

from . import ROOT, tables, yardstick
from .rows import Row, read, results, store
from .simulator import counter, driver, emulator, machine_code

ROWS, PAGE = results("counts"), ROOT / "docs" / "gpu.md"
VERSION = ".".join(triton.__version__.split(".")[:2])
BF16, FP32 = torch.bfloat16, torch.float32
SHAPES = [(224, 8, 96, 16), (256, 4, 168, 24), (8, 8, 2048, 16), (16, 8, 321, 64)]
_STEER_LATER_KERNELS = {"patch_slots"}


class Counted(NamedTuple):
    name: str
    dtype: torch.dtype
    build: Callable[[Where], Case]
    units: int  # that the counts are divided by: useful scores, or elements

    @property
    def type_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


def _attention(shape: Any, dtype: torch.dtype, bias: str = "relative", p: float = 0.0) -> Counted:
    name = f"attention {list(shape)}, {bias}" + f", dropout {p}" * bool(p)
    build = functools.partial(cases.attention_case, shape=shape, bias=bias, dropout_p=p)
    return Counted(name, dtype, build, math.prod(shape[:3]) * shape[2])


def _ema(shape: tuple[int, ...], dtype: torch.dtype, rate: str = "fixed") -> Counted:
    build = functools.partial(cases.ema_case, shape=shape, rate=rate)
    elements = math.prod(shape) * (3 if rate == "scales" else 1)
    return Counted(f"ema {list(shape)}, {rate}", dtype, build, elements)


def _patches(dtype: torch.dtype, rows: int, steps: int, length: int, size: int) -> Counted:
    name = f"patch embedding and loss {[rows, steps]}, patch {length}, D {size}"
    sizes = rows, steps, length, length, size
    return Counted(name, dtype, lambda on: cases.patch_case(on, *sizes), rows * steps)


def drawn(seed: int) -> list[Counted]:
    """Shapes that no tile was chosen for."""
    draw, found = random.Random(seed), []
    for dtype, longest in ((BF16, 64), (BF16, 250), (BF16, 1200), (FP32, 64), (FP32, 600)):
        shape = [draw.randint(2, 40), draw.randint(1, 8), draw.randint(longest // 4, longest)]
        bias, p = draw.choice(["relative", "enhanced", "both", "tables"]), draw.choice([0.0, 0.1])
        found.append(_attention((*shape, 4 * draw.randint(1, 24)), dtype, bias, p))
    for dtype in (BF16, FP32):
        series = draw.randint(8, 40), draw.randint(50, 900), draw.randint(1, 70)
        found.append(_ema(series, dtype, draw.choice(["fixed", "learned"])))
        found.append(_patches(dtype, 64, 1000, draw.randint(4, 40), 8 * draw.randint(2, 30)))
    return [one._replace(name=f"{one.name} (drawn)") for one in found]


def _in_both_types(dtype: torch.dtype) -> list[Counted]:
    def other(name: str, build: Callable[..., Case], units: int, *sizes: Any) -> Counted:
        return Counted(name, dtype, lambda on: build(on, *sizes), units)

    return [
        *(_attention(shape, dtype) for shape in SHAPES),
        *(_ema(shape, dtype) for shape in ((224, 8192), (10272, 96), (1, 2**22), (32, 720, 321))),
        *(_ema((32, 8192, 7), dtype, rate) for rate in ("fixed", "learned")),
        _ema((224, 8192), dtype, "scales"),
        _patches(dtype, 512, 2016, 12, 96),
        other("patchify [512, 2016], patch 12", cases.unfold_case, 512 * 2016, 512, 2016, 12),
        other("gated embedding [224, 96], D 128", cases.gated_case, 224 * 96 * 128, 224, 96, 128),
        other("encoder layer [224, 96, 128]", cases.encoder_case, 224 * 96 * 128, *_ENCODER),
    ]


_ENCODER = (224, 96, 128), 8, 256
CASES = [
    *_in_both_types(BF16),
    *_in_both_types(FP32),
    *(_attention(shape, BF16, p=0.1) for shape in SHAPES),
    *(_attention(shape, BF16, bias) for shape in SHAPES for bias in ("enhanced", "tables")),
    *drawn(0),
]


def _kernel_row(launch: driver.Launch, units: int) -> Row:
    in_full = launch.kernel.name in _STEER_LATER_KERNELS
    entries = emulator.run(launch) if in_full else counter.sampled_entries(launch)
    counts = counter.count(launch, entries)
    return {
        "name": launch.kernel.name,
        **{kind: round(counts[kind] / units, 2) for kind in ("all", "exponential", "shuffle")},
        **machine_code.resources(launch)._asdict(),
        "faults": machine_code.faults(launch),
    }


def _row(name: str, type_name: str, gpu: str, forward: list[Row], backward: list[Row]) -> Row:
    identity = {"name": name, "dtype": type_name, "device": f"{gpu}, Triton {VERSION}"}
    return identity | {"forward": forward, "backward": backward}


def count(counted: Counted, gpu: str) -> Row:
    torch.manual_seed(0)
    case = counted.build(Where("cpu", counted.dtype))
    leaves = [x for x in case.inputs.values() if isinstance(x, Tensor) and x.requires_grad]
    handle = functools.partial(_kernel_row, units=counted.units)
    # Counting leaves results unwritten, and a stray NaN among them would prolong the EMA's repair.
    zeroed = mock.patch.object(Tensor, "new_empty", Tensor.new_zeros)
    with driver.posing_as(gpu), zeroed:
        with driver.launches(handle) as forward:
            outs = parity.as_tuple(case.ours(**case.inputs))
        with driver.launches(handle) as backward:
            torch.autograd.grad(outs, leaves, [torch.randn_like(out) for out in outs])
    return _row(counted.name, counted.type_name, gpu, forward, backward)


def count_yardstick(shape: tuple[int, int, int, int], gpu: str) -> Row:
    """Each kernel gets the cheapest of the tiles."""
    x, runs = torch.zeros(shape, dtype=BF16), []
    handle = functools.partial(_kernel_row, units=math.prod(shape[:3]) * shape[2])
    for tile in yardstick.TILES:
        with driver.posing_as(gpu), driver.launches(handle) as kernels:
            yardstick.attention(x, x, x, x, tile)
        runs.append(kernels)
    forward, *backward = (min(own, key=lambda row: row["all"]) for own in zip(*runs, strict=True))
    return _row(f"FlashAttention-2 {list(shape)}", "bfloat16", gpu, [forward], backward)


def total(row: Row) -> float:
    return sum(kernel["all"] for kernel in row["forward"] + row["backward"])


def faults(row: Row) -> list[str]:
    return [fault for kernel in row["forward"] + row["backward"] for fault in kernel["faults"]]


def most_allowed(row: Row) -> float:
    """By the stored rows. A Triton that has none gets a quarter more than the costliest."""
    gpu = row["device"].partition(",")[0]
    stored = {
        one["device"]: total(one)
        for one in read(ROWS)
        if (one["name"], one["dtype"]) == (row["name"], row["dtype"]) and gpu in one["device"]
    }
    if not stored:
        raise LookupError(f"no count of {row['name']} is stored: run python -m bench counts")
    return 1.01 * stored[row["device"]] if row["device"] in stored else 1.25 * max(stored.values())


def _show(row: Row) -> None:
    print(f"{row['name']}, {row['dtype']}, {row['device']}: {total(row):.1f}")
    for kernel in row["forward"] + row["backward"]:
        print(
            "  {name:28}{all:8.1f}, exponentials {exponential:.2f}, shuffles {shuffle:.2f}, "
            "{registers} registers, {resident_warps} warps".format(**kernel)
        )
    print("".join(f"  FAULT: {fault}\n" for fault in faults(row)), end="", flush=True)


def _refresh_under_oldest(argv: list[str]) -> int:
    variables = dict(os.environ)
    folder = variables.pop("TSFAST_OLDEST_TRITON")
    variables["PYTHONPATH"] = os.pathsep.join([folder, *sys.path])
    return subprocess.call(
        [sys.executable, "-m", "bench", "counts", *argv], cwd=ROOT, env=variables
    )


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m bench counts", description=__doc__)
    parser.add_argument("--only", default="", help="cases whose names hold this text")
    parser.add_argument("--gpu", nargs="+", default=["sm_90", "sm_80"], metavar="sm_NN")
    parser.add_argument("--show", action="store_true", help="print the counts and store nothing")
    parser.add_argument("--draw", type=int, metavar="SEED", help="show newly drawn shapes instead")
    args = parser.parse_args(argv)
    stores, faulty = not args.show and args.draw is None, False
    for gpu in args.gpu:
        for counted in CASES if args.draw is None else drawn(args.draw):
            if args.only in counted.name:
                _show(row := count(counted, gpu))
                faulty |= bool(faults(row))
                if stores:
                    store(ROWS, row)
        for shape in SHAPES if stores and args.only in "FlashAttention-2" else ():
            store(ROWS, count_yardstick(shape, gpu))
    if stores:
        PAGE.write_text(tables.fill(PAGE.read_text()))
    if stores and os.environ.get("TSFAST_OLDEST_TRITON"):
        faulty |= bool(_refresh_under_oldest(argv))
    return int(faulty)

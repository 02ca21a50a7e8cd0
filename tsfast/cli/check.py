"""`tsfast check`: parity and speed of every op on this machine."""

import statistics
import sys
from collections.abc import Callable

import torch

from .. import ops, reference
from ..diagnostics import cases
from ..diagnostics.cases import Case, Where
from ..diagnostics.timing import race
from ..ops.routing import backend_for
from ..training.team import find_device
from .report import print_table


def _beside_its_formula(name: str, **options: float) -> Callable[[Where], Case]:
    def build(on: Where) -> Case:
        inputs, formula = (
            {"x": on.randn(32, 336, 21), "dim": 1, **options},
            getattr(reference, name),
        )
        return Case(inputs, getattr(ops, name), formula, {"formula": formula})

    return build


def _dropout(on: Where) -> float:
    """An Apple GPU's fp64 reference runs on the CPU, which would draw another mask."""
    return 0.0 if on.device == "mps" else 0.1


_CASES: dict[str, Callable[[Where], Case]] = {
    "ema [224, 8192]": lambda on: cases.ema_case(on, (224, 8192)),
    "ema [32, 96, 321], learned": lambda on: cases.ema_case(on, (32, 96, 321), "learned"),
    "moving_average [32, 336, 21]": _beside_its_formula("moving_average", size=25),
    "holt [32, 336, 21]": _beside_its_formula("holt", alpha=0.3, beta=0.1),
    "attention [64, 8, 96, 16], relative": lambda on: cases.attention_case(
        on, (64, 8, 96, 16), "relative"
    ),
    "attention [2, 8, 321, 64], both biases": lambda on: cases.attention_case(
        on, (2, 8, 321, 64), "both", _dropout(on)
    ),
    "patchify [256, 2016]": lambda on: cases.unfold_case(on, 256, 2016, 12),
    "patch embedding and loss [256, 2016]": lambda on: cases.patch_case(on, 256, 2016, 12, 12, 96),
    "gated embedding [224, 96]": lambda on: cases.gated_case(on, 224, 96, 128),
    "encoder layer [64, 96, 128]": lambda on: cases.encoder_case(on, (64, 96, 128), 8, 256),
}


def _check(places: list[Where]) -> None:
    rows, failed = [], []
    for on in places:
        for name, build in _CASES.items():
            case, dtype = build(on), str(on.dtype).removeprefix("torch.")
            wrong = [f"{name}, {dtype}: {d.name}" for d in case.deviations() if not d.ok]
            failed += wrong
            calls = {title: case.call(f) for title, f in {"": case.ours, **case.peers}.items()}
            ours, *peers = (1e3 * statistics.median(own) for own in race(calls, 0.3).values())
            figures = f"{ours:.2f}", f"{min(peers):.2f}", f"{min(peers) / ours:.1f}x"
            rows.append([name, dtype, "FAILED" if wrong else "ok", *figures])
    headers = ["forward and backward", "dtype", "parity", "ms", "plain PyTorch, ms", "speed-up"]
    print_table(headers, rows)
    if failed:
        raise ValueError(f"results differ from the fp64 reference: {'; '.join(failed)}")


def _tune(places: list[Where]) -> None:
    from tsfast_kernels.gpu import runtime, tiles

    from ..diagnostics.tuning import tune

    path = tiles.tuned_path(runtime.gpu_of(torch.empty(0, device=places[0].device)))
    print(f"timing tiles; each choice is stored at once in {path}", file=sys.stderr)
    for key, before, after, speed_up in tune(places):
        outcome = "stays" if after == before else f"becomes {tuple(after)}, {speed_up:.2f}x"
        print(f"{key}: {tuple(before)} {outcome}", file=sys.stderr)


def run_check(device_name: str | None = None, tune: bool = False) -> None:
    device = find_device(device_name)
    backend = backend_for(torch.empty(0, device=device))
    if tune and backend != "triton":
        raise ValueError(
            f"--tune needs a GPU that runs the Triton kernels; {device} uses {backend}"
        )
    if device.index is not None:
        torch.accelerator.set_device_index(device.index)
    hardware = device.type
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name()
    elif device.type == "cpu":
        hardware = f"cpu, {torch.get_num_threads()} threads"
    print(f"checking the {backend} back end on {hardware}; first calls compile", file=sys.stderr)
    torch.manual_seed(0)
    dtypes = [torch.bfloat16, torch.float32] if backend == "triton" else [torch.float32]
    places = [Where(device.type, dtype) for dtype in dtypes]
    if tune:
        _tune(places)
    _check(places)

"""`tsfast check`: parity and speed of every op on this machine."""

import statistics
import sys

import torch

from ..diagnostics import cases
from ..diagnostics.timing import race
from ..ops.routing import backend_for
from ..training.team import default_device
from .report import print_table

_CASES = {
    "ema [224, 8192]": lambda on: cases.ema_case(on, (224, 8192)),
    "ema [32, 96, 321], learned": lambda on: cases.ema_case(on, (32, 96, 321), "learned"),
    "attention [64, 8, 96, 16], relative": lambda on: cases.attention_case(
        on, (64, 8, 96, 16), "relative"
    ),
    "attention [2, 8, 321, 64], both, dropout": lambda on: cases.attention_case(
        on, (2, 8, 321, 64), "both", 0.1
    ),
    "patchify [256, 2016]": lambda on: cases.unfold_case(on, 256, 2016, 12),
    "patch embedding and loss [256, 2016]": lambda on: cases.patch_case(on, 256, 2016, 12, 12, 96),
    "gated embedding [224, 96]": lambda on: cases.gated_case(on, 224, 96, 128),
    "encoder layer [64, 96, 128]": lambda on: cases.encoder_case(on, (64, 96, 128), 8, 256),
}


def run_check() -> None:
    device, rows, failed = default_device().type, [], []
    backend = backend_for(torch.empty(0, device=device))
    hardware = (
        torch.cuda.get_device_name()
        if device == "cuda"
        else f"{device}, {torch.get_num_threads()} threads"
    )
    print(f"checking the {backend} back end on {hardware}; first calls compile", file=sys.stderr)
    torch.manual_seed(0)
    for dtype in (torch.float32, torch.bfloat16) if device == "cuda" else (torch.float32,):
        for name, build in _CASES.items():
            case = build(cases.Where(device, dtype))
            deviations = case.deviations()
            failed += [f"{name}: {d.name}" for d in deviations if not d.ok]
            times = race(
                {peer: case.call(f) for peer, f in {"": case.ours, **case.peers}.items()}, 0.3
            )
            ours, *peers = (statistics.median(own) for own in times.values())
            verdict = "ok" if all(d.ok for d in deviations) else "FAILED"
            rows.append(
                [
                    name,
                    str(dtype)[6:],
                    verdict,
                    f"{ours * 1e3:.2f}",
                    f"{min(peers) * 1e3:.2f}",
                    f"{min(peers) / ours:.1f}x",
                ]
            )
    headers = ["forward and backward", "dtype", "parity", "ms", "plain PyTorch, ms", "speed-up"]
    print_table(headers, rows)
    if failed:
        raise ValueError(f"results differ from the fp64 reference: {'; '.join(failed)}")

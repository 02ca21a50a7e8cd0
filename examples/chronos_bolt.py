"""Fine-tuning Chronos-Bolt on a generated series, after `tsfast.convert`.

It needs chronos-forecasting, and downloads amazon/chronos-bolt-tiny (35 MB).
"""

import argparse
import copy
import time
from typing import Any

import torch
from chronos import BaseChronosPipeline
from torch import Tensor

import tsfast

from .compare import DEVICE

CONTEXT, HORIZON, BATCH = 256, 64, 16


def demand(steps: int) -> Tensor:
    """Hourly, with a peak every 14 days: too rare for the pretrained model to see it recur."""
    hours = torch.arange(steps)
    day = torch.sin(hours * (2 * torch.pi / 24))
    cycle = (hours % 336) / 336
    return 10 + day + 3 * cycle + 5 * (cycle > 0.9) + 0.1 * torch.randn(steps)


def loss_on(model: Any, windows: Tensor) -> Tensor:
    return model(context=windows[:, :CONTEXT], target=windows[:, CONTEXT:]).loss


def fine_tune(model: Any, windows: Tensor, steps: int) -> float:
    """Returns the median seconds of a step, which leaves out compiling the kernels."""
    optimizer = torch.optim.AdamW(model.train().parameters(), 3e-4, fused=True)
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        loss_on(model, windows[torch.randint(len(windows), (BATCH,))]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()  # waits for a GPU
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
    model.eval()
    return sorted(times)[len(times) // 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--out", help="a folder to save the fine-tuned model in")
    args = parser.parse_args()

    torch.manual_seed(0)
    past, future = demand(24_000).to(DEVICE).split([20_000, 4_000])
    training = past.unfold(0, CONTEXT + HORIZON, 1)
    held_out = future.unfold(0, CONTEXT + HORIZON, HORIZON)

    pipeline = BaseChronosPipeline.from_pretrained("amazon/chronos-bolt-tiny", device_map=DEVICE)
    original = copy.deepcopy(pipeline.model)
    model = tsfast.convert(pipeline.model)

    with torch.no_grad():
        print(f"held-out quantile loss, pretrained: {loss_on(model, held_out):.2f}")
    ours = fine_tune(model, training, args.steps)
    with torch.no_grad():
        print(f"held-out quantile loss, fine-tuned: {loss_on(model, held_out):.2f}")
    theirs = fine_tune(original, training, 5)
    print(f"{ours * 1e3:.0f} ms a step, and {theirs * 1e3:.0f} ms without tsfast.convert")

    if args.out:  # an ordinary checkpoint, which loads without tsfast
        model.save_pretrained(args.out)


if __name__ == "__main__":
    main()

"""Trains the member `zero_shot` on the CPU, and writes its weights.

One core generates series and one learns from them; no series is seen twice.
"""

import argparse
import itertools
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.utils.data import DataLoader

from tsfast.forecasting.zero_shot import WEIGHTS
from tsfast.forecasting.zero_shot.network import Layer, Network

from .batches import Batch, Steps

_REPORTED_STEPS = 1000


def _untrained() -> Network:
    """It gives the plain forecast. Its heads look at near tokens, the season and all cycles."""
    network = Network()
    bias = torch.zeros(3, 32)  # by head; the first 16 numbers meet `Layout.angles`
    bias[:, 13:15], bias[0, 10:13], bias[1, :3], bias[2, :10] = 2.2, 2.2, 2.0, 1.7
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, Layer):
                layer.query.bias.copy_(bias.flatten())
                layer.key.bias.copy_(bias.flatten())
        network.head.weight.zero_()
        network.head.bias.zero_()
    return network


def _optimisers(network: Network) -> list[torch.optim.Optimizer]:
    matrices, others = list[Tensor](), list[Tensor]()
    for name, weight in network.named_parameters():
        (matrices if weight.ndim == 2 and name != "head.weight" else others).append(weight)
    return [
        torch.optim.Muon(matrices, lr=1.5e-3, weight_decay=0.03),
        torch.optim.AdamW(others, lr=6e-4, betas=(0.9, 0.98), weight_decay=0.0, fused=True),
    ]


@torch.compile(dynamic=False)
def _losses(network: Network, batch: Batch) -> Tensor:
    """The logarithm of each series' absolute error, since series are compared by ratios."""
    with torch.autocast("cpu", torch.bfloat16):
        errors = (network(batch.tokens) - batch.targets).abs()
    return ((errors * batch.weights).mean((1, 2)) + 0.1).log()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.zero_shot", description=__doc__)
    parser.add_argument("--steps", type=int, default=48_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=WEIGHTS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    network = _untrained()
    optimisers = _optimisers(network)

    def rate(step: int) -> float:
        return min((step + 1) / 100, 1, (1 - step / args.steps) / 0.7)

    schedules = [torch.optim.lr_scheduler.LambdaLR(own, rate) for own in optimisers]
    steps = DataLoader(Steps(args.seed), None, num_workers=1, prefetch_factor=16)
    began, total = time.monotonic(), 0.0
    for step, batches in enumerate(itertools.islice(steps, args.steps), 1):
        loss = torch.cat([_losses(network, batch) for batch in batches]).mean()
        network.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, error_if_nonfinite=True)
        for optimiser, schedule in zip(optimisers, schedules, strict=True):
            optimiser.step()
            schedule.step()
        total += loss.item()
        if step % _REPORTED_STEPS == 0 or step == args.steps:
            seconds, count = time.monotonic() - began, (step - 1) % _REPORTED_STEPS + 1
            print(f"step {step}: loss {total / count:.4f}, {seconds:.0f} s", flush=True)
            total = 0.0
            save_file({name: x.half() for name, x in network.state_dict().items()}, args.out)


if __name__ == "__main__":
    main()

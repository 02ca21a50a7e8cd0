"""What the examples share: the step time beside the same upgrade in plain PyTorch."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tsfast.diagnostics.timing import race

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def compare(models: dict[str, nn.Module], loss: Callable[[Any], Tensor]) -> None:
    """`models` holds "original", and the upgrade as "tsfast" and as "plain PyTorch"."""
    ours, plain = (models[name].to(DEVICE).eval() for name in ("tsfast", "plain PyTorch"))
    plain.load_state_dict(ours.state_dict())
    torch.testing.assert_close(loss(ours), loss(plain), rtol=1e-3, atol=0)

    def step_of(model: nn.Module) -> Callable[[], None]:
        optimizer = torch.optim.AdamW(model.to(DEVICE).train().parameters(), 1e-4, fused=True)

        def step() -> None:
            loss(model).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    times = race({name: step_of(model) for name, model in models.items()}, seconds=2)
    medians = {name: statistics.median(own) for name, own in times.items()}
    for name, median in medians.items():
        print(
            f"{name:>14}: {median * 1e3:7.1f} ms a step, {median / medians['tsfast']:.1f}x tsfast's"
        )

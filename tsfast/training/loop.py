"""The training loop, for every model and objective."""

import contextlib
import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from ..data.windows import Batch, Windows
from ..nn.graphs import Replayed, check_recordable
from .runs import Metrics
from .settings import Settings
from .team import Team

CHECKPOINT_SECONDS = 60.0
_STEPS_PER_LOOK = 10  # at the loss, which on a GPU makes the host wait
_MOST_SHUFFLED = 2**24  # windows; more are visited in strides, which need no memory
_SLOW_SHARE = 0.1  # of the learning rate


class Objective(Protocol):
    def weight(self, batch: Batch) -> Tensor | float:
        """How much the batch counts in a mean over batches."""

    def measure(
        self, model: Any, batch: Batch, generator: torch.Generator | None
    ) -> dict[str, Tensor]:
        """The mean "loss", and anything else to log. Validation passes a `generator` for masks."""


@dataclasses.dataclass
class _State:
    step: int = 0
    best_epoch: int = 0
    best_loss: float = math.inf
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    loss_sum: float = 0.0  # since the last validation
    loss_steps: int = 0
    seconds: float = 0.0


def _seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def _order(count: int, seed: int) -> Callable[[int, int], Tensor]:
    """A permutation of the windows, read by slices."""
    if count <= _MOST_SHUFFLED:
        order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
        return lambda start, stop: order[start:stop]
    stride = int(count * 0.618) + seed % (count // 100)
    while math.gcd(stride, count) > 1:
        stride += 1
    return lambda start, stop: torch.tensor(
        [(seed + n * stride) % count for n in range(start, stop)]
    )


@torch.no_grad()
def mean_measures(
    model: nn.Module,
    objective: Objective,
    windows: Windows,
    team: Team,
    batch_size: int | None = None,
) -> dict[str, float]:
    """Over all windows, each counted once."""
    model.eval()

    def measure(start: int, batch: Batch) -> dict[str, Tensor]:
        return objective.measure(model, batch, torch.Generator(team.device).manual_seed(start))

    names = list(measure(0, windows[torch.tensor([0])]))  # a process may get no batch
    sums = torch.zeros(len(names) + 1, dtype=torch.float64)
    for start, batch in team.batches(windows, batch_size):
        values = torch.stack([*measure(start, batch).values(), batch.x.new_ones(())])
        sums += (values * objective.weight(batch)).cpu()
    *totals, weight = team.total(sums).tolist()
    if weight == 0:
        raise ValueError(
            "every value to be scored in a part of the split is missing; choose another split"
        )
    return {name: total / weight for name, total in zip(names, totals, strict=True)}


def set_where_present(model: nn.Module, name: str, value: object) -> None:
    for module in model.modules():
        if hasattr(module, name):
            setattr(module, name, value)


def _check_scale(model: nn.Module, settings: Settings, team: Team, batch_size: int) -> None:
    shares_windows = any(hasattr(module, "sequence_group") for module in model.modules())
    if team.sequence_group is not None and not shares_windows:
        raise ValueError(f"sequence_parallel does not work with {type(model).__name__}")
    if batch_size < (parts := team.data_ranks * settings.accumulate):
        raise ValueError(
            f"batch_size must be at least {parts}, one window for each process and part; "
            f"a batch has {batch_size}"
        )
    if settings.cuda_graph:
        check_recordable(team.device)
        if team.ranks > 1 or settings.checkpointing:
            raise ValueError("cuda_graph works in one process, and without checkpointing")


class Loop:
    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        windows: Windows,
        settings: Settings,
        team: Team,
        slow: Sequence[Tensor],
    ) -> None:
        self.model, self.objective, self.windows = model.to(team.device), objective, windows
        self.settings, self.team, self.state = settings, team, _State()
        self.batch_size = min(settings.batch_size, len(windows))
        _check_scale(model, settings, team, self.batch_size)
        self.per_epoch = len(windows) // self.batch_size  # each epoch leaves other windows over
        self.total = settings.epochs * self.per_epoch
        self.total = min(self.total, settings.max_steps or self.total)

        self.parameters = [p for p in model.parameters() if p.requires_grad]
        slowed, groups = set(slow), []
        for is_slow, share in ((False, 1.0), (True, _SLOW_SHARE)):
            members = [p for p in self.parameters if (p in slowed) == is_slow]
            groups.append({"params": members, "initial_lr": settings.learning_rate * share})
        self.optimizer = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
        self.average = None
        if settings.average:
            self.average = AveragedModel(model, multi_avg_fn=self._blend)
        self.judged = model if self.average is None else self.average.module
        self.best: dict[str, Tensor] = {}
        self.differentiate: Callable[..., Tensor] = self._differentiate
        if settings.cuda_graph:
            self.differentiate = Replayed(self._differentiate, self.parameters)

    def _blend(self, averaged: Any, current: Any, count: Tensor | int) -> None:
        """An exponential average that forgets faster at first, while the weights are poor."""
        share = max(1 / (self.settings.average * self.per_epoch), 4 / (self.state.step + 4))
        get_ema_multi_avg_fn(1 - min(share, 1.0))(averaged, current, count)

    def checkpoint(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        parts = {"model": self.model.state_dict(), "best": self.best}
        if self.average is not None:
            parts["average"] = self.judged.state_dict()
        for number, moments in self.optimizer.state_dict()["state"].items():
            parts[f"optimizer {number}"] = moments
        tensors = {f"{part}/{name}": x for part, own in parts.items() for name, x in own.items()}
        return tensors, dataclasses.asdict(self.state)

    def restore(self, tensors: dict[str, Tensor], state: dict[str, Any], path: Path) -> None:
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, x in tensors.items():
            part, _, name = key.partition("/")
            parts[part][name] = x
        try:
            self.state, self.best = _State(**state), parts.pop("best", {})
            self.judged.load_state_dict(parts.pop("average", parts["model"]))
            self.model.load_state_dict(parts.pop("model"))
        except (TypeError, RuntimeError) as error:
            raise ValueError(f"{path} is damaged, or another run's: {error}") from error
        moments = {int(part.split()[1]): own for part, own in parts.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        if self.average is not None:
            self.average.n_averaged.fill_(self.state.step)

    def _differentiate(self, *fields: Tensor | None) -> Tensor:
        """Returns this group's part of the batch's loss."""
        team, accumulate, batch = self.team, self.settings.accumulate, Batch._make(fields)
        parts, size = team.data_ranks * accumulate, len(batch.x)
        whole, loss = self.objective.weight(batch) + 1e-30, batch.x.new_zeros(())
        halved = self.settings.precision == "bf16"
        for number in range(team.data_rank * accumulate, (team.data_rank + 1) * accumulate):
            part = batch.part(slice(size * number // parts, size * (number + 1) // parts))
            # Inside another autocast, cached casts of the weights would outlive the step.
            with torch.autocast(team.device.type, torch.bfloat16, halved, cache_enabled=False):
                own = self.objective.measure(self.model, part, None)["loss"]
            own = own * (self.objective.weight(part) / whole)
            own.backward()
            loss += own.detach()
        return loss

    def step(self, batch: Batch) -> Tensor:
        # Seeding each step anew lets a resumed run draw what an unbroken one would.
        seed = _seed(self.settings.seed, self.state.step, self.team.rank)
        torch.default_generator.manual_seed(seed)
        if self.team.device.type != "cpu":
            torch.get_device_module(self.team.device).manual_seed(seed)
        loss = self.differentiate(*batch)
        self.team.sum_gradients(self.parameters)
        if self.settings.clip:
            nn.utils.clip_grad_norm_(self.parameters, self.settings.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.average is not None:
            self.average.update_parameters(self.model)
        self.state.step += 1
        return loss

    def _check(self, name: str, loss: float) -> None:
        if math.isfinite(loss):
            return
        cause = "the weights diverged, so lower the learning rate"
        if all(p.abs().max() < 1e4 for p in self.parameters):
            cause = "the model overflowed, so look for extreme values in the data"
        raise FloatingPointError(
            f"the {name} loss became {loss} by step {self.state.step}: {cause}"
        )

    def _end_epoch(self, epoch: int, validation: Windows | None) -> None:
        state = self.state
        entry = {"epoch": epoch, "step": state.step, "train": state.loss_sum / state.loss_steps}
        line = f"epoch {epoch}: training loss {entry['train']:.4f}"
        if validation is not None:
            measures = mean_measures(self.judged, self.objective, validation, self.team)
            self._check("validation", loss := measures.pop("loss"))
            entry |= {"validation": loss} | measures
            line += f", validation loss {loss:.4f}"
            line += "".join(f", {name} {value:.3f}" for name, value in measures.items())
        state.history.append(entry)
        state.loss_sum, state.loss_steps = 0.0, 0
        if validation is None or loss < state.best_loss:
            state.best_epoch, state.best_loss = epoch, entry.get("validation", math.inf)
            weights = self.judged.state_dict()
            self.best = {name: x.to("cpu", copy=True) for name, x in weights.items()}
        self.team.console.print(line)

    def _steps(self, epoch: int, schedule: LambdaLR) -> Iterator[float]:
        """Trains to the end of the epoch, and yields the mean loss every few steps."""
        state, size = self.state, self.batch_size
        order = _order(len(self.windows), _seed(self.settings.seed, epoch - 1))
        end = min(self.total, epoch * self.per_epoch)
        self.model.train()
        while state.step < end:
            began, losses = time.monotonic(), []
            for _ in range(min(_STEPS_PER_LOOK, end - state.step)):
                start = state.step % self.per_epoch * size
                losses.append(self.step(self.windows[order(start, start + size)]))
                schedule.step()
            self._check("training", recent := self.team.total(torch.stack(losses).sum()).item())
            state.loss_sum += recent
            state.loss_steps += len(losses)
            state.seconds += time.monotonic() - began
            if state.step < end:
                yield recent / len(losses)

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        """Sets up the model and torch, and leaves the caller's generators as they were."""
        device = self.team.device
        accelerators = [] if device.type == "cpu" else [device]
        set_where_present(self.model, "checkpointing", self.settings.checkpointing)
        for model in (self.model, self.judged):
            set_where_present(model, "sequence_group", self.team.sequence_group)
        with (
            torch.accelerator.device_index(device.index),
            torch.random.fork_rng(accelerators, device_type=device.type),
            torch.enable_grad(),
        ):
            yield

    def run(self, validation: Windows | None) -> Iterator[None]:
        """Trains to the end, pausing wherever a checkpoint is due."""
        state, settings = self.state, self.settings
        schedule = LambdaLR(
            self.optimizer,
            lambda step: settings.rate_factor(step, self.per_epoch, self.total),
            last_epoch=state.step - 1,
        )
        with self._training(), self.team.progress() as bar:
            line = bar.add_task("training", total=self.total, completed=state.step)
            while state.step < self.total:
                epoch, paused_at = state.step // self.per_epoch + 1, time.monotonic()
                if epoch - state.best_epoch > settings.patience:
                    break
                for loss in self._steps(epoch, schedule):
                    text = f"epoch {epoch}, loss {loss:.4f}"
                    bar.update(line, description=text, completed=state.step)
                    due = time.monotonic() - paused_at > CHECKPOINT_SECONDS
                    # Weights that have just diverged are reported by the next loss.
                    if due and all(p.isfinite().all() for p in self.parameters):
                        yield
                        paused_at = time.monotonic()
                self._end_epoch(epoch, validation)
                bar.update(line, completed=state.step)
                yield
        self.model.load_state_dict(self.best)
        self.model.eval()

    def course(self) -> Metrics:
        state = self.state
        return {
            "best_epoch": state.best_epoch,
            "training_seconds": state.seconds,
            "history": state.history,
        }

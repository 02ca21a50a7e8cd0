"""The training loop, for every model and task."""

import contextlib
import copy
import dataclasses
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..data.windows import Batch, Windows
from ..nn.graphs import Replayed, check_recordable
from ..reference.transformer import Encoder
from .runs import CHECKPOINT, DESCRIPTION, METRICS, Run, check_free, remove
from .storage import read_tensors, write_tensors
from .team import Team, TrainingTeam

CHECKPOINT_SECONDS = 60.0
_STEPS_PER_LOOK = 10  # at the loss, which on a GPU makes the host wait
_MOST_SHUFFLED = 2**24  # windows; more are visited in strides, which need no memory


class Task(Protocol):
    def weight(self, batch: Batch) -> Tensor | float:
        """How much the batch counts in a mean over batches."""

    def measure(
        self, model: Any, batch: Batch, generator: torch.Generator | None
    ) -> dict[str, Tensor]:
        """The mean "loss", and anything else to log. Validation passes a `generator` for masks."""


class Output(NamedTuple):
    """Where a run is stored while it trains."""

    folder: Path | None = None
    resume: bool = False
    overwrite: bool = False
    show_progress: bool = True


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
    stride = next(
        s
        for s in range(int(count * 0.618) + seed % (count // 100), 2 * count)
        if math.gcd(s, count) == 1
    )
    return lambda start, stop: torch.tensor(
        [(seed + n * stride) % count for n in range(start, stop)]
    )


@torch.no_grad()
def mean_measures(model: Any, task: Task, windows: Windows, team: Team) -> dict[str, float]:
    """Over all windows, each counted once."""
    model.eval()

    def measure(start: int, batch: Batch) -> dict[str, Tensor]:
        return task.measure(model, batch, torch.Generator(team.device).manual_seed(start))

    names = list(measure(0, windows[torch.zeros(1, dtype=torch.int64)]))
    sums = torch.zeros(len(names) + 1, dtype=torch.float64)
    for start, batch in team.batches(windows):
        values = torch.stack([*measure(start, batch).values(), batch.x.new_ones(())]) * task.weight(
            batch
        )
        sums += values.cpu()
    *totals, weight = team.total(sums).tolist()
    if weight == 0:
        raise ValueError(
            "every value to be scored in a part of the split is missing; choose another split"
        )
    return {name: total / weight for name, total in zip(names, totals, strict=True)}


class _Trainer:
    def __init__(
        self, run: Run, task: Task, team: TrainingTeam, folder: Path | None, slow: list[Tensor]
    ) -> None:
        self.run, self.task, self.team, self.folder = run, task, team, folder
        self.settings, self.model, self.state = run.settings, run.model.to(team.device), _State()
        for module in self.model.modules():
            if isinstance(module, Encoder):
                module.checkpointing = self.settings.checkpointing
        self.judged = copy.deepcopy(self.model) if self.settings.average else self.model
        self.model.sequence_group = self.judged.sequence_group = team.sequence_group
        self.parameters = [p for p in self.model.parameters() if p.requires_grad]
        groups = [
            {
                "params": [p for p in self.parameters if (id(p) in set(map(id, slow))) == is_slow],
                "share": share,
            }
            for is_slow, share in ((False, 1.0), (True, 0.1))
        ]
        self.optimizer = torch.optim.AdamW(
            groups, weight_decay=self.settings.weight_decay, fused=True
        )
        self.wrapped = team.accelerator.prepare_model(self.model)
        graphed = self.settings.cuda_graph
        self.replayed = Replayed(self._differentiate, self.parameters) if graphed else None
        self.best: dict[str, Tensor] = {}
        self.saved_at = time.monotonic()

    def _weights(self) -> dict[str, dict[str, Tensor]]:
        averaged = {} if self.judged is self.model else self.judged.state_dict()
        return {"model": self.model.state_dict(), "average": averaged, "best": self.best}

    def save(self) -> None:
        self.saved_at = time.monotonic()
        if self.folder is None or self.team.rank:
            return
        parts = self._weights() | {
            f"optimizer {n}": state for n, state in self.optimizer.state_dict()["state"].items()
        }
        tensors = {f"{part}/{name}": x for part, own in parts.items() for name, x in own.items()}
        if all(
            x.isfinite().all() for x in parts["model"].values()
        ):  # else the next loss reports it
            write_tensors(self.folder / CHECKPOINT, tensors, dataclasses.asdict(self.state))

    def restore(self, path: Path) -> None:
        tensors, notes = read_tensors(path)
        parts: dict[str, dict[str, Tensor]] = {}
        for key, x in tensors.items():
            part, _, name = key.partition("/")
            parts.setdefault(part, {})[name] = x
        self.state, self.best = _State(**notes), parts.pop("best", {})
        self.judged.load_state_dict(parts.pop("average", parts["model"]))
        self.model.load_state_dict(parts.pop("model"))
        moments = {int(part.split()[1]): state for part, state in parts.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})

    def _differentiate(self, *fields: Any) -> Tensor:
        team, settings, batch = self.team, self.settings, Batch(*fields)
        pieces, size = team.data_ranks * settings.accumulate, len(batch.x)
        whole, loss = self.task.weight(batch), batch.x.new_zeros(())
        for piece in range(
            team.data_rank * settings.accumulate, (team.data_rank + 1) * settings.accumulate
        ):
            part = batch.part(slice(size * piece // pieces, size * (piece + 1) // pieces))
            more = (piece + 1) % settings.accumulate
            with team.accelerator.no_sync(self.wrapped) if more else contextlib.nullcontext():
                with torch.autocast(team.device.type, torch.bfloat16, settings.precision == "bf16"):
                    own = self.task.measure(self.wrapped, part, None)["loss"]
                own = own * (self.task.weight(part) / (whole + 1e-30))
                team.accelerator.backward(own * team.data_ranks)
            loss += own.detach()
        return loss

    def step(self, batch: Batch, rate: float, per_epoch: int) -> Tensor:
        """Returns this group's part of the batch's loss."""
        settings, step = self.settings, self.state.step
        # Seeding each step anew lets a resumed run draw what an unbroken one would.
        torch.manual_seed(_seed(settings.seed, step, self.team.rank))
        loss = (self.replayed or self._differentiate)(*batch)
        if settings.clip:
            torch.nn.utils.clip_grad_norm_(self.parameters, settings.clip, foreach=True)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["share"]
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.judged is not self.model:
            share = min(1.0, max(1 / (settings.average * per_epoch), 4 / (step + 4)))
            with torch.no_grad():
                torch._foreach_lerp_(
                    list(self.judged.parameters()), list(self.model.parameters()), share
                )
        self.state.step += 1
        return loss

    def check(self, name: str, loss: float) -> None:
        if math.isfinite(loss):
            return
        kept = (
            f"the best weights, of epoch {self.state.best_epoch}, are kept"
            if self.best and self.folder
            else "no weights were kept"
        )
        broken = not all(p.isfinite().all() and p.abs().max() < 1e4 for p in self.parameters)
        cause = (
            "the weights diverged, so lower the learning rate"
            if broken
            else "the model overflowed, so look for extreme values in the data"
        )
        raise ValueError(
            f"the {name} loss became {loss} by step {self.state.step}: {cause}; {kept}"
        )

    def validate(self, windows: Windows, epoch: int) -> None:
        state, measures = self.state, mean_measures(self.judged, self.task, windows, self.team)
        self.check("validation", loss := measures.pop("loss"))
        entry = {
            "epoch": epoch,
            "step": state.step,
            "train": state.loss_sum / state.loss_steps,
            "validation": loss,
        }
        state.history.append(entry | measures)
        state.loss_sum, state.loss_steps = 0.0, 0
        if improved := loss < state.best_loss:
            state.best_epoch, state.best_loss = epoch, loss
            self.best = {
                name: x.detach().to("cpu", copy=True)
                for name, x in self.judged.state_dict().items()
            }
        self.save()
        if improved and self.folder and not self.team.rank:
            self.run.update(self.folder, self.best)
        others = "".join(f", {name} {value:.3f}" for name, value in measures.items())
        self.team.console.print(
            f"epoch {epoch}: training loss {entry['train']:.4f}, validation loss {loss:.4f}{others}"
        )

    def fit(self, train: Windows, validation: Windows) -> None:
        settings, state, team = self.settings, self.state, self.team
        size = min(settings.batch_size, len(train))
        if size < (parts := team.data_ranks * settings.accumulate):
            raise ValueError(f"a batch of {size} windows cannot be cut into {parts} parts")
        per_epoch = len(train) // size  # the windows left over differ from epoch to epoch
        total = min(settings.epochs * per_epoch, settings.max_steps or math.inf)
        clock = time.monotonic()
        with team.progress() as bar:
            line = bar.add_task("training", total=total, completed=state.step)
            while (
                state.step < total
                and state.step // per_epoch - state.best_epoch < settings.patience
            ):
                epoch = state.step // per_epoch
                order, end = (
                    _order(len(train), _seed(settings.seed, epoch)),
                    min(total, (epoch + 1) * per_epoch),
                )
                self.model.train()
                losses = []
                while state.step < end:
                    start = state.step % per_epoch * size
                    rate = settings.learning_rate * settings.rate_factor(
                        state.step, per_epoch, int(total)
                    )
                    losses.append(self.step(train[order(start, start + size)], rate, per_epoch))
                    bar.advance(line)
                    if state.step % _STEPS_PER_LOOK and state.step < end:
                        continue
                    self.check("training", recent := team.total(torch.stack(losses).sum()).item())
                    bar.update(
                        line, description=f"epoch {epoch + 1}, loss {recent / len(losses):.4f}"
                    )
                    state.loss_sum, state.loss_steps = (
                        state.loss_sum + recent,
                        state.loss_steps + len(losses),
                    )
                    state.seconds, clock, losses = (
                        state.seconds + time.monotonic() - clock,
                        time.monotonic(),
                        [],
                    )
                    if state.step < end and clock - self.saved_at > CHECKPOINT_SECONDS:
                        self.save()
                self.validate(validation, epoch + 1)


def check_output(run: Run, output: Output) -> bool:
    """Whether the run continues the one in its folder. Nothing is overwritten unasked."""
    if output.folder is None:
        return False
    if output.resume and (output.folder / DESCRIPTION).exists():
        run.check_continues(output.folder)
        return True
    if not output.overwrite:
        check_free(output.folder, "--resume or --overwrite")
    return False


def train(
    run: Run,
    task: Task,
    windows: tuple[Windows, Windows],
    team: TrainingTeam,
    output: Output,
    slow: list[Tensor] | None = None,
) -> dict[str, Any]:
    """Leaves the model with its best weights, and returns the course of the training.

    The `slow` parameters get a tenth of the learning rate.
    """
    if team.sequence_group is not None and run.name != "emaformer":
        raise ValueError("sequence_parallel works with emaformer only")
    if run.settings.batch_size < (parts := team.data_ranks * run.settings.accumulate):
        raise ValueError(
            f"batch_size must be at least {parts}, one window for each process and part"
        )
    if run.settings.cuda_graph:
        check_recordable(team.device)
        if team.ranks > 1 or run.settings.checkpointing:
            raise ValueError("cuda_graph works in one process, and without checkpointing")
    folder, continues = output.folder, check_output(run, output)
    trainer = _Trainer(run, task, team, folder, slow or [])
    if folder and continues and (folder / CHECKPOINT).exists():
        trainer.restore(folder / CHECKPOINT)
        team.console.print(f"resuming after step {trainer.state.step}")
    team.accelerator.wait_for_everyone()  # all have read the folder before one writes to it
    if folder and not team.rank and continues:
        remove(folder, METRICS)
        run.update(folder, trainer.best or None)
    elif folder and not team.rank:
        run.start(folder)
    with torch.random.fork_rng([team.device] if team.device.type == "cuda" else []):
        trainer.fit(*windows)
    run.model.load_state_dict(trainer.best)
    run.model.eval()
    team.accelerator.free_memory()
    state = trainer.state
    return {
        "best_epoch": state.best_epoch,
        "training_seconds": state.seconds,
        "history": state.history,
    }

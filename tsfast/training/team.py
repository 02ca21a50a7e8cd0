"""The processes that work on a run, and each one's share."""

import functools
import gc
import os
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from rich import progress
from rich.console import Console
from torch import Tensor

from ..data.series import Table
from ..data.windows import Batch, Windows

_EVALUATION_NUMBERS = 2**15  # in a batch's input, which keeps a model's activations in cache
T = TypeVar("T")


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def find_device(name: str | torch.device | None) -> torch.device:
    """The device of that name, if this machine has it."""
    best = default_device()
    names = ["cpu"]
    if best.type != "cpu":
        names += [best.type, *(f"{best.type}:{n}" for n in range(torch.accelerator.device_count()))]
    if name is not None and str(name) not in names:
        raise ValueError(f"device must be {' or '.join(names)} on this machine; got {name!r}")
    return torch.device(name or best)


class Team:
    """One process alone."""

    rank, ranks = 0, 1
    data_rank, data_ranks = 0, 1  # among the groups that take different windows
    sequence_group: "dist.ProcessGroup | None" = None  # the processes that share each window

    def __init__(self, show_progress: bool = False, device: str | None = None) -> None:
        self.device, self._show = find_device(device), show_progress

    def total(self, sums: Tensor) -> Tensor:
        """The sum over the groups."""
        return sums

    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Leaves every process with the gradient of the sum of the groups' losses."""

    def share(self, value: T) -> T:
        """The first process's value, once all have come here."""
        return value

    @functools.cached_property
    def console(self) -> Console:
        quiet = not self._show or self.rank > 0
        return Console(stderr=True, quiet=quiet, markup=False, highlight=False, soft_wrap=True)

    def report(self, table: Table) -> None:
        """Says what was read."""
        self.console.print(table.summary())
        for note in table.notes:
            self.console.print(f"note: {note}")

    def progress(self) -> progress.Progress:
        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
        )
        hidden = self.console.quiet or not (self.console.is_terminal or self.console.is_jupyter)
        return progress.Progress(
            *columns, console=self.console, transient=True, disable=hidden, refresh_per_second=2
        )

    def batches(self, windows: Windows, size: int | None = None) -> Iterator[tuple[int, Batch]]:
        """This group's share of all windows, in batches, each with the number of its first."""
        if size is None:
            room = _EVALUATION_NUMBERS * (1 if self.device.type == "cpu" else 8)
            columns = windows.store.series[0].values.shape[1]
            size = max(1, room // (windows.lookback * columns))
        elif size < 1:
            raise ValueError(f"batch_size must be at least 1; got {size}")
        for start in range(self.data_rank * size, len(windows), self.data_ranks * size):
            yield start, windows[torch.arange(start, min(start + size, len(windows)))]


class _Processes(Team):
    def __init__(self, show_progress: bool, device: str | None, sequence_parallel: int) -> None:
        super().__init__(show_progress, device)
        if self.device.type != "cpu":
            if self.device.index is None:
                local_rank = int(os.environ.get("LOCAL_RANK", "0"))
                self.device = find_device(f"{self.device.type}:{local_rank}")
            torch.accelerator.set_device_index(self.device.index)
        if not dist.is_initialized():
            dist.init_process_group(dist.get_default_backend_for_device(self.device))
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.data_rank, self._place = divmod(self.rank, sequence_parallel)
        self.data_ranks = self.ranks // sequence_parallel
        if sequence_parallel > 1:
            self.sequence_group = dist.new_subgroups(sequence_parallel)[0]

    def total(self, sums: Tensor) -> Tensor:
        # The processes of a group hold the same sums, so the first one speaks for it.
        own = sums.to(self.device) * (self._place == 0)
        dist.all_reduce(own)
        return own.to(sums.device)

    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        # After the backward pass, not during it as in DDP: NCCL can deadlock when this overlaps
        # the exchanges of a sequence group.
        grads = [p.grad for p in parameters if p.grad is not None]
        flat = torch.cat([grad.flatten() for grad in grads])
        dist.all_reduce(flat)
        flat *= self.data_ranks / self.ranks  # each process of a group has counted its loss
        for grad, summed in zip(grads, flat.split([g.numel() for g in grads]), strict=True):
            grad.copy_(summed.view_as(grad))

    def share(self, value: T) -> T:
        values = [value] * self.ranks
        dist.all_gather_object(values, value)
        return values[0]


def _grouped() -> bool:
    return dist.is_available() and dist.is_initialized()


def gather_team(show_progress: bool, device: str | None, sequence_parallel: int = 1) -> Team:
    """The processes that torchrun started, or one alone."""
    ranks = dist.get_world_size() if _grouped() else int(os.environ.get("WORLD_SIZE", "1"))
    if ranks % sequence_parallel:
        raise ValueError(
            f"sequence_parallel must divide the number of processes, {ranks}; "
            f"got {sequence_parallel}. Start several with torchrun"
        )
    if ranks == 1:
        return Team(show_progress, device)
    return _Processes(show_progress, device, sequence_parallel)


def leave_process_group() -> bool:
    """Whether this process is the one that prints."""
    if not _grouped():
        return True
    first = dist.get_rank() == 0
    dist.barrier()
    dist.destroy_process_group()
    gc.collect()  # a group that outlives the interpreter aborts the process as it exits
    return first

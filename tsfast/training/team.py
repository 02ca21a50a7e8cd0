"""The processes that work on a run, and each one's share."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from rich import progress
from rich.console import Console
from torch import Tensor

from ..data.windows import Batch, Windows
from .runs import default_device

_EVALUATION_NUMBERS = 2**15  # in a batch's input, which keeps a model's activations in cache


class Team:
    """One process alone."""

    rank, ranks = 0, 1
    data_rank, data_ranks = 0, 1  # among the groups that take different windows
    counts = True  # whether this process reports for its group

    def __init__(self, show_progress: bool = False) -> None:
        self.device, self._show = default_device(), show_progress

    def total(self, sums: Tensor) -> Tensor:
        return sums

    @functools.cached_property
    def console(self) -> Console:
        return Console(
            stderr=True,
            quiet=not self._show or self.rank > 0,
            markup=False,
            highlight=False,
            soft_wrap=True,
        )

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
        numbers = windows.lookback * windows.store.series[0].values.shape[1]
        size = size or max(
            1, _EVALUATION_NUMBERS * (1 if self.device.type == "cpu" else 8) // numbers
        )
        for start in range(self.data_rank * size, len(windows), self.data_ranks * size):
            yield start, windows[torch.arange(start, min(start + size, len(windows)))]


class TrainingTeam(Team):
    """The processes that torchrun started, or one alone."""

    def __init__(self, sequence_parallel: int, show_progress: bool) -> None:
        from accelerate import Accelerator  # slow to import, and prediction has no use for it

        super().__init__(show_progress)
        self.accelerator = Accelerator(cpu=self.device.type == "cpu")
        self.device = self.device if self.device.type == "cpu" else self.accelerator.device
        self.rank, self.ranks = self.accelerator.process_index, self.accelerator.num_processes
        if self.ranks % sequence_parallel:
            raise ValueError(
                f"sequence_parallel must divide the number of processes, {self.ranks}; "
                f"got {sequence_parallel}. Start several with torchrun"
            )
        self.data_rank, self.data_ranks = (
            self.rank // sequence_parallel,
            self.ranks // sequence_parallel,
        )
        self.counts = self.rank % sequence_parallel == 0
        self.sequence_group: Any = (
            dist.new_subgroups(sequence_parallel)[0] if sequence_parallel > 1 else None
        )

    def total(self, sums: Tensor) -> Tensor:
        """The sum over the groups."""
        if self.ranks == 1:
            return sums
        return self.accelerator.reduce(sums.to(self.device) * self.counts, "sum").to(sums.device)

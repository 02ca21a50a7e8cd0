"""From a task to a trained and stored run."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor, nn

from ..data.windows import Windows
from . import folders
from .loop import Loop, Objective, set_where_present
from .runs import Metrics, Run
from .settings import Output, Settings
from .storage import read_tensors, write_tensors
from .team import Team

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Trainer:
    """What a task trains with. With a folder, each call of `train` is stored and can resume."""

    def __init__(self, run: Run, team: Team, folder: Path | None) -> None:
        self._run, self._team, self._folder, self._stage = run, team, folder, 0
        self._stored_epoch = 0  # of the weights in the folder

    def train(
        self,
        model: nn.Module,
        objective: Objective,
        train: Windows,
        validation: Windows | None,
        settings: Settings | None = None,
        slow: Sequence[Tensor] = (),
    ) -> Metrics:
        """Leaves the model with its best weights, or without validation its last ones.

        Returns the course of the training. The `slow` parameters get a tenth of the rate.
        """
        self._stage, self._stored_epoch = self._stage + 1, 0
        loop = Loop(model, objective, train, settings or self._run.settings, self._team, slow)
        if self._folder is not None:
            path = self._folder / folders.checkpoint_name(self._stage)
            if path.exists():
                loop.restore(*read_tensors(path), path)
                self._team.console.print(f"resuming after step {loop.state.step}")
        try:
            for _ in loop.run(validation):
                self._store(loop)
        except FloatingPointError as error:
            kept = "no weights were kept"
            if self._folder is not None and loop.best and model is self._run.model:
                epoch = loop.state.best_epoch
                kept = f"the best weights, of epoch {epoch}, are kept in {self._folder}"
            raise ValueError(f"{error}; {kept}") from None
        return loop.course()

    def _store(self, loop: Loop) -> None:
        if self._folder is None or self._team.rank:
            return
        for outdated in folders.checkpoints(self._folder)[self._stage :]:
            outdated.unlink()
        if not (self._folder / folders.DESCRIPTION).exists():
            folders.write(self._run, self._folder, None)
        write_tensors(self._folder / folders.checkpoint_name(self._stage), *loop.checkpoint())
        if loop.model is self._run.model and loop.state.best_epoch != self._stored_epoch:
            folders.write(self._run, self._folder, loop.best)
            self._stored_epoch = loop.state.best_epoch


class Task(Protocol):
    @property
    def run(self) -> Run:
        """With its model built."""

    def learn(self, trainer: Trainer) -> Metrics:
        """Trains the run's model, and scores it."""

    def figures(self) -> Mapping[str, "Figure"]:
        """Pictures of the trained model, by file name."""


def fit(task: Task, team: Team, output: Output) -> None:
    """Leaves the task's run trained, with its metrics, and in the output folder if there is one."""
    run, folder = task.run, None if team.rank else output.folder
    with contextlib.nullcontext() if folder is None else folders.locked(folder):
        workplace = team.share(folder and folders.prepare(run, folder, output))
        run.model.to(team.device)
        with torch.autocast(team.device.type, enabled=False):  # the settings decide, not the caller
            run.metrics = task.learn(Trainer(run, team, workplace))
        run.model.eval()
        set_where_present(run.model, "sequence_group", None)  # from here each process is alone
        team.share(None)  # all have read their checkpoints before those move
        if folder is None or workplace is None:
            return
        from . import plots  # Matplotlib is slow to import

        folders.write(run, workplace, run.model.state_dict())
        figures = {"loss.png": plots.losses(run.metrics)} if run.metrics.get("history") else {}
        for name, figure in {**figures, **task.figures()}.items():
            plots.save(figure, workplace / name)
        if workplace != folder:
            folders.promote(folder)

"""A task that the pipeline has never heard of: a linear forecaster, trained in stages."""

import dataclasses

import torch
from torch import nn

from tsfast.data.synthetic import generated_frame
from tsfast.training import folders, pipeline, preparation
from tsfast.training.runs import Facts, Run
from tsfast.training.settings import Options, Output, Settings
from tsfast.training.team import gather_team

FRAME = generated_frame(200)


@dataclasses.dataclass
class ToyRun(Run):
    task = "toy"
    evaluate = exported = None

    def make_model(self):
        return nn.Sequential(nn.Dropout(0.1), nn.Linear(12, self.arguments["width"]), nn.Tanh())


@dataclasses.dataclass
class ToyTask:
    run: Run
    parts: preparation.Parts
    stages: int

    def weight(self, batch):
        return len(batch.x)

    def measure(self, model, batch, generator):
        return {"loss": (model(batch.x.mT).sum(2) - batch.y[:, 0]).square().mean()}

    def learn(self, trainer):
        train, validation, _ = self.parts
        course = trainer.train(self.run.model, self, train, validation)
        for _ in range(self.stages - 1):
            trainer.train(self.run.model, self, train, None)
        return course

    def figures(self):
        return {}


def fit(out=None, *, resume=False, overwrite=False, frame=FRAME, stages=1, **given):
    options = Options.of(**given)
    settings = options.settings.over(Settings(epochs=2, batch_size=5, learning_rate=0.01))
    team = gather_team(False, settings.device)
    table = preparation.read(frame, options.reading, team)
    splits = preparation.split_series(table, settings, 12, 1, team)
    scalers, facts = preparation.fit_scalers(table, splits), Facts(fingerprint=table.fingerprint())
    run = ToyRun("linear", options.arguments({"width": 3}), settings, table.schema, scalers, facts)
    run.check_size()
    run.build()
    task = ToyTask(run, preparation.windows_of(run, splits, 12, 1, team), stages)
    pipeline.fit(task, team, Output(out, resume, overwrite))
    return run


def load(folder):
    return folders.load(folder, torch.device("cpu"), ToyRun, to="the test")


def same_weights(a, b):
    return all(map(torch.equal, a.model.state_dict().values(), b.model.state_dict().values()))

"""From a user's data and options to a trained forecaster."""

import dataclasses

import torch

from .. import models
from ..configs import Config, Count
from ..data.files import Source
from ..data.series import Table
from ..tasks.encoders import adopt_encoder, encoder_options
from ..training import pipeline, preparation
from ..training.preparation import Splits
from ..training.runs import Run
from ..training.settings import Arguments, Options, Output, Settings
from ..training.team import Team, gather_team
from . import choices
from .fitting import BlendTask, NetworkTask
from .parts import note_on_short_series, split_for_blend
from .run import MODELS, NETWORKS, ForecastFacts, ForecastRun, scaler_of
from .seasons import MOST_SEASON, Seasons, default_horizon, find_seasons

MOST_BLENDED_HORIZON = 5000
_DEFAULTS = {
    "emaformer": Settings(average=0.5),
    "freeformer": Settings(learning_rate=1e-4, schedule="halving", weight_decay=0.0, clip=None),
    "tsformer": Settings(learning_rate=5e-4, batch_size=64, average=0.5),
}


class Request(Config):
    """What is not given comes from the data."""

    model: str = "auto"
    lookback: Count | None = None
    horizon: Count | None = None

    def model_post_init(self, context: object) -> None:
        if self.model not in MODELS:
            raise ValueError(f"model must be one of {', '.join(MODELS)}; got {self.model!r}")


@dataclasses.dataclass
class _Plan:
    splits: Splits
    arguments: Arguments
    settings: Settings


def _seasons(table: Table) -> tuple[Seasons, int]:
    """Those that members follow, and that of the seasonal repeat, which may be longer."""
    untested = [one.values[: len(one) - len(one) // 4] for one in table.series]
    seasons = find_seasons(table.step, untested, max(map(len, table.series)))
    return seasons, table.step.season if table.step.season > MOST_SEASON else seasons.season


def horizon_for(table: Table, request: Request) -> int:
    """As given; or the rows at the end that hold known inputs; or what suits the step."""
    if request.horizon:
        return request.horizon
    rows, schema = max(map(len, table.series)), table.schema
    ahead = max(len(one.future) if one.future else 0 for one in table.series)
    if ahead and (schema.known or schema.holiday):
        return max(1, min(ahead, rows // 3))
    return default_horizon(table.step, _seasons(table)[1], rows)


def _plan_network(
    table: Table,
    request: Request,
    horizon: int,
    season: int,
    options: Options,
    team: Team,
    pretrained: Run | None,
) -> _Plan:
    name, settings = request.model, options.settings.over(_DEFAULTS[request.model])
    rows = max(map(len, table.series))
    lookback = request.lookback or choices.network_lookback(season, horizon, rows)
    splits = preparation.split_series(table, settings, lookback, horizon, team)
    defaults: Arguments = {"patch_len": min(12, lookback)} if name == "tsformer" else {}
    if name == "emaformer" and request.lookback is None:
        defaults = {"patch_len": max(1, lookback // 96)}
    if pretrained is not None:
        defaults = encoder_options(pretrained)
    sizes = {"lookback": lookback, "horizon": horizon, "channels": len(table.columns)}
    arguments = options.arguments(defaults, **sizes)
    if name == "emaformer":
        arguments["calendar"] = table.step.dated and arguments.get("calendar", True)
        arguments["holiday"] = bool(table.schema.holiday and arguments["calendar"])
    if name == "tsformer" and arguments["patch_len"] == "auto":
        arguments["patch_len"] = preparation.dominant_period(splits, lookback)
    return _Plan(splits, arguments, settings)


def _plan_blend(
    table: Table, request: Request, horizon: int, seasons: Seasons, options: Options, team: Team
) -> _Plan:
    if horizon > MOST_BLENDED_HORIZON:
        raise ValueError(
            f"horizon must be at most {MOST_BLENDED_HORIZON} for {request.model}; got {horizon}. "
            "A forecast can go on past its horizon, with steps"
        )
    splits = split_for_blend(table, options.settings, horizon, team)
    if note := note_on_short_series(table, seasons.season):
        table.notes.append(note)
        team.console.print(f"note: {note}")
    rows, channels = max(split.test for _, split in splits), len(table.columns)
    training = sum(split.train for _, split in splits)
    if (request.lookback or 0) > max(rows, 2 * seasons.season):
        raise ValueError(
            f"a lookback of {request.lookback} needs as many rows; the data has {rows}"
        )
    arguments: Arguments = {"horizon": horizon, "channels": channels}
    arguments |= choices.blend_arguments(
        request.model, options.model, seasons, request.lookback, horizon, rows, training * channels
    )
    if request.model == "auto":
        with torch.device("meta"):  # its options are checked even if the data is too short for it
            models.EMAformer(horizon=horizon, channels=1, **arguments["network"])
        if "emaformer" not in arguments["members"] and "members" not in options.model:
            team.console.print("note: too little data for a network; the other members forecast")
    defaults = choices.blend_settings(training * channels, training, channels)
    if "epochs" in options.settings.model_fields_set:
        defaults = defaults.model_copy(update={"max_steps": None})
    return _Plan(splits, arguments, options.settings.over(defaults))


def fit_table(
    table: Table,
    request: Request,
    options: Options,
    output: Output,
    team: Team,
    pretrained: Run | None = None,
    unfreeze: bool = False,
) -> ForecastRun:
    blended = request.model not in NETWORKS
    seasons, season = _seasons(table)
    if request.model == "seasonal_repeat":
        seasons = Seasons(season)
    horizon = horizon_for(table, request)
    if blended:
        plan = _plan_blend(table, request, horizon, seasons, options, team)
        season = plan.arguments["season"] if options.model.get("season") else season
    else:
        plan = _plan_network(table, request, horizon, season, options, team, pretrained)

    refits = plan.arguments.get("refit", False)
    facts = ForecastFacts(
        fingerprint=table.fingerprint(),
        seen={
            one.key: (str(one.times[0]), str(one.times[-1 if refits else split.validation - 1]))
            for one, split in plan.splits
        },
        season=season,
        asked=request.model_dump(exclude={"model"})
        | options.settings.model_dump(exclude_unset=True)
        | dict(options.model),
    )
    scalers = {one.key: scaler_of(one, split.train) for one, split in plan.splits}
    run = ForecastRun(request.model, plan.arguments, plan.settings, table.schema, scalers, facts)
    run.check_size()
    run.build()
    team.console.print(
        f"{run.name}: lookback {run.model.lookback}, horizon {horizon}, season {season}"
    )
    slow = [] if pretrained is None else adopt_encoder(run, pretrained, unfreeze)
    task = (BlendTask if blended else NetworkTask)(run, plan.splits, team, table.notes, slow)
    pipeline.fit(task, team, output)
    return run


def fit(
    source: Source,
    request: Request,
    options: Options,
    output: Output,
    show_progress: bool = True,
    pretrained: Run | None = None,
    unfreeze: bool = False,
) -> ForecastRun:
    team = gather_team(show_progress, options.settings.device, options.settings.sequence_parallel)
    table = preparation.read(source, options.reading, team)
    return fit_table(table, request, options, output, team, pretrained, unfreeze)

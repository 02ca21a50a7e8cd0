"""Times each interface as users meet it: tiny calls, layers, `Forecaster` and the commands."""

import argparse
import copy
import functools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

import tsfast
from tsfast.data.reading import read_table
from tsfast.data.series import Schema
from tsfast.data.synthetic import generated_frame
from tsfast.diagnostics import cases
from tsfast.diagnostics.timing import race, timed

from . import ROOT
from .machine import environment, keep_memory
from .peers import compile_peer
from .rows import OURS, Row, store

Call = Callable[[], object]
Jobs = Iterator[tuple[str, Callable[[], Row]]]  # a row's name, and what measures its other fields
_MODELS = ("emaformer", "freeformer", "tsformer")


def _race(ours: Call, peers: dict[str, Call] | None = None) -> Row:
    times = race({OURS: ours, **(peers or {})}, seconds=0.5)
    medians = {name: statistics.median(own) for name, own in times.items()}
    row: Row = {"seconds": medians.pop(OURS)}
    if medians:
        best = min(medians, key=medians.__getitem__)
        row |= {"beside": best, "beside_seconds": medians[best]}
    return row


def _once(call: Call) -> Row:
    return {"seconds": timed(call)}


def _tiny_calls() -> Jobs:
    x, weight, index = torch.randn(2, 8), torch.randn(4, 2), torch.tensor([[0], [2]])
    pred, q = torch.randn(2, 1, 2), torch.randn(1, 1, 4, 4)

    def picked() -> Tensor:
        return x.unfold(1, 2, 2).gather(1, index[..., None].expand(-1, -1, 2))

    pairs: dict[str, tuple[Call, Call]] = {
        "attention": (
            lambda: tsfast.attention(q, q, q),
            lambda: F.scaled_dot_product_attention(q, q, q),
        ),
        "ema": (lambda: tsfast.ema(x, 0.3), lambda: cases.ema_loop(x, 0.3, 1)),
        "patchify": (lambda: tsfast.patchify(x, 2, keep=index), picked),
        "patch_embed": (
            lambda: tsfast.patch_embed(x, weight, keep=index),
            lambda: F.linear(picked(), weight),
        ),
        "patch_loss": (
            lambda: tsfast.patch_loss(pred, x, index),
            lambda: F.l1_loss(pred, picked()),
        ),
    }

    def measure(ours: Call, plain: Call) -> Row:
        torch.testing.assert_close(ours(), plain())
        return _race(ours, {"plain PyTorch": plain})

    for name, pair in pairs.items():
        yield f"{name} on 16 numbers, forward", functools.partial(measure, *pair)


def _pass(module: Callable[[Tensor], Tensor], x: Tensor, training: bool) -> Call:
    if training:
        return lambda: module(x).square().mean().backward()
    return torch.no_grad()(lambda: module(x))


def _converted(
    shape: tuple[int, int, int], heads: int, training: bool, dropout: float, compiled: bool
) -> Row:
    torch.compiler.reset()
    x, width = torch.randn(shape), shape[2]
    layer = torch.nn.TransformerEncoderLayer(width, heads, 2 * width, dropout, batch_first=True)
    stock = torch.nn.TransformerEncoder(layer, 3, enable_nested_tensor=False).train(training)
    ours = tsfast.convert(copy.deepcopy(stock))
    if not dropout:
        with torch.set_grad_enabled(training):
            torch.testing.assert_close(ours(x), stock(x), rtol=1e-4, atol=1e-4)
    peers = {"before convert": _pass(stock, x, training)}
    if compiled:
        peers["compiled before convert"] = _pass(compile_peer(stock, "cpu"), x, training)
    return _race(_pass(ours, x, training), peers)


def _converted_encoders() -> Jobs:
    modes = {"dropout 0.1": (True, 0.1), "no dropout": (True, 0.0), "inference": (False, 0.0)}
    heads = {(1, 10, 32): 2, (5, 37, 200): 5, (32, 96, 128): 8, (2, 1100, 256): 2}
    for shape in heads:
        for name, mode in modes.items():
            compiled = shape == (32, 96, 128)
            job = functools.partial(_converted, shape, heads[shape], *mode, compiled)
            yield f"encoder {list(shape)}, {name}", job


def _layers() -> Jobs:
    def measure(name: str, x: Tensor, *args: object, **options: object) -> Row:
        ours = getattr(tsfast.nn, name)(*args, **options)
        twin = getattr(tsfast.reference, name)(*args, **options)
        twin.load_state_dict(ours.state_dict())
        torch.testing.assert_close(ours(x), twin(x), rtol=1e-4, atol=1e-4)
        return _race(_pass(ours, x, True), {"plain twin": _pass(twin, x, True)})

    for rows, steps in ((3, 50), (300, 700)):
        x = torch.randn(rows, steps, 5)
        ema = functools.partial(measure, "EMA", x, 0.3, learn=True, channels=5)
        yield f"nn.EMA {list(x.shape)}", ema
        embedding = functools.partial(measure, "PatchEmbedding", x.mT, 10, 64)
        yield f"nn.PatchEmbedding {list(x.mT.shape)}", embedding


def _forecasters(folder: Path) -> Jobs:
    frame = generated_frame(1000)

    @functools.cache
    def default() -> tsfast.Forecaster:
        return tsfast.Forecaster(horizon=24, progress=False, max_steps=10).fit(frame)

    def use_default(method: str, **options: object) -> Row:
        return _race(functools.partial(getattr(default(), method), frame, **options))

    def predict(model: str) -> Row:
        forecaster = tsfast.Forecaster(model, 96, 24, progress=False, max_steps=1).fit(frame)
        window = frame[-96:]
        return _race(lambda: forecaster.predict(window))

    def predict_many() -> Row:
        series = [frame[start : start + 200].assign(shop=start) for start in range(500)]
        forecaster = tsfast.Forecaster("tsformer", 96, 24, id="shop", progress=False, max_steps=1)
        forecaster.fit(pd.concat(series[:3]))
        return _once(functools.partial(forecaster.predict, pd.concat(series)))

    def read() -> Row:
        generated_frame(10**6).to_csv(path := folder / "large.csv", index=False)
        bare = functools.partial(pd.read_csv, path, parse_dates=["date"])
        return _race(lambda: read_table(path, Schema.of({})), {"pandas' read_csv alone": bare})

    yield "fit of the default blend, 10 steps", functools.partial(_once, default)
    yield "its predict", functools.partial(use_default, "predict")
    yield "its predict with two quantiles", lambda: use_default("predict", quantiles=[0.1, 0.9])
    yield "its evaluate", functools.partial(use_default, "evaluate")
    for model in _MODELS:
        yield f"predict on one window, {model}", functools.partial(predict, model)
    yield "predict on 500 series of 200 rows, tsformer", predict_many
    yield "reading and checking a million rows", read


def _python(*args: object, **variables: str) -> str:
    path = os.pathsep.join([str(ROOT), str(ROOT / "kernels")])
    environ = os.environ | variables | {"PYTHONPATH": path}
    command = [sys.executable, *map(str, args)]
    return subprocess.check_output(command, env=environ, text=True, stderr=subprocess.DEVNULL)


def _commands(folder: Path) -> Jobs:
    """Later commands read the runs of earlier ones."""
    generated_frame(1000).to_csv(data := folder / "data.csv", index=False)
    run, encoder, short = folder / "run", folder / "encoder", ["--max-steps", 10]
    emaformer = ["--model", "emaformer", "--lookback", 96, "--horizon", 24]
    commands: dict[str, list[object]] = {
        "--help": [],
        "train, 10 steps of EMAformer": [data, "--out", run, *emaformer, *short],
        "evaluate": [run, data],
        "predict": [run, data],
        "backtest": [run, data, "--origins", 3],
        "export": [run, "--out", folder / "model.onnx"],
        "pretrain, 10 steps": [data, "--out", encoder, *short],
        "finetune, 10 steps": [encoder, data, "--out", folder / "tuned", *short],
        "detect": [encoder, data],
    }
    for name, args in commands.items():
        call = functools.partial(_python, "-m", "tsfast", name.split(",")[0], *args)
        yield f"tsfast {name}", functools.partial(_once, call)


_FIRST_STEP = """
import torch
from tsfast.diagnostics import cases, timing
model, _ = cases.model_pair("EMAformer", (32, 96, 7))
print(timing.timed(cases.training_step(model, torch.randn(32, 96, 7))))
"""


def _first_steps(folder: Path) -> Jobs:
    def measure() -> Row:
        return {"seconds": float(_python("-c", _FIRST_STEP, NUMBA_CACHE_DIR=str(folder / "cache")))}

    for state in ("an empty", "a filled"):
        yield f"EMAformer's first step, with {state} compile cache", measure


def jobs(folder: Path) -> dict[str, Callable[[], Row]]:
    """What measures each row, by its name. `folder` takes the files that they need."""

    def row(name: str, family: str, job: Callable[[], Row]) -> Row:
        torch.manual_seed(0)
        return {"name": name, "family": family, **job(), **environment("cpu")}

    families = {
        "converted": [*_converted_encoders()],
        "calls": [*_tiny_calls(), *_layers()],
        "forecaster": [*_forecasters(folder)],
        "commands": [*_commands(folder), *_first_steps(folder)],
    }
    return {
        name: functools.partial(row, name, family, job)
        for family, own in families.items()
        for name, job in own
    }


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m bench interfaces", description=__doc__)
    parser.add_argument("--rows", type=Path, default=Path("runs/bench/rows.jsonl"))
    parser.add_argument("--only", default="", help="rows whose names start so")
    args = parser.parse_args(argv)
    keep_memory()
    with tempfile.TemporaryDirectory() as folder:
        for name, job in jobs(Path(folder)).items():
            if name.startswith(args.only):
                print(row := job(), flush=True)
                store(args.rows, row)

"""Each interface that users call, timed as they meet it: layers, `Forecaster` and the commands."""

import copy
import functools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import tsfast
from tsfast.data.series import Schema, read_table
from tsfast.data.synthetic import generated_frame
from tsfast.diagnostics import cases
from tsfast.diagnostics.timing import race, timed

from . import ROOT
from .measure import environment, store
from .memory import peak_bytes

# A name, and a function that measures the row's other fields.
Rows = Iterator[tuple[str, Callable[[], dict[str, Any]]]]


def _versus(
    ours: Callable[[], object], other: Callable[[], object], beside: str, **more: Any
) -> dict[str, Any]:
    own, theirs = map(statistics.median, race({"ours": ours, "other": other}, 1.0).values())
    return {"seconds": own, "beside": beside, "beside_seconds": theirs, **more}


def _alone(call: Callable[[], object], seconds: float, **more: Any) -> dict[str, Any]:
    return {"seconds": statistics.median(race({"": call}, seconds)[""]), **more}


def _second_run(call: Callable[[], object], **more: Any) -> dict[str, Any]:
    call()
    return {"seconds": timed(call), **more}


def _self_timed(call: Callable[[], str], most: float) -> dict[str, Any]:
    return {"seconds": float(call()), "most_seconds": most}


def _tiny_calls() -> Rows:
    x, weight, index = torch.randn(2, 8), torch.randn(4, 2), torch.tensor([[0], [2]])
    pred, q = torch.randn(2, 1, 2), torch.randn(1, 1, 4, 4)
    calls = {
        "ema": lambda: tsfast.ema(x, 0.3),
        "patchify": lambda: tsfast.patchify(x, 2, keep=index),
        "patch_embed": lambda: tsfast.patch_embed(x, weight, keep=index),
        "patch_loss": lambda: tsfast.patch_loss(pred, x, index),
        "attention": lambda: tsfast.attention(q, q, q),
    }
    for name, call in calls.items():
        limit = {} if name == "attention" else {"most_seconds": 30e-6}
        yield (
            f"a tiny {name}, forward",
            functools.partial(_alone, call, 0.3, **limit),
        )


def _converted(
    shape: tuple[int, int, int], heads: int, dropout: float | None, **more: Any
) -> dict[str, Any]:
    """Without `dropout`, inference."""
    layer = torch.nn.TransformerEncoderLayer(
        shape[2], heads, 2 * shape[2], dropout or 0.0, batch_first=True
    )
    stock, x = (
        torch.nn.TransformerEncoder(layer, 3, enable_nested_tensor=False).train(
            dropout is not None
        ),
        torch.randn(shape),
    )

    def call(model: Any) -> Callable[[], object]:
        return (
            torch.no_grad()(lambda: model(x))
            if dropout is None
            else lambda: model(x).square().mean().backward()
        )

    return _versus(
        call(tsfast.convert(copy.deepcopy(stock))), call(stock), "before convert", **more
    )


def _layers() -> Rows:
    yield (
        "converted encoder [32, 96, 128], training with dropout",
        lambda: _converted((32, 96, 128), 8, 0.1, least_ratio=2),
    )
    for shape, heads in (
        ((1, 10, 32), 2),
        ((2, 45, 64), 4),
        ((5, 37, 200), 5),
        ((32, 96, 128), 8),
        ((2, 1100, 256), 2),
    ):
        for name, dropout in (("training without dropout", 0.0), ("inference", None)):
            yield (
                f"converted encoder {list(shape)}, {name}",
                functools.partial(_converted, shape, heads, dropout, least_ratio=1),
            )
    for rows, steps in ((3, 50), (300, 700)):
        x = torch.randn(rows, steps, 5, requires_grad=True)
        for name, args, options in (
            ("EMA", (0.3,), {"learn": True, "channels": 5}),
            ("PatchEmbedding", (10, 64), {}),
        ):
            pair = [
                getattr(library, name)(*args, **options)
                for library in (tsfast.nn, tsfast.reference)
            ]
            given = x if name == "EMA" else x.detach().mT
            calls = [
                functools.partial(lambda layer, x: layer(x).sum().backward(), layer, given)
                for layer in pair
            ]
            yield (
                f"nn.{name} {list(given.shape)}",
                functools.partial(_versus, calls[0], calls[1], "its plain twin", least_ratio=1),
            )


def _attention_memory() -> dict[str, Any]:
    case = cases.attention_case(cases.Where(), (1, 8, 16384, 32), "tables")
    return {"mib": peak_bytes(case.call(case.ours), "cpu") / 2**20, "most_mib": 300}


def _epoch(name: str) -> dict[str, Any]:
    """The second and third epochs of `fit`, with validation and checkpoints."""
    frame = generated_frame(3000)
    frame = frame.join(frame.iloc[:, 1:].add_suffix(" squared") ** 2).assign(
        root=frame["load"] ** 0.5
    )
    with tempfile.TemporaryDirectory() as folder:
        forecaster = tsfast.Forecaster(name, progress=False, epochs=1).fit(frame, out=folder)
        step = cases.training_step(
            copy.deepcopy(forecaster.model).train(),
            torch.randn(forecaster.run.settings.batch_size, 96, 7),
        )
        first: Any = forecaster.metrics
        steps = first["history"][0]["step"]
        step()
        bare = timed(step, steps)
        forecaster.options["epochs"] = 3
        last: Any = forecaster.fit(frame, out=folder, resume=True).metrics
        bare = (bare + timed(step, steps)) / 2
    seconds = (last["training_seconds"] - first["training_seconds"]) / 2
    return {
        "seconds": seconds,
        "beside": "its bare steps",
        "beside_seconds": bare * steps,
        "least_ratio": 1 / 1.1,
    }


def _forecaster(folder: Path) -> Rows:
    frame = generated_frame(1000)

    def predict(name: str) -> dict[str, Any]:
        forecaster, window = (
            tsfast.Forecaster(name, progress=False, max_steps=1).fit(frame),
            frame[-96:],
        )
        return _alone(lambda: forecaster.predict(window), 0.5)

    def read() -> dict[str, Any]:
        generated_frame(10**6).to_csv(path := folder / "large.csv", index=False)
        return _versus(
            lambda: read_table(path, Schema()),
            lambda: pd.read_csv(path, parse_dates=["date"]),
            "pandas' read_csv",
        )

    for name in ("emaformer", "freeformer", "tsformer"):
        yield f"Forecaster.predict on one window, {name}", functools.partial(predict, name)
        yield f"an epoch of {name} with validation", functools.partial(_epoch, name)
    yield "reading a million rows", read


def _python(*args: object, **variables: str) -> str:
    command = [sys.executable, *map(str, args)]
    environ = (
        os.environ | variables | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")])}
    )
    return subprocess.run(command, env=environ, capture_output=True, text=True, check=True).stdout


def _commands(folder: Path) -> Rows:
    generated_frame(1000).to_csv(data := folder / "data.csv", index=False)
    run, encoder, short = folder / "run", folder / "encoder", ["--max-steps", 10, "--overwrite"]
    commands: dict[str, list[object]] = {
        "--help": [],
        "train, 10 steps": [data, "--out", run, *short],
        "evaluate": [run, data],
        "predict": [run, data],
        "export": [run, "--out", folder / "model.onnx", "--overwrite"],
        "pretrain, 10 steps": [data, "--out", encoder, *short],
        "finetune, 10 steps": [encoder, data, "--out", folder / "tuned", *short],
        "detect": [encoder, data],
    }
    for name, args in commands.items():
        call = functools.partial(_python, "-m", "tsfast", name.split(",")[0], *args)
        limit = {"most_seconds": 0.5} if name == "--help" else {}
        yield (
            f"tsfast {name}",
            functools.partial(_second_run, call, **limit),
        )


_FIRST_CALL = """
import time, torch
from tsfast.diagnostics import cases
step = cases.training_step(cases.model_pair("{name}", {shape})[0], torch.randn({shape}))
start = time.perf_counter()
step()
print(time.perf_counter() - start)
"""


def _first_calls(folder: Path) -> Rows:
    for name, shape in (("EMAformer", (32, 96, 7)), ("TSFormer", (128, 2016, 1))):
        call = functools.partial(
            _python,
            "-c",
            _FIRST_CALL.format(name=name, shape=shape),
            NUMBA_CACHE_DIR=str(folder / name),
        )
        for state, most in (("an empty", 20), ("a filled", 2)):
            yield (
                f"first step of {name}, with {state} compile cache",
                functools.partial(_self_timed, call, most),
            )


def run(path: Path, only: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        memory = [("memory of attention [1, 8, 16384, 32] with both tables", _attention_memory)]
        for rows in (
            _tiny_calls(),
            _layers(),
            memory,
            _forecaster(folder),
            _commands(folder),
            _first_calls(folder),
        ):
            for title, measure in rows:
                if title.startswith(only):
                    print(title, found := measure(), flush=True)
                    store(
                        path, {"name": title, "family": "interface", **found, **environment("cpu")}
                    )

"""Run folders: whatever fails, and whenever, no run is lost."""

import contextlib
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tsfast
from tsfast.training import folders, loop, plots

from . import toy
from .test_forecaster import FRAME, assert_same_weights, tiny

STORED = Path(__file__).parent / "stored"
FILES = {"run.json", "model.safetensors", "checkpoint.safetensors", "metrics.json", "loss.png"}


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(plots, "losses", lambda course: None)
    monkeypatch.setattr(plots, "save", lambda figure, path: path.write_text("a plot"))
    monkeypatch.setattr("os.fsync", lambda file: None)


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_at(call, owner, *names):
    """Yields a list, which is not empty afterwards if that call came."""
    calls, came = itertools.count(1), []

    def dying(original):
        def method(*args, **options):
            if next(calls) == call:
                came.append(True)
                raise Killed
            return original(*args, **options)

        return method

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for name in names:
            patch.setattr(owner, name, dying(getattr(owner, name)))
        yield came


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("model", ["emaformer", "freeformer", "tsformer"])
def test_runs_of_format_1_still_open(model, tmp_path):
    tsfast.Forecaster.load(STORED / model).save(tmp_path)
    for folder in (STORED / model, tmp_path):
        forecast = tsfast.Forecaster.load(folder).predict(STORED / "data.csv")
        expected = pd.read_csv(STORED / f"{model}.csv", index_col=0)
        np.testing.assert_allclose(forecast, expected, rtol=1e-4)


def test_save_and_load(tmp_path):
    trained = tiny(epochs=1).fit(FRAME)
    trained.save(tmp_path)
    assert contents(tmp_path).keys() == {"run.json", "model.safetensors", "metrics.json"}
    # As if it came from other hardware.
    description = json.loads((tmp_path / "run.json").read_text())
    description["settings"] |= {"cuda_graph": True, "sequence_parallel": 4}
    (tmp_path / "run.json").write_text(json.dumps(description))
    loaded = tsfast.Forecaster.load(tmp_path, progress=False, device="cpu")
    pd.testing.assert_frame_equal(loaded.predict(FRAME), trained.predict(FRAME), rtol=1e-4)
    assert loaded.metrics["test"] == trained.metrics["test"]
    assert_same_weights(tsfast.Forecaster.load(tmp_path, progress=False).fit(FRAME), trained)
    with pytest.raises(ValueError, match=r"already holds run\.json"):
        trained.save(tmp_path)
    with pytest.raises(ValueError, match="--resume or --overwrite"):
        tiny().fit(FRAME, out=tmp_path)


def test_a_run_saved_over_itself_keeps_every_file(tmp_path):
    toy.fit(tmp_path)
    before = contents(tmp_path)
    folders.save(toy.load(tmp_path), tmp_path, overwrite=True)
    assert before.keys() == FILES
    assert contents(tmp_path) == before


@pytest.mark.parametrize("way", ["save", "overwrite", "resume"])
def test_a_kill_at_any_write_leaves_the_old_run_or_the_new(tmp_path, way):
    options = {"epochs": 2} if way == "resume" else {"epochs": 1, "width": 4}
    options |= {"schedule": "halving", "batch_size": 64}
    old = toy.fit(tmp_path / "old", **options | {"epochs": 1, "width": 3})
    (tmp_path / "old" / "notes.txt").write_text("the user's own")
    new, before = toy.fit(**options), contents(tmp_path / "old")

    def replace(folder):
        if way == "save":
            return folders.save(new, folder, overwrite=True)
        return toy.fit(folder, **{way: True}, **options)

    for call in itertools.count(1):
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(call))
        with killed_at(call, Path, "replace", "unlink") as came:
            replace(folder)
        if same := toy.same_weights(toy.load(folder), old):
            assert contents(folder).items() >= before.items()
        assert same != toy.same_weights(toy.load(folder), new)
        if not came:
            break
        replace(folder)
        assert toy.same_weights(toy.load(folder), new)
    assert call > 10
    left = FILES - {"checkpoint.safetensors", "loss.png"} if way == "save" else FILES
    assert {path.name for path in folder.glob("[!.]*")} == left | {"notes.txt"}


@pytest.mark.parametrize("way", ["overwrite", "resume"])
def test_a_failed_training_changes_no_file(tmp_path, monkeypatch, way):
    toy.fit(tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(loop, "mean_measures", lambda *_: {"loss": np.nan})
    with pytest.raises(ValueError, match="validation loss became nan"):
        toy.fit(tmp_path, epochs=3, **{way: True})
    assert contents(tmp_path) == before


@pytest.mark.parametrize("step", [3, 45, 60, 95])
@pytest.mark.parametrize("average", [0.0, 0.5])
@pytest.mark.parametrize("replaces", [False, True])
def test_resuming_ends_with_the_same_weights(tmp_path, monkeypatch, step, average, replaces):
    options = {"average": average, "stages": 2}  # of two epochs of 25 steps each
    if replaces:
        toy.fit(tmp_path, width=2, max_steps=1)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", -1)
    with killed_at(step, loop.Loop, "step") as came:
        toy.fit(tmp_path, overwrite=True, **options)
    assert came
    unbroken = toy.fit(**options)
    stored = step > 10
    with killed_at(100 - step + 12, loop.Loop, "step") as repeated:
        resumed = toy.fit(tmp_path, resume=stored or not replaces, overwrite=True, **options)
    assert not repeated
    assert toy.same_weights(resumed, unbroken)
    assert toy.same_weights(toy.load(tmp_path), unbroken)
    assert resumed.metrics["history"] == unbroken.metrics["history"]


def test_a_longer_first_stage_restarts_the_second(tmp_path):
    options = {"stages": 2, "schedule": "halving"}
    toy.fit(tmp_path, **options)
    longer = toy.fit(tmp_path, resume=True, epochs=3, **options)
    assert toy.same_weights(longer, toy.fit(epochs=3, **options))


def test_resuming_needs_the_same_data_and_settings(tmp_path):
    toy.fit(tmp_path)
    before = contents(tmp_path)
    for change, message in [
        ({"batch_size": 8}, "its batch_size is 5, not 8"),
        ({"width": 4}, "its width is 3, not 4"),
        ({"frame": toy.FRAME[1:]}, "trained on other data"),
    ]:
        with pytest.raises(ValueError, match=message):
            toy.fit(tmp_path, resume=True, **change)
    assert contents(tmp_path) == before
    (tmp_path / "checkpoint.safetensors").write_bytes(before["model.safetensors"])
    with pytest.raises(ValueError, match="is damaged, or another run's"):
        toy.fit(tmp_path, resume=True)
    (tmp_path / "checkpoint.safetensors").unlink()
    with pytest.raises(ValueError, match="a model but no checkpoint"):
        toy.fit(tmp_path, resume=True)


def test_a_folder_has_one_writer(tmp_path, monkeypatch):
    other, learn = toy.fit(seed=1), toy.ToyTask.learn

    def intrude(task, trainer):
        for write in (
            lambda: toy.fit(tmp_path, overwrite=True),
            lambda: toy.fit(tmp_path, resume=True),
            lambda: folders.save(other, tmp_path, overwrite=True),
        ):
            with pytest.raises(ValueError, match="being written by another training"):
                write()
        return learn(task, trainer)

    monkeypatch.setattr(toy.ToyTask, "learn", intrude)
    assert toy.same_weights(toy.fit(tmp_path), toy.load(tmp_path))
    folders.save(other, tmp_path, overwrite=True)


def test_a_nan_loss_stops_the_run_and_the_best_weights_stay(tmp_path, monkeypatch):
    measure = toy.ToyTask.measure

    def spoilt(*args):
        factor = np.nan if (tmp_path / "model.safetensors").exists() else 1
        return {"loss": measure(*args)["loss"] * factor}

    monkeypatch.setattr(toy.ToyTask, "measure", spoilt)
    with pytest.raises(ValueError, match=r"training loss became nan .*rate.* epoch 1, are kept"):
        toy.fit(tmp_path)
    assert all(p.isfinite().all() for p in toy.load(tmp_path).model.parameters())


@pytest.mark.parametrize("text", ["", "{", "[]", '{"format": 1}', '{"format": 3}', "\udcff"])
def test_a_damaged_description_is_refused_and_can_be_overwritten(tmp_path, text):
    run = toy.fit(tmp_path, max_steps=1)
    for replace in (
        lambda: folders.save(run, tmp_path, overwrite=True),
        lambda: toy.fit(tmp_path, overwrite=True, max_steps=1),
    ):
        (tmp_path / "run.json").write_text(text, "utf-8", "surrogateescape")
        with pytest.raises(ValueError, match=r"is damaged|has format 3; .* up to format 2"):
            toy.load(tmp_path)
        replace()
        assert toy.same_weights(toy.load(tmp_path), run)


def edits(value):
    """Every way to spoil one entry of a JSON value."""
    yield from (None, [], {}, "x", -1, 10**15)
    if isinstance(value, dict):
        for key in value:
            yield {name: own for name, own in value.items() if name != key}
            yield from (value | {key: edit} for edit in edits(value[key]))


@pytest.mark.parametrize("every", [11, pytest.param(1, marks=pytest.mark.slow)])
def test_an_edited_description_works_or_is_refused(tmp_path, every):
    folder = shutil.copytree(STORED / "emaformer", tmp_path / "run")
    frame, refused = pd.read_csv(STORED / "data.csv"), []
    for edit in list(edits(json.loads((folder / "run.json").read_text())))[::every]:
        (folder / "run.json").write_text(json.dumps(edit))
        try:
            forecast = tsfast.Forecaster.load(folder, progress=False).predict(frame)
        except ValueError:
            refused.append(edit)
        else:
            assert np.isfinite(forecast).all(axis=None), edit
    assert len(refused) > 10


def test_damaged_weights_are_refused(tmp_path):
    toy.fit(tmp_path, max_steps=1)
    (tmp_path / "model.safetensors").write_bytes(b"\x80\x04not a tensor")
    with pytest.raises(ValueError, match="is damaged"):
        toy.load(tmp_path)

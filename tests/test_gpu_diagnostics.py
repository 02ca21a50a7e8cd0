"""The tools that a user meets a GPU with: the parity rule, `tsfast check` and `bench gpu`."""

import os
import random
import subprocess
import sys
import time

import pytest
import torch

from bench import ROOT, gpu_run
from bench.rows import read
from tsfast.diagnostics import cases, parity
from tsfast_kernels.plans import forget_plans

from .test_commands import invoke


def test_a_retry_of_a_small_result_does_not_excuse_a_large_one():
    errors = iter([1e-3])

    def wrong_once(x, scale):
        return x * scale * (1 + next(errors, 0.0))

    inputs = {"x": torch.randn(100, requires_grad=True), "scale": torch.ones(1, requires_grad=True)}
    found = parity.deviations(wrong_once, lambda x, scale: x * scale, inputs)
    verdicts = {d.name: d.ok for d in found}
    assert verdicts == {"output": False, "gradient of x": False, "gradient of scale": True}


def test_check_refuses_what_this_machine_cannot_do():
    assert "--tune needs a GPU" in invoke("check", "--tune", "--device", "cpu")
    assert "device must be cpu" in invoke("check", "--device", "cuda:99")


@pytest.fixture
def tiles(triton, tmp_path, monkeypatch):
    """The module, with an empty cache folder."""
    from tsfast_kernels.gpu import tiles

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tiles.tuned.cache_clear()
    yield tiles
    tiles.tuned.cache_clear()
    forget_plans()


def gpu_of(backend):
    from tsfast_kernels.gpu import runtime

    return runtime.gpu_of(backend.randn(1))


def test_tuning_keeps_the_fastest_tile_that_is_right(triton, tiles, monkeypatch):
    from tsfast.diagnostics import tuning

    def build(on):
        def scale(x):
            tile = tiles.choose(gpu_of(triton), "scale", tuning.Tile(32, 32))
            if tile.columns > 32:
                raise RuntimeError("out of shared memory")
            return x * (2 if tile.rows <= 64 else 3)

        return cases.Case({"x": on.randn(100)}, scale, lambda x: 2 * x, {})

    def by_area(call, key, old, new):
        return new.rows * new.columns / (old.rows * old.columns)

    monkeypatch.setattr(tuning, "speed_up", by_area)
    (choice,) = tuning.tune([cases.Where(triton.device)], [tuning.Workload(build, (build,))])
    assert choice == ("scale", (32, 32, 4, 2), (64, 32, 4, 2), 2.0)
    tiles.tuned.cache_clear()  # as in a new process
    assert tiles.choose(gpu_of(triton), "scale", choice.before) == choice.after
    other = gpu_of(triton)._replace(model="another card")
    assert tiles.choose(other, "scale", choice.before) == choice.before


@pytest.mark.parametrize("text", ['{"a": [1, 2', "[]", '{"a": 3}', '{"a": ["b", 1]}'])
def test_a_damaged_file_of_tiles_is_ignored(triton, tiles, text):
    path = tiles.tuned_path(gpu_of(triton))
    path.parent.mkdir()
    path.write_text(text)
    with pytest.warns(UserWarning, match=path.name):
        assert tiles.choose(gpu_of(triton), "a", (8, 8)) == (8, 8)


@pytest.mark.slow
def test_real_kernels_are_tuned(triton, tiles):
    from tsfast.diagnostics import tuning

    def build(on):
        return cases.unfold_case(on, 2, 48, 12)

    choices = list(tuning.tune([cases.Where(triton.device)], [tuning.Workload(build, (build,))]))
    assert tiles.tuned(gpu_of(triton)) == {choice.key: choice.after for choice in choices}
    assert [choice.key for choice in choices] == ["patch_unfold", "patch_fold"]


SMALL_CASES = [
    lambda on: cases.attention_case(on, (2, 1, 150, 16), "both", 0.1),
    lambda on: cases.ema_case(on, (2, 200)),
    lambda on: cases.ema_case(on, (2, 70, 37), "learned"),
    lambda on: cases.patch_case(on, 3, 100, 12, 6, 24),
    lambda on: cases.gated_case(on, 2, 9, 20),
    lambda on: cases.encoder_case(on, (2, 9, 16), 2, 24),
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("build", SMALL_CASES)
def test_any_tile_that_tuning_may_reach_is_right(triton, tiles, build, seed):
    from tsfast.diagnostics.tuning import neighbours

    def wander(key, tile):
        draw = random.Random(f"{seed} {key}")
        for _ in range(3):
            tile = draw.choice(neighbours(tile))
        # The compiler refuses a product with a shorter side.
        is_product = key.startswith(("attention", "patch_embed"))
        return (
            tile._replace(rows=max(16, tile.rows), columns=max(16, tile.columns))
            if is_product
            else tile
        )

    with tiles.override(wander):
        parity.require(build(cases.Where(triton.device)).deviations())


def troubled(job):
    """In a child of `bench gpu`."""
    if job.spec.family == "attention":
        time.sleep(3600)
    if job.spec.family == "patches":
        os._exit(1)
    assert job.spec.family != "model", "wrong"


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, run it for real")
def test_the_gpu_run_reports_hangs_crashes_and_errors_and_goes_on(tmp_path, capsys):
    def run(timing, *options):
        return gpu_run.run(gpu_run.parse(["--out", str(tmp_path), *options]), repr, timing)

    assert run(troubled, "--limit", "40") == 1
    errors = [str(row["error"])[:17] for row in read(tmp_path / "log.jsonl")]
    assert errors == ["no result in 40 s", "None", "None", "BrokenProcessPool", "AssertionError: w"]
    assert run(repr, "--resume", "--seconds", "0") == 2
    assert "0 ok, 0 failed, 3 not reached" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, run it for real")
def test_the_gpu_run_is_rehearsed(triton, tmp_path):
    command = [sys.executable, "-m", "bench", "gpu", "--out", tmp_path]
    assert "5 ok, 0 failed, 0 not reached" in subprocess.check_output(command, cwd=ROOT, text=True)
    families = {row["family"] for row in read(tmp_path / "rows.jsonl") if row["interpreted"]}
    assert families == {"attention", "ema", "patches", "model"}
    assert "split SDPA" not in (tmp_path / "tables.md").read_text()  # it cannot drop an enhancement

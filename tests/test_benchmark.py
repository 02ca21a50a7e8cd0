"""The benchmark's peers are what it says they are. Nothing here judges a time."""

import json
from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from bench import measure, refresh, rows
from bench.kernels_off import kernels_off
from bench.reports import speed
from bench.shapes import Spec
from tsfast.diagnostics import cases
from tsfast.diagnostics.timing import race
from tsfast.ops import bridge

SHAPES = {"EMAformer": (2, 24, 3), "TSFormer": (2, 96, 1), "FreEformer": (2, 24, 3)}
every_model = pytest.mark.parametrize("name", SHAPES)


def model_and_input(name, **options):
    return cases.model_pair(name, SHAPES[name], layers=2, **options)[0], torch.randn(SHAPES[name])


@every_model
def test_kernels_off_launches_no_kernel_and_takes_sdpa_where_it_is_fused(name, monkeypatch):
    model, x = model_and_input(name, dropout=0.0)
    launchers = mock.Mock(wraps=bridge.launchers)
    monkeypatch.setattr(bridge, "launchers", launchers)
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        cases.loss_of(model, x, kernels_off(model)).backward()
    assert {call.args[1] for call in launchers.call_args_list} <= {"linear"}  # torch's oneDNN
    fused = any("flash_attention" in event.name for event in trace.events())
    assert fused == (name != "EMAformer")  # whose bias would be a trainable mask


@pytest.mark.slow
@every_model
def test_the_compiled_peers_are_one_graph(name):
    torch.compiler.reset()
    (model, twin), x = cases.model_pair(name, SHAPES[name], layers=2), torch.randn(SHAPES[name])
    whole = {"backend": "eager", "fullgraph": True}
    assert cases.loss_of(model, x, kernels_off(torch.compile(model, **whole))).isfinite()
    assert cases.loss_of(twin, x, torch.compile(twin, **whole)).isfinite()


def test_a_wrong_peer_is_left_out_with_the_reason(monkeypatch):
    monkeypatch.setattr("bench.smoothing._pooled", lambda x, **_: x * 1)
    spec = Spec("moving_average", ((2, 30, 3), 5), "small")
    row, _ = measure.measure(spec, cases.Where(), seconds=0, compiled=False)
    assert row["peers"] == ["running sums"]
    assert "differs from tsfast" in row["not_run"]["avg_pool1d"]


def test_the_table_takes_the_fastest_peer_of_each_kind():
    medians = {"tsfast": 2, "twin": 9, "compiled twin": 8, "kernels off": 1}
    medians["compiled kernels off"] = 3
    row = {
        "name": "model M",
        "device": "cpu",
        "peers": list(medians)[1:],
        "contenders": {name: {"quartiles_ms": [ms] * 3} for name, ms in medians.items()},
    }
    assert speed.table([row]).endswith("| M | 2 ms | 4.0x (compiled twin) | 0.50x (eager) |\n")


def test_refresh_keeps_no_row_of_a_case_that_failed_or_is_gone(tmp_path, monkeypatch):
    def fail():
        raise AssertionError("a wrong result")

    jobs = {"new": lambda: {"name": "new", "seconds": 2}, "fails": fail, "not chosen": fail}
    old = [{"name": name, "seconds": 1} for name in ("gone", "not chosen", "fails", "new")]
    monkeypatch.setattr(rows, "RESULTS", tmp_path)
    monkeypatch.setattr(refresh, "CASES", [])
    monkeypatch.setattr(refresh, "keep_memory", lambda: None)
    monkeypatch.setattr(refresh.interfaces, "jobs", lambda folder: jobs)
    monkeypatch.setattr(refresh.tables, "rewrite", lambda: None)
    rows.write(path := tmp_path / "interfaces.jsonl", old)
    assert refresh.main(["--only", "new|fails"]) == 1
    assert list(map(json.loads, path.read_text().splitlines())) == [jobs["new"](), old[1]]


def test_race_gives_each_contender_its_turns():
    times = race({"one": lambda: None, "other": lambda: sum(range(99))}, seconds=0, least_turns=4)
    assert [len(own) for own in times.values()] == [4, 4]

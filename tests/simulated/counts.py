"""No kernel grows past its stored count, and few are compiled for many lengths."""

import collections

import pytest
import torch
import triton

from bench import counts
from bench.simulator import driver
from tsfast.diagnostics import cases
from tsfast.diagnostics.cases import Where
from tsfast_kernels.gpu.runtime import Launch
from tsfast_kernels.plans import forget_plans


@pytest.mark.parametrize("counted", counts.CASES, ids=lambda one: f"{one.name}, {one.type_name}")
def test_count(counted, gpu):
    row = counts.count(counted, gpu)
    assert not counts.faults(row)
    assert 0 < counts.total(row) <= counts.most_allowed(row), "if meant, run python -m bench counts"


@pytest.mark.parametrize(
    ("build", "most"),
    [
        (lambda on, n: cases.attention_case(on, (2, 2, n, 16), "relative"), 15),
        (lambda on, n: cases.ema_case(on, (3, n)), 20),
        (lambda on, n: cases.ema_case(on, (3, n, 7), "learned"), 15),
        (lambda on, n: cases.patch_case(on, 3, 4 * n + 12, 4, 4, 16), 30),
    ],
    ids=["attention", "ema", "learned ema", "patches"],
)
def test_many_lengths_need_few_kernels(build, most, gpu, monkeypatch):
    variants = collections.defaultdict(set)
    monkeypatch.setattr(Launch, "__call__", lambda launch, **tensors: launch._compile(tensors))
    monkeypatch.setattr(
        triton.JITFunction, "_do_compile", lambda kernel, key, *_: variants[kernel].add(key)
    )
    with driver.posing_as(gpu):
        for length in range(1, 513):
            case = build(Where("cpu", torch.float16), length)  # a type that no other test compiles
            case.call(case.ours)()
    forget_plans()
    assert 0 < sum(map(len, variants.values())) <= most

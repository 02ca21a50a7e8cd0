"""The cache of plans that the launchers of both devices share."""

import gc
import weakref

import pytest
import torch

from tsfast_kernels import plans


@pytest.fixture
def counted():
    """A cached function that numbers its plans, and a list that stands for a setting."""
    made, setting = [], []

    @plans.by_geometry(lambda: tuple(setting))
    def plan(*_):
        made.append(None)
        return len(made)

    return plan, setting


def test_a_plan_serves_every_tensor_of_its_geometry(counted):
    plan, _ = counted
    first = plan((torch.zeros(4, 6), None), float("nan"))
    assert plan((torch.ones(5, 6)[1:], None), float("nan")) == first


def test_all_that_a_plan_may_depend_on_is_in_the_key(counted):
    plan, setting = counted
    x = torch.zeros(4, 4)
    calls = [x, x.T, x[:3], x.half(), x.to("meta"), None, 0.0, -0.0, 0, (x, 1), (x, 2), ["x"]]
    assert [plan(value) for value in calls] == [*range(1, len(calls) + 1)]
    setting.append("changed")
    assert plan(x) == len(calls) + 1


def test_the_cache_is_bounded_and_keeps_no_tensor(counted):
    plan, _ = counted
    x = torch.zeros(3)
    first, alive = plan([x]), weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None
    for n in range(plans.CAPACITY):
        plan(n)
    assert plan([torch.zeros(3)]) != first

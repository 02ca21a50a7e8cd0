"""The tools that a user meets a GPU with: the parity rule, `tsfast check` and `bench gpu`."""

import torch

from tsfast.diagnostics import parity


def test_a_retry_of_a_small_result_does_not_excuse_a_large_one():
    errors = iter([1e-3])

    def wrong_once(x, scale):
        return x * scale * (1 + next(errors, 0.0))

    inputs = {"x": torch.randn(100, requires_grad=True), "scale": torch.ones(1, requires_grad=True)}
    found = parity.deviations(wrong_once, lambda x, scale: x * scale, inputs)
    verdicts = {d.name: d.ok for d in found}
    assert verdicts == {"output": False, "gradient of x": False, "gradient of scale": True}

"""What the tests of the adapters share."""

import contextlib
import copy
from unittest import mock

import torch

import tsfast
from tsfast.ops import routing


def outcome(model, run):
    """The output, every gradient and every buffer, after one step."""
    torch.manual_seed(1)
    model.zero_grad()
    output = run(model)
    weights = torch.linspace(-1, 2, output.numel()).view(output.shape)
    (output * weights).mean().backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return output.detach(), grads, dict(model.named_buffers())


def assert_same_model(model, converted, run):
    """Judged against fp32's rounding of the largest output, and of the largest gradient."""
    (expected, grads, buffers), (got, own_grads, own_buffers) = (
        outcome(each, run) for each in (model, converted)
    )
    torch.testing.assert_close(got, expected, rtol=0, atol=2e-5 * float(expected.abs().max()))
    largest = max(float(grad.abs().max()) for grad in grads.values()) if grads else 0
    torch.testing.assert_close(own_grads, grads, rtol=1e-4, atol=2e-5 * largest)
    torch.testing.assert_close(own_buffers, buffers)


def assert_converts(model, run):
    """Returns the converted copy, which has run with nothing standing in its way."""
    converted = tsfast.convert(copy.deepcopy(model))
    assert list(converted.state_dict()) == list(model.state_dict())
    with launches() as families:
        assert_same_model(model, converted, run)
    assert families or not routing.is_forced()
    return converted


def assert_wholly_converted(model):
    reasons = [entry for entry in tsfast.conversion_report(model) if "code" in entry.reason]
    assert not reasons


@contextlib.contextmanager
def launches():
    """Collects the names of the ops that run on kernels."""
    from tsfast.ops.bridge import KernelOp

    families, call = set(), KernelOp.__call__

    def counted(op, *args, **options):
        families.add(op.family)
        return call(op, *args, **options)

    with mock.patch.object(KernelOp, "__call__", counted):
        yield families


def randomise_biases(model):
    for name, bias in model.named_parameters():
        if name.endswith(("rel_bias", "enhance_bias")):
            torch.nn.init.normal_(bias)
    return model


def biased(model):
    return {entry.name for entry in tsfast.conversion_report(model) if entry.biases}

"""A training step of each model, through the compiled kernels, against its twin in fp64."""

import pytest
import torch

from tsfast.diagnostics import cases, parity

SIZES = {"d_model": 32, "heads": 2, "layers": 2, "d_ff": 64, "dropout": 0.0}
FAMILIES = {
    "EMAformer": {"attention", "ema", "encoder", "gated"},
    "FreEformer": {"attention", "encoder"},
    "TSFormer": {"attention", "encoder", "patch"},
}


def as_function(model):
    """The loss, as a function of the windows and the parameters."""

    def loss(x, **parameters):
        def forward(x):
            return torch.func.functional_call(model.to(x.dtype), parameters, (x,))

        return cases.loss_of(model, x, forward)

    return loss


def step_deviations(name, x, **options):
    ours, twin = cases.model_pair(name, x.shape, **options)
    # Some weights start at zero, and would hide the gradients of others.
    weights = {key: w.detach() + 0.05 * torch.randn_like(w) for key, w in twin.named_parameters()}
    inputs = {"x": x} | {key: w.requires_grad_() for key, w in weights.items()}
    return parity.deviations(as_function(ours), as_function(twin), inputs)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_training_step(name, emulating):
    x = torch.randn(2, 96, 3).cumsum(1)
    with emulating() as launches:
        parity.require(step_deviations(name, x, **SIZES))
    assert {launch.kernel.name.partition("_")[0] for launch in launches} >= FAMILIES[name]

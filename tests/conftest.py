import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"

import tsfast  # noqa: E402

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    phases=[Phase.explicit, Phase.generate],  # shrinking through an interpreter takes minutes
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _repeatable():
    """Also fills every fresh buffer with NaN, which shows any element that a kernel skips."""
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
    torch.set_num_threads(threads)


class Backend:
    def __init__(self, name):
        self.name = name
        self.device = "cuda" if GPU and name == "triton" else "cpu"
        self.interpreted = name == "triton" and not GPU

    def randn(self, *shape, dtype=torch.float32, grad=True):
        return self.leaf(torch.randn(shape), dtype, grad)

    def rand(self, *shape, dtype=torch.float32, grad=True):
        return self.leaf(torch.rand(shape), dtype, grad)

    def leaf(self, x, dtype=None, grad=True):
        return x.detach().to(self.device, dtype).requires_grad_(grad and x.is_floating_point())

    def needs(self, dtype):
        if self.interpreted and dtype == torch.bfloat16:
            pytest.skip("Triton's interpreter cannot compute in bf16")


def _use(name):
    if name == "triton" and importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    with tsfast.use_backend(name):
        yield Backend(name)


@pytest.fixture(params=["numba", "triton"])
def kernels(request):
    yield from _use(request.param)


@pytest.fixture(params=["numba", "triton", "reference"])
def backend(request):
    yield from _use(request.param)


@pytest.fixture
def numba():
    yield from _use("numba")


@pytest.fixture
def triton():
    yield from _use("triton")


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"])
def dtype(request, kernels):
    kernels.needs(request.param)
    return request.param

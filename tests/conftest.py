import functools
import importlib.util
import os
import sys
from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"

import tsfast  # noqa: E402
from tsfast.data.reading import read_table  # noqa: E402
from tsfast.data.series import Schema  # noqa: E402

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

# The CPU kernels' parity tests at drawn sizes, and at the edges of their blocks and vectors.
_WIDTH_SAMPLE = (
    "numba and (any_ or around or add_norm or gated or activation or chunks or window or segments"
    " or moving_average or holt)"
)


def pytest_addoption(parser):
    parser.addoption(
        "--other-width",
        action="store_true",
        help="test the CPU kernels on 8 lanes where the processor has 16, and the reverse",
    )


def pytest_configure(config):
    """Runs before anything imports Numba, which reads its variables once."""
    if not config.getoption("other_width"):
        return
    assert "numba" not in sys.modules
    config.option.keyword = config.option.keyword or _WIDTH_SAMPLE
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        os.environ.update(NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx,+avx2,+fma,+bmi,+bmi2")
    else:
        os.environ.update(TSFAST_TEST_WIDE="1")


@pytest.fixture(autouse=True)
def _repeatable():
    """Also fills every fresh buffer with NaN, which shows any element that a kernel skips."""
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
    torch.set_num_threads(threads)


@pytest.fixture
def read(tmp_path):
    def run(text, **schema):
        (path := tmp_path / "data [1].csv").write_bytes(text.encode())
        return read_table(path, Schema(**schema))

    return run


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


def _few_tiles():
    """The interpreter's time goes by the tile. The simulator runs the default ones."""
    from tsfast_kernels.gpu import tiles

    def larger(key, tile):
        return tile._replace(rows=64, columns=64) if key.startswith("attention") else tile

    return tiles.override(larger)


@functools.cache
def _speed_up_the_interpreter():
    """It patches `triton.language` at each launch, and again at every call of a helper."""
    from triton.runtime.interpreter import InterpretedFunction

    patch_and_call, patched = InterpretedFunction.__call__, set()

    def call(self, *args, **options):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **options)
        patched.add(self.fn.__module__)
        return patch_and_call(self, *args, **options)

    InterpretedFunction.__call__ = call


def _use(name):
    if name == "triton" and importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    backend = Backend(name)
    if backend.interpreted:
        _speed_up_the_interpreter()
    with tsfast.use_backend(name), _few_tiles() if backend.interpreted else nullcontext():
        yield backend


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

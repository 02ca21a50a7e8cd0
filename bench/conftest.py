"""Options of the benchmark."""

import pytest
import torch

from tsfast.diagnostics.cases import Where

from .machine import keep_memory
from .shapes import CASES


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--full", action="store_true", help="every shape, and the compiled peers")
    parser.addoption("--rows", default="runs/bench/rows.jsonl", help="where the rows are stored")
    parser.addoption(
        "--default-allocator", action="store_true", help="let glibc return memory to the system"
    )


def pytest_configure(config: pytest.Config) -> None:
    if not config.getoption("default_allocator"):
        keep_memory()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    gpu = torch.cuda.is_available()
    specs = [spec for spec in CASES if gpu or not spec.gpu_only]
    specs = [spec for spec in specs if spec.quick or metafunc.config.getoption("full")]
    metafunc.parametrize("spec", specs, ids=[spec.name for spec in specs])
    places = [Where("cuda"), Where("cuda", torch.bfloat16)] if gpu else [Where()]
    metafunc.parametrize("on", places, ids=[str(on.dtype).removeprefix("torch.") for on in places])

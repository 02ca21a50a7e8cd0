"""Training with `cuda_graph`. Without a GPU, a recorder of torch's ops stands in for the graph."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tsfast
from tsfast.data.synthetic import generated_frame

from .conftest import GPU
from .test_forecaster import assert_same_weights, tiny


class Recorder(TorchDispatchMode):
    """Like a graph, it repeats each op on the same memory, and runs none of the Python between."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in op.tags
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.ops.append((op, args, kwargs or {}, tree_leaves(result)))
        return result

    @torch.no_grad()
    def replay(self):
        Recorder.replays += 1
        for op, args, kwargs, results in self.ops:
            for kept, new in zip(results, tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(kept, torch.Tensor):
                    kept.copy_(new)


@pytest.fixture
def graphs(monkeypatch):
    if GPU:
        yield
        return

    @contextlib.contextmanager
    def record(recorder):
        with torch.random.fork_rng([]), recorder:  # recording a graph draws no numbers
            yield

    for name, stand_in in {
        "torch.cuda.CUDAGraph": Recorder,
        "torch.cuda.graph": record,
        "torch.cuda.Stream": object,
        "torch.cuda.stream": contextlib.nullcontext,
        "torch.cuda.synchronize": lambda: None,
        "tsfast.training.loop.check_recordable": lambda device: None,
        "tsfast.ops.checks.check_values": lambda *_: None,  # an assertion on GPUs
    }.items():
        monkeypatch.setattr(name, stand_in)
    Recorder.replays = 0
    with tsfast.use_backend("reference"):
        yield
    assert Recorder.replays == 6


@pytest.mark.parametrize("model", ["emaformer", "freeformer", "tsformer"])
def test_replayed_steps_give_the_same_weights(graphs, model):
    frame = generated_frame(300)
    frame.loc[50:60, "load"] = None
    options = {"max_steps": 6, "accumulate": 2, "batch_size": 48}
    plain, replayed = (tiny(model, cuda_graph=on, **options).fit(frame) for on in (False, True))
    assert_same_weights(plain, replayed, 1e-5)
    losses = [[entry["train"] for entry in one.metrics["history"]] for one in (plain, replayed)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)


@pytest.mark.skipif(GPU, reason="there is one")
def test_it_needs_a_gpu():
    with pytest.raises(ValueError, match="cuda_graph needs a GPU"):
        tiny(cuda_graph=True).fit(generated_frame(300))

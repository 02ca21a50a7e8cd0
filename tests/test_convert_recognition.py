"""Edited classes are left alone, however small the edit; mere restyling is no edit."""

import ast
import functools
import importlib.util
import inspect
import itertools
import linecache
import pickle
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tsfast
from examples.itransformer import FullAttention
from tsfast.adapters import recognition

HEADER = "from typing import Any\nimport torch\nfrom torch import Tensor, nn\n"
SOURCE = HEADER + inspect.getsource(FullAttention)
_numbers = itertools.count()


@pytest.fixture
def copied(tmp_path, monkeypatch):
    """Imports a source as a file of the user's."""

    def load(source):
        path = tmp_path / f"copy_{next(_numbers)}.py"
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, path.stem, module)
        spec.loader.exec_module(module)
        return module

    return load


def is_swapped(module):
    return tsfast.conversion_report(tsfast.convert(module))[0].swapped


def assert_left(module, reason):
    with pytest.warns(UserWarning, match=reason):
        assert not is_swapped(module)


@pytest.mark.parametrize(
    "change",
    [
        ast.unparse(ast.parse(SOURCE)),
        SOURCE.replace("scores", "logits").replace("future", "later"),
        SOURCE.replace(
            "        q, k, v =", '        """Mine."""\n        # Heads.\n        q, k, v ='
        ),
        SOURCE.replace(": Tensor,", ",").replace("torch.", "th.") + "import torch as th",
        SOURCE.replace("attention_dropout: float = 0.1", "attention_dropout: float = 0.3"),
    ],
    ids=["layout", "variables", "comments", "annotations and imports", "constructor"],
)
def test_a_copy_that_computes_the_same_is_swapped(copied, change):
    assert is_swapped(copied(change).FullAttention())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("        scores = q", "        k, v = k[:, :, -32:], v[:, :, -32:]\n        scores = q"),
        ("scores.softmax(-1)", "(scores * (1 + self.training)).softmax(-1)"),
        (".triu(1)", ".triu(2)"),
        ("q @ k.mT", "k @ q.mT"),
        ("(queries, keys, values)", "(queries, values, keys)"),
        ("import torch\n", "import numpy as torch\n"),
        ("    def forward(", "    @torch.no_grad()\n    def forward("),
        ("    def forward(", "    def __call__(self, *args): ...\n    def forward("),
        ("    def forward(", "    scale = property(lambda _: 2, lambda *_: 0)\n    def forward("),
    ],
)
def test_an_edited_copy_is_left_alone(copied, old, new):
    assert old in SOURCE
    assert_left(copied(SOURCE.replace(old, new)).FullAttention(), "left FullAttention")


@given(st.data())
def test_any_changed_constant_or_operator_changes_the_fingerprint(data):
    tree = ast.parse(SOURCE)
    body = tree.body[-1].body[-1].body
    kinds = ast.Constant | ast.BinOp | ast.Attribute
    nodes = [node for line in body for node in ast.walk(line) if isinstance(node, kinds)]
    node = data.draw(st.sampled_from(nodes))
    node.value, node.op, node.attr = (
        (7, None, None)
        if isinstance(node, ast.Constant)
        else (getattr(node, "value", None), ast.Mod(), "other")
    )
    assert fingerprint_in_a_notebook(ast.unparse(tree)) != recognition.fingerprint(FullAttention)


def fingerprint_in_a_notebook(source, name="FullAttention"):
    """A notebook keeps each cell in `linecache`, and compiles its statements one by one."""
    cell, names = f"<cell {next(_numbers)}>", {"__name__": "__main__"}
    linecache.cache[cell] = len(source), None, source.splitlines(keepends=True), cell
    for statement in ast.parse(source).body:
        exec(compile(ast.Module([statement], []), cell, "exec"), names)
    return recognition.fingerprint(names[name])


def test_a_copy_in_a_notebook_is_known():
    assert fingerprint_in_a_notebook(SOURCE) == recognition.fingerprint(FullAttention)


def test_a_fingerprint_covers_the_helpers_that_forward_reaches():
    source = (
        "from torch import nn\nSIZE = 1\ndef helper(x): return x + 2\n"
        "class Mask:\n    def __init__(self): self.size = 3\n"
        "class Layer(nn.Module):\n    def step(self, x): return x + 4\n"
        "    def forward(self, x): return self.step(helper(x)) + SIZE + Mask().size\n"
    )
    versions = [source, *(source.replace(digit, "9") for digit in "1234")]
    assert len({fingerprint_in_a_notebook(version, "Layer") for version in versions}) == 5


def test_a_file_that_no_longer_holds_the_loaded_code_is_not_believed(copied):
    module = copied(SOURCE.replace(".triu(1)", ".triu(2)"))
    with open(module.__file__, "w") as file:
        file.write(SOURCE)
    assert_left(module.FullAttention(), "changed after its import")


@pytest.mark.parametrize("kind", [FullAttention, nn.Dropout, nn.MultiheadAttention])
def test_a_patched_class_or_object_is_left_alone(kind, monkeypatch):
    def build():
        return kind(8, 2) if kind is nn.MultiheadAttention else kind()

    module, forward = build(), kind.forward
    module.forward = lambda *inputs: inputs
    assert_left(module, "its forward is patched")
    monkeypatch.setattr(kind, "forward", functools.wraps(forward)(lambda *inputs: inputs))
    assert_left(build(), f"left {kind.__name__}")


def test_a_subclass_is_swapped_only_if_it_keeps_the_code():
    class Kept(FullAttention):
        def describe(self):
            return "mine"

    class Doubled(FullAttention):
        def forward(self, *inputs):
            return 2 * super().forward(*inputs)[0], None

    assert tsfast.convert(Kept()).describe() == "mine"
    assert is_swapped(Kept())
    assert_left(Doubled(), "edited")


def test_a_class_that_is_reloaded_in_place_takes_effect(copied):
    kind, heads = copied(SOURCE).FullAttention, torch.randn(1, 4, 2, 3)
    plain, upgraded = tsfast.convert(kind()), tsfast.convert(kind(), max_distance=1)
    kind.forward.__code__ = (lambda self, *inputs: "edited").__code__
    assert plain(heads, heads, heads, None) == "edited"
    with pytest.raises(RuntimeError, match="cannot apply its learned biases"):
        upgraded(heads, heads, heads, None)


def test_a_pickle_is_refused_once_its_class_has_changed(copied):
    module = copied(SOURCE)
    saved = pickle.dumps(tsfast.convert(module.FullAttention()))
    module.FullAttention.forward = lambda self, *inputs: inputs
    with pytest.raises(RuntimeError, match="has changed"):
        pickle.loads(saved)

"""Every kernel, compiled, against the formulas in fp64."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import tsfast
from bench import gpu_run, shapes, smoothing, yardstick
from bench.simulator import driver
from bench.simulator.memory import Fault
from tsfast import reference
from tsfast.diagnostics import cases, parity
from tsfast.diagnostics.cases import Case, Where
from tsfast.ops.encoder import dropout_add_norm
from tsfast_kernels import gpu as kernels
from tsfast_kernels.ema import Scan
from tsfast_kernels.gpu import ema, patches, runtime, tiles
from tsfast_kernels.patches import Patches

TYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
LAUNCHED = {name: set() for name in TYPES}


def call(name, **inputs):
    return Case(inputs, getattr(tsfast, name), getattr(reference, name), {})


def attention(on, *shape, **options):
    return call("attention", **{name: on.randn(*shape) for name in "qkv"}, **options)


def rates(*shape):
    return (0.3 * torch.rand(shape)).requires_grad_()


def with_gaps(x):
    """Whole chunks of the first series are missing."""
    gaps = torch.rand(x.shape) < 0.2
    gaps[0, :2500] = True
    return x.detach().masked_fill(gaps, torch.nan).requires_grad_()


def started_holt(on):
    def from_state(library):
        return lambda level, slope, **inputs: library.holt(**inputs, initial=(level, slope))

    inputs = {"x": on.randn(3, 96, 7), "alpha": rates(7), "beta": 0.1, "damping": 0.9, "dim": 1}
    inputs |= {"level": on.randn(3, 7), "slope": on.randn(3, 7)}
    return Case(inputs, from_state(tsfast), from_state(reference), {})


def rms_norm(on):
    def ours(x, weight):
        return dropout_add_norm(None, x, weight, None, 0.0, 1e-5, centres=False)

    def formula(x, weight):
        return F.rms_norm(x, weight.shape, weight, 1e-5)

    return Case({"x": on.randn(3, 4096), "weight": on.randn(4096)}, ours, formula, {})


USUAL = {
    "attention": lambda on: cases.attention_case(on, (3, 2, 168, 24), "both", 0.1),
    "short attention": lambda on: cases.attention_case(on, (5, 2, 7, 64), "enhanced"),
    "ema": lambda on: cases.ema_case(on, (1, 9600)),
    "ema by step": lambda on: call("ema", x=on.randn(3, 96), alpha=rates(96)),
    "learned ema": lambda on: cases.ema_case(on, (2, 300, 37), "learned"),
    "patches": lambda on: cases.patch_case(on, 6, 200, 12, 6, 32),
    "patchify": lambda on: cases.unfold_case(on, 6, 96, 12),
    "gated": lambda on: cases.gated_case(on, 3, 20, 32),
    "encoder": lambda on: cases.encoder_case(on, (3, 24, 32), 2, 64),
    "moving average": lambda on: smoothing.moving_average_case(on, (4, 96, 7), 25),
    "holt": lambda on: smoothing.holt_case(on, (5, 720)),
}
# Other branches, the widest tiles, and sizes of 1, which Triton folds.
RARE = {
    "causal attention": lambda on: attention(
        on,
        *(1, 2, 200, 128),
        attn_mask=torch.rand(200) < 0.9,
        is_causal=True,
        rel_bias=on.parameter(1, 9),
        enhance_rel_bias=on.parameter(2, 3),
    ),
    "attention in windows": lambda on: attention(
        on, 2, 1, 150, 16, window=20, segments=(torch.arange(150) // 60)[None]
    ),
    "widest attention": lambda on: attention(
        on, 2, 1, 40, 256, attn_mask=on.parameter(2, 1, 1, 40)
    ),
    "attention masked by query": lambda on: attention(
        on, 2, 1, 90, 16, attn_mask=torch.rand(90, 90) < 0.8
    ),
    "attention with a mask to add": lambda on: attention(
        on, 2, 1, 90, 16, attn_mask=on.randn(2, 1, 90, 90)
    ),
    "attention with two tables": lambda on: cases.attention_case(on, (2, 2, 40, 16), "tables", 0.1),
    "one token": lambda on: attention(on, 1, 1, 1, 1, rel_bias=on.parameter(1, 3), q_offset=1),
    "ema with gaps": lambda on: call(
        "ema", x=with_gaps(on.randn(1, 4500, 2)), alpha=rates(4500, 1), dim=1, ignore_nan=True
    ),
    "slow ema": lambda on: call(
        "ema",
        x=on.randn(1, 9001),
        alpha=torch.tensor(1e-3, requires_grad=True),
        initial=on.randn(1),
    ),
    "one step": lambda on: call("ema", x=on.randn(1, 1), alpha=0.5),
    "long patches": lambda on: call(
        "patch_embed", x=on.randn(1, 160), weight=on.randn(1, 130), stride=1
    ),
    "scales": lambda on: cases.gated_case(on, 2, 5, 20, alpha=(0.2, 0.5, 0.8), learn_alpha=True),
    "wide moving average": lambda on: smoothing.moving_average_case(on, (3, 720), 301),
    "wide RMSNorm": rms_norm,
    "started holt": started_holt,
}
CASES = {f"usual {name}": build for name, build in USUAL.items()} | RARE


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("name", CASES)
def test_results(name, kind, gpu, emulating):
    case = CASES[name](Where("cpu", TYPES[kind]))
    if gpu.startswith("gfx"):
        before = len(driver.compiled())
        with driver.posing_as(gpu):
            case.call(case.ours)()
        assert len(driver.compiled()) > before
        return
    with emulating() as launches:
        parity.require(case.deviations())
    LAUNCHED[kind].update(launch.kernel.name for launch in launches)


@pytest.mark.parametrize("kind", TYPES)
def test_no_kernel_is_left_out(kind):
    sources = "".join(map(Path.read_text, Path(kernels.__file__).parent.rglob("*.py")))
    assert LAUNCHED[kind] == set(re.findall(r"def (\w+)\(args: Value, c: tl.constexpr\)", sources))


def test_attention_stays_finite_on_huge_scores(emulating):
    case = cases.attention_case(Where(), (2, 2, 96, 16), "relative")
    case.inputs["q"] = (1e5 * case.inputs["q"]).detach().requires_grad_()
    with emulating():
        results = parity.evaluate(case.ours, case.inputs)
    assert all(x.isfinite().all() for x in results.values())


@pytest.mark.parametrize("name", ["ema", "patches", "patchify"])
def test_places_numbered_in_64_bits(name, emulating, monkeypatch):
    monkeypatch.setattr(runtime, "_HUGE", 0)
    with tiles.override(lambda key, tile: tile), emulating():  # with plans of its own
        parity.require(USUAL[name](Where()).deviations())


@pytest.mark.parametrize("name", ["usual ema", "slow ema", "ema with gaps"])
def test_these_series_are_cut_into_chunks(name, emulating):
    case = CASES[name](Where())
    with emulating() as launches:
        case.ours(**case.inputs)
    assert len(launches) == 2


@pytest.mark.parametrize("number", [-1, 8, 2**32])
def test_the_kernel_refuses_a_patch_that_is_not_there(number, emulating):
    selection = Patches(torch.randn(1, 2, 96), torch.tensor([[[0, 7], [3, number]]]), 12, 12, 0, 8)
    with pytest.raises(Fault, match="assertion"), emulating():
        patches.unfold(selection, None, 0.0, torch.empty(4, 12))


@pytest.mark.parametrize("shape", [(2, 1), (2, 40)])
@pytest.mark.parametrize("rate", [-0.1, 1.1, torch.nan])
def test_the_kernel_refuses_a_rate_out_of_range(rate, shape, emulating):
    x, alpha = torch.randn(2, 40), torch.rand(shape)
    alpha[-1, -1] = rate
    with pytest.raises(Fault, match="assertion"), emulating():
        ema.forward(Scan(x, alpha, None, 0.0, 1, False), torch.empty_like(x))


def test_the_yardstick_is_attention(emulating):
    inputs = [Where("cpu", torch.bfloat16).randn(1, 2, 40, 24) for _ in "qkv"]
    grad = torch.randn_like(inputs[0])
    with emulating():
        results = yardstick.attention(*inputs, grad, yardstick.TILES[0])
    out = F.scaled_dot_product_attention(*inputs)
    torch.testing.assert_close(
        results, [out, *torch.autograd.grad(out, inputs, grad)], atol=0.03, rtol=0
    )


def test_the_gpu_run_times_no_kernel_that_it_has_not_checked(emulating, monkeypatch):
    def job(shape):
        return gpu_run.Job(
            shapes.Spec("ema", (shape,), "", backward=False), Where(dtype=torch.half)
        )

    monkeypatch.setattr(gpu_run, "_fits_in_fp64", lambda case: False)
    monkeypatch.setattr(gpu_run, "checked_case", lambda spec, on: cases.ema_case(on, (64, 32)))
    with emulating():
        gpu_run.check(job((128, 32)))
        with pytest.raises(AssertionError, match="checks this ema_forward"):
            gpu_run.check(job((128, 32, 5)))

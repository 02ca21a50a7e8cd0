import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tsfast
from tsfast.diagnostics import parity
from tsfast.diagnostics.cases import loss_of, model_pair
from tsfast.models.parts import Encoder
from tsfast.training.export import export_model

from .helpers import saved_bytes

SMALL = {"d_model": 16, "heads": 2, "layers": 1, "d_ff": 24, "dropout": 0.0}
MODELS = ["EMAformer", "FreEformer", "TSFormer", "TSFormerForecaster"]
every_model = pytest.mark.parametrize("name", MODELS)
OPTIONS = [
    ("EMAformer", {"layers": 2}),
    ("EMAformer", {"alpha": (0.2, 0.5, 0.8), "learn_alpha": True, "alpha_per_variable": True}),
    ("EMAformer", {"patch_len": 5, "elapsed": True, "holiday": True, "enhance": 4}),
    (
        "EMAformer",
        {"mix_channels": True, "positions": False, "enhance": "relative", "max_distance": 3},
    ),
    ("FreEformer", {"embed_size": 2}),
    ("FreEformer", {"embed_size": 1, "d_model": 32, "detrend": True, "enhance_per_head": True}),
    ("TSFormer", {"patch_len": 3}),
    ("TSFormer", {"patch_len": 4, "stride": 3, "mask_block": 2, "output": "tanh"}),
    ("TSFormerForecaster", {"patch_len": 5}),
    ("EMAformer", {"layers": 2, "window": 3}),
    ("TSFormer", {"patch_len": 2, "window": 1}),
]


def small_pair(name, shape=(2, 24, 3), **options):
    patches = {"patch_len": 3} if name.startswith("TS") else {}
    return model_pair(name, shape, **SMALL | patches | options)


def calendar_for(model, x):
    sizes = (24, 7, 2, 12, 2)[: len(model.calendar)]
    return torch.stack([torch.randint(size, x.shape[:2]) for size in sizes], -1).to(x.device)


@pytest.mark.parametrize(
    "kernels", ["numba", pytest.param("triton", marks=pytest.mark.slow)], indirect=True
)
@pytest.mark.parametrize(("name", "options"), OPTIONS)
def test_output_and_gradients_equal_the_twins(kernels, name, options):
    x = kernels.randn(
        2 if kernels.interpreted else 9,
        23 + (name != "FreEformer" or "detrend" in options),
        3,
        grad=False,
    )
    ours, twin = (model.to(kernels.device) for model in small_pair(name, x.shape, **options))
    others = (calendar_for(ours, x),) if name == "EMAformer" else ()
    weights = {
        key: kernels.leaf(p + 0.1 * torch.randn_like(p)) for key, p in twin.named_parameters()
    }

    def with_weights(model):
        def run(x, **given):
            out = torch.func.functional_call(copy.deepcopy(model).to(x.dtype), given, (x, *others))
            return out[:2] if name == "TSFormer" else out

        return run

    parity.require(parity.deviations(with_weights(ours), with_weights(twin), {"x": x, **weights}))


def twenty_losses(model, x):
    optimizer, losses = torch.optim.AdamW(model.to(x.device).parameters(), 3e-4), []
    for _ in range(20):
        torch.manual_seed(1)  # the same patches are hidden in each step
        losses.append(loss_of(model, x))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


@pytest.mark.slow
@every_model
def test_twenty_steps_equal_the_twins(kernels, name):
    """At the default sizes, except in the interpreter."""
    x = kernels.randn(*((1, 12, 2) if kernels.interpreted else (4, 96, 3)), grad=False)
    pair = (
        small_pair(name, x.shape) if kernels.interpreted else model_pair(name, x.shape, dropout=0.0)
    )
    ours, twin = (twenty_losses(model, x) for model in pair)
    torch.testing.assert_close(ours, twin, rtol=1e-3, atol=0)
    assert ours[-1] < 0.995 * ours[0]


@pytest.mark.slow
@every_model
def test_compiles_whole_with_a_dynamic_batch(name):
    torch.compiler.reset()
    model = small_pair(name, dropout=0.1)[0]
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch, stance in ((70, "default"), (77, "fail_on_recompile")):
        x, outcomes = torch.randn(batch, 24, 3), []
        for forward in (compiled, model):
            torch.manual_seed(0)
            with torch.compiler.set_stance(stance):
                loss = loss_of(model, x, forward)
            outcomes.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
        torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_a_model_runs_under_inductor():
    torch.compiler.reset()
    model, x = small_pair("EMAformer", layers=2)[0], torch.randn(5, 24, 3)
    losses = [
        loss_of(model, x, forward) for forward in (torch.compile(model, fullgraph=True), model)
    ]
    grads = [torch.autograd.grad(loss, list(model.parameters())) for loss in losses]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)


@every_model
@pytest.mark.parametrize("lookback", [96, 192])
def test_trains_under_autocast(name, lookback):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(4, lookback, 3, device=device)
    for model in small_pair(name, x.shape):
        torch.manual_seed(0)
        expected = loss_of(model.to(device), x)
        torch.manual_seed(0)
        with torch.autocast(device, torch.bfloat16):
            loss = loss_of(model, x)
        loss.backward()
        torch.testing.assert_close(loss, expected, rtol=0.03, atol=0)
        for key, p in model.named_parameters():
            if not key.startswith("calendar"):  # none was given
                assert p.grad.dtype == torch.float32
                assert p.grad.isfinite().all()


@pytest.mark.parametrize(("name", "options"), OPTIONS)
def test_checkpointing_changes_no_gradient_and_none_is_missing(numba, name, options):
    model, x, grads = small_pair(name, **options | {"dropout": 0.2})[0], torch.randn(2, 24, 3), []
    for checkpointing in (False, True):
        for module in model.modules():
            if isinstance(module, Encoder):
                module.checkpointing = checkpointing
        torch.manual_seed(0)
        grads.append(torch.autograd.grad(loss_of(model, x), list(model.parameters())))
    torch.testing.assert_close(*grads, rtol=0, atol=0)


@every_model
def test_copies_and_inference_mode(name):
    model, fresh = small_pair(name)[0].eval(), small_pair(name)[0].eval()
    fresh.load_state_dict(model.state_dict())
    x, losses = torch.randn(2, 24, 3), []
    for one, mode in (
        (model, torch.enable_grad),
        (copy.deepcopy(model), torch.no_grad),
        (fresh, torch.inference_mode),
    ):
        torch.manual_seed(0)
        with mode():
            losses.append(loss_of(one, x).item())
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-5)


@every_model
def test_no_value_is_read_on_the_host(triton, name):
    """On a GPU, the step is captured as a graph. Elsewhere, reads of values are looked for."""
    model = small_pair(name, (1, 12, 2), dropout=0.1)[0].to(triton.device)
    x, reads = triton.randn(1, 12, 2, grad=False), []

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            reads.extend(
                [function]
                * (
                    torch.Tag.data_dependent_output in function.tags
                    or (
                        torch.Tag.dynamic_output_shape in function.tags
                        and "index" not in str(function)
                    )
                )
            )
            return function(*args, **(kwargs or {}))

    if triton.interpreted:
        with pytest.MonkeyPatch.context() as patch, Reads():
            patch.setattr("tsfast.ops.checks.check_values", lambda *_: None)  # an assertion on GPUs
            patch.setattr("tsfast.ops.compat.is_intercepted", lambda: False)  # look inside the ops
            loss_of(model, x).backward()
        assert not reads
        return
    with torch.cuda.stream(torch.cuda.Stream()):
        loss_of(model, x).backward()
    torch.cuda.synchronize()
    model.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = loss_of(model, x)
        loss.backward()
    graph.replay()
    first = loss.item()
    graph.replay()
    assert loss.item() != first


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"), [pair for pair in OPTIONS if pair[0] != "TSFormer"][::2]
)
def test_onnx_agrees(tmp_path, name, options):
    import onnxruntime

    def inputs(batch):
        x = torch.randn(batch, 24, 3) * 3 + 10
        return {"x": x, "calendar": calendar_for(model, x)} if name == "EMAformer" else {"x": x}

    model = small_pair(name, **options)[0].eval()
    export_model(model, inputs(2), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for given in (inputs(1), inputs(5)):
        (got,) = session.run(None, {key: x.numpy() for key, x in given.items()})
        torch.testing.assert_close(torch.from_numpy(got), model(**given), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["EMAformer", "TSFormerForecaster"])
def test_saved_memory_is_linear_in_the_lookback(numba, name):
    def saved(steps):
        model, x = (
            small_pair(name, (1, steps, 1), layers=2, dropout=0.1)[0],
            torch.randn(1, steps, 1),
        )
        return saved_bytes(lambda: loss_of(model, x))

    assert saved(6000) < 4.1 * saved(1500)


@pytest.mark.parametrize("stride", [4, 3])
def test_hidden_values_do_not_reach_the_encoder(backend, stride):
    model = small_pair("TSFormer", (2, 40, 3), patch_len=4, stride=stride)[0].to(backend.device)
    x, seen = backend.randn(2, 40, 3, grad=False), []
    model.encoder.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    keep, _ = mask = model.draw_mask(x)
    visible = (
        torch.zeros_like(x.mT)
        .bool()
        .scatter(2, model.patch_steps(x.device)[keep].flatten(2), True)
        .mT
    )
    result, altered = model(x, mask), model(x.where(visible, 1000 * x), mask)
    assert torch.equal(*seen)
    assert torch.equal(result.reconstruction[result.mask], altered.reconstruction[result.mask])
    assert model(x, mask, observed=visible).loss == 0  # no visible step is ever scored


def test_emaformer_without_positions_takes_longer_inputs():
    model = small_pair("EMAformer", positions=False)[0]
    forecast, gate = model(torch.randn(2, 50, 3), return_gate=True)
    assert forecast.shape == (2, 24, 3)
    assert gate.shape == (2, 3, 50)


def test_emaformers_extra_losses():
    model = tsfast.models.EMAformer(4, 3, 1, **SMALL, difference_weight=2.0, gate_weight=3.0)
    forecast = torch.tensor([0.0, 1.0, 3.0]).view(1, 3, 1)
    assert model.loss(forecast, 0 * forecast).item() == pytest.approx(10 / 3 + 2 * 5 / 2)
    assert model.loss(forecast, 0 * forecast, forecast < 2).item() == pytest.approx(1 / 2 + 2 * 1)
    x = torch.tensor([0.0, 0.0, 4.0, 4.0]).view(1, 4, 1)
    assert model.gate_loss(x, torch.zeros(1, 1, 4)).item() == pytest.approx(3 * 0.8**2 / 4)


def test_detrending_extends_a_line():
    model = small_pair("FreEformer", detrend=True)[0].eval()
    line = torch.arange(48.0).view(1, 48, 1).expand(1, 48, 3)
    torch.testing.assert_close(model(line[:, :24]), line[:, 24:], rtol=0, atol=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.EMAformer(8, 0, 1), "horizon must be"),
        (lambda m: m.EMAformer(8, 4, 1, depth=2), "depth is not an option"),
        (lambda m: m.EMAformer(8, 4, 1, heads=5), "d_model must be a multiple of heads"),
        (lambda m: m.EMAformer(8, 4, 1)(torch.zeros(1, 9, 1)), r"x must be .*\[batch, 8, 1\]"),
        (lambda m: m.EMAformer(8, 4, 1)(torch.zeros(1, 8, 1), torch.full((1, 8, 4), 7)), "weekday"),
        (
            lambda m: m.EMAformer(8, 4, 1)(torch.zeros(1, 8, 1), torch.zeros(1, 8, 4)),
            "calendar must be",
        ),
        (lambda m: m.FreEformer(8, 4, 10**6), 'enhance="relative"'),
        (lambda m: m.EMAformer(8, 4, 1, d_model=10**9), "d_model must be less than or equal"),
        (lambda m: m.EMAformer(8, 4, 1, layers=10**6), "layers must be less than or equal"),
        (lambda m: m.EMAformer(8, 4, 1, max_distance=10**9), "max_distance must be less than"),
        (lambda m: m.EMAformer(8, 4, 1, window=-1), "window must be greater than or equal to 0"),
        (lambda m: m.EMAformer(8, 4, 1, alpha="fast"), "alpha must be a number"),
        (lambda m: m.EMAformer(8, 4, 1, enhance=True), "enhance must be a token count"),
        (lambda m: m.EMAformer(8, 4, 1, dropout=1), "dropout must be less than 1"),
        (lambda m: m.FreEformer(8, 4, 1, embed_size=10**9), "embed_size must be less than"),
        (lambda m: m.TSFormer(96, d_ff=10**9), "d_ff must be less than or equal"),
        (lambda m: m.TSFormer(8), "lookback must be at least patch_len"),
        (lambda m: m.TSFormer(24), "mask_ratio must hide some patches and show some"),
    ],
)
def test_errors_name_the_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call(tsfast.models)


def freeformer_step_by_step(model, x):
    """With no stage folded into another."""
    normalised, statistics = model.norm(x)
    embedded = normalised.mT[:, :, None] * model.vector[:, None]
    spectrum, parts = torch.fft.rfft(embedded, norm="ortho"), []
    for n, part in enumerate((spectrum.real, spectrum.imag)):
        tokens = model.norms[n](model.encoders[n](model.inputs[n](part.flatten(2))))
        parts.append(model.outputs[n](tokens).view(part.shape))
    restored = torch.fft.irfft(torch.complex(*parts), model.lookback, norm="ortho")
    hidden = model.hidden((restored + embedded).flatten(2))
    return model.norm.inverse(model.output(torch.nn.functional.gelu(hidden)).mT, statistics)


@pytest.mark.parametrize("shape", [(1, 12, 2), (40, 12, 3), (40, 13, 3)])
@pytest.mark.parametrize("hooked", [None, "encoders.0", "inputs.1", "outputs.0", "hidden"])
def test_freeformers_folds_change_nothing(shape, hooked):
    x = torch.randn(shape)
    model = small_pair("FreEformer", shape, d_model=32)[0]
    if hooked:
        model.get_submodule(hooked).register_forward_pre_hook(lambda _, args: args[0].tanh())
    torch.testing.assert_close(model(x), freeformer_step_by_step(model, x))


@pytest.mark.parametrize("name", ["EMAformer", "FreEformer", "TSFormerForecaster"])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_forecasts_follow_the_scale_of_the_window(name, scale):
    model, x = small_pair(name)[0], torch.randn(2, 24, 3)
    torch.testing.assert_close(model(x * scale) / scale, model(x), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["EMAformer", "FreEformer", "TSFormerForecaster"])
@pytest.mark.parametrize("level", [0.0, 0.1, -3e7])
def test_a_constant_window_is_continued(name, level):
    model, x = small_pair(name)[0], torch.full((2, 24, 3), level)
    forecast = model(x)
    torch.testing.assert_close(forecast, x, rtol=0, atol=1e-8)
    grads = torch.autograd.grad(model.loss(forecast, x + 1), list(model.parameters()))
    assert all(grad.isfinite().all() for grad in grads)


@every_model
def test_sizes_are_known_without_memory(name):
    with torch.device("meta"):
        model = getattr(tsfast.models, name)(*(10**6, 8, 7)[: 1 if name == "TSFormer" else 3])
    assert all(x.is_meta for x in (*model.parameters(), *model.buffers()))

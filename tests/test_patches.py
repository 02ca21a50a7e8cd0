import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tsfast
from tsfast.diagnostics.parity import evaluate

from .helpers import assert_parity, assert_same_bits


def embedding(on, length, total, size=20, dtype=torch.float32):
    return {
        "weight": on.randn(size, length, dtype=dtype),
        "bias": on.randn(size, dtype=dtype),
        "pos": on.randn(total, size, dtype=dtype),
    }


def test_values_by_hand(backend):
    x = torch.arange(8.0, device=backend.device)
    first, last = torch.tensor([[0], [2]], device=backend.device)
    assert tsfast.patchify(x, 3, 2).tolist() == [[0, 1, 2], [2, 3, 4], [4, 5, 6]]
    assert tsfast.patchify(x, 3, align="end").tolist() == [[2, 3, 4], [5, 6, 7]]
    assert tsfast.patchify(x, 3, 2, keep=last).tolist() == [[4, 5, 6]]
    assert tsfast.patchify(x, 4, hide=first, fill=-1).tolist() == [[-1] * 4, [4, 5, 6, 7]]
    pred = torch.tensor([[4.0, 7.0, 0.0]], device=backend.device)
    assert tsfast.patch_loss(pred, x, last, stride=2).item() == pytest.approx(8 / 3)
    assert tsfast.patch_loss(pred, x, last, stride=2, valid=x < 6).item() == 1
    assert tsfast.patch_loss(pred, x, last, stride=2, valid=x < 0).item() == 0


@given(st.data())
def test_any_geometry(kernels, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(data.draw(st.integers(0, 99)))
    length, leading = draw(1, 5, 12, 16, 17, 49, 130), draw((), (3,), (2, 3), (2, 1, 2))
    stride, total = draw(max(1, length // 4), length, length + 3), data.draw(st.integers(1, 20))
    steps = length + (total - 1) * stride + draw(0, stride - 1)
    x = kernels.randn(*leading, steps)
    if leading and draw(False, True):  # variables last
        x = x.detach().mT.contiguous().mT.requires_grad_()
    # Unsorted, with repeats, and perhaps shared by all rows.
    index = torch.randint(total, (*draw(leading, ()), draw(1, 7, 30)), device=kernels.device)
    index, keep = index.to(draw(torch.int64, torch.int32)), draw(None, index)
    grid = {"x": x, "stride": stride, "align": draw("start", "end")}
    hide = draw(None, index[..., :2])
    assert_parity("patchify", **grid, patch_len=length, keep=keep, hide=hide, fill=2.5)
    layer = embedding(kernels, length, total, draw(1, 20, 96, 130))
    layer.pop(draw("bias", "pos", "neither"), None)
    assert_parity("patch_embed", **grid, **layer, keep=keep)
    pred = kernels.randn(*leading, index.shape[-1], length)
    valid = draw(None, torch.rand_like(x) > 0.3, (torch.rand_like(x) > 0.3).contiguous())
    assert_parity("patch_loss", **grid, pred=pred, hide=index, valid=valid)


def test_dtypes(kernels, dtype):
    x = kernels.randn(2, 3, 100, dtype=dtype)
    keep, hide = (t.view(2, 3, -1) for t in tsfast.sample_mask(6, 12, device=kernels.device))
    assert_parity("patchify", x=x, patch_len=12, stride=8, hide=hide)
    assert_parity("patch_embed", x=x, **embedding(kernels, 12, 12, 96, dtype), stride=8, keep=keep)
    assert_parity(
        "patch_loss", pred=kernels.randn(2, 3, 9, 12, dtype=dtype), x=x, hide=hide, stride=8
    )


@pytest.mark.parametrize("rows", [1, 70, 70_000])
def test_many_patches_have_the_same_bits(kernels, rows):
    if kernels.interpreted and rows > 100:
        pytest.skip("too slow to interpret")
    torch.set_num_threads(3)
    total = max(2, (300 if kernels.interpreted else 30_000) // rows)
    x = kernels.randn(rows, 3 * total + 1)
    keep, hide = tsfast.sample_mask(rows, total, 0.5, device=kernels.device)
    embed = {"x": x, **embedding(kernels, 4, total), "keep": keep, "stride": 3}
    loss = {"pred": kernels.randn(*hide.shape, 4), "x": x, "hide": hide, "stride": 3}
    for name, inputs in (("patch_embed", embed), ("patch_loss", loss)):
        assert_parity(name, **inputs)
        assert_same_bits(getattr(tsfast, name), **inputs)


@pytest.mark.parametrize(("rows", "selected"), [(0, 2), (3, 0)])
def test_empty(kernels, rows, selected):
    x, index = kernels.randn(rows, 20), torch.zeros(rows, selected, device=kernels.device).long()
    assert_parity("patchify", x=x, patch_len=5, keep=index)
    assert_parity("patch_embed", x=x, **embedding(kernels, 5, 4), keep=index)
    assert_parity("patch_loss", pred=kernels.randn(rows, selected, 5), x=x, hide=index)


@pytest.mark.parametrize("name", ["x", "weight", "bias", "pos"])
def test_one_gradient_alone_from_an_expanded_one(kernels, name):
    inputs = {"x": kernels.rand(3, 20), **embedding(kernels, 5, 4)}
    assert_parity(
        lambda **given: tsfast.patch_embed(**given).sum(),
        lambda **given: tsfast.reference.patch_embed(**given).sum(),
        **{key: x.requires_grad_(key == name) for key, x in inputs.items()},
    )


def test_unread_steps_may_be_nan(backend):
    x = backend.randn(2, 24)
    x.detach()[:, 6:12] = torch.nan
    keep, hide = torch.tensor([[0, 3], [1, 2]], device=backend.device)
    embed = {"x": x, **embedding(backend, 6, 4), "keep": keep}
    loss = {"pred": backend.randn(2, 2, 6), "x": x, "hide": hide, "valid": ~x.isnan()}
    for op, inputs in ((tsfast.patch_embed, embed), (tsfast.patch_loss, loss)):
        assert all(value.isfinite().all() for value in evaluate(op, inputs).values())


def test_offsets_past_two_to_the_31(kernels):
    torch.use_deterministic_algorithms(False)  # or the untouched pages would be filled
    memory = torch.empty(2**31 + 64, device=kernels.device)
    x = memory.as_strided((3, 3), (2**30, 1)).copy_(torch.randn(3, 3))
    for series in (x, x.T):
        assert_parity("patch_embed", x=series, **embedding(kernels, 2, 2), stride=1)


@pytest.mark.parametrize("bad", [-1, 4])
def test_index_out_of_range(backend, bad):
    if backend.device != "cpu":
        pytest.skip("a device-side assertion would end the GPU context")
    x, index = torch.zeros(20), torch.tensor([0, bad])
    for name, call in [
        ("keep", lambda: tsfast.patchify(x, 5, keep=index)),
        ("hide", lambda: tsfast.patchify(x, 5, hide=index)),
        ("keep", lambda: tsfast.patch_embed(x, torch.zeros(3, 5), keep=index)),
        ("hide", lambda: tsfast.patch_loss(torch.zeros(2, 5), x, index)),
    ]:
        with pytest.raises(ValueError, match=f"{name} must hold values from 0 to 3"):
            call()


X, WEIGHT, INDEX = torch.zeros(2, 20), torch.zeros(3, 5), torch.zeros(2, 1, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tsfast.patchify(X, 21), "x must be .* at least the patch length, 21"),
        (lambda: tsfast.patchify(X, 0), "patch_len must be at least 1"),
        (lambda: tsfast.patchify(X, 5, 0), "stride must be at least 1"),
        (lambda: tsfast.patchify(X, 5, align="left"), "align must be"),
        (lambda: tsfast.patchify(X, 5, keep=INDEX.bool()), "keep must be integer"),
        (lambda: tsfast.patchify(X, 5, hide=INDEX.repeat(2, 1)), "hide must be broadcastable"),
        (lambda: tsfast.patch_embed(X, WEIGHT[0]), "weight must be of shape"),
        (lambda: tsfast.patch_embed(X, WEIGHT.double()), "weight must be of x's dtype"),
        (lambda: tsfast.patch_embed(X, WEIGHT, torch.zeros(4)), "bias must be of shape"),
        (lambda: tsfast.patch_embed(X, WEIGHT, pos=torch.zeros(5, 3)), "pos must be of shape"),
        (lambda: tsfast.patch_loss(torch.zeros(2, 2, 5), X, INDEX), "pred must be of shape"),
        (
            lambda: tsfast.patch_loss(torch.zeros(2, 1, 5), X, INDEX, valid=X),
            "valid must be a bool",
        ),
        (lambda: tsfast.sample_mask(2, 5, 1.2), "ratio must be between"),
        (lambda: tsfast.sample_mask(2, 5, block=0), "block must be at least 1"),
    ],
)
def test_errors_name_the_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@given(st.integers(0, 5), st.integers(0, 60), st.floats(0, 1), st.integers(1, 9))
def test_masks_partition_the_patches(rows, total, ratio, block):
    keep, hide = tsfast.sample_mask(rows, total, ratio, block=block)
    assert hide.shape == (rows, round(ratio * total))
    assert torch.equal(
        torch.cat([keep, hide], 1).sort().values, torch.arange(total).repeat(rows, 1)
    )
    assert all((index.diff() > 0).all() for index in (keep, hide))
    for row in hide.tolist():
        starts = [n for n in row if n - 1 not in row]
        runs = [(n, next(m for m in range(n, total + 1) if m not in row)) for n in starts]
        inner = [stop - start for start, stop in runs if start > 0 and stop < total]
        assert sum(length % block != 0 for length in inner) <= 1


@pytest.mark.parametrize("block", [1, 4])
def test_masks_reach_every_patch_and_are_repeatable(block):
    def draw():
        return tsfast.sample_mask(4000, 24, block=block, generator=torch.Generator().manual_seed(1))

    hide = draw()[1]
    assert torch.equal(hide, draw()[1])
    shares = hide.flatten().bincount() / 4000
    if block == 1:
        assert (shares - 0.75).abs().max() < 4 * (0.75 * 0.25 / 4000) ** 0.5
    assert ((shares > 0.5) & (shares < 1)).all()
    assert len(hide.unique(dim=0)) > 100

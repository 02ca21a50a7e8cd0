"""Run by torchrun, from test_distributed.py. Each rank checks its own slice."""

import copy
import itertools
import os
import sys
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tsfast
from tsfast.diagnostics.cases import loss_of
from tsfast.training import loop
from tsfast.training.team import leave_process_group

from .helpers import saved_bytes

SMALL = {"d_model": 16, "heads": 4, "layers": 2, "d_ff": 24, "dropout": 0.0}
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
CUTS = {2: [[0, 11, 30], [0, 0, 30]], 4: [[0, 3, 3, 19, 30], [0, 0, 29, 30, 30]]}[RANKS]


def leaf(x):
    return x.detach().requires_grad_()


def total(x):
    dist.all_reduce(x := x.clone())
    return x


def check_op(single, parallel, axis, sliced, shared, **options):
    whole = single(**sliced, **shared, **options)
    grad = torch.randn_like(whole)
    expected = torch.autograd.grad(whole, [*sliced.values(), *shared.values()], grad)
    for cuts in CUTS:

        def own(x, cuts=cuts):
            return x.narrow(axis, cuts[RANK], cuts[RANK + 1] - cuts[RANK])

        slices = {name: leaf(own(x)) for name, x in sliced.items()}
        out = parallel(**slices, **shared, **options)
        grads = torch.autograd.grad(
            out, [*slices.values(), *shared.values()], own(grad), materialize_grads=True
        )
        torch.testing.assert_close(out, own(whole), equal_nan=True)
        for number, (got, wanted) in enumerate(zip(grads, expected, strict=True)):
            pair = (got, own(wanted)) if number < len(sliced) else (total(got), wanted)
            torch.testing.assert_close(*pair, rtol=1e-4, atol=2e-5)


def check_ema():
    for skip, start, per_step in itertools.product([False, True], repeat=3):
        x = torch.randn(2, 30, 3)
        if skip:
            x[0, :22, 0] = x[1, :, 1] = x[:, 10:14] = torch.nan
        sliced, shared = {"x": leaf(x)}, {"initial": leaf(torch.randn(2, 3))} if start else {}
        (sliced if per_step else shared)["alpha"] = leaf(
            0.2 * torch.rand((1, 30, 1) if per_step else 3)
        )
        check_op(tsfast.ema, tsfast.distributed.ema, 1, sliced, shared, dim=1, ignore_nan=skip)


def check_attention():
    for heads, causal in ((3, False), (4, True)):
        sliced = {name: leaf(torch.randn(2, heads, 30, 8)) for name in "qkv"}
        shared = {
            "rel_bias": leaf(torch.randn(heads, 9)),
            "attn_mask": leaf(torch.randn(2, 1, 1, 30)),
        }
        shared |= (
            {"enhance_bias": leaf(torch.randn(heads, 30, 30))}
            if causal
            else {"enhance_rel_bias": leaf(torch.randn(1, 5))}
        )
        check_op(
            tsfast.attention, tsfast.distributed.attention, 2, sliced, shared, is_causal=causal
        )
    q, identity = (
        torch.zeros(1, RANKS, 8, 2),
        torch.eye(8 * RANKS).chunk(RANKS)[RANK].expand(1, RANKS, -1, -1),
    )
    masks = tsfast.distributed.attention(q, q, identity, dropout_p=0.5)[0]
    assert not torch.equal(masks[0], masks[1]), "ranks that were seeded alike dropped alike"


def check_windows():
    """One head, so that any split by heads would leave ranks idle."""
    segments = torch.tensor([[0] * 4 + [1] * 17 + [2] * 9])
    for options in (
        {"window": 2},
        {"window": 13, "is_causal": True},
        {"window": 4, "q_offset": -9},
        {"window": 5, "segments": segments},
        {"segments": segments},
    ):
        sliced = {name: leaf(torch.randn(2, 1, 30, 8)) for name in "qkv"}
        shared = {
            "rel_bias": leaf(torch.randn(1, 9)),
            "attn_mask": leaf(torch.randn(2, 1, 1, 30)),
            "enhance_bias": leaf(torch.randn(30, 30)),
        }
        check_op(tsfast.attention, tsfast.distributed.attention, 2, sliced, shared, **options)
    x = torch.randn(1, 1, 500, 8)
    sent = numbers_sent(lambda: tsfast.distributed.attention(x, x, x, window=3))
    assert sent == [3 * 16 * (abs(other - RANK) == 1) for other in range(RANKS)]


def numbers_sent(function):
    """The floating-point numbers that this rank sends to each."""
    sent = torch.zeros(RANKS, dtype=torch.int64)
    exchange = dist.all_to_all_single

    def counting(result, flat, received_sizes, sent_sizes, group):
        sent.add_(torch.tensor(sent_sizes) * flat.is_floating_point())
        return exchange(result, flat, received_sizes, sent_sizes, group)

    with mock.patch.object(dist, "all_to_all_single", counting):
        function()
    return sent.tolist()


def assert_ranks_equal_one_process(model, loss):
    grads = []
    for group in (None, dist.group.WORLD):
        model.sequence_group = group
        torch.manual_seed(1 + RANK * (group is not None))  # the first rank's mask serves all
        value = loss()
        grads.append([value.detach(), *torch.autograd.grad(value, list(model.parameters()))])
    torch.manual_seed(2)
    torch.testing.assert_close([total(g) / RANKS for g in grads[1]], grads[0], rtol=1e-4, atol=1e-5)


def check_sequence_parallel_tsformer():
    for options, name in itertools.product(
        ({}, {"window": 2, "heads": 1, "stride": 2}),
        ("TSFormer", "TSFormerForecaster", "TSFormerClassifier"),
    ):
        sizes = {"TSFormer": (), "TSFormerForecaster": (5, 2), "TSFormerClassifier": (3,)}[name]
        model = getattr(tsfast.models, name)(110, *sizes, patch_len=3, **SMALL | options)
        x = torch.randn(2, 110, 2)

        def loss(model=model, x=x):
            out = model(x)
            out = out if isinstance(out, torch.Tensor) else out.loss + out.reconstruction
            return out.square().mean() + model.embed(x)[..., 0].cumsum(2).mean()

        assert_ranks_equal_one_process(model, loss)


def check_traffic_does_not_grow_with_the_length():
    sent = []
    for steps in (200, 2000):
        model = tsfast.models.EMAformer(steps, 5, 1, **SMALL, window=4)
        model.sequence_group = dist.group.WORLD
        x = torch.randn(1, steps, 1)
        gates = (RANKS - 1) * steps // RANKS  # one number a token
        sent.append(sum(numbers_sent(lambda model=model, x=x: model(x))) - gates)
    assert sent[0] == sent[1]


def check_sequence_parallel_model():
    for options in (
        {},
        {"patch_len": 4, "learn_alpha": True, "enhance": 7, "elapsed": True},
        {"mix_channels": True, "enhance": "relative"},
        {"window": 3, "heads": 1},
        {"window": 12, "enhance": "relative"},
    ):
        model, x = tsfast.models.EMAformer(31, 5, 2, **SMALL | options), torch.randn(3, 31, 2)
        calendar = torch.randint(2, (3, 31, 4))

        def loss(model=model, x=x, calendar=calendar):
            forecast, gate = model(x, calendar, return_gate=True)
            return forecast.square().mean() + gate.square().mean()

        assert_ranks_equal_one_process(model, loss)
    model, x = (
        tsfast.models.EMAformer(4096, 5, 1, **SMALL | {"d_model": 64}),
        torch.randn(1, 4096, 1),
    )
    model.sequence_group = dist.new_subgroups(1)[0]  # without one, the top layer folds its keys
    alone = saved_bytes(lambda: model(x))
    model.sequence_group = dist.group.WORLD
    assert saved_bytes(lambda: model(x)) < 1.15 * alone / RANKS


def check_wrappers():
    for name, sizes in (
        ("EMAformer", (24, 6, 3)),
        ("FreEformer", (24, 6, 3)),
        ("TSFormer", (24, 3)),
        ("TSFormerForecaster", (24, 6, 3)),
    ):
        model = getattr(tsfast.models, name)(
            *sizes, **SMALL, **({"learn_alpha": True} if name == "EMAformer" else {})
        )
        batches, sharded, replicated = (
            torch.randn(RANKS, 2, 24, 3),
            copy.deepcopy(model),
            copy.deepcopy(model),
        )
        for module in sharded.modules():
            if isinstance(module, tsfast.nn.TransformerEncoderLayer | tsfast.nn.GatedEMAEmbedding):
                fully_shard(module)
        pairs = (sharded, fully_shard(sharded)), (replicated, DistributedDataParallel(replicated))
        for _ in range(2):  # DDP notices a missing gradient at the next step
            for x in batches:
                torch.manual_seed(1)
                (loss_of(model, x) / RANKS).backward()
            for module, wrapped in pairs:
                torch.manual_seed(1)
                loss_of(module, batches[RANK], wrapped).backward()
        expected = [p.grad for p in model.parameters()]
        torch.testing.assert_close(
            [p.grad for p in replicated.parameters()], expected, rtol=1e-4, atol=1e-5
        )
        torch.testing.assert_close(
            [p.grad.full_tensor() for p in sharded.parameters()], expected, rtol=1e-4, atol=1e-5
        )


def train_until_killed():
    """The `tsfast` command, with a checkpoint at every chance and a rank that dies."""
    from tsfast.cli import main

    step, loop.CHECKPOINT_SECONDS = loop.Loop.step, -1

    def dying(trainer, *args):
        if RANK == 1 and trainer.state.step == 25:
            os.kill(os.getpid(), 9)
        return step(trainer, *args)

    loop.Loop.step = dying
    main()


if __name__ == "__main__":
    if len(sys.argv) > 1:
        train_until_killed()
    dist.init_process_group("gloo")
    for check in (
        check_ema,
        check_attention,
        check_windows,
        check_sequence_parallel_model,
        check_sequence_parallel_tsformer,
        check_traffic_does_not_grow_with_the_length,
        check_wrappers,
    ):
        torch.manual_seed(0)
        check()
    leave_process_group()
    print("checked", flush=True)

"""Windows and segments against plain PyTorch, and a training step on a million steps."""

import argparse
import functools
import json
import resource
import statistics
import sys
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import tsfast
from tsfast.diagnostics.cases import Case, Where, loss_of
from tsfast.diagnostics.parity import Function, evaluate
from tsfast.diagnostics.timing import race, timed
from tsfast.reference.attention import by_distance

from . import tables
from .machine import environment, keep_memory
from .peers import compile_peer
from .rows import OURS, Row, results, store
from .scaling import in_a_process

_CHUNK = 128  # queries
_MOST_DENSE_TOKENS = 4096  # beyond, the band mask's quadratic time would only lengthen the run
_WINDOW, _LENGTHS = 256, (104_858, 2**20)  # of the training steps


class Spec(NamedTuple):
    shape: tuple[int, int, int, int]
    window: int | None = None
    segment: int = 0  # without a window, the mean length of the segments
    biased: bool = False
    dropout_p: float = 0.0
    backward: bool = True

    @property
    def name(self) -> str:
        limit = f"window {self.window}" if self.window else f"segments of about {self.segment}"
        flags = {"relative": self.biased, "dropout": self.dropout_p, "forward": not self.backward}
        return ", ".join(
            [str(list(self.shape)), limit, *(flag for flag, on in flags.items() if on)]
        )


SPECS = [
    Spec((1, 8, 4096, 16), 256, biased=True),
    Spec((1, 8, 4096, 16), 256, biased=True, backward=False),
    Spec((1, 8, 16384, 16), 256),
    Spec((1, 8, 16384, 16), 256, biased=True, dropout_p=0.1),
    Spec((4, 4, 2048, 24), 32),
    Spec((1, 4, 4096, 64), 128),
    Spec((1, 8, 4096, 16), segment=100),
]


def _distances(queries: int, keys: int, offset: int, device: torch.device) -> Tensor:
    return (
        torch.arange(queries, device=device)[:, None] + offset - torch.arange(keys, device=device)
    ).abs()


def _formula(q: Tensor, k: Tensor, v: Tensor, term: Tensor, dropout_p: float) -> Tensor:
    return F.dropout(((q * q.shape[-1] ** -0.5) @ k.mT + term).softmax(-1), dropout_p) @ v


def _chunks(q: Tensor, k: Tensor, v: Tensor, window: int, rel_bias: Tensor | None) -> Any:
    """Chunks `[chunks, B, H, n, D]` of the queries and of their keys, and two additive terms.

    The first term holds the band and the bias, for all chunks. The second blocks the padding.
    """
    size = min(_CHUNK, window)
    span = size + 2 * window
    padded = (F.pad(x, (0, 0, window, window)) for x in (k, v))
    keys, values = (x.unfold(2, span, size).permute(2, 0, 1, 4, 3) for x in padded)
    band = torch.where(_distances(size, span, window, q.device) <= window, 0.0, -torch.inf).to(q)
    if rel_bias is not None:
        band = band + by_distance(rel_bias, size, span, window)
    ends = F.pad(q.new_zeros(q.shape[2]), (window, window), value=-torch.inf).unfold(0, span, size)
    return q.unflatten(2, (-1, size)).movedim(2, 0), keys, values, band, ends


def _chunks_at_once(attend: Any, q: Tensor, k: Tensor, v: Tensor, **o: Any) -> Tensor:
    *qkv, band, ends = _chunks(q, k, v, o["window"], o.get("rel_bias"))
    term = band + ends.repeat_interleave(q.shape[0], 0)[:, None, None]
    out = attend(*(x.flatten(0, 1) for x in qkv), term, o["dropout_p"])
    return out.unflatten(0, (-1, q.shape[0])).movedim(0, 2).flatten(2, 3)


def _chunk_by_chunk(attend: Any, q: Tensor, k: Tensor, v: Tensor, **o: Any) -> Tensor:
    """Each chunk's scores stay in the cache."""
    *qkv, band, ends = _chunks(q, k, v, o["window"], o.get("rel_bias"))
    at_an_end = ends.isinf().any(1).tolist()
    terms = [band + end if padded else band for end, padded in zip(ends, at_an_end, strict=True)]
    chunks = zip(*(x.unbind() for x in qkv), terms, strict=True)
    return torch.cat(
        [
            attend(*three, term.view(1, -1, *term.shape[-2:]), o["dropout_p"])
            for *three, term in chunks
        ],
        2,
    )


def _segment_by_segment(q: Tensor, k: Tensor, v: Tensor, segments: Tensor, **_: Any) -> Tensor:
    lengths = segments.unique_consecutive(return_counts=True)[1].tolist()
    pieces = zip(*(x.split(lengths, 2) for x in (q, k, v)), strict=True)
    return torch.cat([F.scaled_dot_product_attention(*piece) for piece in pieces], 2)


def _with_dense_mask(allowed: Tensor) -> Function:
    mask = torch.where(allowed, 0.0, -torch.inf)

    def run(q: Tensor, k: Tensor, v: Tensor, rel_bias: Any = None, **o: Any) -> Tensor:
        term = mask if rel_bias is None else mask + by_distance(rel_bias, *mask.shape)[None]
        return F.scaled_dot_product_attention(q, k, v, term.to(q.dtype), o["dropout_p"])

    return run


def _flex(tokens: int, is_allowed: Any, device: str) -> Function:
    blocks = create_block_mask(
        lambda b, h, i, j: is_allowed(i, j), None, None, tokens, tokens, device
    )
    compiled = torch.compile(flex_attention, dynamic=False)

    def run(q: Tensor, k: Tensor, v: Tensor, rel_bias: Any = None, **o: Any) -> Any:
        def biased(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return score + rel_bias[h, (i - j).clamp(-o["window"], o["window"]) + o["window"]]

        return compiled(q, k, v, None if rel_bias is None else biased, blocks)

    return run


def _case(spec: Spec, on: Where) -> Case:
    torch.manual_seed(0)
    _, heads, tokens, _ = spec.shape
    inputs: dict[str, Any] = {name: on.randn(*spec.shape) for name in "qkv"}
    inputs["dropout_p"], sdpa = spec.dropout_p, F.scaled_dot_product_attention
    peers: dict[str, Function] = {}
    if spec.window is not None:
        inputs["window"] = spec.window
        if spec.biased:
            inputs["rel_bias"] = on.parameter(heads, 2 * spec.window + 1)
        for name, attend in (("formula", _formula), ("SDPA", sdpa)):
            peers[f"chunked {name}"] = functools.partial(_chunks_at_once, attend)
            peers[f"{name}, chunk by chunk"] = functools.partial(_chunk_by_chunk, attend)
        peers["compiled chunked formula"] = compile_peer(peers["chunked formula"], on.device)
    else:
        numbers = (torch.rand(tokens, device=on.device) * spec.segment < 1).cumsum(0)
        inputs["segments"], peers["SDPA, segment by segment"] = numbers[None], _segment_by_segment

    def is_allowed(i: Tensor, j: Tensor) -> Tensor:
        return numbers[i] == numbers[j] if spec.window is None else (i - j).abs() <= spec.window

    if tokens <= _MOST_DENSE_TOKENS:
        places = torch.arange(tokens, device=on.device)
        peers["SDPA with a dense mask"] = _with_dense_mask(is_allowed(places[:, None], places))
    # It has no dropout, and on a CPU no backward pass.
    if not spec.dropout_p and (on.device != "cpu" or not spec.backward):
        peers["FlexAttention"] = _flex(tokens, is_allowed, on.device)
    return Case(inputs, tsfast.attention, tsfast.reference.attention, peers)


def _race(spec: Spec, on: Where, seconds: float) -> Row:
    """Every peer must first agree with us. Under dropout they draw other masks, so it is off."""
    torch.compiler.reset()
    case = _case(spec, on)
    inputs = (case.inputs if spec.backward else case.detached()) | {"dropout_p": 0.0}
    expected = evaluate(case.ours, inputs)
    for name, peer in case.peers.items():
        # Its eager form is checked. On two threads torch 2.13 compiles a wrong gradient of the
        # unfolded keys, and leaving the peer out for that could only flatter us.
        if not name.startswith("compiled"):
            torch.testing.assert_close(evaluate(peer, inputs), expected, rtol=1e-3, atol=2e-3)
    contenders = {OURS: case.ours, **case.peers}
    times = race({name: case.call(f, spec.backward) for name, f in contenders.items()}, seconds)
    return {"seconds": {name: statistics.median(own) for name, own in times.items()}}


def _training_steps(steps: int) -> Row:
    """In a process of its own, whose peak is what the system saw: libraries, optimiser and all."""
    seconds = 0.0
    for length in (2**14, steps):  # the first only loads the kernels
        model = tsfast.models.EMAformer(length, 96, 1, window=_WINDOW)
        model.encoder.checkpointing = True
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()  # allocates its state, as any step after the first finds it
        optimizer.zero_grad()
        x = torch.randn(1, length, 1)
        seconds = timed(lambda: (loss_of(model, x).backward(), optimizer.step()))  # noqa: B023
    return {"seconds": seconds, "mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m bench long", description=__doc__)
    parser.add_argument("--only", default="", help="rows whose names hold this")
    parser.add_argument("--warm", action="store_true", help="only fill the compilers' caches")
    args = parser.parse_args(argv)
    on = Where("cuda" if torch.cuda.is_available() else "cpu")

    def keep(name: str, row: Row) -> None:
        print(name, row, flush=True)
        if not args.warm:
            store(results("long"), {"name": name, **row})

    for steps in () if args.warm else _LENGTHS:
        if args.only in (name := f"EMAformer, {steps} steps"):
            keep(name, {"family": "step", "steps": steps, **in_a_process("bench.long", steps)})
    keep_memory()
    for spec in SPECS:
        if args.only in spec.name:
            row = _race(spec, on, 0.0 if args.warm else 1.0)
            keep(spec.name, {"family": "attention", **row, **environment(on.device)})
    if not args.warm:
        tables.rewrite()


if __name__ == "__main__":
    print(json.dumps(_training_steps(int(sys.argv[1])) | environment("cpu")))

"""EMAformer on kernels."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import nn, reference
from ..distributed.exchange import even_slices, exchange
from ..ops import checks
from ..reference.models.emaformer import CALENDAR_SIZES
from .base import OnKernels

_CALENDAR_FIELDS = ("hour", "weekday", "weekend", "month", "holiday")


class EMAformer(OnKernels, reference.EMAformer):
    """See docs/models.md. The options are the fields of `EMAformerConfig`.

    Set `sequence_group` to a process group, and each of its ranks works on a slice of the tokens.
    All are given the same whole windows, and all return the whole forecast.
    """

    embedding_type = nn.GatedEMAEmbedding
    sequence_group: Any = None

    def check_calendar(self, calendar: Tensor) -> None:
        for name, size, field in zip(
            _CALENDAR_FIELDS, CALENDAR_SIZES, calendar.unbind(-1), strict=False
        ):
            checks.check_values(f"calendar's {name}", field, 0, size - 1)

    def encode(
        self, x: Tensor, calendar: Tensor | None, times: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if (group := self.sequence_group) is None:
            return super().encode(x, calendar, times)
        rank, ranks, patch_len = (
            dist.get_rank(group),
            dist.get_world_size(group),
            self.config.patch_len,
        )
        count, skipped = divmod(x.shape[1], patch_len)
        if count < ranks:
            raise ValueError(f"{ranks} ranks need at least as many tokens; got {count}")
        shares = even_slices(count, ranks)
        own = shares[rank]
        steps = slice(
            skipped + own.start * patch_len if rank else 0, skipped + own.stop * patch_len
        )
        context = self.context(x, calendar, times, own)
        tokens, gate = self.embedding(x[:, steps], context, True, group=group)
        last = self.encoder(tokens.flatten(0, -3), last=int(rank == ranks - 1), group=group)
        shapes = [(last.shape[0], int(other == ranks - 1), last.shape[2]) for other in range(ranks)]
        gate_shapes = [(*gate.shape[:2], share.stop - share.start) for share in shares]
        last = exchange([last] * ranks, shapes, group)[-1][:, 0]
        return last, torch.cat(exchange([gate] * ranks, gate_shapes, group), 2)

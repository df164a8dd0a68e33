"""Packing tokens for a collective, so that a dispatch is one message."""

import torch
from torch import Tensor

from moesaic.arithmetic import round_up
from moesaic.kernels.operands import Activations, Routing
from moesaic.kernels.reference.rows import RowOps


def packed_words(rows: Activations, choices: int) -> tuple[int, int, int]:
    """In 32-bit words: a token's activations, its scales, and the whole packed token, which is aligned to 16 bytes."""
    data = rows.data.shape[1] * rows.data.itemsize // 4
    scales = 0 if rows.scale is None else rows.scale.shape[1]
    return data, scales, round_up(data + scales + 2 * choices, 4)


class PackingOps(RowOps):
    def pack(self, rows: Activations, routing: Routing, tokens: Tensor | None) -> Tensor:
        """A row of int32 for each of `tokens`, or for all: its activations, scales, slots and weights."""
        parts = [part.view(torch.int32) for part in (*rows[:2], *routing[:2]) if part is not None]
        spare = packed_words(rows, routing.topk_ids.shape[1])[2] - sum(part.shape[1] for part in parts)
        packed = torch.cat([*parts, routing.topk_ids.new_zeros(len(rows.data), spare)], 1)
        return packed if tokens is None else packed.index_select(0, tokens)

    def unpack(self, packed: Tensor, like: Activations, choices: int, held: range) -> tuple[Activations, Routing]:
        """Slots in `held` are numbered from 0, and others become padding. A row with only padding is undefined."""
        data_words, scale_words, _ = packed_words(like, choices)
        sizes = [data_words, scale_words, choices, choices]
        data, scale, slots, weights = (part.contiguous() for part in packed[:, : sum(sizes)].split(sizes, 1))
        elsewhere = (slots < held.start) | (slots >= held.stop)
        rows = Activations(data.view(like.data.dtype), scale.view(torch.float32) if scale_words else None, like.quant)
        return rows, Routing(
            (slots - held.start).masked_fill(elsewhere, -1), weights.view(torch.float32).masked_fill(elsewhere, 0)
        )

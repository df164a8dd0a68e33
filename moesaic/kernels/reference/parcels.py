"""Packing tokens for a collective, so that a dispatch is one message."""

import torch
from torch import Tensor

from moesaic.kernels.operands import Routing, Rows
from moesaic.kernels.reference.rows import RowOps


def parcel_words(rows: Rows, choices: int) -> tuple[int, int, int]:
    """In 32-bit words: a token's activations, its scales, and its whole parcel, which is aligned to 16 bytes."""
    data = rows.data.shape[1] * rows.data.itemsize // 4
    scales = 0 if rows.scale is None else rows.scale.shape[1]
    return data, scales, -(-(data + scales + 2 * choices) // 4) * 4


class ParcelOps(RowOps):
    def pack(self, rows: Rows, routing: Routing, tokens: Tensor | None) -> Tensor:
        """A row of int32 for each of `tokens`, or for all: its activations, scales, slots and weights."""
        parts = [part.view(torch.int32) for part in (*rows[:2], *routing[:2]) if part is not None]
        spare = parcel_words(rows, routing.slots.shape[1])[2] - sum(part.shape[1] for part in parts)
        parcels = torch.cat([*parts, routing.slots.new_zeros(len(rows.data), spare)], 1)
        return parcels if tokens is None else parcels.index_select(0, tokens)

    def unpack(self, parcels: Tensor, like: Rows, choices: int, held: range) -> tuple[Rows, Routing]:
        """Slots in `held` are numbered from 0, and others become padding. A row with only padding is undefined."""
        data_words, scale_words, _ = parcel_words(like, choices)
        sizes = [data_words, scale_words, choices, choices]
        data, scale, slots, weights = (part.contiguous() for part in parcels[:, : sum(sizes)].split(sizes, 1))
        elsewhere = (slots < held.start) | (slots >= held.stop)
        rows = Rows(data.view(like.data.dtype), scale.view(torch.float32) if scale_words else None, like.quant)
        return rows, Routing(
            (slots - held.start).masked_fill(elsewhere, -1), weights.view(torch.float32).masked_fill(elsewhere, 0)
        )

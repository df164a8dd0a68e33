"""Kernels that pack tokens for a collective and unpack them. They are bound by memory, or by latency."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from moesaic.kernels.gpu.launcher import await_inputs
from moesaic.kernels.gpu.rows import GpuRowOps
from moesaic.kernels.operands import Routing, Rows
from moesaic.kernels.reference.parcels import ParcelOps, parcel_words


@triton.jit
def _copy(source: tensor, target: tensor, wanted: tensor, WORDS: constexpr) -> None:
    words = tl.arange(0, triton.next_power_of_2(WORDS))
    inside = (words < WORDS) & wanted
    tl.store(target + words, tl.load(source + words, inside), inside)


@triton.jit
def _pack(
    data: tensor, scales: tensor, slots: tensor, weights: tensor, tokens: tensor, parcels: tensor, DATA: constexpr,
    SCALES: constexpr, WORDS: constexpr, CHOICES: constexpr, CHAINED: constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    parcel = parcels + token * WORDS
    await_inputs(CHAINED)
    if tokens is not None:
        token = tl.load(tokens + token).to(tl.int64)
    _copy(data + token * DATA, parcel, True, DATA)
    if scales is not None:
        _copy(scales + token * SCALES, parcel + DATA, True, SCALES)
    _copy(slots + token * CHOICES, parcel + DATA + SCALES, True, CHOICES)
    _copy(weights + token * CHOICES, parcel + DATA + SCALES + CHOICES, True, CHOICES)


@triton.jit(do_not_specialize=["first", "end"])
def _unpack(
    parcels: tensor, data: tensor, scales: tensor, slots: tensor, weights: tensor, first: tensor, end: tensor,
    DATA: constexpr, SCALES: constexpr, WORDS: constexpr, CHOICES: constexpr, CHAINED: constexpr,
) -> None:
    token, choices = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(CHOICES))
    parcel, inside = parcels + token * WORDS, choices < CHOICES
    await_inputs(CHAINED)
    chosen = tl.load(parcel + DATA + SCALES + choices, inside, -1)
    here = (chosen >= first) & (chosen < end)
    tl.store(slots + token * CHOICES + choices, tl.where(here, chosen - first, -1), inside)
    tl.store(weights + token * CHOICES + choices, tl.load(parcel + DATA + SCALES + CHOICES + choices, here, 0), inside)
    wanted = tl.max(here.to(tl.int32)) > 0
    _copy(parcel, data + token * DATA, wanted, DATA)
    if scales is not None:
        _copy(parcel + DATA, scales + token * SCALES, wanted, SCALES)


def _as_words(rows: Rows, routing: Routing) -> list[Tensor | None]:
    return [None if part is None else part.view(torch.int32) for part in (*rows[:2], *routing[:2])]


def _sizes(rows: Rows, choices: int) -> dict[str, int]:
    return dict(zip(("DATA", "SCALES", "WORDS"), parcel_words(rows, choices), strict=True), CHOICES=choices)


class GpuParcelOps(GpuRowOps, ParcelOps):
    def pack(self, rows: Rows, routing: Routing, tokens: Tensor | None) -> Tensor:
        count, sizes = len(rows.data if tokens is None else tokens), _sizes(rows, routing.slots.shape[1])
        parcels = routing.slots.new_empty(count, sizes["WORDS"])
        self.launch(_pack, (count,), *_as_words(rows, routing), tokens, parcels, **sizes)
        return parcels

    def unpack(self, parcels: Tensor, like: Rows, choices: int, held: range) -> tuple[Rows, Routing]:
        count = len(parcels)
        rows = self.empty_rows(count, like.data.shape[1], like.quant)
        routing = Routing(parcels.new_empty(count, choices), parcels.new_empty(count, choices, dtype=torch.float32))
        self.launch(
            _unpack, (count,), parcels, *_as_words(rows, routing), held.start, held.stop, **_sizes(like, choices)
        )
        return rows, routing

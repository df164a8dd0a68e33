"""Kernels that pack tokens for a collective and unpack them. They are bound by memory, or by latency."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from moesaic.kernels.gpu.launcher import await_inputs
from moesaic.kernels.gpu.rows import GpuRowOps
from moesaic.kernels.operands import Activations, Routing
from moesaic.kernels.reference.packing import PackingOps, packed_words


@triton.jit
def _copy(source: tensor, target: tensor, wanted: tensor, WORDS: constexpr) -> None:
    words = tl.arange(0, triton.next_power_of_2(WORDS))
    inside = (words < WORDS) & wanted
    tl.store(target + words, tl.load(source + words, inside), inside)


@triton.jit
def _pack(
    data: tensor, scales: tensor, slots: tensor, weights: tensor, tokens: tensor, packed: tensor, DATA: constexpr,
    SCALES: constexpr, WORDS: constexpr, CHOICES: constexpr, PDL: constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    packed_token = packed + token * WORDS
    await_inputs(PDL)
    if tokens is not None:
        token = tl.load(tokens + token).to(tl.int64)
    _copy(data + token * DATA, packed_token, True, DATA)
    if scales is not None:
        _copy(scales + token * SCALES, packed_token + DATA, True, SCALES)
    _copy(slots + token * CHOICES, packed_token + DATA + SCALES, True, CHOICES)
    _copy(weights + token * CHOICES, packed_token + DATA + SCALES + CHOICES, True, CHOICES)


@triton.jit(do_not_specialize=["first", "end"])
def _unpack(
    packed: tensor, data: tensor, scales: tensor, slots: tensor, weights: tensor, first: tensor, end: tensor,
    DATA: constexpr, SCALES: constexpr, WORDS: constexpr, CHOICES: constexpr, PDL: constexpr,
) -> None:
    token, choices = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(CHOICES))
    packed_token, inside = packed + token * WORDS, choices < CHOICES
    await_inputs(PDL)
    chosen = tl.load(packed_token + DATA + SCALES + choices, inside, -1)
    here = (chosen >= first) & (chosen < end)
    tl.store(slots + token * CHOICES + choices, tl.where(here, chosen - first, -1), inside)
    tl.store(
        weights + token * CHOICES + choices, tl.load(packed_token + DATA + SCALES + CHOICES + choices, here, 0), inside
    )
    wanted = tl.max(here.to(tl.int32)) > 0
    _copy(packed_token, data + token * DATA, wanted, DATA)
    if scales is not None:
        _copy(packed_token + DATA, scales + token * SCALES, wanted, SCALES)


def _as_words(rows: Activations, routing: Routing) -> list[Tensor | None]:
    return [None if part is None else part.view(torch.int32) for part in (*rows[:2], *routing[:2])]


def _sizes(rows: Activations, choices: int) -> dict[str, int]:
    return dict(zip(("DATA", "SCALES", "WORDS"), packed_words(rows, choices), strict=True), CHOICES=choices)


class GpuPackingOps(GpuRowOps, PackingOps):
    def pack(self, rows: Activations, routing: Routing, tokens: Tensor | None) -> Tensor:
        count, sizes = len(rows.data if tokens is None else tokens), _sizes(rows, routing.topk_ids.shape[1])
        packed = routing.topk_ids.new_empty(count, sizes["WORDS"])
        self.launch(_pack, (count,), *_as_words(rows, routing), tokens, packed, **sizes)
        return packed

    def unpack(self, packed: Tensor, like: Activations, choices: int, held: range) -> tuple[Activations, Routing]:
        count = len(packed)
        rows = self.empty_activations(count, like.data.shape[1], like.quant)
        routing = Routing(packed.new_empty(count, choices), packed.new_empty(count, choices, dtype=torch.float32))
        self.launch(
            _unpack, (count,), packed, *_as_words(rows, routing), held.start, held.stop, **_sizes(like, choices)
        )
        return rows, routing

"""The GPU's operations for deterministic inference: the usual kernels, chosen so that a row's bits are its own.

An output of a GEMM is the same bits under any tile that adds its depth in one piece and in order, on the same kind
of tensor-core instruction, and that quantises at the same point. `worker/startup/invariance.py` checks that.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from moesaic.kernels.gpu.kernels import GpuKernels
from moesaic.kernels.gpu.launcher import Card, await_inputs, ceil_div, power_of_two
from moesaic.kernels.gpu.recut import recut
from moesaic.kernels.gpu.tuning import Kind, Product, Tile
from moesaic.kernels.operands import Rows, Segments, Tokens, Weight
from moesaic.kernels.reference.invariant import likeliest_in_order

BLOCK = constexpr(4096)
IN_FLIGHT_BYTES = 200_000  # of shared memory, where a core has one program to hide the memory's latency with


@triton.jit
def _log_softmax(logits: tensor, out: tensor, VOCABULARY: constexpr, CHAINED: constexpr) -> None:
    """Bound by latency. torch's version adds in an order that depends on the row's address."""
    first = tl.program_id(0).to(tl.int64) * VOCABULARY
    await_inputs(CHAINED)
    peaks, masses = tl.full((BLOCK,), -1e30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        values = tl.load(logits + first + ids, ids < VOCABULARY, -float("inf"))
        higher = tl.maximum(peaks, values)
        peaks, masses = higher, masses * tl.exp(peaks - higher) + tl.exp(values - higher)
    peak = tl.max(peaks)
    log_mass = tl.log(tl.sum(masses * tl.exp(peaks - peak)))
    for start in range(0, VOCABULARY, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        tl.store(out + first + ids, tl.load(logits + first + ids, ids < VOCABULARY) - peak - log_mass, ids < VOCABULARY)


def _power_within(count: int) -> int:
    return power_of_two(count + 1, 2) // 2


def _least_outputs(product: Product) -> int:
    """Hopper adds FP8 with fewer bits in its wide instructions than in its narrow ones, so all tiles must be wide. A
    gated tile must hold a whole group of its output, since quantising in a second kernel rounds twice."""
    return 16 if product.weight_bytes > 1 else 128 if product.gated else 64


def _router_tile(product: Product) -> Tile:
    """A router is so narrow that it can be split, the same way for any batch, and its fp32 parts cost little."""
    splits = min(_power_within(product.depth * product.weight_bytes // 512), 16 if product.outputs <= 64 else 8)
    outputs = 16 if product.rows <= 256 else min(power_of_two(product.outputs, 16), 64)
    return Tile(min(max(product.rows, 16), 64), max(outputs, _least_outputs(product)), 1, 5, 4, splits)


def _whole_tile(product: Product, card: Card) -> Tile:
    """With no split to fill the card, halve the tile until nearly every core has one, and deepen its pipeline."""
    fp32, least = product.weight_bytes == 4, _least_outputs(product)
    wanted = 2 * product.rows if product.grouped else product.rows
    rows = min(max(min(wanted, product.tokens), 16), 64 if product.gated or fp32 else 128)
    outputs = max(min(power_of_two(product.outputs), 32 if fp32 else 128 if rows >= 64 else 64), least)

    def programs() -> int:
        return card.cores * 2 if product.grouped else ceil_div(product.rows, rows) * ceil_div(product.outputs, outputs)

    while programs() < card.cores * 3 // 4 and (rows > 16 or outputs > least):
        rows, outputs = (rows, outputs // 2) if outputs > least and outputs >= rows else (rows // 2, outputs)
    room = min(card.shared_memory, IN_FLIGHT_BYTES if programs() <= card.cores else 112_000)
    line = Tile(rows, outputs, 1, 1).shared_memory(product.gated)
    lines = 1 if fp32 else min(_power_within(room // (5 * line)), 4)
    warps = 8 if rows * outputs * (1 + product.gated) >= 128 * 128 else 4
    return Tile(rows, outputs, lines, max(min(room // (line * lines), 6), 2), warps)


class InvariantGpuKernels(GpuKernels):
    invariant = True

    def choose_tile(self, product: Product, large_possible: bool) -> Tile:
        card, usual = self.launch.card, super().choose_tile(product, large_possible)
        if usual.large:
            tiles = ceil_div(product.rows, 128) * ceil_div(product.outputs * (1 + product.gated), 256)
            if product.grouped or tiles >= card.cores // 2:
                return Tile()
        elif usual.splits == 1 and usual.outputs >= _least_outputs(product) and product.name in self.tiles:
            return usual
        return _whole_tile(product, card)

    def _linear(self, kind: Kind, x: Rows, weight: Weight, dtype: torch.dtype) -> Tensor:
        """Never cuBLAS, which picks its order of summation by the shape."""
        x, count = self.fitted(x, weight), len(x.data)
        product = self.product("parts" if dtype == self.dtype else kind, weight, count)
        if kind == "parts" and dtype != self.dtype:
            tile = _router_tile(product)
        else:
            tile = self.choose_tile(product, dtype == self.dtype and self.large_takes(weight))
        if tile.large:
            assert self.large is not None
            return self.large.dense(x, weight, False, None).data[None]
        parts = torch.empty(tile.splits, count, product.outputs, dtype=dtype, device=self.device)
        self.stream(x, weight, Rows(parts), product, tile)
        return parts

    def shift_tokens(self, tokens: Tokens, segments: Segments, shifts: Tensor) -> None:
        super().shift_tokens(tokens, segments, shifts)
        paged, workers = len(segments.of_token) - 1, len(segments.of_worker) - 1
        self.launch(
            recut, (paged and max(paged, workers) + 1,), tokens.rows, tokens.positions, *segments[:3], paged, workers,
            len(shifts) - 1, COARSENESS=segments.coarseness,
        )

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = torch.empty_like(logits)
        self.launch(_log_softmax, (len(logits),), logits, out, VOCABULARY=logits.shape[1], num_warps=16)
        return out

    def likeliest(self, logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return likeliest_in_order(logprobs, count)

"""Copying tokens into the order of their slots, for GEMMs that read whole tiles of rows. Bound by memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from moesaic.arithmetic import power_of_two
from moesaic.kernels.gpu.launcher import await_inputs
from moesaic.kernels.gpu.rows import GpuRowOps
from moesaic.kernels.gpu.stream_gemm import find_tile
from moesaic.kernels.operands import Activations, Routing


@triton.jit(do_not_specialize=["tokens", "tiles"])
def _permute(
    x: tensor, x_scales: tensor, slots: tensor, counts: tensor, places: tensor, out: tensor, out_scales: tensor,
    index: tensor, row_slots: tensor, tokens: tensor, tiles: tensor, WIDTH: constexpr,
    SCALES: constexpr, CHOICES: constexpr, SLOTS: constexpr, TILE: constexpr, PDL: constexpr,
) -> None:
    """Copy each token to a row of each of its slots, every slot starting on a tile. Program n also labels tile n."""
    program = tl.program_id(0)
    await_inputs(PDL)
    all_slots = tl.arange(0, triton.next_power_of_2(SLOTS))
    slot_tiles = tl.cdiv(tl.load(counts + all_slots, all_slots < SLOTS, 0), TILE)
    if row_slots is not None:
        owner, first, count = find_tile(counts, program, SLOTS, TILE)
        tile_rows = tl.arange(0, TILE)
        labels = tl.where(first + tile_rows < count, owner, -1)
        tl.store(row_slots + program * TILE + tile_rows, labels, program < tiles)
    if program < tokens:
        columns = tl.arange(0, triton.next_power_of_2(WIDTH))
        values = tl.load(x + program.to(tl.int64) * WIDTH + columns, columns < WIDTH)
        if x_scales is not None:
            groups = tl.arange(0, triton.next_power_of_2(SCALES))
            scales = tl.load(x_scales + program * SCALES + groups, groups < SCALES)
        for choice in tl.static_range(CHOICES):
            pair = program * CHOICES + choice
            slot = tl.load(slots + pair)
            row = tl.sum(tl.where(all_slots < slot, slot_tiles, 0)) * TILE + tl.load(places + pair, slot >= 0, 0)
            tl.store(index + pair, row)
            tl.store(out + row.to(tl.int64) * WIDTH + columns, values, (columns < WIDTH) & (slot >= 0))
            if x_scales is not None:
                tl.store(out_scales + row * SCALES + groups, scales, (groups < SCALES) & (slot >= 0))


def permute(
    ops: GpuRowOps, x: Activations, routing: Routing, rows: int, tile: int, row_slots: Tensor | None = None
) -> tuple[Activations, Tensor]:
    """Returns `rows` rows, with every slot starting on a tile, and each pair's row. `row_slots` gets a slot or -1."""
    assert routing.buckets is not None
    (tokens, width), (counts, _, places) = x.data.shape, routing.buckets
    out, index = ops.empty_activations(rows, width, x.quant), torch.empty_like(routing.topk_ids)
    tiles = 0 if row_slots is None else rows // tile
    ops.launch(
        _permute, (max(tokens, tiles),), x.data, x.scale, routing.topk_ids, counts, places, out.data, out.scale, index,
        row_slots, tokens, tiles, WIDTH=width, SCALES=0 if x.scale is None else x.scale.shape[1],
        CHOICES=index.shape[1], SLOTS=len(counts), TILE=tile,
        num_warps=min(max(power_of_two(width * x.data.itemsize) // 2048, 1), 8),
    )
    return out, index

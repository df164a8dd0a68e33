"""Grouped products: choosing kernels, and launching them. The host reads nothing from the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from moesaic.kernels.gpu.gemm import GpuGemmOps
from moesaic.kernels.gpu.launcher import await_inputs, power_of_two
from moesaic.kernels.gpu.routing import GpuRoutingOps
from moesaic.kernels.gpu.stream_gemm import find_tile
from moesaic.kernels.operands import Buckets, ExpertLoad, Routing, Rows, Sum, Weight
from moesaic.kernels.twins.experts import ExpertOps, flattened

LARGE_TILE = 128


@triton.jit(do_not_specialize=["tokens", "tiles"])
def _permute(
    x: tensor, x_scales: tensor, slots: tensor, counts: tensor, places: tensor, out: tensor, out_scales: tensor,
    index: tensor, row_slots: tensor, used_tiles: tensor, tokens: tensor, tiles: tensor, WIDTH: constexpr,
    SCALES: constexpr, CHOICES: constexpr, SLOTS: constexpr, TILE: constexpr, CHAINED: constexpr,
) -> None:
    """Copy each token to a row of each of its slots, every slot starting on a tile. Program n also labels tile n."""
    program = tl.program_id(0)
    await_inputs(CHAINED)
    all_slots = tl.arange(0, triton.next_power_of_2(SLOTS))
    slot_tiles = tl.cdiv(tl.load(counts + all_slots, all_slots < SLOTS, 0), TILE)
    if program < tiles:
        owner, first, count = find_tile(counts, program, SLOTS, TILE)
        tile_rows = tl.arange(0, TILE)
        tl.store(row_slots + program * TILE + tile_rows, tl.where(first + tile_rows < count, owner, -1))
        tl.store(used_tiles, tl.sum(slot_tiles), program == 0)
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


class GpuExpertOps(GpuGemmOps, GpuRoutingOps, ExpertOps):
    def experts(self, x: Rows, routing: Routing, gate_up: Weight, down: Weight, load: ExpertLoad) -> Sum:
        assert routing.buckets is not None
        width = x.data.shape[1]
        if not (load.pairs and down.data.numel()):
            return Sum(self.empty_rows(1, width).data, torch.zeros_like(routing.weights))
        x = self.fitted(x, gate_up)
        first = self.product("experts_up", gate_up, load.tokens, load.share)
        first_tile = self.choose_tile(first, self.large_takes(gate_up) and self.large_takes(down))
        if first_tile.large:
            assert self.large is not None
            rows, index, layout = self.permute(x, routing, load.pairs)
            hidden = self.large(rows, gate_up, True, down.quant, layout)
            del rows
            return Sum(self.large(hidden, down, False, None, layout).data, routing.weights, index)
        return Sum(self._stream_experts(x, routing.buckets, gate_up, down, load), routing.weights)

    def masked_experts(self, x: Rows, counts: Tensor, gate_up: Weight, down: Weight, load: ExpertLoad) -> Tensor:
        slots, capacity, _ = x.data.shape
        rows = torch.arange(slots * capacity, dtype=torch.int32, device=self.device)
        buckets = Buckets(counts, rows.view(slots, capacity), rows[:, None])
        return self._stream_experts(self.fitted(flattened(x), gate_up), buckets, gate_up, down, load).view(x.data.shape)

    def _stream_experts(self, x: Rows, buckets: Buckets, gate_up: Weight, down: Weight, load: ExpertLoad) -> Tensor:
        """A row for each pair."""
        first = self.product("experts_up", gate_up, load.tokens, load.share)
        second, pairs = self.product("experts_down", down, load.tokens, load.share), buckets.places.numel()
        hidden = self.stream_gated(x, gate_up, pairs, down.quant, first, self.choose_tile(first, False), buckets)
        out = self.empty_rows(pairs, x.data.shape[1])
        self.stream(hidden, down, out, second, self.choose_tile(second, False), buckets)
        return out.data

    def permute(self, x: Rows, routing: Routing, pairs: int) -> tuple[Rows, Tensor, tuple[Tensor, Tensor]]:
        """Returns the rows sorted by slot, each pair's row, and the layout that a `LargeGemm` takes."""
        assert routing.buckets is not None
        (tokens, width), slots = x.data.shape, len(routing.buckets.counts)
        tiles = min(pairs, slots + pairs // LARGE_TILE)
        rows, index = self.empty_rows(tiles * LARGE_TILE, width, x.quant), torch.empty_like(routing.slots)
        layout = self._integers(tiles * LARGE_TILE), self._integers(1)
        self.launch(
            _permute, (max(tokens, tiles),), x.data, x.scale, routing.slots, routing.buckets.counts,
            routing.buckets.places, rows.data, rows.scale, index, *layout, tokens, tiles, WIDTH=width,
            SCALES=0 if x.scale is None else x.scale.shape[1], CHOICES=index.shape[1], SLOTS=slots, TILE=LARGE_TILE,
            num_warps=min(max(power_of_two(width * x.data.itemsize) // 2048, 1), 8),
        )
        return rows, index, layout

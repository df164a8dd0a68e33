"""Grouped products: choosing kernels, and launching them. The host reads nothing from the device."""

import torch
from torch import Tensor

from moesaic.kernels.gpu.gemm import GpuGemmOps
from moesaic.kernels.gpu.routing import GpuRoutingOps
from moesaic.kernels.gpu.tuning import Tile
from moesaic.kernels.operands import Buckets, ExpertLoad, Routing, Rows, Sum, Weight
from moesaic.kernels.reference.experts import ExpertOps, flattened


class GpuExpertOps(GpuGemmOps, GpuRoutingOps, ExpertOps):
    def experts(self, x: Rows, routing: Routing, gate_up: Weight, down: Weight, load: ExpertLoad) -> Sum:
        assert routing.buckets is not None
        width = x.data.shape[1]
        if not (load.pairs and down.data.numel()):
            return Sum(self.empty_rows(1, width).data, torch.zeros_like(routing.weights))
        x = self.fitted(x, gate_up)
        first = self.product("experts_up", gate_up, load.tokens, load.share)
        tile = self.choose_tile(first, self.large_takes(gate_up, down))
        if tile.large:
            return self.large_for(tile, gate_up, down).experts(x, routing, gate_up, down, load)
        return Sum(self._stream_experts(x, routing.buckets, gate_up, down, load), routing.weights)

    def masked_experts(self, x: Rows, counts: Tensor, gate_up: Weight, down: Weight, load: ExpertLoad) -> Tensor:
        # Whatever the rows, since only the large kernels' work does not grow with the capacity.
        if self.large_takes(gate_up, down) and x.quant == gate_up.quant:
            tile = self.tiles.get(self.product("experts_up", gate_up, load.tokens, load.share).name, Tile())
            return self.large_for(tile, gate_up, down).masked(x, counts, gate_up, down, load)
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

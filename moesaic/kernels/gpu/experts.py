"""Routing and grouped products: choosing kernels, and launching them. The host reads nothing from the device."""

import torch
from torch import Tensor

from moesaic.kernels.gpu import routing as kernels
from moesaic.kernels.gpu.gemm import GpuGemmOps
from moesaic.kernels.gpu.launcher import ceil_div, power_of_two
from moesaic.kernels.operands import Buckets, ExpertLoad, RouterRule, Routing, Rows, Sum, Weight
from moesaic.kernels.twins.experts import ExpertOps

LARGE_TILE = 128


class GpuExpertOps(GpuGemmOps, ExpertOps):
    def _integers(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int32, device=self.device)

    def _buckets(self, counts: Tensor, slots: Tensor) -> Buckets:
        return Buckets(counts, self._integers(len(counts), len(slots)), torch.empty_like(slots))

    def route(
        self, logit_parts: Tensor, bias: Tensor | None, rule: RouterRule, present: Tensor, counts: Tensor | None
    ) -> Routing:
        parts, tokens, experts = logit_parts.shape
        slots = self._integers(tokens, rule.top_k + rule.always)
        weights = torch.empty_like(slots, dtype=torch.float32)
        buckets = None if counts is None else self._buckets(counts, slots)
        self.launch(
            kernels.route, (tokens,), logit_parts, bias, present, slots, weights, *(buckets or (None, None, None)),
            tokens, float(rule.scale), PARTS=parts, EXPERTS=experts,
            GROUPS=rule.groups if rule.top_groups < rule.groups else 1, TOP_GROUPS=rule.top_groups, TOP_K=rule.top_k,
            ALWAYS=rule.always, SIGMOID=rule.sigmoid, NORMALIZE=rule.normalize, num_warps=1,
        )
        return Routing(slots, weights, buckets)

    def sort_pairs(self, routing: Routing, counts: Tensor) -> Routing:
        buckets, (tokens, choices) = self._buckets(counts, routing.slots), routing.slots.shape
        grid = (ceil_div(tokens * choices, 128),)
        self.launch(kernels.sort_pairs, grid, routing.slots, *buckets, tokens, CHOICES=choices, BLOCK=128)
        return routing._replace(buckets=buckets)

    def experts(self, x: Rows, routing: Routing, gate_up: Weight, down: Weight, load: ExpertLoad) -> Sum:
        assert routing.buckets is not None
        pairs, width = routing.slots.numel(), x.data.shape[1]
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
        second = self.product("experts_down", down, load.tokens, load.share)
        second_tile = self.choose_tile(second, False)
        hidden = self.stream_gated(x, gate_up, pairs, down.quant, first, first_tile, routing.buckets)
        out = self.empty_rows(pairs, width)
        self.stream(hidden, down, out, second, second_tile, routing.buckets)
        return Sum(out.data, routing.weights)

    def permute(self, x: Rows, routing: Routing, pairs: int) -> tuple[Rows, Tensor, tuple[Tensor, Tensor]]:
        """Returns the rows sorted by slot, each pair's row, and the layout that a `LargeGemm` takes."""
        assert routing.buckets is not None
        (tokens, width), slots = x.data.shape, len(routing.buckets.counts)
        tiles = min(pairs, slots + pairs // LARGE_TILE)
        rows, index = self.empty_rows(tiles * LARGE_TILE, width, x.quant), torch.empty_like(routing.slots)
        layout = self._integers(tiles * LARGE_TILE), self._integers(1)
        self.launch(
            kernels.permute, (max(tokens, tiles),), x.data, x.scale, routing.slots, routing.buckets.counts,
            routing.buckets.places, rows.data, rows.scale, index, *layout, tokens, tiles, WIDTH=width,
            SCALES=0 if x.scale is None else x.scale.shape[1], CHOICES=index.shape[1], SLOTS=slots, TILE=LARGE_TILE,
            num_warps=min(max(power_of_two(width * x.data.itemsize) // 2048, 1), 8),
        )
        return rows, index, layout

"""Dense products: choosing a kernel for each, and launching it."""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from moesaic.kernels.gpu.hopper.gemm import HopperGemm, Layout
from moesaic.kernels.gpu.launcher import ceil_div, power_of_two
from moesaic.kernels.gpu.pieces import quant_options
from moesaic.kernels.gpu.rows import GpuRowOps
from moesaic.kernels.gpu.stream_gemm import stream_gemm
from moesaic.kernels.gpu.tuning import GATED_KINDS, MOST_TUNED_TOKENS, Kind, Product, Tile, large_tile, stream_tile
from moesaic.kernels.operands import Buckets, ExpertLoad, Quant, Routing, Rows, Sum, Weight
from moesaic.kernels.reference.gemm import GemmOps


class LargeGemm(Protocol):
    """A kernel for products that are bound by arithmetic."""

    def takes(self, weight: Weight) -> bool: ...

    def dense(self, x: Rows, weight: Weight, gated: bool, quant: Quant | None, splits: int = 1) -> Rows:
        """With `splits`, the result may be up to that many parts, one below the other, that add up to the product."""

    def experts(self, x: Rows, routing: Routing, gate_up: Weight, down: Weight, load: ExpertLoad) -> Sum: ...

    def masked(self, x: Rows, counts: Tensor, gate_up: Weight, down: Weight, load: ExpertLoad) -> Tensor: ...


class GpuGemmOps(GpuRowOps, GemmOps):
    tiles: Mapping[str, Tile]
    large: HopperGemm | None
    gemm_library: LargeGemm | None  # for the tiles that name it
    always_gemm_library: bool  # for every large product that it can run

    def product(self, kind: Kind, weight: Weight, tokens: int, share: float = 1.0) -> Product:
        height, depth = weight.data.shape[-2:]
        tokens = power_of_two(tokens)
        rows = min(power_of_two(int(tokens * share)), MOST_TUNED_TOKENS)
        outputs = height // 2 if kind in GATED_KINDS else height
        return Product(kind, weight.data.itemsize, outputs, depth, min(tokens, MOST_TUNED_TOKENS), rows)

    def choose_tile(self, product: Product, large_possible: bool) -> Tile:
        tile = self.tiles.get(product.name) or large_tile(product, self.launch.card)
        return (
            tile if tile is not None and (large_possible or not tile.large) else stream_tile(product, self.launch.card)
        )

    def large_takes(self, *weights: Weight) -> bool:
        return self.large is not None and all(map(self.large.takes, weights))

    def large_for(self, tile: Tile, *weights: Weight) -> LargeGemm:
        library, wanted = self.gemm_library, tile.library or self.always_gemm_library
        if wanted and library is not None and all(map(library.takes, weights)):
            return library
        assert self.large is not None
        return self.large

    def linear(self, x: Rows, weight: Weight, dtype: torch.dtype | None = None) -> Tensor:
        return self._linear("dense", x, weight, dtype or self.dtype)[0]

    def linear_parts(self, x: Rows, weight: Weight, dtype: torch.dtype | None = None) -> Tensor:
        return self._linear("parts", x, weight, dtype or self.dtype)

    def linear_leading(self, x: Rows, weight: Weight, count: Tensor | None) -> Tensor:
        if count is None:
            return self.linear(x, weight)
        x, room = self.fitted(x, weight), len(x.data)
        if self.large is not None and self.large.takes(weight):  # as a grouped product with one expert
            return self.large.product(x, weight, False, None, Layout((1, room), room, count)).data
        product = self.product("dense", weight, room)
        out = self.empty_rows(room, product.outputs)
        self.stream(x, weight, out, product, self.choose_tile(product, False), leading=count)
        return out.data

    def _linear(self, kind: Kind, x: Rows, weight: Weight, dtype: torch.dtype) -> Tensor:
        x, count = self.fitted(x, weight), len(x.data)
        product = self.product(kind, weight, count)
        tile = self.choose_tile(product, weight.scale is None or (dtype == self.dtype and self.large_takes(weight)))
        if not tile.large:
            stored = dtype if tile.splits == 1 else torch.float32
            parts = torch.empty(tile.splits, count, product.outputs, dtype=stored, device=self.device)
            self.stream(x, weight, Rows(parts), product, tile)
            return parts
        if weight.scale is not None:
            stacked = self.large_for(tile, weight).dense(x, weight, False, None, tile.splits)
            return stacked.data.unflatten(0, (-1, count))
        # cuBLAS is hard to beat at a large plain product.
        if dtype == x.data.dtype:
            return torch.mm(x.data, weight.data.T)[None]
        return torch.mm(x.data, weight.data.T, out_dtype=dtype)[None]

    def gated(self, x: Rows, gate_up: Weight, quant: Quant | None) -> Rows:
        x = self.fitted(x, gate_up)
        product = self.product("gated", gate_up, len(x.data))
        tile = self.choose_tile(product, self.large_takes(gate_up))
        if tile.large:
            return self.large_for(tile, gate_up).dense(x, gate_up, True, quant)
        return self.stream_gated(x, gate_up, len(x.data), quant, product, tile)

    def stream_gated(
        self, x: Rows, gate_up: Weight, count: int, quant: Quant | None, product: Product, tile: Tile,
        buckets: Buckets | None = None,
    ) -> Rows:
        fused = quant if quant is not None and tile.outputs % quant.group == 0 else None
        out = self.empty_rows(count, product.outputs, fused)
        self.stream(x, gate_up, out, product, tile, buckets)
        return out if fused == quant else self.quantize(out.data, quant)

    def stream(
        self, x: Rows, weight: Weight, out: Rows, product: Product, tile: Tile, buckets: Buckets | None = None,
        leading: Tensor | None = None,
    ) -> None:
        columns = ceil_div(product.outputs, tile.outputs)
        if buckets is None:
            rows, slots, pairs_per_row = len(x.data), 0, 0
            grid = ceil_div(rows, tile.rows), columns, tile.splits
        else:
            (slots, rows), pairs = buckets.pairs.shape, buckets.places.numel()
            pairs_per_row = pairs // len(x.data)
            grid = columns, min(pairs, slots + pairs // tile.rows, slots * ceil_div(rows, tile.rows)), 1
        scale_n, scale_k = weight.block
        turn = tile.lines * 128 // product.weight_bytes
        block_k = turn if weight.scale is None else min(scale_k, 128)
        self.launch(
            stream_gemm, grid, x.data, x.scale, weight.data, weight.scale, out.data, out.scale,
            *((leading, None) if buckets is None else buckets[:2]), rows, product.outputs, product.depth,
            SLOTS=slots, PAIRS_PER_ROW=pairs_per_row, GATED=product.gated, SCALE_N=scale_n, SCALE_K=scale_k,
            ONE_SCALE=scale_n % tile.outputs == 0 and not (product.gated and product.outputs % scale_n),
            EVEN=product.depth % turn == 0, BLOCK_M=tile.rows, BLOCK_N=tile.outputs, BLOCK_K=block_k,
            STEPS=turn // block_k, STAGES=tile.stages,
            **quant_options(out.quant), num_warps=tile.warps, num_stages=tile.stages,
        )

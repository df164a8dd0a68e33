"""Dense GEMMs: choosing a kernel for each, and launching it."""

import functools
from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div, power_of_two
from moesaic.kernels.gpu.activation import activate
from moesaic.kernels.gpu.hopper import medium_gemm, skinny_gemm
from moesaic.kernels.gpu.hopper.gemm import HopperGemm, Layout
from moesaic.kernels.gpu.pieces import quant_options
from moesaic.kernels.gpu.rows import GpuRowOps
from moesaic.kernels.gpu.stream_gemm import stream_gemm
from moesaic.kernels.gpu.tuning import (
    GATED_KINDS,
    MOST_TUNED_TOKENS,
    GemmConfig,
    GemmShape,
    Kind,
    MediumConfig,
    SkinnyConfig,
    large_config,
    medium_config,
    skinny_config,
    stream_config,
)
from moesaic.kernels.operands import Activations, Buckets, PartialSum, Quant, Routing, RoutingEstimate, Weight
from moesaic.kernels.reference.gemm import GemmOps


class LargeGemm(Protocol):
    """A kernel for GEMMs that are bound by arithmetic."""

    def takes(self, weight: Weight) -> bool: ...

    def dense(self, x: Activations, weight: Weight, gated: bool, quant: Quant | None, splits: int = 1) -> Activations:
        """With `splits`, the result may be up to that many parts, one below the other, that add up to the GEMM."""

    def experts(
        self, x: Activations, routing: Routing, gate_up: Weight, down: Weight, estimate: RoutingEstimate
    ) -> PartialSum: ...

    def masked(
        self, x: Activations, counts: Tensor, gate_up: Weight, down: Weight, estimate: RoutingEstimate
    ) -> Tensor: ...


@functools.lru_cache(4096)
def _gemm_shape(kind: Kind, shape: torch.Size, itemsize: int, tokens: int, share: float) -> GemmShape:
    (height, depth), tokens = shape[-2:], power_of_two(tokens)
    rows = min(power_of_two(int(tokens * share)), MOST_TUNED_TOKENS)
    outputs = height // 2 if kind in GATED_KINDS else height
    return GemmShape(kind, itemsize, outputs, depth, min(tokens, MOST_TUNED_TOKENS), rows)


class GpuGemmOps(GpuRowOps, GemmOps):
    hopper: bool
    invariant: bool
    gemm_configs: Mapping[str, GemmConfig]
    large: HopperGemm | None
    gemm_library: LargeGemm | None  # for the tiles that name it
    always_gemm_library: bool  # for every large GEMM that it can run

    def gemm_shape(self, kind: Kind, weight: Weight, tokens: int, share: float = 1.0) -> GemmShape:
        return _gemm_shape(kind, weight.data.shape, weight.data.itemsize, tokens, share)

    def choose_config(self, gemm: GemmShape, large_possible: bool) -> GemmConfig:
        config = self.gemm_configs.get(gemm.name) or large_config(gemm, self.launch.gpu)
        return (
            config
            if config is not None and (large_possible or not config.large)
            else stream_config(gemm, self.launch.gpu)
        )

    def skinny(self, gemm: GemmShape, weight: Weight, down: Weight | None = None) -> SkinnyConfig | None:
        """Where this kernel is the faster, it goes by its rule and not by `gemm_configs`."""
        config = skinny_config(gemm, self.launch.gpu) if self.hopper and not self.invariant else None
        takes = config and skinny_gemm.takes(weight, gemm.gated) and (down is None or skinny_gemm.takes(down, False))
        return config if takes else None

    def medium(self, gemm: GemmShape, weight: Weight, dtype: torch.dtype, matrices: int = 1) -> MediumConfig | None:
        """Likewise."""
        takes = self.hopper and not self.invariant and skinny_gemm.takes(weight, False)
        return medium_config(gemm, self.launch.gpu, dtype.itemsize, matrices) if takes else None

    def gate_parts(self, gemm: GemmShape, gate_up: Weight) -> torch.dtype | None:
        """The type of its parts, if a dense MLP's gate fills the GPU only with a split depth.

        Its activation then comes apart.
        """
        if self.medium(gemm._replace(kind="parts", outputs=2 * gemm.outputs), gate_up, self.dtype):
            return self.dtype
        programs = ceil_div(gemm.outputs, 32) * ceil_div(gemm.tokens, 64)
        narrow = 3 * programs <= self.launch.gpu.sm_count and gemm.depth >= 1024 and not self.invariant
        return torch.float32 if narrow else None

    def large_takes(self, *weights: Weight) -> bool:
        return self.large is not None and all(map(self.large.takes, weights))

    def large_for(self, config: GemmConfig, *weights: Weight) -> LargeGemm:
        library, wanted = self.gemm_library, config.library or self.always_gemm_library
        if wanted and library is not None and all(map(library.takes, weights)):
            return library
        assert self.large is not None
        return self.large

    def linear(self, x: Activations, weight: Weight, dtype: torch.dtype | None = None) -> Tensor:
        return self._linear("dense", x, weight, dtype or self.dtype)[0]

    def linear_split_k(self, x: Activations, weight: Weight, dtype: torch.dtype | None = None) -> Tensor:
        return self._linear("parts", x, weight, dtype or self.dtype)

    def linear_leading(self, x: Activations, weight: Weight, count: Tensor | None) -> Tensor:
        if count is None:
            return self.linear(x, weight)
        x, room = self.fitted(x, weight), len(x.data)
        if self.large is not None and self.large.takes(weight):  # as a grouped GEMM with one expert
            return self.large.run(x, weight, False, None, Layout((1, room), room, count)).data
        gemm = self.gemm_shape("dense", weight, room)
        out = self.empty_activations(room, gemm.outputs)
        self.stream(x, weight, out, gemm, self.choose_config(gemm, False), leading=count)
        return out.data

    def add_linear(self, x: Activations, weight: Weight, total: Tensor) -> None:
        x = self.fitted(x, weight)
        if weight.scale is None:
            total.addmm_(x.data, weight.data.T)
        else:
            assert self.large is not None
            self.large.run(x, weight, False, None, Layout((1, len(total)), len(total)), total, adds=True)

    def pays_to_add(self, rows: int, weight: Weight) -> bool:
        return super().pays_to_add(rows, weight) and self.runs_whole(rows, weight)

    def runs_whole(self, rows: int, weight: Weight) -> bool:
        """Whether this is a GEMM for `self.large`, with no split of its depth."""
        if not self.large_takes(weight):
            return False
        config = self.choose_config(self.gemm_shape("parts", weight, rows), True)
        return config.large and config.splits == 1 and self.large_for(config, weight) is self.large

    def linear_by_group(self, x: Activations, weight: Weight, buckets: Buckets, quant: Quant | None) -> Activations:
        x, (groups, tokens) = self.fitted(x, weight), buckets.pairs.shape
        gemm = self.gemm_shape("dense", weight, tokens)
        if medium := self.medium(gemm._replace(kind="parts"), weight, self.dtype, groups):
            parts = medium_gemm.multiply(self.launch, x, weight, self.dtype, medium)
            return self.reduce_and_quantize(PartialSum(parts), quant)
        # It has as many tiles as a dense GEMM with all groups' outputs, and so wants the same kernel.
        config = self.choose_config(gemm._replace(outputs=groups * gemm.outputs), self.large_takes(weight))
        if config.large:
            assert self.large is not None
            layout = Layout((groups, tokens), gemm.tokens, buckets.counts, stacked=True)
            out = self.large.run(x, weight, False, None, layout)
        else:
            out = self.empty_activations(groups * tokens, gemm.outputs)
            self.stream(x, weight, out, gemm, config, buckets)
        return self.side_by_side(out.data.view(groups, tokens, gemm.outputs), quant)

    def _parts(self, splits: int, count: int, outputs: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(splits, count, outputs, dtype=dtype if splits == 1 else torch.float32, device=self.device)

    def _linear(self, kind: Kind, x: Activations, weight: Weight, dtype: torch.dtype) -> Tensor:
        x, count = self.fitted(x, weight), len(x.data)
        gemm = self.gemm_shape(kind, weight, count)
        if skinny := self.skinny(gemm, weight):
            parts = self._parts(skinny.splits, count, gemm.outputs, dtype)
            skinny_gemm.multiply(self.launch, x, weight, False, parts, skinny)
            return parts
        if medium := self.medium(gemm, weight, dtype):
            return medium_gemm.multiply(self.launch, x, weight, dtype, medium)
        config = self.choose_config(gemm, weight.scale is None or (dtype == self.dtype and self.large_takes(weight)))
        if not config.large:
            parts = self._parts(config.splits, count, gemm.outputs, dtype)
            self.stream(x, weight, Activations(parts), gemm, config)
            return parts
        if weight.scale is not None:
            stacked = self.large_for(config, weight).dense(x, weight, False, None, config.splits)
            return stacked.data.unflatten(0, (-1, count))
        # cuBLAS is hard to beat at a large plain GEMM.
        if dtype == x.data.dtype:
            return torch.mm(x.data, weight.data.T)[None]
        return torch.mm(x.data, weight.data.T, out_dtype=dtype)[None]

    def gated(self, x: Activations, gate_up: Weight, quant: Quant | None) -> Activations:
        x = self.fitted(x, gate_up)
        gemm = self.gemm_shape("gated", gate_up, len(x.data))
        if dtype := self.gate_parts(gemm, gate_up):
            return activate(self, self._linear("parts", x, gate_up, dtype), quant, limit=gate_up.format.swiglu_limit)
        if skinny := self.skinny(gemm, gate_up):
            out = self.empty_activations(len(x.data), gemm.outputs).data
            skinny_gemm.multiply(self.launch, x, gate_up, True, out[None], skinny)
            return self.quantize(out, quant)
        config = self.choose_config(gemm, self.large_takes(gate_up))
        if config.large:
            return self.large_for(config, gate_up).dense(x, gate_up, True, quant)
        return self.stream_gated(x, gate_up, len(x.data), quant, gemm, config)

    def stream_gated(
        self, x: Activations, gate_up: Weight, count: int, quant: Quant | None, gemm: GemmShape, config: GemmConfig,
        buckets: Buckets | None = None,
    ) -> Activations:
        fused = quant if quant is not None and config.outputs % quant.group == 0 else None
        out = self.empty_activations(count, gemm.outputs, fused)
        self.stream(x, gate_up, out, gemm, config, buckets)
        return out if fused == quant else self.quantize(out.data, quant)

    def stream(
        self, x: Activations, weight: Weight, out: Activations, gemm: GemmShape, config: GemmConfig,
        buckets: Buckets | None = None, leading: Tensor | None = None,
    ) -> None:
        columns = ceil_div(gemm.outputs, config.outputs)
        if buckets is None:
            rows, slots, pairs_per_row = len(x.data), 0, 0
            grid = ceil_div(rows, config.rows), columns, config.splits
        else:
            (slots, rows), pairs = buckets.pairs.shape, buckets.places.numel()
            pairs_per_row = pairs // len(x.data)
            grid = columns, min(pairs, slots + pairs // config.rows, slots * ceil_div(rows, config.rows)), config.splits
        scale_n, scale_k = weight.format.block
        turn = config.lines * 128 // gemm.weight_bytes
        block_k = turn if weight.scale is None else min(scale_k, 128)
        self.launch(
            stream_gemm, grid, x.data, x.scale, weight.data, weight.scale, out.data, out.scale,
            *((leading, None) if buckets is None else buckets[:2]), rows, gemm.outputs, gemm.depth,
            SLOTS=slots, PAIRS_PER_ROW=pairs_per_row, GATED=gemm.gated, SPLIT_GATE=gemm.gated and config.splits > 1,
            SCALE_N=scale_n, SCALE_K=scale_k,
            ONE_SCALE=scale_n % config.outputs == 0 and not (gemm.gated and gemm.outputs % scale_n),
            EVEN=gemm.depth % turn == 0, BLOCK_M=config.rows, BLOCK_N=config.outputs, BLOCK_K=block_k,
            STEPS=turn // block_k, STAGES=config.stages, LIMIT=weight.format.swiglu_limit,
            **quant_options(out.quant), num_warps=config.warps, num_stages=config.stages,
        )

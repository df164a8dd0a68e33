"""Grouped GEMMs: choosing kernels, and launching them. The host reads nothing from the device."""

import torch
from torch import Tensor

from moesaic.kernels.gpu.gemm import GpuGemmOps
from moesaic.kernels.gpu.hopper import skinny_gemm
from moesaic.kernels.gpu.narrow_down import narrow_down
from moesaic.kernels.gpu.routing import GpuRoutingOps
from moesaic.kernels.gpu.tuning import GemmConfig, GemmShape, narrow_down_config, narrow_down_stages, split_gate_config
from moesaic.kernels.operands import Activations, Buckets, PartialSum, Routing, RoutingEstimate, Weight
from moesaic.kernels.reference.experts import ExpertOps, flattened


class GpuExpertOps(GpuGemmOps, GpuRoutingOps, ExpertOps):
    def experts(
        self, x: Activations, routing: Routing, gate_up: Weight, down: Weight, estimate: RoutingEstimate
    ) -> PartialSum:
        assert routing.buckets is not None
        width = x.data.shape[1]
        if not (estimate.pairs and down.data.numel()):
            return PartialSum(self.empty_activations(1, width).data, torch.zeros_like(routing.topk_weights))
        x = self.fitted(x, gate_up)
        first = self.gemm_shape("experts_up", gate_up, estimate.tokens, estimate.share)
        if skinny := self.skinny(first, gate_up, down):
            hidden, out = (self.empty_activations(routing.topk_ids.numel(), size) for size in (first.outputs, width))
            skinny_gemm.multiply(self.launch, x, gate_up, True, hidden.data[None], skinny, routing.buckets)
            skinny_gemm.multiply(self.launch, hidden, down, False, out.data[None], skinny, routing.buckets)
            return PartialSum(out.data, routing.topk_weights)
        config = self.choose_config(first, self.large_takes(gate_up, down))
        if config.large:
            return self.large_for(config, gate_up, down).experts(x, routing, gate_up, down, estimate)
        return PartialSum(self._stream_experts(x, routing.buckets, gate_up, down, estimate), routing.topk_weights)

    def masked_experts(
        self, x: Activations, counts: Tensor, gate_up: Weight, down: Weight, estimate: RoutingEstimate
    ) -> Tensor:
        # Whatever the rows, since only the large kernels' work does not grow with the capacity.
        if self.large_takes(gate_up, down) and x.quant == gate_up.format.input_quant:
            config = self.gemm_configs.get(
                self.gemm_shape("experts_up", gate_up, estimate.tokens, estimate.share).name, GemmConfig()
            )
            return self.large_for(config, gate_up, down).masked(x, counts, gate_up, down, estimate)
        slots, capacity, _ = x.data.shape
        rows = torch.arange(slots * capacity, dtype=torch.int32, device=self.device)
        buckets = Buckets(counts, rows.view(slots, capacity), rows[:, None])
        return self._stream_experts(self.fitted(flattened(x), gate_up), buckets, gate_up, down, estimate).view(
            x.data.shape
        )

    def _stream_experts(
        self, x: Activations, buckets: Buckets, gate_up: Weight, down: Weight, estimate: RoutingEstimate
    ) -> Tensor:
        """A row for each pair."""
        first = self.gemm_shape("experts_up", gate_up, estimate.tokens, estimate.share)
        second, pairs = self.gemm_shape("experts_down", down, estimate.tokens, estimate.share), buckets.places.numel()
        config, quant = self.choose_config(first, False), down.format.input_quant
        if self.is_narrow(down):
            if split := self.split_gate(first, len(buckets.counts), estimate.share):
                hidden = Activations(x.data.new_empty(pairs, split.splits, 2, first.outputs, dtype=torch.float32))
                self.stream(x, gate_up, hidden, first, split, buckets)
            else:  # a tile that is too narrow to quantise leaves that to the down projection, which saves a launch
                fused = quant if quant is not None and config.outputs % quant.group == 0 else None
                hidden = self.stream_gated(x, gate_up, pairs, fused, first, config, buckets)
            return self._narrow_down(hidden, down, second, buckets, gate_up.format.swiglu_limit)
        hidden = self.stream_gated(x, gate_up, pairs, quant, first, config, buckets)
        out = self.empty_activations(pairs, x.data.shape[1])
        self.stream(hidden, down, out, second, self.choose_config(second, False), buckets)
        return out.data

    def split_gate(self, gemm: GemmShape, slots: int, share: float) -> GemmConfig | None:
        return split_gate_config(gemm, self.launch.gpu, busy_slots=slots * min(gemm.tokens * share, 1))

    def is_narrow(self, down: Weight) -> bool:
        """Whether `narrow_down` takes this down projection."""
        (_, outputs, depth), (scale_n, scale_k) = down.shape, down.format.block
        if self.invariant or not narrow_down_stages(depth * down.data.itemsize, self.launch.gpu) or outputs % 128:
            return False
        return depth % 64 == 0 if down.scale is None else scale_n % 128 == 0 and scale_k <= 128 and depth % scale_k == 0

    def _narrow_down(
        self, x: Activations, down: Weight, gemm: GemmShape, buckets: Buckets, swiglu_limit: float | None = None
    ) -> Tensor:
        gpu, (scale_n, scale_k), quant = self.launch.gpu, down.format.block, down.format.input_quant
        config = narrow_down_config(gemm, gpu)
        shared_memory = (config.outputs * config.stages + config.rows) * gemm.depth * gemm.weight_bytes + 6144
        programs = self.launch.free_sms * min(max(gpu.shared_memory // shared_memory, 1), 16 // config.warps)
        out = self.empty_activations(len(x.data), gemm.outputs).data
        self.launch(
            narrow_down, (programs,), x.data, x.scale, down.data, down.scale, out, buckets.counts, buckets.pairs,
            buckets.pairs.shape[1], SLOTS=len(buckets.counts), N=gemm.outputs, K=gemm.depth, SCALE_N=scale_n,
            POWER_OF_TWO=bool(quant and quant.power_of_two), SPLITS=1 if x.data.ndim == 2 else x.data.shape[1],
            BLOCK_M=config.rows, BLOCK_N=config.outputs, BLOCK_K=64 if down.scale is None else scale_k,
            STAGES=config.stages, LIMIT=swiglu_limit, num_warps=config.warps, num_stages=config.stages,
        )
        return out

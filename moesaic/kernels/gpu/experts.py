"""Grouped GEMMs: choosing kernels, and launching them. The host reads nothing from the device."""

import torch
from torch import Tensor

from moesaic.kernels.gpu.gemm import GpuGemmOps
from moesaic.kernels.gpu.routing import GpuRoutingOps
from moesaic.kernels.gpu.tuning import GemmConfig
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
        hidden = self.stream_gated(
            x, gate_up, pairs, down.format.input_quant, first, self.choose_config(first, False), buckets
        )
        out = self.empty_activations(pairs, x.data.shape[1])
        self.stream(hidden, down, out, second, self.choose_config(second, False), buckets)
        return out.data

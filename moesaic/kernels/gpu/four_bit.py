"""GEMMs with 4-bit weights: choosing a kernel, and launching it."""

from types import MappingProxyType

import torch
import triton.language as tl
from torch import Tensor

from moesaic.arithmetic import ceil_div, power_of_two
from moesaic.kernels.gpu.activation import quantize_in_use
from moesaic.kernels.gpu.experts import GpuExpertOps
from moesaic.kernels.gpu.hopper import four_bit_gemm
from moesaic.kernels.gpu.hopper.four_bit_gemm import Rows
from moesaic.kernels.gpu.stream_four_bit import stream_four_bit
from moesaic.kernels.operands import Activations, Buckets, PartialSum, Quant, Routing, RoutingEstimate, Weight
from moesaic.kernels.reference.experts import flattened
from moesaic.kernels.reference.gemm import GemmOps

SCALE_TYPES = MappingProxyType({torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32})


def _expected_rows(estimate: RoutingEstimate) -> float:
    """Of one expert. Rounded, as are all sizes that choose a kernel, so that a warm-up meets every choice."""
    return power_of_two(estimate.tokens) * estimate.share


class GpuFourBitOps(GpuExpertOps):
    """An expert's two GEMMs are both in 4 bits, or neither is."""

    def linear(self, x: Activations, weight: Weight, dtype: torch.dtype | None = None) -> Tensor:
        if weight.format.packing is None:
            return super().linear(x, weight, dtype)
        return self._dense(x, weight, dtype or self.dtype)[0]

    def linear_split_k(self, x: Activations, weight: Weight, dtype: torch.dtype | None = None) -> Tensor:
        if weight.format.packing is None:
            return super().linear_split_k(x, weight, dtype)
        return self._dense(x, weight, dtype or self.dtype, may_split=True)

    def linear_leading(self, x: Activations, weight: Weight, count: Tensor | None) -> Tensor:
        return super().linear_leading(x, weight, count if weight.format.packing is None else None)

    def linear_by_group(self, x: Activations, weight: Weight, buckets: Buckets, quant: Quant | None) -> Activations:
        if weight.format.packing is None:
            return super().linear_by_group(x, weight, buckets, quant)
        return GemmOps.linear_by_group(self, x, weight, buckets, quant)  # a launch for each group

    def gated(self, x: Activations, gate_up: Weight, quant: Quant | None) -> Activations:
        if gate_up.format.packing is None:
            return super().gated(x, gate_up, quant)
        out = self._dense(x, gate_up, self.dtype, gated=True)[0]
        return Activations(out) if quant is None else self.quantize(out, quant)

    def experts(
        self, x: Activations, routing: Routing, gate_up: Weight, down: Weight, estimate: RoutingEstimate
    ) -> PartialSum:
        if gate_up.format.packing is None or not (estimate.pairs and down.data.numel()):
            return super().experts(x, routing, gate_up, down, estimate)
        assert routing.buckets is not None
        tokens, (counts, pairs, _) = self.fitted(x, gate_up), routing.buckets
        if not self._hopper_takes(gate_up, down):
            results = self._general_experts(tokens, routing.buckets, gate_up, down, estimate)
            return PartialSum(results, routing.topk_weights)
        if self.large is not None and not self.invariant and self.expert_copy_bytes(gate_up, down, estimate):
            copies = four_bit_gemm.copy_in_fp8(self.launch, gate_up), four_bit_gemm.copy_in_fp8(self.launch, down)
            return self.large.experts(tokens, routing, *copies, estimate)
        rows = Rows(estimate.pairs, _expected_rows(estimate), counts, claims=self.claims)
        places = torch.empty_like(routing.topk_ids)
        hidden = self._hopper(tokens, gate_up, True, rows._replace(pairs=pairs, places=places))
        results = self._hopper(self.quantize(hidden[0], down.format.input_quant), down, False, rows)[0]
        return PartialSum(results, routing.topk_weights, places)

    def masked_experts(
        self, x: Activations, counts: Tensor, gate_up: Weight, down: Weight, estimate: RoutingEstimate
    ) -> Tensor:
        if gate_up.format.packing is None:
            return super().masked_experts(x, counts, gate_up, down, estimate)
        tokens = self.fitted(flattened(x), gate_up)
        if not down.data.numel():
            return torch.zeros_like(x.data, dtype=self.dtype)
        if not self._hopper_takes(gate_up, down):
            numbers = torch.arange(len(tokens.data), dtype=torch.int32, device=self.device)
            buckets = Buckets(counts, numbers.view(len(counts), -1), numbers[:, None])
            return self._general_experts(tokens, buckets, gate_up, down, estimate).view(x.data.shape)
        rows = Rows(len(tokens.data), _expected_rows(estimate), counts, stacked=True, claims=self.claims)
        hidden = quantize_in_use(self, self._hopper(tokens, gate_up, True, rows)[0], down.format.input_quant, counts)
        return self._hopper(hidden, down, False, rows).view(x.data.shape)

    def _hopper(self, x: Activations, weight: Weight, gated: bool, rows: Rows, may_split: bool = False) -> Tensor:
        return four_bit_gemm.multiply(self.launch, x, weight, gated, rows, self.invariant, may_split)

    def _hopper_takes(self, gate_up: Weight, down: Weight) -> bool:
        return self.hopper and four_bit_gemm.takes(gate_up, True) and four_bit_gemm.takes(down, False)

    def _dense(
        self, x: Activations, weight: Weight, dtype: torch.dtype, gated: bool = False, may_split: bool = False
    ) -> Tensor:
        tokens, rows = self.fitted(x, weight), Rows(len(x.data), power_of_two(len(x.data)))
        if self.hopper and dtype == self.dtype and four_bit_gemm.takes(weight, gated):
            return self._hopper(tokens, weight, gated, rows, may_split)
        return self._general(tokens, weight, gated, rows.expected, dtype)[None]

    def _general_experts(
        self, x: Activations, buckets: Buckets, gate_up: Weight, down: Weight, estimate: RoutingEstimate
    ) -> Tensor:
        """A row for each pair."""
        room = 2 * _expected_rows(estimate)  # for an expert's luck
        hidden = self.quantize(self._general(x, gate_up, True, room, self.dtype, buckets), down.format.input_quant)
        return self._general(hidden, down, False, room, self.dtype, buckets)

    def _general(
        self, x: Activations, weight: Weight, gated: bool, expected: float, dtype: torch.dtype,
        buckets: Buckets | None = None,
    ) -> Tensor:
        packing = weight.format.packing
        assert packing is not None
        small = expected <= 16 or self.invariant or self.dtype == torch.float32  # whose larger tile would spill
        outputs, block_m, block_n, height = packing.rows // (1 + gated), 16 if small else 64, 32, len(x.data)
        if buckets is None:
            slots, rows, count, tiles = 0, height, height, ceil_div(height, block_m)
        else:
            (slots, rows), count = buckets.pairs.shape, buckets.places.numel()
            tiles = min(count, slots + count // block_m)
        out = torch.empty(count, outputs, dtype=dtype, device=self.device)
        self.launch(
            stream_four_bit, (tiles, ceil_div(outputs, block_n)), x.data, x.scale, weight.data, out,
            *((None, None) if buckets is None else buckets[:2]), rows, outputs, packing.columns, SLOTS=slots,
            PAIRS_PER_ROW=count // max(height, 1), GATED=gated, GROUP=packing.group,
            SCALE=SCALE_TYPES.get(packing.scale_dtype, tl.uint8), NVFP4=packing.factors,
            ZERO_POINTS=packing.zero_points, TILE_BYTES=packing.data_shape[2], BLOCK_M=block_m, BLOCK_N=block_n,
            LIMIT=weight.format.swiglu_limit, num_warps=4, num_stages=2,
        )
        return out

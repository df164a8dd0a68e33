"""Grouped GEMMs."""

import torch
from torch import Tensor

from moesaic.arithmetic import power_of_two
from moesaic.kernels.operands import Activations, PartialSum, Routing, RoutingEstimate, Weight
from moesaic.kernels.reference.gemm import GemmOps, matmul, swiglu
from moesaic.kernels.reference.routing import RoutingOps
from moesaic.kernels.reference.rows import dequantized

COPIED_ROWS = 768  # of one expert, with the tokens rounded up to a power of two; see `expert_copy_bytes`


def flattened(x: Activations) -> Activations:
    return Activations(x.data.flatten(0, 1), None if x.scale is None else x.scale.flatten(0, 1).contiguous(), x.quant)


class ExpertOps(GemmOps, RoutingOps):
    def experts(
        self, x: Activations, routing: Routing, gate_up: Weight, down: Weight, estimate: RoutingEstimate
    ) -> PartialSum:
        """Each token's weighted sum of its experts' gated MLPs."""
        slots = routing.topk_ids.flatten()
        order = slots.argsort(stable=True)
        padding, *counts = torch.bincount(slots + 1, minlength=1).tolist()
        inputs = dequantized(self.fitted(x, gate_up))[order[padding:] // routing.topk_ids.shape[1]]
        activated = swiglu(self._by_slot(inputs, gate_up, counts), gate_up.format.swiglu_limit)
        hidden = self.quantize(activated, down.format.input_quant)
        outputs = self._by_slot(dequantized(hidden), down, counts)
        return PartialSum(outputs, routing.topk_weights, (order.argsort() - padding).view_as(routing.topk_ids).int())

    def expert_copy_bytes(self, gate_up: Weight, down: Weight, estimate: RoutingEstimate) -> int:
        """Of the FP8 copies that a GPU makes of 4-bit experts with so many rows that a faster GEMM repays them."""
        copies = all(each.format.packing and each.format.packing.has_fp8_form for each in (gate_up, down))
        pays = power_of_two(estimate.tokens) * estimate.share >= COPIED_ROWS
        return gate_up.shape.numel() + down.shape.numel() if copies and pays else 0

    def masked_experts(
        self, x: Activations, counts: Tensor, gate_up: Weight, down: Weight, estimate: RoutingEstimate
    ) -> Tensor:
        """Each slot's gated MLP of its first `counts[slot]` rows. The other rows of the result are arbitrary.

        `x` and the result are [slots, capacity, width], and `x`'s scales may have any strides.
        """
        used, sizes = torch.arange(x.data.shape[1], device=counts.device) < counts[:, None], counts.tolist()
        inputs = dequantized(self.fitted(flattened(x), gate_up))[used.flatten()]
        activated = swiglu(self._by_slot(inputs, gate_up, sizes), gate_up.format.swiglu_limit)
        hidden = self.quantize(activated, down.format.input_quant)
        out = torch.full(x.data.shape, torch.nan, dtype=self.dtype, device=self.device)
        out[used] = self._by_slot(dequantized(hidden), down, sizes)
        return out

    def _by_slot(self, rows: Tensor, weight: Weight, counts: list[int]) -> Tensor:
        """The first `counts[0]` rows times slot 0's matrix, and so on."""
        rows = rows.to(self.dtype)
        products = [
            matmul(part, weight.of_slot(slot).dequantized(self.dtype))
            for slot, part in enumerate(rows.split(counts))
            if counts[slot]
        ]
        return torch.cat(products) if products else rows.new_empty(0, weight.shape[1])

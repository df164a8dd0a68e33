"""The row operations, for a `PartialSum` whose rows may be in INT8."""

import torch
from torch import Tensor

from moesaic.kernels.gpu.hopper import int8_pairs
from moesaic.kernels.gpu.hopper.sources import QUANT_GROUPS
from moesaic.kernels.gpu.rows import GpuRowOps
from moesaic.kernels.operands import Activations, Norm, PartialSum, Quant


class GpuInt8SumOps(GpuRowOps):
    def widened(self, terms: PartialSum) -> PartialSum:
        """For kernels that cannot read INT8 rows. Those are added up first."""
        if terms.row_scales is None:
            return terms
        total = self.empty_activations(terms.tokens, terms.rows.shape[1]).data
        int8_pairs.add_up(self.launch, terms, total)
        return PartialSum(total[None])

    def reduce(self, terms: PartialSum, dtype: torch.dtype | None = None) -> Tensor:
        return super().reduce(self.widened(terms), dtype)

    def fused_add_rms_norm(
        self, residual: Tensor, update: PartialSum | None, update_scale: float, norm: Norm, quant: Quant | None,
        wants_plain: bool = True,
    ) -> tuple[Tensor, Activations]:
        if update is None or update.row_scales is None or (quant and quant.group not in QUANT_GROUPS):
            update = update and self.widened(update)
            return super().fused_add_rms_norm(residual, update, update_scale, norm, quant, wants_plain)
        plain, out = self.empty_norm(residual, quant, wants_plain)
        results = plain if len(plain) else None
        int8_pairs.add_up(self.launch, update, results, residual, update_scale, norm, out if quant else None)
        return plain, out

"""Dense matrix products."""

import torch
from torch import Tensor
from torch.nn import functional

from moesaic.kernels.operands import Quant, Rows, Weight
from moesaic.kernels.twins.rows import RowOps, dequantized


def expanded(weight: Weight, dtype: torch.dtype) -> Tensor:
    if weight.scale is None:
        return weight.data.to(dtype)
    outputs, inputs = weight.data.shape
    scale = weight.scale.repeat_interleave(weight.block[0], 0).repeat_interleave(weight.block[1], 1)
    return (weight.data.float() * scale[:outputs, :inputs]).to(dtype)


class GemmOps(RowOps):
    def fitted(self, x: Rows, weight: Weight) -> Rows:
        """`x` in the form that the weight wants, where the kernel that made it could not see to that."""
        return x if x.quant == weight.quant else self.quantize(x.data, weight.quant)

    def linear(self, x: Rows, weight: Weight, dtype: torch.dtype | None = None) -> Tensor:
        """x @ weight.T, in `dtype` if that is not the activations'."""
        dtype = dtype or self.dtype
        return functional.linear(dequantized(self.fitted(x, weight)).to(dtype), expanded(weight, dtype))

    def linear_parts(self, x: Rows, weight: Weight, dtype: torch.dtype | None = None) -> Tensor:
        """[parts, rows, outputs] that add up to `linear`. A GPU splits a narrow product to keep all its cores busy."""
        return self.linear(x, weight, dtype)[None]

    def gated(self, x: Rows, gate_up: Weight, quant: Quant | None) -> Rows:
        """silu(x @ gate.T) * (x @ up.T), where the weight holds the gate's rows and then the up's."""
        gate, up = self.linear(x, gate_up).float().chunk(2, dim=1)
        return self.quantize(functional.silu(gate) * up, quant)

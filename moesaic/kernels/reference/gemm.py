"""Dense GEMMs."""

import torch
from torch import Tensor
from torch.nn import functional

from moesaic.kernels.operands import Activations, Buckets, Quant, Weight
from moesaic.kernels.reference.rows import RowOps, dequantized

FEW_ROWS = 16
ADDED_ROWS = 512  # with fewer, a GEMM is better split, and its parts added by the next kernel


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T. With few rows a CPU's BLAS may leave cores idle, so each thread gets a slab of the weight."""
    threads, (rows, inputs), outputs = torch.get_num_threads(), x.shape, weight.shape[0]
    if not (x.is_cpu and x.dtype == torch.float32 and 0 < rows <= FEW_ROWS and 1 < threads <= outputs // 2):
        return functional.linear(x, weight)
    if spare := outputs % threads:
        return torch.cat([matmul(x, weight[:-spare]), functional.linear(x, weight[-spare:])], 1)
    slabs = weight.view(threads, outputs // threads, inputs)
    return torch.bmm(x.expand(threads, rows, inputs), slabs.mT).transpose(0, 1).reshape(rows, outputs)


def swiglu(gate_up: Tensor, limit: float | None = None) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return functional.silu(gate) * up


class GemmOps(RowOps):
    invariant: bool

    def fitted(self, x: Activations, weight: Weight) -> Activations:
        """`x` in the form that the weight wants, where the kernel that made it could not see to that."""
        if x.quant == (wanted := weight.format.input_quant):
            return x
        if x.quant is not None:  # which would round twice
            raise ValueError(f"A GEMM that wants {wanted or 'plain activations'} was given {x.quant}.")
        return self.quantize(x.data, wanted)

    def linear(self, x: Activations, weight: Weight, dtype: torch.dtype | None = None) -> Tensor:
        """x @ weight.T, in `dtype` if that is not the activations'."""
        dtype = dtype or self.dtype
        return matmul(dequantized(self.fitted(x, weight)).to(dtype), weight.dequantized(dtype))

    def linear_leading(self, x: Activations, weight: Weight, count: Tensor | None) -> Tensor:
        """As `linear`. With `count`, [1], only so many leading rows are wanted."""
        return self.linear(x, weight)

    def linear_split_k(self, x: Activations, weight: Weight, dtype: torch.dtype | None = None) -> Tensor:
        """[parts, rows, outputs] that add up to `linear`. A GPU uses split-K on a narrow GEMM, to keep all SMs busy."""
        return self.linear(x, weight, dtype)[None]

    def add_linear(self, x: Activations, weight: Weight, total: Tensor) -> None:
        """Only where `pays_to_add` says so."""
        total += self.linear(x, weight)

    def pays_to_add(self, rows: int, weight: Weight) -> bool:
        return rows > ADDED_ROWS and not self.invariant

    def linear_by_group(self, x: Activations, weight: Weight, buckets: Buckets, quant: Quant | None) -> Activations:
        """`x` has all tokens' rows for one of the weight's matrices, and then for the next, as `buckets` also says.

        A row of the result is a token's products, side by side.
        """
        groups, tokens = buckets.pairs.shape
        parts = (x.part(slice(group * tokens, (group + 1) * tokens)) for group in range(groups))
        return self.quantize(torch.cat([self.linear(own, weight.of_slot(n)) for n, own in enumerate(parts)], 1), quant)

    def gated(self, x: Activations, gate_up: Weight, quant: Quant | None) -> Activations:
        """silu(x @ gate.T) * (x @ up.T), where the weight holds the gate's rows and then the up's."""
        return self.quantize(swiglu(self.linear(x, gate_up), gate_up.format.swiglu_limit), quant)

"""GQA's projection for large steps, which norms and rotates its queries before it writes them."""

import torch
from torch import Tensor

from moesaic.kernels.operands import Activations, QueryRotation, Weight
from moesaic.kernels.reference.attention import AttentionOps
from moesaic.kernels.reference.gemm import GemmOps
from moesaic.kernels.reference.rows import normalized

ROTATED_ROWS = 2048  # with fewer, the queries stay in L2 for the next kernel to rotate


class RotatedQueryOps(GemmOps, AttentionOps):
    def linear_rotating(self, x: Activations, weight: Weight, rotation: QueryRotation) -> Tensor:
        """[rows, heads, size], of which the leading heads are queries. Only where `pays_to_rotate` says so."""
        heads = self.linear(x, weight).unflatten(1, (-1, rotation.size))
        queries = heads[:, : rotation.heads]
        queries = queries if rotation.norm is None else normalized(queries, rotation.norm)
        return torch.cat([self.rotate(queries, rotation.rotary, rotation.positions), heads[:, rotation.heads :]], 1)

    def pays_to_rotate(self, weight: Weight, rotation: QueryRotation) -> bool:
        return len(rotation.positions) > ROTATED_ROWS and not self.invariant

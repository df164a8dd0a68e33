"""Deterministic inference with several shared experts on several ranks.

One rank alone runs them as further slots, which is faster. For the same bits, each is here an MLP of its own, and a
term of its own after the routed experts'.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from moesaic.kernels.operands import Activations, PartialSum
from moesaic.moe.block import Mlp, Moe, MoeMetadata
from moesaic.parallel.overlap import Pausing


@dataclass(frozen=True)
class MoeWithSharedTerms(Moe):
    shared_experts: tuple[Mlp, ...]

    def __call__(self, plain: Tensor, x: Activations, metadata: MoeMetadata, counts: Tensor) -> Pausing[PartialSum]:
        shared = [self._run_shared(expert, plain, x) for expert in self.shared_experts]
        rows, weights, places, *_ = yield from super().__call__(plain, x, metadata, counts)
        assert weights is not None and places is not None
        own = torch.arange(len(rows), len(rows) + len(shared) * len(plain), dtype=places.dtype, device=places.device)
        return PartialSum(
            torch.cat([rows, *shared]),
            functional.pad(weights, (0, len(shared)), value=1.0),
            torch.cat([places, own.view(len(shared), len(plain)).T], 1),
        )

"""From a token to the slots of its experts."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from moesaic.eplb.replicas import Turns
from moesaic.kernels.operands import Activations, Replicas, RouterRule, Routing, Weight
from moesaic.kernels.reference import Kernels


@dataclass(frozen=True)
class Router:
    kernels: Kernels
    weight: Weight
    bias: Tensor | None
    rule: RouterRule
    expert_load: Tensor  # [experts] int64: tokens that this rank has sent to each expert since it was last read
    replicas: Replicas | None  # None where slot n holds expert n

    @property
    def share(self) -> float:
        """The part of the tokens that one routed slot can expect."""
        return self.rule.top_k / (len(self.weight.data) if self.replicas is None else self.replicas.slots.shape[1])

    def __call__(self, plain: Tensor, present: Tensor, counts: Tensor | None, token_ids: Tensor | None) -> Routing:
        logits = self.kernels.linear_split_k(Activations(plain), self.weight, torch.float32)
        return self.kernels.route(logits, self.bias, self.rule, present, counts, self.expert_load, self.replicas)

    def follow(self, turns: Turns) -> None:
        """Takes effect in stream order, and in place, since graphs hold the addresses."""
        assert self.replicas is not None
        for table, values in ((self.replicas.starts, turns.starts), (self.replicas.slots, turns.slots)):
            staged = torch.from_numpy(values.astype(np.int32))
            table.copy_(staged.pin_memory() if table.is_cuda else staged, non_blocking=True)


@dataclass(frozen=True)
class SoftplusRouter(Router):
    """DeepSeek-V4's."""

    table: Tensor | None  # [vocabulary, top-k] each token id's experts, in a layer with hash routing

    def __call__(self, plain: Tensor, present: Tensor, counts: Tensor | None, token_ids: Tensor | None) -> Routing:
        logits = self.kernels.linear_split_k(Activations(plain), self.weight, torch.float32)
        chosen = None if self.table is None else self.table[token_ids]
        return self.kernels.route_softplus(
            logits, self.bias, chosen, self.rule, present, counts, self.expert_load, self.replicas
        )

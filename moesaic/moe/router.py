"""From a token to the slots of its experts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moesaic.kernels.operands import RouterRule, Routing, Rows, Weight
from moesaic.kernels.twins import Kernels


@dataclass(frozen=True)
class Router:
    kernels: Kernels
    weight: Weight
    bias: Tensor | None
    rule: RouterRule

    @property
    def share(self) -> float:
        """The part of the tokens that one routed expert can expect."""
        return self.rule.top_k / len(self.weight.data)

    def __call__(self, plain: Tensor, present: Tensor, counts: Tensor | None) -> Routing:
        logits = self.kernels.linear_parts(Rows(plain), self.weight, torch.float32)
        return self.kernels.route(logits, self.bias, self.rule, present, counts)

"""The feed-forward half of a layer: a dense MLP, or routed experts."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.kernels.operands import ExpertLoad, RouterRule, Rows, Sum, Weight
from moesaic.kernels.twins import Kernels
from moesaic.moe.dispatch import Dispatcher, LocalDispatcher


class MoeWork(NamedTuple):
    dispatcher: Dispatcher
    present: Tensor  # [this rank's tokens] zero for those that need no experts, such as padding
    job_tokens: int  # of all ranks


@dataclass(frozen=True)
class Mlp:
    """Whole on every rank, since each rank has tokens of its own here."""

    kernels: Kernels
    gate_up: Weight
    down: Weight

    def __call__(self, x: Rows) -> Sum:
        return Sum(self.kernels.linear_parts(self.kernels.gated(x, self.gate_up, self.down.quant), self.down))


@dataclass(frozen=True)
class Moe:
    kernels: Kernels
    router: Weight
    bias: Tensor | None
    rule: RouterRule
    gate_up: Weight
    down: Weight
    shared: Mlp | None  # None too where the shared experts run as further slots; see `RouterRule.always`

    @property
    def share(self) -> float:
        """The part of the tokens that one routed expert can expect."""
        return self.rule.top_k / len(self.router.data)

    def __call__(self, plain: Tensor, x: Rows, work: MoeWork, counts: Tensor) -> Sum:
        """`counts` is zeros, one for each of this rank's slots."""
        kernels = self.kernels
        logits = kernels.linear_parts(Rows(plain), self.router, torch.float32)
        local = isinstance(work.dispatcher, LocalDispatcher)
        routing = kernels.route(logits, self.bias, self.rule, work.present, counts if local else None)
        finish_dispatch = work.dispatcher.dispatch(x, routing)
        shared = None if self.shared is None else kernels.total(self.shared(x))
        arrivals = finish_dispatch()
        routing = arrivals.routing if local else kernels.sort_pairs(arrivals.routing, counts)
        load = ExpertLoad(arrivals.pairs, work.job_tokens, self.share)
        finish_combine = arrivals.combine(kernels.experts(arrivals.rows, routing, self.gate_up, self.down, load))
        return finish_combine()._replace(plus=shared)

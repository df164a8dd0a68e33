"""The feed-forward half of a layer: a dense MLP, or routed experts."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from moesaic.kernels.operands import Activations, PartialSum, RoutingEstimate, Weight
from moesaic.kernels.reference import Kernels
from moesaic.moe.dispatch import Dispatcher, LocalDispatcher, MaskedDispatchOutput
from moesaic.moe.router import Router
from moesaic.parallel.overlap import Pause, Pausing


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

    def __call__(self, x: Activations) -> PartialSum:
        return PartialSum(self.kernels.linear_split_k(self.kernels.gated(x, self.gate_up, self.down.quant), self.down))


@dataclass(frozen=True)
class Moe:
    kernels: Kernels
    router: Router
    gate_up: Weight
    down: Weight
    shared: Mlp | None  # None too where the shared experts run as further slots; see `RouterRule.always`

    def __call__(self, plain: Tensor, x: Activations, work: MoeWork, counts: Tensor) -> Pausing[PartialSum]:
        """`counts` is zeros, one for each of this rank's slots."""
        kernels, local = self.kernels, isinstance(work.dispatcher, LocalDispatcher)
        routing = self.router(plain, work.present, counts if local else None)
        yield Pause.ROUTED
        finish_dispatch = work.dispatcher.dispatch(plain, x, routing)
        shared = None if self.shared is None else kernels.reduce(self.shared(x))
        yield Pause.DISPATCHING
        dispatched = finish_dispatch()
        weights, estimate = (
            (self.gate_up, self.down),
            RoutingEstimate(dispatched.pairs, work.job_tokens, self.router.share),
        )
        if isinstance(dispatched, MaskedDispatchOutput):
            finish_combine = dispatched.combine(
                kernels.masked_experts(dispatched.rows, dispatched.counts, *weights, estimate)
            )
        else:
            routing = dispatched.routing if local else kernels.sort_pairs(dispatched.routing, counts)
            finish_combine = dispatched.combine(kernels.experts(dispatched.rows, routing, *weights, estimate))
        del dispatched, finish_dispatch  # or they would hold their memory through the other micro-batch's turn
        yield Pause.COMBINING
        results = finish_combine()._replace(plus=shared)
        yield Pause.COMBINED
        return results

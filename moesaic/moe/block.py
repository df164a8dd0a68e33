"""The feed-forward half of a layer: a dense MLP, or routed experts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moesaic.config.model import MoeSpec
from moesaic.config.workspace import StepBounds, Workspace, most_pairs
from moesaic.kernels.operands import Activations, PartialSum, Quant, Routing, RoutingEstimate, Settled, Weight
from moesaic.kernels.reference import Kernels
from moesaic.moe.dispatch import Arrived, Dispatcher, LocalDispatcher, MaskedDispatchOutput
from moesaic.moe.router import Router
from moesaic.moe.slabs import start_combine
from moesaic.parallel.overlap import Pause, Pausing


class MoeMetadata(NamedTuple):
    dispatcher: Dispatcher
    present: Tensor  # [this rank's tokens] zero for those that need no experts, such as padding
    job_tokens: int  # of all ranks
    token_ids: Tensor | None = None  # [this rank's tokens], for hash routing
    observe: Callable[[Routing], None] | None = None
    # Given while a piecewise graph is captured. It ends a piece, and has every replay call `gap(metadata, *arguments)`
    # before the next, with the metadata of that step.
    leave_graph: Callable[[Callable[..., Pausing[None]], tuple[Any, ...]], None] | None = None


@dataclass(frozen=True)
class Mlp:
    """In plain TP a rank has a part of its width, which may be empty. Otherwise each has all of it."""

    kernels: Kernels
    gate_up: Weight
    down: Weight

    @property
    def input_quant(self) -> Quant | None:
        return self.gate_up.format.input_quant

    def workspace(self, step: StepBounds) -> Workspace:
        return Workspace(step.own_tokens * 3 * self.down.shape[1] * self.kernels.dtype.itemsize)

    def __call__(self, x: Activations) -> PartialSum:
        if not self.down.shape[1]:
            return PartialSum(x.data.new_zeros(1, len(x.data), self.down.shape[0], dtype=self.kernels.dtype))
        hidden = self.kernels.gated(x, self.gate_up, self.down.format.input_quant)
        return PartialSum(self.kernels.linear_split_k(hidden, self.down))


@dataclass(frozen=True)
class Moe:
    kernels: Kernels
    spec: MoeSpec
    router: Router
    gate_up: Weight
    down: Weight
    shared: Mlp | None  # None too where the shared experts run as further slots; see `RouterRule.always`

    @property
    def input_quant(self) -> Quant | None:
        return self.gate_up.format.input_quant

    def workspace(self, step: StepBounds) -> Workspace:
        layout, top_k = step.layout, self.spec.top_k
        slots, hidden, width = self.down.shape
        own_tokens, job_tokens = step.own_tokens, step.tokens * layout.attn_dp_size
        choices = top_k + self.spec.shared_experts * (layout.ep_size == 1)
        # Plain TP never counts a rank's pairs, and so keeps room for all.
        pairs = job_tokens * choices if step.plain_tp else most_pairs(layout, step.tokens, choices)
        computing, travelling = pairs * (2 * hidden + width), 0
        # Exchanges have a stream of their own, and streams share no memory.
        if layout.world_size > 1 and not step.plain_tp:
            copies = own_tokens * min(layout.world_size, top_k * layout.expert_tp_size)
            travelling = 2 * hidden * (copies + min(pairs, job_tokens))
            if self.input_quant is not None:  # FP8 halves a token on its way out, and a pair's inputs
                travelling -= hidden * copies // 2
                computing -= pairs * (hidden + width) // 2
            if self.kernels.invariant:  # every pair's result goes home, and a graph keeps room for the most
                in_graph = 2 * step.graph_tokens * layout.attn_dp_size * min(top_k, slots)
                computing += hidden * (pairs + own_tokens * top_k * layout.expert_tp_size + in_graph)
        estimate, itemsize = RoutingEstimate(pairs, job_tokens, self.router.share), self.kernels.dtype.itemsize
        copied = self.kernels.expert_copy_bytes(self.gate_up, self.down, estimate)
        return Workspace(computing * itemsize + copied, travelling * itemsize)

    def __call__(self, plain: Tensor, x: Activations, metadata: MoeMetadata, counts: Tensor) -> Pausing[PartialSum]:
        """`x` is `plain` in the form that the routed experts want. `counts` is zeros, at least one for each slot."""
        dispatcher, counts = metadata.dispatcher, counts[: self.down.shape[0]]
        local_counts = counts if isinstance(dispatcher, LocalDispatcher) else None
        routing = self.router(plain, metadata.present, local_counts, metadata.token_ids)
        if metadata.observe is not None:
            metadata.observe(routing)
        yield Pause.ROUTED
        shared = partial(self._run_shared, self.shared, plain, x) if self.shared is not None else lambda: None
        if metadata.leave_graph is None:
            return (yield from self._routed(metadata, plain, x, routing, counts, shared))
        results = PartialSum(torch.empty_like(plain)[None], plus=shared())
        metadata.leave_graph(self._between_pieces, (plain, x, routing, counts, results.rows[0]))
        return results

    def _between_pieces(
        self, metadata: MoeMetadata, plain: Tensor, x: Activations, routing: Routing, counts: Tensor, out: Tensor
    ) -> Pausing[None]:
        out.copy_(self.kernels.reduce((yield from self._routed(metadata, plain, x, routing, counts, lambda: None))))

    def _routed(
        self,
        metadata: MoeMetadata,
        plain: Tensor,
        x: Activations,
        routing: Routing,
        counts: Tensor,
        run_shared: Callable[[], Tensor | None],
    ) -> Pausing[PartialSum]:
        finish_dispatch = metadata.dispatcher.dispatch(plain, x, routing)
        shared = run_shared()
        yield Pause.DISPATCHING
        finish_combine = start_combine(finish_dispatch(), partial(self._experts, counts), metadata.job_tokens)
        del finish_dispatch  # or it would hold its memory through the other micro-batch's turn
        yield Pause.COMBINING
        results = finish_combine()._replace(plus=shared)
        yield Pause.COMBINED
        return results

    def _experts(self, counts: Tensor, dispatched: Arrived, job_tokens: int, again: bool) -> PartialSum | Tensor:
        kernels = self.kernels
        operands = self.gate_up, self.down, RoutingEstimate(dispatched.pairs, job_tokens, self.router.share)
        if isinstance(dispatched, MaskedDispatchOutput):
            return kernels.masked_experts(dispatched.rows, dispatched.counts, *operands)
        if (routing := dispatched.routing).buckets is None:
            routing = kernels.sort_pairs(routing, counts.zero_() if again else counts)
        return kernels.experts(dispatched.rows, routing, *operands)

    def _run_shared(self, expert: Mlp, plain: Tensor, x: Activations) -> Tensor:
        """A checkpoint may quantise a shared expert otherwise than the routed ones."""
        return self.kernels.reduce(expert(Settled(*x) if x.quant == expert.input_quant else Settled(plain)))

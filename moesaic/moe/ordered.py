"""Dispatchers for deterministic inference: no rank adds anything up on a token's behalf.

Tokens go out as usual, but each (token, expert) result comes home on its own, unweighted. The home rank adds them in
routing order, and the parts of a split expert in rank order, so the sum does not depend on where the experts are.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moesaic.kernels.operands import Routing, Rows, Sum
from moesaic.kernels.twins import Kernels
from moesaic.moe.dispatch import AllToAllDispatcher, Arrivals, Dispatcher, Dispatchers, FixedDispatcher
from moesaic.parallel.groups import Groups
from moesaic.parallel.overlap import PREFILL_TIMETABLE
from moesaic.parallel.side_stream import SideStream


@dataclass(frozen=True)
class _Ordered(Dispatcher):
    kernels: Kernels
    groups: Groups
    slots: int  # on each rank
    side: SideStream

    def _sources(self, routing: Routing) -> Tensor:
        """[tokens, choices, parts] the ranks that compute each pair; negative for padding."""
        parts = self.groups.layout.expert_tp_size
        return (routing.slots // self.slots * parts)[..., None] + torch.arange(parts, device=self.kernels.device)

    def _copies(self, results: Sum, pairs: Tensor) -> Tensor:
        """The unweighted results of these pairs, and zeros for those that have none here."""
        assert results.weights is not None
        places = pairs if results.places is None else results.places.flatten()[pairs]
        computed = results.weights.flatten()[pairs] != 0
        return self.kernels.total(Sum(results.rows, computed.float()[:, None], places.int()[:, None]))

    def _at_home(self, returned: Tensor, routing: Routing, places: Tensor) -> Sum:
        return Sum(returned, routing.weights[..., None].expand_as(places).flatten(1).contiguous(), places.flatten(1))


class OrderedAllToAllDispatcher(_Ordered):
    """Results return packed, in the order of their pairs. The host waits for the counts."""

    name = "ordered all-to-all"
    timetable = PREFILL_TIMETABLE

    def dispatch(self, plain: Tensor, rows: Rows, routing: Routing) -> Callable[[], Arrivals]:
        world, sources = self.groups.world, self._sources(routing)
        keys = sources.flatten().where(sources.flatten() >= 0, world.size)
        due = (keys == torch.arange(world.size, device=keys.device)[:, None]).sum(1)
        owed = world.all_to_all(due, [1] * world.size, [1] * world.size).wait()
        received, sent = torch.stack([due, owed]).tolist()
        places = keys.argsort(stable=True).argsort().int().view_as(sources)
        arrive = AllToAllDispatcher(self.kernels, self.groups, self.slots, self.side).dispatch(plain, rows, routing)

        def finish() -> Arrivals:
            arrivals = arrive()
            held = (arrivals.routing.slots.flatten() < 0).argsort(stable=True)[: sum(sent)]

            def combine(results: Sum) -> Callable[[], Sum]:
                returned = world.all_to_all(self._copies(results, held), sent, received)
                return lambda: self._at_home(returned.wait(), routing, places)

            return arrivals._replace(combine=combine)

        return finish


class OrderedFixedDispatcher(_Ordered):
    """For CUDA graphs. Each rank returns every token as many rows, its lanes, as it could hold of its experts."""

    name = "ordered fixed"

    def dispatch(self, plain: Tensor, rows: Rows, routing: Routing) -> Callable[[], Arrivals]:
        world, device, (tokens, choices) = self.groups.world, self.kernels.device, routing.slots.shape
        arrive = FixedDispatcher(self.kernels, self.groups, self.slots).dispatch(plain, rows, routing)
        lanes, sources = min(choices, self.slots), self._sources(routing)
        lane = (sources[..., :1] == sources[:, None, :, 0]).tril(-1).sum(2)  # earlier choices on the same ranks
        token = torch.arange(tokens, device=device)[:, None, None]
        places = ((sources * tokens + token) * lanes + lane[..., None]).int()

        def finish() -> Arrivals:
            arrivals = arrive()
            held = (arrivals.routing.slots < 0).argsort(dim=1, stable=True)[:, :lanes]
            held = (held + torch.arange(0, len(held) * choices, choices, device=device)[:, None]).flatten()

            def combine(results: Sum) -> Callable[[], Sum]:
                shares = [tokens * lanes] * world.size
                returned = world.all_to_all(self._copies(results, held), shares, shares)
                return lambda: self._at_home(returned.wait(), routing, places)

            return arrivals._replace(combine=combine)

        return finish


class OrderedDispatchers(Dispatchers):
    def choose(self, most_tokens: int, *, fixed_shapes: bool) -> Dispatcher:
        if self.groups.world.size == 1:
            return super().choose(most_tokens, fixed_shapes=fixed_shapes)
        ordered = OrderedFixedDispatcher if fixed_shapes else OrderedAllToAllDispatcher
        return ordered(self.kernels, self.groups, self.slots, self.side)

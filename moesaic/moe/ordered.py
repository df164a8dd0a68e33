"""Dispatchers for deterministic inference: no rank adds anything up on a token's behalf.

Tokens go out as usual, but each (token, expert) result comes home on its own, unweighted. The home rank adds them in
routing order, and the parts of a split expert in rank order, so the sum does not depend on where the experts are.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from moesaic.config.layout import Layout
from moesaic.kernels.operands import Activations, PartialSum, Routing
from moesaic.kernels.reference import Kernels
from moesaic.moe.dispatch import AllToAllDispatcher, Dispatcher, Dispatchers, DispatchOutput, FixedDispatcher, Overflow


def _sources(routing: Routing, layout: Layout, slots: int) -> Tensor:
    """[tokens, choices, parts] the ranks that compute each pair; negative for padding."""
    parts = layout.expert_tp_size
    return (routing.topk_ids // slots * parts)[..., None] + torch.arange(parts, device=routing.topk_ids.device)


def _copies(kernels: Kernels, results: PartialSum, pairs: Tensor) -> Tensor:
    """The unweighted results of these pairs, and zeros for those that have none here."""
    assert results.weights is not None
    places = pairs if results.places is None else results.places.flatten()[pairs]
    computed = results.weights.flatten()[pairs] != 0
    return kernels.reduce(PartialSum(results.rows, computed.float()[:, None], places.int()[:, None]))


def _at_home(returned: Tensor, routing: Routing, places: Tensor) -> PartialSum:
    return PartialSum(
        returned, routing.topk_weights[..., None].expand_as(places).flatten(1).contiguous(), places.flatten(1)
    )


class OrderedAllToAllDispatcher(AllToAllDispatcher):
    """Results return packed, in the order of their pairs."""

    name = "ordered all-to-all"

    def dispatch(self, plain: Tensor, rows: Activations, routing: Routing) -> Callable[[], DispatchOutput | Overflow]:
        world, arrive = self.groups.world, super().dispatch(plain, rows, routing)
        count = self.side.later(lambda: self._count(routing))

        def finish() -> DispatchOutput | Overflow:
            (sent, received, places), dispatched = count(), arrive()
            if isinstance(dispatched, Overflow):
                return dispatched
            held = (dispatched.routing.topk_ids.flatten() < 0).argsort(stable=True)[: sum(sent)]

            def send_home(copies: Tensor) -> Callable[[], Tensor]:
                return world.all_to_all(copies, sent, received, "combine").wait

            def combine(results: PartialSum) -> Callable[[], PartialSum]:
                copies = _copies(self.kernels, results, held)
                returned = self.side.later(lambda: send_home(copies))
                return lambda: _at_home(returned(), routing, places)

            return dispatched._replace(combine=combine)

        return finish

    def _count(self, routing: Routing) -> Callable[[], tuple[list[int], list[int], Tensor]]:
        """The results that this rank will send to each and get from each, and where its own pairs' will stand."""
        world, sources = self.groups.world, _sources(routing, self.groups.layout, self.slots)
        keys = sources.where(sources >= 0, world.size).flatten()
        due = (keys == torch.arange(world.size, device=keys.device)[:, None]).sum(1)
        owed = world.all_to_all(due, [1] * world.size, [1] * world.size, "dispatch counts").wait()
        places = keys.argsort(stable=True).argsort().int().view_as(sources)
        sent, received = torch.stack([owed, due]).tolist()
        return lambda: (sent, received, places)


class OrderedFixedDispatcher(FixedDispatcher):
    """For CUDA graphs. Each rank returns every token as many rows, its lanes, as it could hold of its experts."""

    name = "ordered fixed"

    def dispatch(self, plain: Tensor, rows: Activations, routing: Routing) -> Callable[[], DispatchOutput]:
        world, device, (tokens, choices) = self.groups.world, self.kernels.device, routing.topk_ids.shape
        arrive = super().dispatch(plain, rows, routing)
        lanes, sources = min(choices, self.slots), _sources(routing, self.groups.layout, self.slots)
        lane = (sources[..., :1] == sources[:, None, :, 0]).tril(-1).sum(2)  # earlier choices on the same ranks
        token = torch.arange(tokens, device=device)[:, None, None]
        places = ((sources * tokens + token) * lanes + lane[..., None]).int()

        def finish() -> DispatchOutput:
            dispatched = arrive()
            held = (dispatched.routing.topk_ids < 0).argsort(dim=1, stable=True)[:, :lanes]
            held = (held + torch.arange(0, len(held) * choices, choices, device=device)[:, None]).flatten()

            def combine(results: PartialSum) -> Callable[[], PartialSum]:
                shares = [tokens * lanes] * world.size
                returned = world.all_to_all(_copies(self.kernels, results, held), shares, shares, "combine")
                return lambda: _at_home(returned.wait(), routing, places)

            return dispatched._replace(combine=combine)

        return finish


class OrderedDispatchers(Dispatchers):
    @property
    def name(self) -> str:
        return "local" if self.groups.world.size == 1 else "ordered"

    def choose(self, most_tokens: int, *, fixed_shapes: bool) -> Dispatcher:
        if self.groups.world.size == 1:
            return super().choose(most_tokens, fixed_shapes=fixed_shapes)
        if fixed_shapes:
            return OrderedFixedDispatcher(self.kernels, self.groups, self.slots)
        return OrderedAllToAllDispatcher(self.kernels, self.groups, self.slots, self.side, self.most_pairs)

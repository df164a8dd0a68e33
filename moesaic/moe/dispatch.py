"""Taking tokens to their experts' ranks, and the results back.

`dispatch` and `combine` each start an exchange and return the function that finishes it, so other work can run
meanwhile. A dispatcher keeps no state between calls. Zero tokens is legal, and slot -1 is padding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from moesaic.kernels.operands import Routing, Rows, Sum
from moesaic.kernels.twins import Kernels
from moesaic.parallel.groups import Groups, Pending
from moesaic.parallel.overlap import DECODE_TIMETABLE, PREFILL_TIMETABLE, Timetable


class Arrivals(NamedTuple):
    rows: Rows
    routing: Routing  # in this rank's own slot numbers
    pairs: int  # an upper bound on the choices that are not padding
    combine: Callable[[Sum], Callable[[], Sum]]  # sends each token's result home


class Dispatcher(Protocol):
    timetable: Timetable

    def dispatch(self, rows: Rows, routing: Routing) -> Callable[[], Arrivals]: ...


class LocalDispatcher:
    """For a job of one rank."""

    timetable = DECODE_TIMETABLE

    def dispatch(self, rows: Rows, routing: Routing) -> Callable[[], Arrivals]:
        return lambda: Arrivals(rows, routing, routing.slots.numel(), lambda results: lambda: results)


@dataclass(frozen=True)
class _TorchDispatcher:
    kernels: Kernels
    groups: Groups
    slots: int  # on each rank

    def _send(
        self, rows: Rows, routing: Routing, send: Callable[[Tensor], Pending]
    ) -> Callable[[], tuple[Rows, Routing]]:
        """Two messages: the activations, and everything else about each token."""
        scales = [] if rows.scale is None else [rows.scale]
        details = send(torch.cat([routing.slots.view(torch.float32), routing.weights, *scales], 1).view(torch.int32))
        data = send(rows.data if rows.scale is None else rows.data.view(torch.uint8))  # collectives refuse FP8
        choices = routing.slots.shape[1]

        def finish() -> tuple[Rows, Routing]:
            words = details.wait()
            slots = words[:, :choices] - self.groups.layout.ep_rank(self.groups.world.rank) * self.slots
            elsewhere = (slots < 0) | (slots >= self.slots)
            weights = words[:, choices : 2 * choices].view(torch.float32).masked_fill(elsewhere, 0)
            scale = words[:, 2 * choices :].view(torch.float32).contiguous() if scales else None
            return Rows(data.wait().view(rows.data.dtype), scale, rows.quant), Routing(
                slots.masked_fill(elsewhere, -1), weights
            )

        return finish


class AllToAllDispatcher(_TorchDispatcher):
    """Sends a token once to each rank that holds a part of one of its experts. The host waits for the counts."""

    timetable = PREFILL_TIMETABLE

    def dispatch(self, rows: Rows, routing: Routing) -> Callable[[], Arrivals]:
        world, layout, device = self.groups.world, self.groups.layout, self.kernels.device
        ep_ranks = torch.arange(world.size, device=device) // layout.expert_tp_size
        pairs = (routing.slots // self.slots == ep_ranks[:, None, None]).sum(2)  # [ranks, tokens]
        wanted = pairs > 0
        outgoing = torch.stack([wanted.sum(1), pairs.sum(1)], 1)
        incoming = world.all_to_all(outgoing, [1] * world.size, [1] * world.size).wait()
        sent, _, received, received_pairs = torch.cat([outgoing, incoming], 1).T.tolist()
        tokens = wanted.nonzero()[:, 1]
        arrive = self._send(rows, routing, lambda each: world.all_to_all(each.index_select(0, tokens), sent, received))

        def combine(results: Sum) -> Callable[[], Sum]:
            returned = world.all_to_all(self.kernels.total(results), received, sent)
            index = (wanted.flatten().cumsum(0) - 1).view_as(wanted).T.int().contiguous()
            return lambda: Sum(returned.wait(), wanted.T.float().contiguous(), index)

        return lambda: Arrivals(*arrive(), sum(received_pairs), combine)


class FixedDispatcher(_TorchDispatcher):
    """Keeps room on every rank for every token, so that a CUDA graph can hold it. All ranks pad to one size."""

    timetable = DECODE_TIMETABLE

    def dispatch(self, rows: Rows, routing: Routing) -> Callable[[], Arrivals]:
        world = self.groups.world
        arrive = self._send(rows, routing, world.all_gather)

        def combine(results: Sum) -> Callable[[], Sum]:
            returned = world.reduce_scatter(self.kernels.total(results))
            return lambda: Sum(returned.wait()[None])

        pairs = world.size * len(rows.data) * min(routing.slots.shape[1], self.slots)
        return lambda: Arrivals(*arrive(), pairs, combine)


@dataclass(frozen=True)
class Dispatchers:
    kernels: Kernels
    groups: Groups
    slots: int  # on each rank

    def choose(self, most_tokens: int, *, fixed_shapes: bool) -> Dispatcher:
        """For a step in which no rank dispatches more than `most_tokens` at once. All ranks pass the same."""
        if self.groups.world.size == 1:
            return LocalDispatcher()
        return (FixedDispatcher if fixed_shapes else AllToAllDispatcher)(self.kernels, self.groups, self.slots)

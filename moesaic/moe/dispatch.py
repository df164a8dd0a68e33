"""Taking tokens to their experts' ranks, and the results back.

`dispatch` and `combine` each start an exchange and return the function that finishes it, so other work can run
meanwhile. A dispatcher keeps no state between calls. Zero tokens is legal, and slot -1 is padding.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.kernels.operands import Activations, PartialSum, Routing
from moesaic.kernels.reference import Kernels
from moesaic.parallel.groups import Groups
from moesaic.parallel.overlap import DECODE_SCHEDULE, PREFILL_SCHEDULE, Pausing, Result, interleave
from moesaic.parallel.side_stream import SideStream

NCCL_SMS = 32  # the SMs that its all-to-all may take


class DispatchOutput(NamedTuple):
    """A row for each token, however many of this rank's experts it chose."""

    rows: Activations
    routing: Routing  # in this rank's own slot numbers
    pairs: int  # an upper bound on the choices that are not padding
    combine: Callable[[PartialSum], Callable[[], PartialSum]]  # sends each token's result home


class MaskedDispatchOutput(NamedTuple):
    """A row for each pair, under its slot. The weights stay at home."""

    rows: Activations  # [slots, capacity, width]
    counts: Tensor  # [slots] the rows in use
    pairs: int  # an upper bound on their sum
    combine: Callable[[Tensor], Callable[[], PartialSum]]  # sends each row's result home


Arrived: TypeAlias = DispatchOutput | MaskedDispatchOutput


@dataclass(frozen=True)
class Overflow:
    """Nothing was sent, because some rank would get more pairs than it has room for. All ranks find that together."""

    kernels: Kernels
    dispatcher: "Dispatcher"
    plain: Tensor
    rows: Activations
    routing: Routing
    slabs: int  # that would fit, if the pairs were shared evenly among them


class Dispatcher(ABC):
    name: str
    schedule = DECODE_SCHEDULE

    @abstractmethod
    def dispatch(self, plain: Tensor, rows: Activations, routing: Routing) -> Callable[[], Arrived | Overflow]:
        """`rows` is `plain` in the form that the experts want."""

    def drive(self, passes: Sequence[Pausing[Result]]) -> list[Result]:
        """Run one or two forward passes that use this dispatcher."""
        return interleave(passes, self.schedule)


class LocalDispatcher(Dispatcher):
    """For a rank that has every token, and all or a part of every expert."""

    name = "local"

    def dispatch(self, plain: Tensor, rows: Activations, routing: Routing) -> Callable[[], DispatchOutput]:
        return lambda: DispatchOutput(rows, routing, routing.topk_ids.numel(), lambda results: lambda: results)


@dataclass(frozen=True)
class ReplicatedDispatcher(Dispatcher):
    """For plain TP with EP. Every rank has every token already, and leaves out the pairs that are others'."""

    kernels: Kernels
    held: range  # this rank's slots
    name = "replicated"

    def dispatch(self, plain: Tensor, rows: Activations, routing: Routing) -> Callable[[], DispatchOutput]:
        own, (tokens, choices) = self.kernels.keep_slots(routing, self.held), routing.topk_ids.shape
        return lambda: DispatchOutput(rows, own, tokens * min(choices, len(self.held)), lambda results: lambda: results)


@dataclass(frozen=True)
class _TorchDispatcher(Dispatcher):
    kernels: Kernels
    groups: Groups
    slots: int  # on each rank

    def _unpack(self, packed: Tensor, rows: Activations, routing: Routing) -> tuple[Activations, Routing]:
        first = self.groups.layout.ep_rank(self.groups.world.rank) * self.slots
        return self.kernels.unpack(packed, rows, routing.topk_ids.shape[1], range(first, first + self.slots))


@dataclass(frozen=True)
class AllToAllDispatcher(_TorchDispatcher):
    """Sends a token once to each rank that holds a part of one of its experts. The host waits for the counts."""

    side: SideStream
    most_pairs: int
    name = "torch all-to-all"
    schedule = PREFILL_SCHEDULE

    def dispatch(self, plain: Tensor, rows: Activations, routing: Routing) -> Callable[[], DispatchOutput | Overflow]:
        if self.kernels.only_compiles:  # no kernel has written the slots, and they size the exchange
            slots = routing.topk_ids.view(-1)
            slots.copy_(torch.arange(len(slots), device=slots.device) % (self.slots * self.groups.layout.ep_size))
        return self.side.later(lambda: self._launch(plain, rows, routing))

    def _launch(self, plain: Tensor, rows: Activations, routing: Routing) -> Callable[[], DispatchOutput | Overflow]:
        world, layout, kernels, side = self.groups.world, self.groups.layout, self.kernels, self.side
        ep_ranks = torch.arange(world.size, device=kernels.device) // layout.expert_tp_size
        pairs = (routing.topk_ids // self.slots == ep_ranks[:, None, None]).sum(2)  # [ranks, tokens]
        wanted = pairs > 0
        outgoing = torch.stack([wanted.sum(1), pairs.sum(1)])
        counts = world.all_gather(outgoing[None], "dispatch counts").wait().cpu().numpy()  # [senders, 2, receivers]
        sent, received, loads = counts[world.rank, 0].tolist(), counts[:, 0, world.rank].tolist(), counts[:, 1].sum(0)
        if (slabs := ceil_div(int(loads.max()), self.most_pairs)) > 1:
            return lambda: Overflow(kernels, self, plain, rows, routing, slabs)
        tokens = wanted.nonzero()[:, 1].int()
        packed = world.all_to_all(kernels.pack(rows, routing, tokens), sent, received, "dispatch")

        def send_home(totals: Tensor) -> Callable[[], PartialSum]:
            returned = world.all_to_all(totals, received, sent, "combine")
            index = (wanted.flatten().cumsum(0) - 1).view_as(wanted).T.int().contiguous()
            return lambda: PartialSum(returned.wait(), wanted.T.float().contiguous(), index)

        def combine(results: PartialSum) -> Callable[[], PartialSum]:
            totals = kernels.reduce(results)
            return side.later(lambda: send_home(totals))

        return lambda: DispatchOutput(*self._unpack(packed.wait(), rows, routing), int(loads[world.rank]), combine)

    def drive(self, passes: Sequence[Pausing[Result]]) -> list[Result]:
        with self.kernels.reserving_sms(NCCL_SMS if len(passes) > 1 else 0):
            return super().drive(passes)


class FixedDispatcher(_TorchDispatcher):
    """Keeps room on every rank for every token, so that a CUDA graph can hold it. All ranks pad to one size.

    Any rank may be chosen by every token, so an all-to-all of fixed size could send no less than this all-gather, and
    would send a token to each rank of a node separately.
    """

    name = "torch fixed"

    def dispatch(self, plain: Tensor, rows: Activations, routing: Routing) -> Callable[[], DispatchOutput]:
        world = self.groups.world
        packed = world.all_gather(self.kernels.pack(rows, routing, None), "dispatch")

        def combine(results: PartialSum) -> Callable[[], PartialSum]:
            returned = world.reduce_scatter(self.kernels.reduce(results), "combine")
            return lambda: PartialSum(returned.wait()[None])

        pairs = world.size * len(rows.data) * min(routing.topk_ids.shape[1], self.slots)
        return lambda: DispatchOutput(*self._unpack(packed.wait(), rows, routing), pairs, combine)


class Dispatchers:
    """A job's dispatchers. These need only torch."""

    slot_capacity = 0  # the rows of a slot in `MaskedDispatchOutput`, where those occur
    reserved_sms = NCCL_SMS  # by GEMMs, while the other micro-batch's tokens travel outside a graph

    def __init__(self, kernels: Kernels, groups: Groups, slots: int, most_pairs: int) -> None:
        self.kernels = kernels
        self.groups = groups
        self.slots = slots  # on each rank
        self.most_pairs = most_pairs  # that a rank takes at once outside a graph
        self.side = SideStream(kernels.device)

    @property
    def name(self) -> str:
        return "local" if self.groups.world.size == 1 else "torch"

    def close(self) -> None:
        """All ranks call this together, where a process goes on after its last exchange."""

    def choose(self, most_tokens: int, *, fixed_shapes: bool) -> Dispatcher:
        """For a step in which no rank dispatches more than `most_tokens` at once. All ranks pass the same."""
        layout = self.groups.layout
        if layout.world_size == 1:
            return LocalDispatcher()
        # With one DP group and no EP, all ranks have equally many tokens and all need each one: nothing to count.
        if fixed_shapes or layout.attn_dp_size == layout.ep_size == 1:
            return FixedDispatcher(self.kernels, self.groups, self.slots)
        return AllToAllDispatcher(self.kernels, self.groups, self.slots, self.side, self.most_pairs)


class PlainTpDispatchers(Dispatchers):
    """Nothing travels: a rank's results are its term of the all-reduce that follows."""

    @property
    def name(self) -> str:
        return "all-reduce"

    def choose(self, most_tokens: int, *, fixed_shapes: bool) -> Dispatcher:
        layout = self.groups.layout
        if layout.ep_size == 1:
            return LocalDispatcher()
        first = layout.ep_rank(self.groups.world.rank) * self.slots
        return ReplicatedDispatcher(self.kernels, range(first, first + self.slots))

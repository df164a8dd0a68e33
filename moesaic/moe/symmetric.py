"""Dispatching within a node, by kernels that write straight into their peers' memory."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from moesaic.kernels.operands import Activations, PartialSum, Routing
from moesaic.moe.dispatch import Dispatcher, Dispatchers, DispatchOutput
from moesaic.parallel.groups import Group
from moesaic.parallel.tracing import Exchange
from moesaic.profiling.records import SYMMETRIC

if TYPE_CHECKING:  # a CPU job needs no Triton
    from moesaic.kernels.gpu.peer_dispatch import PeerDispatch


@dataclass(frozen=True)
class SymmetricDispatcher(Dispatcher):
    """Sends a token once to each rank that holds a part of one of its experts. The host waits for nothing.

    Only one exchange may be open. The decode schedule sees to that.
    """

    link: "PeerDispatch"
    world: Group
    room: int  # for each rank's tokens
    name = "symmetric"

    def dispatch(self, plain: Tensor, rows: Activations, routing: Routing) -> Callable[[], DispatchOutput]:
        link, room, choices, width = self.link, self.room, routing.topk_ids.shape[1], plain.shape[1]
        row_bytes = sum(part.shape[1] * part.itemsize for part in rows[:2] if part is not None)
        with (outward := self._exchange("dispatch", routing, row_bytes)):
            link.send_tokens(rows, routing, room)

        def arrive() -> DispatchOutput:
            with outward:
                arrived, own = link.receive_tokens(rows, choices, room)

            def combine(results: PartialSum) -> Callable[[], PartialSum]:
                with (homeward := self._exchange("combine", routing, width * plain.itemsize)):
                    link.send_results(results, own)

                def come_home() -> PartialSum:
                    with homeward:
                        return PartialSum(link.receive_results(routing, width, room)[None])

                return come_home

            return DispatchOutput(arrived, own, len(own.topk_ids) * min(choices, link.slots), combine)

        return arrive

    def _exchange(self, name: str, routing: Routing, row_bytes: int) -> Exchange:
        slots, link = routing.topk_ids, self.link
        return self.world.routed_exchange(name, SYMMETRIC, slots, link.slots, row_bytes, name == "combine", link.parts)


class SymmetricDispatchers(Dispatchers):
    """Torch's dispatchers take the steps that are too large, and the sizes at which they were faster."""

    def __init__(self, usual: Dispatchers, link: "PeerDispatch", top_k: int, sizes: Container[int]) -> None:
        """`sizes` are tokens per rank, rounded up to a power of two."""
        super().__init__(usual.kernels, usual.groups, usual.slots, usual.most_pairs)
        self._link, self._sizes = link, sizes
        self._pairs_per_token = usual.groups.world.size * min(top_k, usual.slots)  # at most

    def choose(self, most_tokens: int, *, fixed_shapes: bool) -> Dispatcher:
        fits = fixed_shapes or most_tokens * self._pairs_per_token <= self.most_pairs
        if fits and 1 << (most_tokens - 1).bit_length() in self._sizes:
            return SymmetricDispatcher(self._link, self.groups.world, most_tokens)
        return super().choose(most_tokens, fixed_shapes=fixed_shapes)

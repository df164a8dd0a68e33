"""A rank's process groups and their collectives: NCCL on GPUs, gloo on CPUs."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple

import torch
from torch import Tensor, distributed

from moesaic.config.layout import Layout
from moesaic.parallel.tracing import UNTRACED, Exchange, Tracer
from moesaic.profiling.records import LOW_LATENCY, SYMMETRIC, Kind, Library

# Noticing a stuck rank is the supervisors' job. This only has to outlast the slowest rank's loading.
COLLECTIVE_TIMEOUT = timedelta(hours=2)

# torch 2.13 renamed these two, and warns of the old names.
_all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
_reduce_scatter = getattr(distributed, "reduce_scatter_single", distributed.reduce_scatter_tensor)


class Pending(NamedTuple):
    """The result of a collective that has been started."""

    tensor: Tensor
    work: distributed.Work | None = None
    exchange: Exchange = UNTRACED

    def wait(self) -> Tensor:
        if self.work is not None:
            with self.exchange:
                self.work.wait()
        return self.tensor


@dataclass(frozen=True)
class Group:
    """Collectives cut and join tensors along their first axis. A group of one rank passes them through.

    A collective's `name` says in a profile what it is for. By default it is the group's.
    """

    rank: int = 0
    size: int = 1
    handle: distributed.ProcessGroup | None = None
    name: str = "world"
    first_rank: int = 0  # in the job
    tracer: Tracer = field(default_factory=Tracer, compare=False)

    def all_gather(self, part: Tensor, name: str = "") -> Pending:
        if self.size == 1:
            return Pending(part)
        whole = part.new_empty(len(part) * self.size, *part.shape[1:])
        with (exchange := self._exchange(name, "all-gather", part.nbytes)):
            return Pending(whole, _all_gather(whole, part, group=self.handle, async_op=True), exchange)

    def reduce_scatter(self, whole: Tensor, name: str = "") -> Pending:
        if self.size == 1:
            return Pending(whole)
        part = whole.new_empty(len(whole) // self.size, *whole.shape[1:])
        with (exchange := self._exchange(name, "reduce-scatter", part.nbytes)):
            return Pending(part, _reduce_scatter(part, whole, group=self.handle, async_op=True), exchange)

    def all_reduce(self, terms: Tensor, name: str = "") -> Pending:
        """Sums in place."""
        if self.size == 1:
            return Pending(terms)
        with (exchange := self._exchange(name, "all-reduce", 2 * terms.nbytes // self.size)):
            return Pending(terms, distributed.all_reduce(terms, group=self.handle, async_op=True), exchange)

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int], name: str = "") -> Pending:
        if self.size == 1:
            return Pending(rows)
        result = rows.new_empty(sum(received), *rows.shape[1:])
        with (exchange := self._exchange(name, "all-to-all", rows.nbytes // max(len(rows), 1), sent)):
            work = distributed.all_to_all_single(result, rows, received, sent, group=self.handle, async_op=True)
        return Pending(result, work, exchange)

    def fused_all_reduce(self, name: str, nbytes: int, shots: int) -> Exchange:
        """Names an all-reduce that a kernel makes through symmetric memory. Enter it around the launch."""
        if not self.tracer.active:
            return UNTRACED
        kind = Kind(name, f"{'one' if shots == 1 else 'two'}-shot all-reduce", self.first_rank, self.size, "symmetric")
        return self.tracer.exchange(kind, [nbytes if shots == 1 else 2 * nbytes // self.size] * self.size)

    def routed_exchange(
        self, name: str, operation: str, slots: Tensor, held: int, row_bytes: int, homeward: bool, parts: int = 1
    ) -> Exchange:
        """Names an exchange of the tokens that this rank routed to `slots`, [tokens, choices], where each run of
        `parts` ranks has `held` slots. Enter it around the call that sends, and again around the one that receives.
        """
        if not self.tracer.active:
            return UNTRACED
        library: Library = "symmetric" if operation == SYMMETRIC else "deepep"
        kind = Kind(name, operation, self.first_rank, self.size, library, homeward)
        by_pair, share = operation == LOW_LATENCY, parts / self.size
        if self.tracer.capturing:  # counting would add kernels to every replay
            tokens, top_k = slots.shape
            copies = top_k * share if by_pair else 1 - (1 - share) ** top_k  # of a token, to one rank
            return self.tracer.exchange(kind, [round(tokens * copies * row_bytes)] * self.size)
        choices = (slots // held == torch.arange(self.size, device=slots.device)[:, None, None] // parts).sum(2)
        return self.tracer.exchange(kind, (choices if by_pair else choices > 0).sum(1) * row_bytes)

    def _exchange(self, name: str, operation: str, row_bytes: int, rows: list[int] | None = None) -> Exchange:
        """By default, one row goes to each rank."""
        if not self.tracer.active:
            return UNTRACED
        kind = Kind(name or self.name, operation, self.first_rank, self.size)
        return self.tracer.exchange(kind, [row_bytes * count for count in rows or [1] * self.size])

    def least(self, value: int, device: torch.device) -> int:
        return int(self.all_gather(torch.tensor([int(value)], device=device)).wait().min())


@dataclass(frozen=True)
class Groups:
    layout: Layout
    world: Group
    attention: Group

    @staticmethod
    def unconnected(layout: Layout, rank: int) -> "Groups":
        """Enough to cut a model into shards, and to run it if there is one rank."""
        return Groups(layout, Group(rank, layout.world_size), Group(layout.attn_tp_rank(rank), layout.attn_tp_size))

    @staticmethod
    def connect(layout: Layout, rank: int, store: distributed.Store, device: torch.device) -> "Groups":
        if layout.world_size == 1:
            return Groups.unconnected(layout, rank)
        on_gpu = device.type == "cuda"
        distributed.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=rank,
            world_size=layout.world_size,
            timeout=COLLECTIVE_TIMEOUT,
            device_id=device if on_gpu else None,
        )
        attention = distributed.group.WORLD
        if 1 < layout.attn_tp_size < layout.world_size:
            members = [list(layout.group_ranks(group)) for group in range(layout.attn_dp_size)]
            attention, _ = distributed.new_subgroups_by_enumeration(members, timeout=COLLECTIVE_TIMEOUT)
        world, place = Group(rank, layout.world_size, distributed.group.WORLD), layout.attn_tp_rank(rank)
        return Groups(
            layout, world, Group(place, layout.attn_tp_size, attention, "attention", rank - place, world.tracer)
        )

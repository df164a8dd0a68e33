"""A rank's process groups and their collectives: NCCL on GPUs, gloo on CPUs."""

from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

import torch
from torch import Tensor, distributed

from moesaic.config.layout import Layout

# Noticing a stuck rank is the supervisors' job. This only has to outlast the slowest rank's loading.
COLLECTIVE_TIMEOUT = timedelta(hours=2)

# torch 2.13 renamed these two, and warns of the old names.
_all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
_reduce_scatter = getattr(distributed, "reduce_scatter_single", distributed.reduce_scatter_tensor)


class Pending(NamedTuple):
    """The result of a collective that has been started."""

    tensor: Tensor
    work: distributed.Work | None = None

    def wait(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        return self.tensor


@dataclass(frozen=True)
class Group:
    """Collectives cut and join tensors along their first axis. A group of one rank passes them through."""

    rank: int = 0
    size: int = 1
    handle: distributed.ProcessGroup | None = None

    def all_gather(self, part: Tensor) -> Pending:
        if self.size == 1:
            return Pending(part)
        whole = part.new_empty(len(part) * self.size, *part.shape[1:])
        return Pending(whole, _all_gather(whole, part, group=self.handle, async_op=True))

    def reduce_scatter(self, whole: Tensor) -> Pending:
        if self.size == 1:
            return Pending(whole)
        part = whole.new_empty(len(whole) // self.size, *whole.shape[1:])
        return Pending(part, _reduce_scatter(part, whole, group=self.handle, async_op=True))

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Pending:
        if self.size == 1:
            return Pending(rows)
        result = rows.new_empty(sum(received), *rows.shape[1:])
        work = distributed.all_to_all_single(result, rows, received, sent, group=self.handle, async_op=True)
        return Pending(result, work)

    def least(self, value: int, device: torch.device) -> int:
        return int(self.all_gather(torch.tensor([value], device=device)).wait().min())


@dataclass(frozen=True)
class Groups:
    layout: Layout
    world: Group
    attention: Group

    @staticmethod
    def unconnected(layout: Layout, rank: int) -> "Groups":
        """Enough to cut a model into shards, and to run it if there is one rank."""
        return Groups(layout, Group(rank, layout.tp_size), Group(layout.attn_tp_rank(rank), layout.attn_tp_size))

    @staticmethod
    def connect(layout: Layout, rank: int, store: distributed.Store, device: torch.device) -> "Groups":
        if layout.tp_size == 1:
            return Groups.unconnected(layout, rank)
        on_gpu = device.type == "cuda"
        distributed.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=rank,
            world_size=layout.tp_size,
            timeout=COLLECTIVE_TIMEOUT,
            device_id=device if on_gpu else None,
        )
        attention = distributed.group.WORLD
        if 1 < layout.attn_tp_size < layout.tp_size:
            members = [list(layout.group_ranks(group)) for group in range(layout.attn_dp_size)]
            attention, _ = distributed.new_subgroups_by_enumeration(members, timeout=COLLECTIVE_TIMEOUT)
        return Groups(
            layout,
            Group(rank, layout.tp_size, distributed.group.WORLD),
            Group(layout.attn_tp_rank(rank), layout.attn_tp_size, attention),
        )

"""The memory of the host tier. It is a file that a supervisor holds, so it outlives the workers.

Ranks of one DP group that have the same KV and run on one machine map the same file. With MLA that is all of them.
"""

import contextlib
import mmap
import os
import socket
from pathlib import Path

import msgspec
import psutil
import torch
from torch import Tensor
from torch.distributed import Store

from moesaic.arithmetic import ceil_div, round_up
from moesaic.attention.kv_cache import RingRoom, Stack
from moesaic.config.errors import ConfigError
from moesaic.config.job import Job, RankPlacement
from moesaic.models.memory import MemoryNeeds
from moesaic.protocol.steps import Capacity

GB = 10**9
HEADROOM = 0.9  # the share of the free memory that the tier may take
_ALIGNMENT = 64


def host_bytes(needs: MemoryNeeds, page_size: int, pages: int, snapshots: int) -> int:
    return (pages + 1) * page_size * needs.kv_bytes_per_token + needs.ring_bytes(RingRoom(snapshots=snapshots))


def host_pages(job: Job, needs: MemoryNeeds, capacity: Capacity) -> int:
    """The most that this rank's flags allow. Snapshots keep the proportion that they have on the device."""
    settings = job.settings
    on_device = host_bytes(needs, capacity.page_size, capacity.pages, capacity.snapshots)
    ratio = settings.hicache_size * GB / on_device if settings.hicache_size else settings.hicache_ratio
    if not (pages := int(ratio * capacity.pages)):
        raise ConfigError("The host cache would not hold one page. Raise --hicache-size or --hicache-ratio.")
    return pages


def with_host_tier(capacity: Capacity, pages: int) -> Capacity:
    snapshots = ceil_div(capacity.snapshots * pages, capacity.pages)
    return msgspec.structs.replace(capacity, host_pages=pages, host_snapshots=snapshots)


def kv_heads(needs: MemoryNeeds) -> str:
    """Ranks of a DP group for which this is the same hold the same KV."""
    return str([spec.heads for layer in needs.layers for spec in layer.attention.cache_specs()])


def free_host_bytes() -> int:
    """Within the container's limit, if it has one. Cached files count as free."""
    free = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):  # no cgroup v2, or its limit is "max"
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        used = dict(line.split() for line in Path("/sys/fs/cgroup/memory.stat").read_text().splitlines())
        free = min(free, limit - int(used["anon"]) - int(used["shmem"]))
    return free


def check_host_room(needed: int, free: int, host: str) -> None:
    if needed > HEADROOM * free:
        raise ConfigError(
            f"The host cache needs {needed / GB:.1f} GB on {host}, where it may take {HEADROOM * free / GB:.1f} GB of "
            f"the {free / GB:.1f} GB that are free. Lower --hicache-ratio or --hicache-size."
        )


class _Rank(msgspec.Struct):
    machine: str
    kv: str
    path: str
    most_pages: int
    free_bytes: int
    held_bytes: int  # by its file already


class HostMemory:
    """`path` is this rank's own file. `kept` are the pages and snapshots that earlier workers had."""

    def __init__(
        self, job: Job, this_rank: RankPlacement, store: Store, path: str, kept: tuple[int, int] | None
    ) -> None:
        self._job, self._rank, self._store, self._path, self._kept = job, this_rank.rank, store, path, kept
        self.share, self.sharers = 0, 1  # this rank's place among those that map its file
        self.nbytes = self._pages = self._snapshots = 0

    @property
    def name(self) -> str:
        return os.readlink(self._path)

    def size(self, capacity: Capacity, needs: MemoryNeeds) -> Capacity:
        """All ranks call this together, before they read any weights."""
        job, page_size = self._job, capacity.page_size
        # Processes can open each other's files only within one PID namespace.
        machine = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
        kv, most = f"{job.layout.dp_rank(self._rank)} {kv_heads(needs)}", host_pages(job, needs, capacity)
        own = _Rank(machine, kv, self._path, most, free_host_bytes(), os.path.getsize(self._path))
        ranks = [msgspec.json.decode(each, type=_Rank) for each in self._exchange("ranks", msgspec.json.encode(own))]
        capacity = with_host_tier(capacity, min(each.most_pages for each in ranks))
        self._pages, self._snapshots = self._kept or (capacity.host_pages, capacity.host_snapshots)
        self.nbytes = host_bytes(needs, page_size, self._pages, self._snapshots) + mmap.PAGESIZE  # for alignment

        neighbours = [rank for rank, each in enumerate(ranks) if each.machine == machine]
        sharing = [rank for rank in neighbours if ranks[rank].kv == kv]
        self.share, self.sharers, self._path = sharing.index(self._rank), len(sharing), ranks[sharing[0]].path
        growth = 0 if self.share else self.nbytes - own.held_bytes
        growths = [int(each) for each in self._exchange("growth", str(growth).encode())]
        check_host_room(sum(growths[rank] for rank in neighbours), own.free_bytes, socket.gethostname())
        return msgspec.structs.replace(capacity, host_pages=self._pages, host_snapshots=self._snapshots)

    def map(self, stacks: list[Stack]) -> list[Tensor]:
        """For each stack, [pages or snapshots, layers, slots, heads, words]. One page of all layers is thus one run."""
        with open(self._path, "r+b") as file:
            file.truncate(self.nbytes)
            memory = torch.frombuffer(mmap.mmap(file.fileno(), self.nbytes), dtype=torch.uint8)
        if stacks[0].words.is_cuda and (
            error := int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), self.nbytes, 0))
        ):
            raise ConfigError(
                f"CUDA cannot pin {self.nbytes / GB:.1f} GB for the host cache (error {error}). "
                "Lower --hicache-ratio or --hicache-size."
            )
        tensors, offset = [], 0
        for stack in stacks:
            one, length = stack.words[:, 0], self._snapshots if stack.of_snapshots else self._pages + 1
            tensors.append(memory[offset:][: length * one.nbytes].view(one.dtype).view(length, *one.shape))
            offset += round_up(length * one.nbytes, _ALIGNMENT)
        return tensors

    def _exchange(self, topic: str, own: bytes) -> list[bytes]:
        self._store.set(f"host tier/{topic}/{self._rank}", own.decode())
        return [self._store.get(f"host tier/{topic}/{rank}") for rank in range(self._job.layout.world_size)]

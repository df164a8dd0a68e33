"""A worker's part in balancing: it reports the experts' loads, and moves them. Neither waits for the device."""

import time
from typing import Any

import numpy as np
import torch
from torch.distributed import Store

from moesaic.config.job import Job, RankPlacement
from moesaic.eplb.expert_layout import ExpertLayout
from moesaic.eplb.moves import Move, layer_moves
from moesaic.eplb.placement import Placement
from moesaic.eplb.replicas import replica_turns
from moesaic.models.decoder import Decoder
from moesaic.moe.moving import STAGING_BYTES, Mover, expert_tensors
from moesaic.protocol.commands import CountExperts, MoveExperts
from moesaic.protocol.steps import Int32s, StepHeader, pack, unpack
from moesaic.worker.commands import Later
from moesaic.worker.staging import download

EVEN_STEP = 0.9  # near replicas are favoured when every DP group has this share of the busiest one's tokens


def agree_on_expert_layout(job: Job, this_rank: RankPlacement, store: Store, resumed: Int32s) -> ExpertLayout:
    """Rank 0 decides, so only its node needs the file. `resumed` is its table from before a restart, if any."""

    def laid_out(nodes: int, table: np.ndarray) -> ExpertLayout:
        return ExpertLayout.of(job, nodes, Placement(table.reshape(len(job.model.layers), -1), job.model.moe.experts))

    if this_rank.rank > 0:
        words = unpack(store.get("expert_layout"))
        return laid_out(int(words[0]), words[1:])
    nodes = max(job.layout.world_size // this_rank.local_size, 1)
    expert_layout = laid_out(nodes, unpack(resumed)) if resumed else ExpertLayout.at_start(job, nodes)
    if job.layout.world_size > 1:
        store.set("expert_layout", pack([nodes]) + pack(expert_layout.placement.table))  # type: ignore[arg-type]
    return expert_layout


def _now(device: torch.device) -> torch.cuda.Event | float:
    """On a GPU, the moment at which its stream comes this far."""
    if device.type != "cuda":
        return time.perf_counter()
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


def _seconds(start: Any, end: Any) -> float:
    return end - start if isinstance(start, float) else start.elapsed_time(end) / 1000


class EplbWorker:
    def __init__(self, decoder: Decoder) -> None:
        self.placement, self.cluster, _ = decoder.expert_layout
        self._blocks, self._groups, self._device = decoder.moe_blocks, decoder.groups, decoder.kernels.device
        self._plain_tp, self._routing_rank = decoder.plain_tp, decoder.routing_rank
        self._weights = decoder.weights
        self._mover: Mover | None = None
        self._near = False
        has_choice = self.placement.slots > self.placement.experts and self.cluster.ranks > 1 and not self._plain_tp
        replicas = [moe.router.replicas for moe in self._blocks.values() if has_choice]
        self._near_switch = replicas[0].near if replicas and replicas[0] else None

    def begin(self, header: StepHeader) -> None:
        if self._near_switch is not None:
            tokens = unpack(header.group_tokens)
            if (near := bool(tokens.min() >= EVEN_STEP * tokens.max())) != self._near:
                self._near = near
                self._near_switch.fill_(near)

    def prepare(self, moves: bool) -> None:
        """Forgets the warm-up's tokens. With `moves`, connects every pair of ranks, so that no step waits for that."""
        self.count(CountExperts())
        if not moves:
            return
        world, layers = self._groups.world, self._blocks.values()
        held = max((sum(each.shape[1] for each in expert_tensors(moe)) for moe in layers), default=0)
        self._mover = Mover(self._groups, self.placement.slots // self.cluster.ranks, -world.least(-held, self._device))
        if self._device.type == "cuda":
            staged = torch.empty(world.size, STAGING_BYTES // 2 // world.size, dtype=torch.uint8, device=self._device)
            world.all_to_all(staged, [1] * world.size, [1] * world.size).wait()
            in_place = [Move(slot, slot) for slot in range(0, self.placement.slots, self._mover.slots)]
            for moe in list(layers)[:1]:  # CUDA loads a kernel when it is first used
                self._mover.move(moe, in_place)

    def count(self, _: CountExperts) -> Later:
        """All ranks' tokens since the last count, as [layers with experts, experts] int64."""
        expert_loads = [moe.router.expert_load for moe in self._blocks.values()]
        if not expert_loads:
            return lambda: {"counts": b""}
        own = torch.stack(expert_loads)  # in plain TP, every rank has routed every token
        counts = download(own if self._plain_tp else self._groups.world.all_reduce(own, "expert loads").wait())
        torch._foreach_zero_(expert_loads)
        return lambda: {"counts": counts.numpy().tobytes()}

    def move(self, command: MoveExperts) -> Later:
        assert self._mover is not None
        start, old, layers = _now(self._device), self.placement, self._blocks
        table = old.table.copy()
        table[command.layers] = command.rows
        self.placement = Placement(table, old.experts, old.version + 1)
        for index in command.layers:
            moves = layer_moves(old, self.placement, index, self.cluster)
            self._mover.move(layers[index], moves, self._weights.expert_seals(index))
            layers[index].router.follow(replica_turns(table[index], self.cluster, self._routing_rank))
        end = _now(self._device)
        return lambda: {"seconds": _seconds(start, end)}

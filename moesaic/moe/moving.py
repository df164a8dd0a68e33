"""Copying experts between slots, within and across ranks. Nothing here waits for the device."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moesaic.config.layout import share
from moesaic.eplb.moves import Move
from moesaic.moe.block import Moe
from moesaic.parallel.groups import Groups

STAGING_BYTES = 256 << 20  # half for what a rank sends, and half for what it receives
ALIGNMENT = 256


def expert_tensors(moe: Moe) -> list[Tensor]:
    """All that an expert consists of, each as [slots, bytes]."""
    tensors = (moe.gate_up.data, moe.gate_up.scale, moe.down.data, moe.down.scale)
    return [each.flatten(1).view(torch.uint8) for each in tensors if each is not None and each.numel()]


@dataclass(frozen=True)
class Mover:
    groups: Groups
    slots: int  # routed ones, on each rank
    expert_bytes: int  # the most that any rank holds of one expert

    def move(self, moe: Moe, moves: Sequence[Move]) -> None:
        """Every rank calls this with the same moves. A rank that holds a part of an expert swaps with its likes.

        A round makes all of the moves for one slice of the experts' bytes, reading before it writes. So staging stays
        bounded however many there are, and they may form chains and cycles.
        """
        world, layout = self.groups.world, self.groups.layout
        own, part = layout.ep_rank(world.rank), layout.expert_tp_rank(world.rank)
        moves = sorted(moves, key=lambda move: move.target)
        outgoing = [move for move in moves if move.source // self.slots == own]
        incoming = [move for move in moves if move.target // self.slots == own]
        incoming.sort(key=lambda move: move.source // self.slots)
        sent, received = [0] * world.size, [0] * world.size
        for move in outgoing:
            sent[move.target // self.slots * layout.expert_tp_size + part] += 1
        for move in incoming:
            received[move.source // self.slots * layout.expert_tp_size + part] += 1

        ends = Counter((end, slot // self.slots) for move in moves for end, slot in enumerate(move))
        rounds = -(-max(ends.values(), default=0) * self.expert_bytes // (STAGING_BYTES // 2))
        tensors = expert_tensors(moe)
        sources = [move.source % self.slots for move in outgoing]
        targets = [move.target % self.slots for move in incoming]
        for turn in range(rounds):
            spans = (share(each.shape[1], rounds, turn, ALIGNMENT) for each in tensors)
            pieces = [each[:, span.start : span.stop] for each, span in zip(tensors, spans, strict=True)]
            arrived = world.all_to_all(
                _gather(pieces, sources, moe.kernels.device), sent, received, "expert moves"
            ).wait()
            _scatter(arrived, pieces, targets)
            del arrived  # or two rounds' staging would be held at once


def _places(staged: Tensor, pieces: list[Tensor], slots: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Row n of `staged` is the pieces of `slots[n]`, end to end."""
    start = 0
    for piece in pieces:
        for row, slot in enumerate(slots):
            yield staged[row, start : start + piece.shape[1]], piece[slot]
        start += piece.shape[1]


def _gather(pieces: list[Tensor], slots: list[int], device: torch.device) -> Tensor:
    staged = torch.empty(len(slots), sum(piece.shape[1] for piece in pieces), dtype=torch.uint8, device=device)
    for room, weights in _places(staged, pieces, slots):
        room.copy_(weights)
    return staged


def _scatter(staged: Tensor, pieces: list[Tensor], slots: list[int]) -> None:
    for room, weights in _places(staged, pieces, slots):
        weights.copy_(room)

"""Copying experts between slots, within and across ranks. Nothing here waits for the device."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.config.layout import share
from moesaic.eplb.moves import Move
from moesaic.moe.block import Moe
from moesaic.parallel.groups import Groups
from moesaic.weights.seals import WORDS

STAGING_BYTES = 256 << 20  # half for what a rank sends, and half for what it receives
ALIGNMENT = 256


def expert_tensors(moe: Moe) -> list[Tensor]:
    """All that an expert consists of, each as [slots, bytes]."""
    return [each.flatten(1).view(torch.uint8) for each in (*moe.gate_up.tensors, *moe.down.tensors) if each.numel()]


@dataclass(frozen=True)
class Mover:
    groups: Groups
    slots: int  # routed ones, on each rank
    expert_bytes: int  # the most that any rank holds of one expert

    def move(self, moe: Moe, moves: Sequence[Move], seals: Sequence[Tensor] = ()) -> None:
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
        rounds = ceil_div(max(ends.values(), default=0) * self.expert_bytes, STAGING_BYTES // 2)
        tensors, device = [*expert_tensors(moe), *(each.view(torch.uint8) for each in seals)], moe.kernels.device
        slots = [*(move.source for move in outgoing), *(move.target for move in incoming)]
        own_slots = torch.tensor(
            [slot % self.slots for slot in slots], dtype=torch.long, pin_memory=device.type == "cuda"
        )
        sources, targets = own_slots.to(device, non_blocking=True).split([len(outgoing), len(incoming)])
        word = WORDS[math.gcd(8, *(each.shape[1] for each in tensors))]
        for turn in range(rounds):
            spans = (share(each.shape[1], rounds, turn, ALIGNMENT) for each in tensors)
            pieces = [
                each[:, span.start : span.stop].view(word) for each, span in zip(tensors, spans, strict=True) if span
            ]
            staged = world.all_to_all(_gather(pieces, sources), sent, received, "expert moves").wait()
            _scatter(staged, pieces, targets)
            del staged  # or two rounds' staging would be held at once


def _rooms(staged: Tensor, pieces: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each piece with its columns of `staged`, whose rows are whole slots. One launch then copies all of them."""
    start = 0
    for piece in pieces if len(staged) else ():
        end = start + piece.shape[1] * piece.itemsize
        yield piece, staged[:, start:end].view(piece.dtype)
        start = end


def _gather(pieces: list[Tensor], slots: Tensor) -> Tensor:
    staged = slots.new_empty(len(slots), sum(piece.shape[1] * piece.itemsize for piece in pieces), dtype=torch.uint8)
    for piece, room in _rooms(staged, pieces):
        torch.index_select(piece, 0, slots, out=room)
    return staged


def _scatter(staged: Tensor, pieces: list[Tensor], slots: Tensor) -> None:
    for piece, room in _rooms(staged, pieces):
        piece.index_copy_(0, slots, room)

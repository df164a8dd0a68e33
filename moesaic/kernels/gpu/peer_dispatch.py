"""Dispatch and combine within a node. A token's values travel only to the ranks that hold its experts.

Every rank keeps a place for each token of each peer, so nothing is counted. An exchange is a kernel that sends and one
that receives, with other work between them, but no other exchange. They are bound by latency, or by the links.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from moesaic.arithmetic import ceil_div
from moesaic.kernels.gpu.launcher import await_inputs
from moesaic.kernels.gpu.packing import _as_words, _sizes
from moesaic.kernels.gpu.peers import RANK, Peers, area, await_peers, current_round, end_round, signal_peers
from moesaic.kernels.gpu.rows import CHUNK
from moesaic.kernels.operands import Activations, PartialSum, Routing


@triton.jit
def _held_by(chosen: tensor, rank: constexpr, SLOTS: constexpr, PARTS: constexpr) -> tensor:
    return (chosen >= rank // PARTS * SLOTS) & (chosen < (rank // PARTS + 1) * SLOTS)


@triton.jit(do_not_specialize=["tokens", "room"])
def _peer_send_tokens(
    data: tensor, scales: tensor, slots: tensor, weights: tensor, tokens: tensor, room: tensor, table: tensor,
    DATA: constexpr, SCALES: constexpr, WORDS: constexpr, CHOICES: constexpr, RANKS: constexpr, SLOTS: constexpr,
    PARTS: constexpr, PDL: constexpr,
) -> None:
    """Every rank gets each token's routing, in its own slot numbers. Tokens from `tokens` to `room` are padding."""
    first, step, rank = tl.program_id(0).to(tl.int64), tl.num_programs(0), tl.load(table + RANK)
    words, choices = tl.arange(0, triton.next_power_of_2(DATA)), tl.arange(0, triton.next_power_of_2(CHOICES))
    await_inputs(PDL)
    round = current_round(table)
    for row in range(tl.cdiv(room - tl.program_id(0), step)):
        token = first + row * step
        real = token < tokens
        chosen = tl.load(slots + token * CHOICES + choices, real & (choices < CHOICES), -1)
        weight = tl.load(weights + token * CHOICES + choices, real & (choices < CHOICES), 0)
        values = tl.load(data + token * DATA + words, real & (words < DATA))
        if scales is not None:
            groups = tl.arange(0, triton.next_power_of_2(SCALES))
            scale = tl.load(scales + token * SCALES + groups, real & (groups < SCALES))
        for peer in tl.static_range(RANKS):
            packed = area(table, peer, round, tl.int32) + (row * RANKS + rank) * WORDS
            theirs = _held_by(chosen, peer, SLOTS, PARTS)
            wanted, routing = tl.max(theirs.to(tl.int32)) > 0, packed + DATA + SCALES + choices
            tl.store(packed + words, values, wanted & (words < DATA))
            if scales is not None:
                tl.store(packed + DATA + groups, scale, wanted & (groups < SCALES))
            tl.store(routing, tl.where(theirs, chosen - peer // PARTS * SLOTS, -1), choices < CHOICES)
            tl.store(routing + CHOICES, tl.where(theirs, weight, 0), choices < CHOICES)
    signal_peers(table, round, RANKS)


@triton.jit
def _copy_rows(sources: tensor, target: tensor, rows: tensor, wanted: tensor, WORDS: constexpr) -> None:
    words = tl.arange(0, triton.next_power_of_2(WORDS))[None, :]
    inside = wanted[:, None] & (words < WORDS)
    tl.store(target + rows[:, None] * WORDS + words, tl.load(sources[:, None] + words, inside), inside)


@triton.jit(do_not_specialize=["room"])
def _peer_receive_tokens(
    data: tensor, scales: tensor, slots: tensor, weights: tensor, room: tensor, table: tensor, DATA: constexpr,
    SCALES: constexpr, WORDS: constexpr, CHOICES: constexpr, RANKS: constexpr, PDL: constexpr,
) -> None:
    """Token t of rank r becomes row t * RANKS + r."""
    first, step, rank = tl.program_id(0).to(tl.int64), tl.num_programs(0), tl.load(table + RANK)
    senders, choices = tl.arange(0, triton.next_power_of_2(RANKS)), tl.arange(0, triton.next_power_of_2(CHOICES))
    real = senders < RANKS
    await_inputs(PDL)
    round = current_round(table)
    await_peers(table, round, RANKS, PDL)
    end_round(table, round)
    for row in range(tl.cdiv(room - tl.program_id(0), step)):
        packed = area(table, rank, round, tl.int32) + (row * RANKS + senders) * WORDS
        rows = (first + row * step) * RANKS + senders
        inside = real[:, None] & (choices < CHOICES)[None, :]
        routing, pairs = packed[:, None] + DATA + SCALES + choices[None, :], rows[:, None] * CHOICES + choices[None, :]
        chosen, weight = tl.load(routing, inside, -1), tl.load(routing + CHOICES, inside)
        wanted = tl.max(chosen, 1) >= 0
        _copy_rows(packed, data, rows, wanted, DATA)
        if scales is not None:
            _copy_rows(packed + DATA, scales, rows, wanted, SCALES)
        tl.store(slots + pairs, chosen, inside)
        tl.store(weights + pairs, weight, inside)


@triton.jit(do_not_specialize=["tokens"])
def _peer_send_results(
    rows: tensor, weights: tensor, index: tensor, tokens: tensor, slots: tensor, table: tensor, WIDTH: constexpr,
    TERMS: constexpr, CHOICES: constexpr, RANKS: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:
    """An item is BLOCK columns of one token of every rank. `slots` are those that arrived."""
    BLOCKS: constexpr = (WIDTH + BLOCK - 1) // BLOCK
    dtype: constexpr = rows.dtype.element_ty
    first, step, rank = tl.program_id(0), tl.num_programs(0), tl.load(table + RANK)
    lanes, choices = tl.arange(0, triton.next_power_of_2(RANKS)), tl.arange(0, triton.next_power_of_2(CHOICES))
    homes, within = tl.minimum(lanes, RANKS - 1), tl.arange(0, BLOCK)[None, :]
    await_inputs(PDL)
    round = current_round(table)
    for row in range(tl.cdiv(tokens // RANKS * BLOCKS - first, step)):
        item = first + row * step
        arrived = (item // BLOCKS * RANKS + homes).to(tl.int64)
        chosen = tl.load(slots + arrived[:, None] * CHOICES + choices[None, :], (choices < CHOICES)[None, :], -1)
        wanted = (tl.max(chosen, 1) >= 0) & (lanes < RANKS)
        columns, total = item % BLOCKS * BLOCK + within, tl.zeros((lanes.shape[0], BLOCK), tl.float32)
        for term in tl.static_range(TERMS):  # as in `PartialSum`
            if weights is None:
                weight, places = wanted.to(tl.float32), term * tokens + arrived
            else:
                weight, places = tl.load(weights + arrived * TERMS + term), arrived * TERMS + term
                if index is not None:
                    places = tl.load(index + places).to(tl.int64)
            inside = (weight != 0)[:, None] & (columns < WIDTH)
            total += weight[:, None] * tl.load(rows + places[:, None] * WIDTH + columns, inside, 0.0).to(tl.float32)
        targets = area(table, homes, round, dtype)[:, None] + (row * RANKS + rank) * BLOCK + within
        tl.store(targets, total.to(dtype), wanted[:, None] & (columns < WIDTH))
    signal_peers(table, round, RANKS)


@triton.jit(do_not_specialize=["tokens"])
def _peer_receive_results(
    slots: tensor, out: tensor, tokens: tensor, table: tensor, WIDTH: constexpr, CHOICES: constexpr, RANKS: constexpr,
    SLOTS: constexpr, PARTS: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:
    """Adds in rank order. `slots` are those that this rank's tokens chose."""
    BLOCKS: constexpr = (WIDTH + BLOCK - 1) // BLOCK
    first, step, rank = tl.program_id(0), tl.num_programs(0), tl.load(table + RANK)
    choices, within = tl.arange(0, triton.next_power_of_2(CHOICES)), tl.arange(0, BLOCK)
    await_inputs(PDL)
    round = current_round(table)
    await_peers(table, round, RANKS, PDL)
    end_round(table, round)
    terms = area(table, rank, round, out.dtype.element_ty) + within
    for row in range(tl.cdiv(tl.maximum(tokens * BLOCKS - first, 0), step)):
        item = first + row * step
        token, columns = (item // BLOCKS).to(tl.int64), item % BLOCKS * BLOCK + within
        chosen = tl.load(slots + token * CHOICES + choices, choices < CHOICES, -1)
        total = tl.zeros((BLOCK,), tl.float32)
        for peer in tl.static_range(RANKS):
            sent = tl.max(_held_by(chosen, peer, SLOTS, PARTS).to(tl.int32)) > 0
            total += tl.load(terms + (row * RANKS + peer) * BLOCK, sent & (columns < WIDTH), 0.0).to(tl.float32)
        tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


@dataclass(frozen=True)
class PeerDispatch:
    """`room` is at least every rank's tokens, and the same on all."""

    peers: Peers
    slots: int  # on each rank
    parts: int  # neighbouring ranks that share the same slots

    def holds(self, room: int) -> bool:
        return self.peers.holds(room, self.peers.ranks)

    def send_tokens(self, rows: Activations, routing: Routing, room: int) -> None:
        peers, (tokens, choices) = self.peers, routing.topk_ids.shape
        assert tokens <= room and self.holds(room)
        peers.ops.launch(
            _peer_send_tokens, peers.grid(room), *_as_words(rows, routing), tokens, room, peers.table,
            **_sizes(rows, choices), RANKS=peers.ranks, SLOTS=self.slots, PARTS=self.parts, num_warps=8,
        )

    def receive_tokens(self, like: Activations, choices: int, room: int) -> tuple[Activations, Routing]:
        """As `unpack`, of a row for every token of every rank."""
        peers, count = self.peers, room * self.peers.ranks
        rows = peers.ops.empty_activations(count, like.data.shape[1], like.quant)
        slots = torch.empty(count, choices, dtype=torch.int32, device=like.data.device)
        routing = Routing(slots, torch.empty_like(slots, dtype=torch.float32))
        peers.ops.launch(
            _peer_receive_tokens, peers.grid(room), *_as_words(rows, routing), room, peers.table,
            **_sizes(like, choices), RANKS=peers.ranks, num_warps=16,
        )
        return rows, routing

    def send_results(self, results: PartialSum, arrived: Routing) -> None:
        peers, width, (count, choices) = self.peers, results.rows.shape[-1], arrived.topk_ids.shape
        results = peers.ops.widened(results)
        assert results.rows.dtype == peers.ops.dtype and results.plus is None
        peers.ops.launch(
            _peer_send_results, peers.grid(count // peers.ranks * ceil_div(width, CHUNK)), *results[:3], count,
            arrived.topk_ids, peers.table, WIDTH=width, TERMS=results.terms, CHOICES=choices,
            RANKS=peers.ranks, BLOCK=CHUNK, num_warps=16,
        )

    def receive_results(self, routing: Routing, width: int, room: int) -> Tensor:
        """Each of this rank's tokens' sum over its experts' ranks."""
        peers, (tokens, choices) = self.peers, routing.topk_ids.shape
        out = peers.ops.empty_activations(tokens, width).data
        peers.ops.launch(
            _peer_receive_results, peers.grid(room * ceil_div(width, CHUNK)), routing.topk_ids, out, tokens,
            peers.table, WIDTH=width, CHOICES=choices, RANKS=peers.ranks, SLOTS=self.slots, PARTS=self.parts,
            BLOCK=CHUNK, num_warps=4,
        )
        return out

"""An all-reduce within a node, fused with the sum of this rank's terms, the residual add, RMSNorm and FP8 quantising.

One-shot sends a rank's whole term to every peer, and is bound by latency. Two-shot sends each peer its part of the
term, and then the sum of a part to all, which takes a second round and 2 / ranks of the bytes. Both add in rank order
and round the sum once, so all ranks get the same bits, either way.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from moesaic.arithmetic import ceil_div, power_of_two, round_up
from moesaic.kernels.gpu.launcher import await_inputs
from moesaic.kernels.gpu.peers import LINE, RANK, Peers, area, await_peers, current_round, end_round, signal_peers
from moesaic.kernels.gpu.pieces import folded_columns, inverse_rms, load_parts, quant_options, store_folded
from moesaic.kernels.gpu.rows import load_sum, sum_arguments
from moesaic.kernels.operands import Activations, Norm, PartialSum, Quant


@triton.jit
def _add_own_parts(
    table: tensor, round: tensor, count: tensor, dtype: constexpr, WIDTH: constexpr, RANKS: constexpr, PART: constexpr
) -> None:
    """Two-shot's middle: add up this rank's part of `count` rows, and write it to all ranks for the next round."""
    rank, within = tl.load(table + RANK), tl.arange(0, triton.next_power_of_2(PART))
    inside = (within < PART) & (rank * PART + within < WIDTH)
    for row in range(count):
        total = load_parts(area(table, rank, round, dtype) + row * RANKS * PART + within, inside, PART, RANKS)
        for peer in tl.static_range(RANKS):
            tl.store(area(table, peer, round + 1, dtype) + row * WIDTH + rank * PART + within, total.to(dtype), inside)


@triton.jit(do_not_specialize=["height", "tokens"])
def _peer_all_reduce(
    rows: tensor, weights: tensor, index: tensor, plus: tensor, plus_stride: tensor, height: tensor, tokens: tensor,
    residual: tensor, update_scale: tensor, gains: tensor, eps: tensor, plain: tensor, out: tensor, scales: tensor,
    table: tensor, WIDTH: constexpr, TERMS: constexpr, BLOCK: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr,
    RANKS: constexpr, PART: constexpr, PDL: constexpr,
) -> None:
    """PART is the columns that each rank adds up, or 0 for one-shot."""
    dtype: constexpr = residual.dtype.element_ty
    first, step, columns = tl.program_id(0).to(tl.int64), tl.num_programs(0), folded_columns(0, BLOCK, GROUP)
    count, inside, rank = tl.cdiv(tokens - tl.program_id(0), step), columns < WIDTH, tl.load(table + RANK)
    gain = tl.load(gains + columns, inside, 0.0)
    await_inputs(PDL)
    round = current_round(table)
    for row in range(count):
        term = load_sum(rows, weights, index, plus, plus_stride, first + row * step, height, columns, WIDTH, TERMS)
        for peer in tl.static_range(RANKS):
            target = area(table, peer, round, dtype)
            if PART == 0:
                tl.store(target + (row * RANKS + rank) * WIDTH + columns, term.to(dtype), inside)
            else:
                theirs = inside & (columns >= peer * PART) & (columns < (peer + 1) * PART)
                tl.store(target + (row * RANKS + rank - peer) * PART + columns, term.to(dtype), theirs)
    signal_peers(table, round, RANKS)
    await_peers(table, round, RANKS, PDL)
    if PART > 0:
        _add_own_parts(table, round, count, dtype, WIDTH, RANKS, PART)
        round += 1
        signal_peers(table, round, RANKS)
        await_peers(table, round, RANKS, PDL)
    end_round(table, round)

    ARRIVED: constexpr = RANKS if PART == 0 else 1
    for row in range(count):
        token = first + row * step
        stream = tl.load(residual + token * WIDTH + columns, inside, 0.0)
        update = load_parts(area(table, rank, round, dtype) + row * ARRIVED * WIDTH + columns, inside, WIDTH, ARRIVED)
        stream = (stream.to(tl.float32) + update.to(dtype).to(tl.float32) * update_scale).to(dtype)
        tl.store(residual + token * WIDTH + columns, stream, inside)
        values = stream.to(tl.float32)
        values = values * inverse_rms(values, WIDTH, eps) * gain.to(tl.float32)
        tl.store(plain + token * WIDTH + columns, values, inside)
        if GROUP > 0:
            store_folded(values, out, scales, token, 0, WIDTH, GROUP, POWER_OF_TWO)


class PeerAllReduce:
    def __init__(self, peers: Peers, shots: int) -> None:
        self.peers, self.shots = peers, shots
        self.name = "one-shot" if shots == 1 else "two-shot"

    def holds(self, tokens: int) -> bool:
        return self.peers.holds(tokens, self.peers.ranks if self.shots == 1 else 1)

    def __call__(
        self, residual: Tensor, update: PartialSum, update_scale: float, norm: Norm, quant: Quant | None
    ) -> tuple[Tensor, Activations]:
        """As `fused_add_rms_norm`, of the sum of all ranks' updates."""
        peers, (count, width) = self.peers, residual.shape
        assert self.holds(count)
        update = peers.ops.widened(update)
        block = power_of_two(width, quant.group if quant else 1)
        plain, out = peers.ops.empty_norm(residual, quant, wants_plain=True)
        peers.ops.launch(
            _peer_all_reduce, peers.grid(count), *sum_arguments(update), count, residual, float(update_scale), *norm,
            plain, out.data, out.scale, peers.table, WIDTH=width, TERMS=update.terms, BLOCK=block, RANKS=peers.ranks,
            **quant_options(quant), PART=0 if self.shots == 1 else round_up(ceil_div(width, peers.ranks), LINE),
            num_warps=min(max(block // 256, 1), 16), maxnreg=128,
        )
        return plain, out

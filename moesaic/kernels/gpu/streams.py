"""Mixing residual streams, in two kernels: the gates need all of a token's new streams, and its input needs the gates.

Both are bound by memory. The first takes a tile of tokens, so that they share their reads of the mixer's weight.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from moesaic.arithmetic import ceil_div, power_of_two
from moesaic.kernels.gpu.hopper import streams as hopper_streams
from moesaic.kernels.gpu.int8_sums import GpuInt8SumOps
from moesaic.kernels.gpu.launcher import await_inputs
from moesaic.kernels.gpu.pieces import dot, folded_columns, inverse_rms, quant_options, store_folded
from moesaic.kernels.gpu.rows import load_sum, sum_arguments
from moesaic.kernels.operands import Activations, Norm, PartialSum, Quant
from moesaic.kernels.reference.streams import Mixer, StreamOps

COLUMNS = 64  # of a tile of the first kernel
FEW_TOKENS = 256  # up to here its tiles must be small to fill the SMs


@triton.jit
def _add_logits(logits: tensor, values: tensor, weight: tensor) -> tensor:
    """The weight is fp32. Two bfloat16 terms keep 16 bits of it."""
    if values.dtype == tl.float32:
        return dot(values, weight, logits)
    else:
        rounded = weight.to(values.dtype)
        return tl.dot(values, rounded, tl.dot(values, (weight - rounded).to(values.dtype), logits))


@triton.jit(do_not_specialize=["count"])
def _write_streams(
    rows: tensor, weights: tensor, index: tensor, plus: tensor, plus_stride: tensor, count: tensor, streams: tensor,
    gates: tensor, weight: tensor, sums: tensor, WIDTH: constexpr, TERMS: constexpr,
    STREAMS: constexpr, GATES: constexpr, LANES: constexpr, TOKENS: constexpr, COLUMNS: constexpr, PDL: constexpr,
) -> None:
    """`sums` is [tokens, tiles of columns, LANES]: terms of each gate's logit, and last that of the sum of squares."""
    numbers, lanes = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, LANES)[None, :]
    tokens, columns = tl.minimum(numbers, count - 1).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    present = numbers < count
    own, inside = streams + tokens * (STREAMS * WIDTH) + columns[None, :], present & (columns < WIDTH)[None, :]
    await_inputs(PDL)
    if rows is not None:
        old: tl.tuple = ()
        for source in tl.static_range(STREAMS):
            old = old + (tl.load(own + source * WIDTH, inside, 0.0),)
        added = load_sum(rows, weights, index, plus, plus_stride, tokens, count, columns[None, :], WIDTH, TERMS)
        own_gates = gates + tokens * (STREAMS * (1 + STREAMS))
        tl.debug_barrier()  # a thread may overwrite what another reads
        for target in tl.static_range(STREAMS):
            total = tl.load(own_gates + target) * added
            for source in tl.static_range(STREAMS):
                total += tl.load(own_gates + (1 + source) * STREAMS + target) * old[source].to(tl.float32)
            tl.store(own + target * WIDTH, total, inside)
        tl.debug_barrier()
    # Reading them back is cheap. Otherwise Triton would compute them again in the tensor cores' layout, and spill.
    logits, squares = tl.zeros((TOKENS, LANES), tl.float32), tl.zeros((TOKENS, COLUMNS), tl.float32)
    for target in tl.static_range(STREAMS):
        new = tl.load(own + target * WIDTH, inside, 0.0, cache_modifier=".cg")
        places = lanes * (STREAMS * WIDTH) + target * WIDTH + columns[:, None]
        logits = _add_logits(logits, new, tl.load(weight + places, (lanes < GATES) & (columns < WIDTH)[:, None], 0.0))
        squares += new.to(tl.float32) * new.to(tl.float32)
    out = sums + (tokens * tl.num_programs(1) + tl.program_id(1)) * LANES + lanes
    tl.store(out, tl.where(lanes == LANES - 1, tl.sum(squares, 1)[:, None], logits), present)


@triton.jit
def _summed(sums: tensor, lanes: tensor, used: tensor, TILES: constexpr, LANES: constexpr) -> tensor:
    tiles = tl.arange(0, triton.next_power_of_2(TILES))[:, None]
    return tl.sum(tl.load(sums + tiles * LANES + lanes[None, :], (tiles < TILES) & used[None, :], 0.0), 0)


@triton.jit
def _read_streams(
    streams: tensor, sums: tensor, bias: tensor, scales: tensor, eps: tensor, gains: tensor, norm_eps: tensor,
    gates: tensor, plain: tensor, out: tensor, out_scales: tensor, WIDTH: constexpr, STREAMS: constexpr,
    ROUNDS: constexpr, TILES: constexpr, LANES: constexpr, BLOCK: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr,
    PDL: constexpr,
) -> None:
    SIDE: constexpr = triton.next_power_of_2(STREAMS)
    token, columns, side = tl.program_id(0).to(tl.int64), folded_columns(0, BLOCK, GROUP), tl.arange(0, SIDE)
    inside, real = columns < WIDTH, side < STREAMS
    await_inputs(PDL)
    sums += token * (TILES * LANES)
    squares = tl.sum(_summed(sums, side + (LANES - 1), side == 0, TILES, LANES))
    factor = tl.rsqrt(squares / (STREAMS * WIDTH) + norm_eps)
    logits = _summed(sums, side, real, TILES, LANES) * factor * tl.load(scales) + tl.load(bias + side, real, 0.0)
    shares, values = tl.sigmoid(logits) + eps, tl.zeros(columns.shape, tl.float32)
    for source in tl.static_range(STREAMS):
        stream = tl.load(streams + (token * STREAMS + source) * WIDTH + columns, inside, 0.0)
        values += tl.sum(tl.where(side == source, shares, 0.0)) * stream.to(tl.float32)
    values = values.to(plain.dtype.element_ty).to(tl.float32)
    values = values * inverse_rms(values, WIDTH, norm_eps) * tl.load(gains + columns, inside, 0.0).to(tl.float32)
    tl.store(plain + token * WIDTH + columns, values, inside)
    if GROUP > 0:
        store_folded(values, out, out_scales, token, 0, WIDTH, GROUP, POWER_OF_TWO)
    if gates is not None:
        gates += token * (STREAMS * (1 + STREAMS))
        of_update = _summed(sums, STREAMS + side, real, TILES, LANES) * factor * tl.load(scales + 1)
        tl.store(gates + side, 2 * tl.sigmoid(of_update + tl.load(bias + STREAMS + side, real, 0.0)), real)
        pairs, paired = side[:, None] * STREAMS + side[None, :], real[:, None] & real[None, :]
        flat = _summed(sums, tl.ravel(2 * STREAMS + pairs), tl.ravel(paired), TILES, LANES)
        between = tl.reshape(flat, (SIDE, SIDE)) * factor * tl.load(scales + 2)
        between = tl.where(real[None, :], between + tl.load(bias + 2 * STREAMS + pairs, paired, 0.0), -float("inf"))
        between = tl.exp(between - tl.max(between, 1)[:, None])
        between = tl.where(paired, between / tl.sum(between, 1)[:, None] + eps, 0.0)
        between /= tl.sum(between, 0)[None, :] + eps
        for _ in range(ROUNDS - 1):
            between /= tl.sum(between, 1)[:, None] + eps
            between /= tl.sum(between, 0)[None, :] + eps
        tl.store(gates + STREAMS + pairs, between, paired)


class GpuStreamOps(GpuInt8SumOps, StreamOps):
    hopper: bool

    def mix_streams(
        self, streams: Tensor, update: PartialSum | None, gates: Tensor | None, mixer: Mixer, norm: Norm,
        quant: Quant | None,
    ) -> tuple[Tensor, Activations, Tensor | None]:
        (count, each, width), update = streams.shape, update and self.widened(update)
        plain, out = self.empty_norm(streams[:, 0], quant, wants_plain=True)
        following = None if len(mixer.bias) == each else streams.new_empty(count, 1 + each, each, dtype=torch.float32)
        if self.hopper and hopper_streams.takes(streams, norm, quant):
            hopper_streams.mix(self.launch, streams, update, gates, mixer, norm, plain, out, following)
            return plain, out, following
        block = power_of_two(width, quant.group if quant else 1)
        tokens, warps = (16, 4) if count <= FEW_TOKENS else (64, 8)
        tiles, lanes = ceil_div(width, COLUMNS), power_of_two(len(mixer.bias) + 1, 16)
        sums = streams.new_empty(count, tiles, lanes, dtype=torch.float32)
        self.launch(
            _write_streams, (ceil_div(count, tokens), tiles), *sum_arguments(update)[:-1], count, streams, gates,
            mixer.weight, sums, WIDTH=width, TERMS=0 if update is None else update.terms, STREAMS=each,
            GATES=len(mixer.bias), LANES=lanes, TOKENS=tokens, COLUMNS=COLUMNS, num_warps=warps,
        )
        self.launch(
            _read_streams, (count,), streams, sums, mixer.bias, mixer.scales, float(mixer.eps), *norm, following, plain,
            out.data, out.scale, WIDTH=width, STREAMS=each, ROUNDS=mixer.sinkhorn_rounds, TILES=tiles, LANES=lanes,
            BLOCK=block, **quant_options(quant), num_warps=min(max(block // 512, 1), 16),
        )
        return plain, out, following

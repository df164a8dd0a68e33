"""Kernels that take one token's row at a time. All are bound by memory, or at small batches by latency."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from moesaic.arithmetic import ceil_div, power_of_two
from moesaic.kernels.gpu.launcher import Launcher, await_inputs, let_pass
from moesaic.kernels.gpu.pieces import folded_columns, inverse_rms, load_parts, quant_options, store_folded
from moesaic.kernels.operands import Activations, Norm, PartialSum, Quant, Tokens
from moesaic.kernels.reference.rows import RowOps

CHUNK = 1024  # columns for each program, where a row need not be seen whole
MANY_ROWS = 512  # a GPU starts under one program a nanosecond, so with more rows than this, programs should be few
LONE_ROWS = 128  # up to here a row has an SM to itself, and may take the registers to load all its terms at once


@triton.jit
def load_sum(
    rows: tensor, weights: tensor, index: tensor, plus: tensor, plus_stride: tensor, token: tensor, tokens: tensor,
    columns: tensor, WIDTH: constexpr, TERMS: constexpr,
) -> tensor:
    inside = columns < WIDTH
    if weights is None:
        total = load_parts(rows + token * WIDTH + columns, inside, tokens.to(tl.int64) * WIDTH, TERMS)
    else:
        total = tl.zeros(columns.shape, tl.float32)
        for term in tl.static_range(TERMS):
            row = token * TERMS + term
            weight = tl.load(weights + row)
            if index is not None:
                row = tl.load(index + row).to(tl.int64)
            total += weight * tl.load(rows + row * WIDTH + columns, inside & (weight != 0), 0.0).to(tl.float32)
    if plus is not None:
        total += tl.load(plus + token * plus_stride + columns, inside, 0.0).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _reduce(
    rows: tensor, weights: tensor, index: tensor, plus: tensor, plus_stride: tensor, tokens: tensor, out: tensor,
    scales: tensor, WIDTH: constexpr, TERMS: constexpr, BLOCK: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr,
    PDL: constexpr,
) -> None:
    let_pass(PDL)
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    await_inputs(PDL)
    total = load_sum(
        rows, weights, index, plus, plus_stride, token, tokens, folded_columns(first, BLOCK, GROUP), WIDTH, TERMS
    )
    store_folded(total, out, scales, token, first, WIDTH, GROUP, POWER_OF_TWO)


@triton.jit(do_not_specialize=["tokens"])
def _fused_add_rms_norm(
    rows: tensor, weights: tensor, index: tensor, plus: tensor, plus_stride: tensor, tokens: tensor, residual: tensor,
    update_scale: tensor, gains: tensor, eps: tensor, plain: tensor, out: tensor, scales: tensor, WIDTH: constexpr,
    TERMS: constexpr, BLOCK: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr, PDL: constexpr,
) -> None:
    let_pass(PDL)
    token, columns = tl.program_id(0).to(tl.int64), folded_columns(0, BLOCK, GROUP)
    inside = columns < WIDTH
    gain = tl.load(gains + columns, inside, 0.0)
    await_inputs(PDL)
    stream = tl.load(residual + token * WIDTH + columns, inside, 0.0)
    if rows is not None:
        update = load_sum(rows, weights, index, plus, plus_stride, token, tokens, columns, WIDTH, TERMS)
        stream = (stream.to(tl.float32) + update * update_scale).to(stream.dtype)
        tl.store(residual + token * WIDTH + columns, stream, inside)
    values = stream.to(tl.float32)
    values = values * inverse_rms(values, WIDTH, eps) * gain.to(tl.float32)
    if plain is not None:
        tl.store(plain + token * WIDTH + columns, values, inside)
    if GROUP > 0:
        store_folded(values, out, scales, token, 0, WIDTH, GROUP, POWER_OF_TWO)


@triton.jit
def _side_by_side(
    parts: tensor, out: tensor, scales: tensor, PARTS: constexpr, SIZE: constexpr, BLOCK: constexpr, GROUP: constexpr,
    POWER_OF_TWO: constexpr, PDL: constexpr,
) -> None:
    let_pass(PDL)
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    columns = folded_columns(first, BLOCK, GROUP)
    await_inputs(PDL)
    places = ((columns // SIZE).to(tl.int64) * tl.num_programs(0) + token) * SIZE + columns % SIZE
    values = tl.load(parts + places, columns < PARTS * SIZE, 0.0).to(tl.float32)
    store_folded(values, out, scales, token, first, PARTS * SIZE, GROUP, POWER_OF_TWO)


@triton.jit(do_not_specialize=["first_id", "held"])
def _embed(
    token_table: tensor, table_stride: tensor, rows: tensor, positions: tensor, weight: tensor, first_id: tensor,
    held: tensor, scale: tensor, out: tensor, WIDTH: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    place = tl.load(rows + token).to(tl.int64) * table_stride + tl.load(positions + token)
    row = tl.load(token_table + place).to(tl.int64) - first_id
    values = tl.load(weight + row * WIDTH + columns, (columns < WIDTH) & (row >= 0) & (row < held), 0.0)
    tl.store(out + token * WIDTH + columns, values.to(tl.float32) * scale, columns < WIDTH)


def _chunk(rows: int, width: int) -> int:
    return CHUNK if rows <= MANY_ROWS else min(power_of_two(width, CHUNK), 4 * CHUNK)


def sum_arguments(terms: PartialSum | None) -> tuple[object, ...]:
    if terms is None:
        return None, None, None, None, 0, 0
    assert terms.row_scales is None  # see `GpuInt8SumOps.widened`
    return *terms[:4], 0 if terms.plus is None else terms.plus.stride(0), terms.tokens


class GpuRowOps(RowOps):
    quantizes = True
    invariant: bool
    launch: Launcher
    claims: Tensor  # counts the tiles that a persistent kernel has taken, so two such must not run side by side

    def embed(self, token_table: Tensor, tokens: Tokens, weight: Tensor, first_id: int, scale: float) -> Tensor:
        count, width = len(tokens.rows), weight.shape[1]
        out = torch.empty(count, width, dtype=self.dtype, device=self.device)
        self.launch(
            _embed, (count, ceil_div(width, CHUNK)), token_table, token_table.stride(0), tokens.rows, tokens.positions,
            weight, first_id, len(weight), float(scale), out, WIDTH=width, BLOCK=CHUNK,
        )
        return out

    def quantize(self, values: Tensor, quant: Quant | None) -> Activations:
        return Activations(values) if quant is None else self.reduce_and_quantize(PartialSum(values[None]), quant)

    def reduce(self, terms: PartialSum, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        if terms.weights is None and terms.plus is None and terms.terms == 1 and terms.rows.dtype == dtype:
            return terms.rows[0]
        return self.reduce_and_quantize(terms, None, dtype).data

    def reduce_and_quantize(
        self, terms: PartialSum, quant: Quant | None, dtype: torch.dtype | None = None
    ) -> Activations:
        width = terms.rows.shape[-1]
        out = Activations.empty(terms.tokens, width, quant, dtype or self.dtype, self.device)
        chunk = _chunk(terms.tokens, width) if terms.terms == 1 else CHUNK
        self.launch(
            _reduce, (terms.tokens, ceil_div(width, chunk)), *sum_arguments(terms), out.data, out.scale,
            WIDTH=width, TERMS=terms.terms, BLOCK=chunk, **quant_options(quant),
        )
        return out

    def side_by_side(self, parts: Tensor, quant: Quant | None) -> Activations:
        """[parts, tokens, size] as [tokens, parts * size]."""
        count, tokens, size = parts.shape
        out, chunk = self.empty_activations(tokens, count * size, quant), _chunk(tokens, count * size)
        self.launch(
            _side_by_side, (tokens, ceil_div(count * size, chunk)), parts, out.data, out.scale, PARTS=count, SIZE=size,
            BLOCK=chunk, **quant_options(quant),
        )
        return out

    def empty_norm(self, residual: Tensor, quant: Quant | None, wants_plain: bool) -> tuple[Tensor, Activations]:
        """Room for the results of `fused_add_rms_norm`."""
        count, width = residual.shape
        plain = residual.new_empty(count * (wants_plain or quant is None), width)
        return plain, Activations(plain) if quant is None else self.empty_activations(count, width, quant)

    def fused_add_rms_norm(
        self, residual: Tensor, update: PartialSum | None, update_scale: float, norm: Norm, quant: Quant | None,
        wants_plain: bool = True,
    ) -> tuple[Tensor, Activations]:
        count, width = residual.shape
        block = power_of_two(width, quant.group if quant else 1)
        plain, out = self.empty_norm(residual, quant, wants_plain)
        registers = 128 if count <= LONE_ROWS else 64 if block == 8192 else None  # with more, an SM would hold one row
        self.launch(
            _fused_add_rms_norm, (count,), *sum_arguments(update), residual, float(update_scale), *norm,
            plain if len(plain) else None, out.data, out.scale, WIDTH=width,
            TERMS=0 if update is None else update.terms, BLOCK=block, **quant_options(quant),
            num_warps=min(max(block // 256, 1), 16), maxnreg=registers,
        )
        return plain, out

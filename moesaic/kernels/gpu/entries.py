"""Kernels that fill the cache of compressed attention, and the device functions that read it. All are bound by latency
or by memory.

A vector stands in BLOCK lanes, a power of two, and is zero past SIZE. Where it is cached as bytes, it is packed as
`EntryFormat` says.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from moesaic.kernels.gpu.launcher import await_inputs
from moesaic.kernels.gpu.pieces import folded_columns, fp8_scale, inverse_rms, load_parts, store_folded
from moesaic.kernels.reference.compressed import ENTRY_QUANT

ENTRY_GROUP = constexpr(ENTRY_QUANT.group)


@triton.jit
def turned(values: tensor, angles: tensor, sign: constexpr, SIZE: constexpr, ROPE: constexpr) -> tensor:
    """Rotate the last ROPE columns of [rows, BLOCK]. `angles` is one position's row of the rotary table."""
    ROWS: constexpr = values.shape[0]
    BLOCK: constexpr = values.shape[1]
    pairs = tl.arange(0, BLOCK // 2) - (SIZE - ROPE) // 2
    turns = (pairs >= 0) & (pairs < ROPE // 2)
    cos, sin = tl.load(angles + pairs, turns, 1.0), sign * tl.load(angles + ROPE // 2 + pairs, turns, 0.0)
    even, odd = tl.split(tl.reshape(values, (ROWS, BLOCK // 2, 2)))
    joined = tl.join(even * cos[None, :] - odd * sin[None, :], odd * cos[None, :] + even * sin[None, :])
    return tl.reshape(joined, (ROWS, BLOCK))


@triton.jit
def _normed(values: tensor, gains: tensor, eps: tensor, SIZE: constexpr) -> tensor:
    lanes = tl.arange(0, values.shape[0])
    gain = tl.load(gains + lanes, lanes < SIZE, 0.0).to(tl.float32)
    return values * tl.rsqrt(tl.sum(values * values) / SIZE + eps) * gain


@triton.jit
def _store_entry(out: tensor, values: tensor, SIZE: constexpr, EXACT: constexpr) -> None:
    """`values` is [1, BLOCK]."""
    BLOCK: constexpr = values.shape[1]
    GROUP: constexpr = min(BLOCK, ENTRY_GROUP)
    groups = tl.arange(0, BLOCK // GROUP)
    lanes, values = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :], tl.reshape(values, (BLOCK // GROUP, GROUP))
    if out.dtype.element_ty == tl.uint8:
        rounded = lanes < SIZE - EXACT
        scale = fp8_scale(tl.max(tl.where(rounded, tl.abs(values), 0.0), 1), True)
        tl.store(out + lanes, (values / scale[:, None]).to(tl.float8e4nv).to(tl.uint8, bitcast=True), rounded)
        tl.store(out + SIZE + EXACT + groups, scale.to(tl.int32, bitcast=True) >> 23, groups * GROUP < SIZE - EXACT)
        if EXACT > 0:
            bits = values.to(tl.int32, bitcast=True)
            nearest = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)  # as bfloat16
            halves = (out + (SIZE - EXACT)).to(tl.pointer_type(tl.int16))
            tl.store(halves + (lanes - (SIZE - EXACT)), nearest, ~rounded & (lanes < SIZE))
    else:
        tl.store(out + lanes, values, lanes < SIZE)


@triton.jit
def strip_of_heads(
    start: tensor, heads: tensor, FIRST: constexpr, END: constexpr, HEADS: constexpr, SIZE: constexpr
) -> tuple[tensor, tensor]:
    """The places of some columns of [heads, size], in the lanes that `load_strip` gives them, and which are real."""
    columns = FIRST + tl.arange(0, max(triton.next_power_of_2(END - FIRST), 16))[None, :]
    return start + heads[:, None] * SIZE + columns, (heads < HEADS)[:, None] & (columns < END)


@triton.jit
def load_strip(
    entries: tensor, present: tensor, FIRST: constexpr, END: constexpr, SIZE: constexpr, EXACT: constexpr,
    DTYPE: constexpr,
) -> tensor:
    """Columns that share a scale, or the exact ones, from where each entry starts. Those not `present` are zeros."""
    lanes = tl.arange(0, max(triton.next_power_of_2(END - FIRST), 16))[None, :]
    starts, inside = entries[:, None] + FIRST, present[:, None] & (lanes < END - FIRST)
    if entries.dtype.element_ty != tl.uint8:
        return tl.load(starts + lanes, inside, 0.0).to(DTYPE)
    elif FIRST >= SIZE - EXACT:
        bits = tl.load(starts.to(tl.pointer_type(tl.int16)) + lanes, inside, 0)
        return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True).to(DTYPE)
    else:
        powers = tl.load(entries[:, None] + (SIZE + EXACT + FIRST // ENTRY_GROUP), present[:, None], 0)
        scales = (powers.to(tl.int32) << 23).to(tl.float32, bitcast=True).to(DTYPE)
        return tl.load(starts + lanes, inside, 0).to(tl.float8e4nv, bitcast=True).to(DTYPE) * scales


@triton.jit
def entry_slots(pages: tensor, numbers: tensor, present: tensor, PER_PAGE: constexpr) -> tensor:
    """`pages` is the request's row of the page table."""
    return tl.load(pages + numbers // PER_PAGE, present, 0).to(tl.int64) * PER_PAGE + numbers % PER_PAGE


@triton.jit
def recent(
    ring: tensor, fresh: tensor, row: tensor, end: tensor, position: tensor, before: tensor, back: tensor,
    LENGTH: constexpr, WIDTH: constexpr, STRIDE: constexpr,
) -> tensor:
    """Where the vectors start that are `back` positions before token `end`; see `Recent.up_to`."""
    earlier = ring + (row.to(tl.int64) * LENGTH + tl.maximum(position - back, 0) % LENGTH) * WIDTH
    return tl.where(back <= before, fresh + (end - back).to(tl.int64) * STRIDE, earlier)


@triton.jit(do_not_specialize=["stride"])
def latent_and_key(
    parts: tensor, stride: tensor, latent_gains: tensor, latent_eps: tensor, key_gains: tensor, key_eps: tensor,
    table: tensor, positions: tensor, latents: tensor, latent_scales: tensor, keys: tensor, PARTS: constexpr,
    RANK: constexpr, SIZE: constexpr, EXACT: constexpr, WIDTH: constexpr, ROPE: constexpr, BLOCK: constexpr,
    GROUP: constexpr, POWER_OF_TWO: constexpr, PDL: constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns, lanes = folded_columns(0, max(triton.next_power_of_2(RANK), GROUP), GROUP), tl.arange(0, BLOCK)
    await_inputs(PDL)
    parts += token * (RANK + SIZE)
    latent = load_parts(parts + columns, columns < RANK, stride, PARTS)
    latent *= inverse_rms(latent, RANK, latent_eps) * tl.load(latent_gains + columns, columns < RANK, 0.0)
    store_folded(latent, latents, latent_scales, token, 0, RANK, GROUP, POWER_OF_TWO)
    key = _normed(load_parts(parts + RANK + lanes, lanes < SIZE, stride, PARTS), key_gains, key_eps, SIZE)
    key = turned(key[None, :], table + tl.load(positions + token).to(tl.int64) * ROPE, 1, SIZE, ROPE)
    _store_entry(keys + token * WIDTH, key, SIZE, EXACT)


@triton.jit
def turn_queries(
    queries: tensor, table: tensor, positions: tensor, out: tensor, HEADS: constexpr, SIZE: constexpr, ROPE: constexpr,
    BLOCK_H: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    lanes = tl.arange(0, BLOCK)[None, :]
    places, inside = (token * HEADS + heads) * SIZE + lanes, (heads < HEADS) & (lanes < SIZE)
    await_inputs(PDL)
    values = tl.load(queries + places, inside, 0.0).to(tl.float32)
    angles = table + tl.load(positions + token).to(tl.int64) * ROPE
    tl.store(out + places, turned(values, angles, 1, SIZE, ROPE), inside)


@triton.jit
def write_ring(
    ring: tensor, fresh: tensor, rows: tensor, positions: tensor, after: tensor, LENGTH: constexpr, WIDTH: constexpr,
    STRIDE: constexpr, PDL: constexpr,
) -> None:
    token, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(WIDTH))
    await_inputs(PDL)
    if tl.load(after + token) < LENGTH:
        place = tl.load(rows + token).to(tl.int64) * LENGTH + tl.load(positions + token) % LENGTH
        tl.store(ring + place * WIDTH + lanes, tl.load(fresh + token * STRIDE + lanes, lanes < WIDTH), lanes < WIDTH)


@triton.jit(do_not_specialize=["table_stride"])
def compress(
    ring: tensor, fresh: tensor, leads: tensor, rows: tensor, positions: tensor, page_table: tensor,
    table_stride: tensor, before: tensor, after: tensor, shared: tensor, position_bias: tensor, gains: tensor,
    eps: tensor, table: tensor, cache: tensor, LENGTH: constexpr, RATIO: constexpr, HALVES: constexpr,
    PER_PAGE: constexpr, SIZE: constexpr, EXACT: constexpr, WIDTH: constexpr, ROPE: constexpr, BLOCK: constexpr,
    STRIDE: constexpr, PDL: constexpr,
) -> None:
    """HALVES is 2 where groups overlap. The softmax runs over STEP tokens at a time, from the group's end backwards."""
    STEP: constexpr = min(RATIO, 8)
    await_inputs(PDL)
    lead, lanes = tl.load(leads + tl.program_id(0)), tl.arange(0, BLOCK)
    ahead = RATIO - 1 - tl.load(positions + lead) % RATIO
    position, row = tl.load(positions + lead) + ahead, tl.load(rows + lead)
    if (ahead <= tl.load(after + lead)) & (position >= tl.load(shared + lead)):
        peak, total = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
        pooled, own = tl.zeros((BLOCK,), tl.float32), tl.load(before + lead) + ahead
        for first in range(0, tl.minimum(HALVES * RATIO, position + 1), STEP):
            back, columns = first + tl.arange(0, STEP), (HALVES - 1 - first // RATIO) * SIZE + lanes[None, :]
            starts = recent(ring, fresh, row, lead + ahead, position, own, back, LENGTH, 2 * HALVES * SIZE, STRIDE)
            starts, inside = starts[:, None], lanes[None, :] < SIZE
            biases = position_bias + (RATIO - 1 - back % RATIO)[:, None] * (HALVES * SIZE)
            logits = tl.load(starts + HALVES * SIZE + columns, inside, 0.0) + tl.load(biases + columns, inside, 0.0)
            higher = tl.maximum(peak, tl.max(logits, 0))
            shares, kept = tl.exp(logits - higher[None, :]), tl.exp(peak - higher)
            pooled = pooled * kept + tl.sum(shares * tl.load(starts + columns, inside, 0.0), 0)
            total, peak = total * kept + tl.sum(shares, 0), higher
        entry = _normed(pooled / total, gains, eps, SIZE)[None, :]
        entry = turned(entry, table + (position + 1 - RATIO).to(tl.int64) * ROPE, 1, SIZE, ROPE)
        slot = entry_slots(page_table + row.to(tl.int64) * table_stride, position // RATIO, position >= 0, PER_PAGE)
        _store_entry(cache + slot * WIDTH, entry, SIZE, EXACT)

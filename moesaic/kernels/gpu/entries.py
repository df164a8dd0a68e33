"""Kernels that fill the cache of compressed attention, and the device functions that read it. All are bound by latency
or by memory.

A vector stands in BLOCK lanes, a power of two, and is zero past SIZE. Where it is cached as bytes, it is packed as
`EntryFormat` says.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from moesaic.kernels.gpu.cache_io import await_normed
from moesaic.kernels.gpu.launcher import await_inputs, let_pass
from moesaic.kernels.gpu.pieces import folded_columns, fp8_scale, load_parts, store_folded, widened
from moesaic.kernels.reference.compressed import ENTRY_QUANT

ENTRY_GROUP = constexpr(ENTRY_QUANT.group)


@triton.jit
def load_angles(
    table: tensor, position: tensor, BLOCK: constexpr, SIZE: constexpr, ROPE: constexpr
) -> tuple[tensor, tensor]:
    """The cosine and sine for each pair of lanes, such that only the last ROPE columns turn."""
    pairs = tl.arange(0, BLOCK // 2)[None, :] - (SIZE - ROPE) // 2
    angles, turns = table + position.to(tl.int64) * ROPE + pairs, (pairs >= 0) & (pairs < ROPE // 2)
    return tl.load(angles, turns, 1.0), tl.load(angles + ROPE // 2, turns, 0.0)


@triton.jit
def turned(values: tensor, cos: tensor, sin: tensor) -> tensor:
    even, odd = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), values.shape)


@triton.jit
def _normed(values: tensor, gains: tensor, eps: tensor, SIZE: constexpr) -> tensor:
    """[1, BLOCK]"""
    return (values * tl.rsqrt(tl.sum(values * values) / SIZE + eps) * gains.to(tl.float32))[None, :]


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
        return widened(tl.load(starts + lanes, inside, 0).to(tl.float8e4nv, bitcast=True), DTYPE) * scales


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


@triton.jit(do_not_specialize=["tokens"])
def latent_and_key(
    parts: tensor, tokens: tensor, latent_gains: tensor, latent_eps: tensor, key_gains: tensor, key_eps: tensor,
    table: tensor, positions: tensor, latents: tensor, latent_scales: tensor, keys: tensor, PARTS: constexpr,
    RANK: constexpr, SIZE: constexpr, EXACT: constexpr, WIDTH: constexpr, ROPE: constexpr, BLOCK: constexpr,
    GROUP: constexpr, POWER_OF_TWO: constexpr, PDL: constexpr,
) -> None:
    """A token has a program each for its latent and its key, so their waits overlap."""
    let_pass(PDL)
    token, stride = tl.program_id(0).to(tl.int64), tokens.to(tl.int64) * (RANK + SIZE)
    parts += token * (RANK + SIZE)
    if tl.program_id(1) == 0:
        columns = folded_columns(0, max(triton.next_power_of_2(RANK), GROUP), GROUP)
        latent = await_normed(parts, stride, latent_gains, latent_eps, columns, RANK, PARTS, PDL)
        store_folded(latent, latents, latent_scales, token, 0, RANK, GROUP, POWER_OF_TWO)
    else:
        lanes = tl.arange(0, BLOCK)
        gains = tl.load(key_gains + lanes, lanes < SIZE, 0.0)
        cos, sin = load_angles(table, tl.load(positions + token), BLOCK, SIZE, ROPE)
        await_inputs(PDL)
        key = _normed(load_parts(parts + RANK + lanes, lanes < SIZE, stride, PARTS), gains, key_eps, SIZE)
        _store_entry(keys + token * WIDTH, turned(key, cos, sin), SIZE, EXACT)


@triton.jit
def turn_queries(
    queries: tensor, table: tensor, positions: tensor, out: tensor, HEADS: constexpr, SIZE: constexpr, ROPE: constexpr,
    BLOCK_H: constexpr, BLOCK: constexpr, PDL: constexpr,
) -> None:
    let_pass(PDL)
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    lanes = tl.arange(0, BLOCK)[None, :]
    places, inside = (token * HEADS + heads) * SIZE + lanes, (heads < HEADS) & (lanes < SIZE)
    cos, sin = load_angles(table, tl.load(positions + token), BLOCK, SIZE, ROPE)
    await_inputs(PDL)
    tl.store(out + places, turned(tl.load(queries + places, inside, 0.0).to(tl.float32), cos, sin), inside)


@triton.jit
def _write_ring(
    ring: tensor, fresh: tensor, rows: tensor, positions: tensor, after: tensor, LENGTH: constexpr, WIDTH: constexpr,
    STRIDE: constexpr, PDL: constexpr,
) -> None:
    token, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(WIDTH))
    place = tl.load(rows + token).to(tl.int64) * LENGTH + tl.load(positions + token) % LENGTH
    stays = tl.load(after + token) < LENGTH
    await_inputs(PDL)
    if stays:
        tl.store(ring + place * WIDTH + lanes, tl.load(fresh + token * STRIDE + lanes, lanes < WIDTH), lanes < WIDTH)


@triton.jit
def write_rings(
    ring: tensor, fresh: tensor, last_ring: tensor, last_fresh: tensor, rows: tensor, positions: tensor, after: tensor,
    RINGS: constexpr, PDL: constexpr,
) -> None:
    """RINGS has one or two, each as its length, its width and the stride of its fresh vectors."""
    let_pass(PDL)
    for n in tl.static_range(len(RINGS)):
        if tl.program_id(1) == n:
            _write_ring(
                last_ring if n else ring, last_fresh if n else fresh, rows, positions, after, RINGS[n][0], RINGS[n][1],
                RINGS[n][2], PDL,
            )


@triton.jit
def _compress(
    own: tensor, step: tensor, LENGTH: constexpr, STRIDE: constexpr, RATIO: constexpr, HALVES: constexpr,
    PER_PAGE: constexpr, SIZE: constexpr, EXACT: constexpr, WIDTH: constexpr, ROPE: constexpr, PDL: constexpr,
) -> None:
    """HALVES is 2 where groups overlap. The softmax runs over STEP tokens at a time, from the group's end backwards."""
    STEP: constexpr = min(HALVES * RATIO, 16)
    BLOCK: constexpr = max(triton.next_power_of_2(SIZE), 16)
    ring, fresh, position_bias, gains, eps, cache = own
    leads, rows, positions, page_table, table_stride, before, after, shared, table = step
    lead, lanes = tl.load(leads + tl.program_id(0)), tl.arange(0, BLOCK)
    ahead = RATIO - 1 - tl.load(positions + lead) % RATIO
    position, row = tl.load(positions + lead) + ahead, tl.load(rows + lead)
    if (ahead > tl.load(after + lead)) | (position < tl.load(shared + lead)):
        await_inputs(PDL)
    else:
        peak, total = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
        pooled, in_run = tl.zeros((BLOCK,), tl.float32), tl.load(before + lead) + ahead
        gain = tl.load(gains + lanes, lanes < SIZE, 0.0)
        cos, sin = load_angles(table, position + 1 - RATIO, BLOCK, SIZE, ROPE)
        slot = entry_slots(page_table + row.to(tl.int64) * table_stride, position // RATIO, position >= 0, PER_PAGE)
        await_inputs(PDL)
        for first in range(0, tl.minimum(HALVES * RATIO, position + 1), STEP):
            back = first + tl.arange(0, STEP)[:, None]
            columns, exists = (HALVES - 1 - back // RATIO) * SIZE + lanes[None, :], back <= position
            starts = recent(ring, fresh, row, lead + ahead, position, in_run, back, LENGTH, 2 * HALVES * SIZE, STRIDE)
            biases = position_bias + (RATIO - 1 - back % RATIO) * (HALVES * SIZE)
            inside = exists & (lanes < SIZE)[None, :]
            values = tl.load(starts + columns, inside, 0.0)
            logits = tl.load(starts + HALVES * SIZE + columns, inside, 0.0) + tl.load(biases + columns, inside, 0.0)
            logits = tl.where(exists, logits, -float("inf"))
            higher = tl.maximum(peak, tl.max(logits, 0))
            shares, kept = tl.exp(logits - higher[None, :]), tl.exp(peak - higher)
            pooled = pooled * kept + tl.sum(shares * values, 0)
            total, peak = total * kept + tl.sum(shares, 0), higher
        _store_entry(cache + slot * WIDTH, turned(_normed(pooled / total, gain, eps, SIZE), cos, sin), SIZE, EXACT)


@triton.jit(do_not_specialize=["table_stride"])
def compress(
    ring: tensor, fresh: tensor, bias: tensor, gains: tensor, eps: tensor, cache: tensor, last_ring: tensor,
    last_fresh: tensor, last_bias: tensor, last_gains: tensor, last_eps: tensor, last_cache: tensor, leads: tensor,
    rows: tensor, positions: tensor, page_table: tensor, table_stride: tensor, before: tensor, after: tensor,
    shared: tensor, table: tensor, RINGS: constexpr, FORMATS: constexpr, RATIO: constexpr, PER_PAGE: constexpr,
    ROPE: constexpr, PDL: constexpr,
) -> None:
    """A layer's compressors share a launch, since a long chain of short kernels cannot hide their start-up."""
    let_pass(PDL)
    step = leads, rows, positions, page_table, table_stride, before, after, shared, table
    both = (ring, fresh, bias, gains, eps, cache), (last_ring, last_fresh, last_bias, last_gains, last_eps, last_cache)
    for n in tl.static_range(len(RINGS)):
        if tl.program_id(1) == n:
            _compress(
                both[n], step, RINGS[n][0], RINGS[n][2], RATIO, RINGS[n][1] // (2 * FORMATS[n][0]), PER_PAGE,
                FORMATS[n][0], FORMATS[n][1], FORMATS[n][2], ROPE, PDL,
            )

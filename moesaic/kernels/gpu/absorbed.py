"""MLA's two small GEMMs for each head, into the latent space and out of it. Bound by reading `up`, or by latency."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from moesaic.kernels.gpu.cache_io import rotate_into
from moesaic.kernels.gpu.launcher import await_inputs, let_pass, prefetch
from moesaic.kernels.gpu.pieces import dot, load_parts, store_rows, widened


@triton.jit
def _unattended(of_token: tensor, tokens: tensor, BLOCK_T: constexpr) -> tensor:
    """Whether none of the program's tokens has a split."""
    first = tl.program_id(1) * BLOCK_T
    return tl.load(of_token + first) == tl.load(of_token + tl.minimum(first + BLOCK_T, tokens))


@triton.jit(do_not_specialize=["tokens"])
def absorb_queries(
    parts: tensor, part_stride: tensor, token_stride: tensor, up: tensor, up_scales: tensor, table: tensor,
    positions: tensor, of_token: tensor, out: tensor, tokens: tensor, PARTS: constexpr, PLAIN: constexpr,
    VALUE: constexpr, RANK: constexpr, DIM: constexpr, INTERLEAVED: constexpr, SCALE_N: constexpr, SCALE_K: constexpr,
    BLOCK_T: constexpr, BLOCK_R: constexpr, PDL: constexpr,
) -> None:
    """A program has one head and a slice of the rank, within one block of scales. The first has the rotary part."""
    DTYPE: constexpr = out.dtype.element_ty
    if of_token is not None:
        if _unattended(of_token, tokens, BLOCK_T):
            await_inputs(PDL)
            return
    first, head, heads = (tl.program_id(0) - 1) * BLOCK_R, tl.program_id(2), tl.num_programs(2)
    token = (tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None]
    present = token < tokens
    starts, targets = parts + token * token_stride + head * (PLAIN + DIM), out + (token * heads + head) * (RANK + DIM)
    if first < 0:
        angles = table + tl.load(positions + token, present, 0) * DIM
        await_inputs(PDL)
        rotate_into(targets + RANK, starts + PLAIN, present, part_stride, angles, PARTS, DIM, INTERLEAVED)
    else:
        # Strips spare a size of 192 its padding, but with few tokens their latency costs more.
        STRIP: constexpr = min(max(triton.next_power_of_2(PLAIN), 16), 64 if BLOCK_T > 16 and PLAIN > 128 else 256)
        latent, weights, scales = (first + tl.arange(0, BLOCK_R))[None, :], (), ()  # type: tensor, tl.tuple, tl.tuple
        for start in tl.static_range(0, PLAIN, STRIP):
            plain = start + tl.arange(0, STRIP)
            rows, inside = head * (PLAIN + VALUE) + plain, plain < PLAIN
            weights = weights + (tl.load(up + rows[:, None] * RANK + latent, inside[:, None] & (latent < RANK), 0.0),)
            if up_scales is not None:
                blocks = rows // SCALE_N * tl.cdiv(RANK, SCALE_K) + first // SCALE_K
                scales = scales + (tl.load(up_scales + blocks, inside, 0.0)[None, :],)
        await_inputs(PDL)
        queries, total = (), tl.zeros((BLOCK_T, BLOCK_R), tl.float32)  # type: tl.tuple, tensor
        for n in tl.static_range(len(weights)):  # all loads come first, so that they are in flight together
            columns = n * STRIP + tl.arange(0, STRIP)[None, :]
            query = load_parts(starts + columns, present & (columns < PLAIN), part_stride, PARTS)
            queries = queries + ((query if up_scales is None else query * scales[n]).to(DTYPE),)
        for n in tl.static_range(len(weights)):
            total = dot(queries[n], widened(weights[n], DTYPE), total)
        tl.store(targets + latent, total, present & (latent < RANK))


@triton.jit
def _strip(starts: tensor, present: tensor, first: tensor, BLOCK: constexpr, SIZE: constexpr) -> tensor:
    columns = first + tl.arange(0, BLOCK)[None, :]
    return tl.load(starts[:, None] + columns, present[:, None] & (columns < SIZE), 0.0)


@triton.jit
def _add_strip(total: tensor, weight: tensor, latents: tensor, scales: tensor) -> tensor:
    if scales is None:
        return dot(widened(weight, latents.dtype), tl.trans(latents), total)
    else:
        return total + dot(widened(weight, latents.dtype), tl.trans(latents), None) * scales[:, None]


@triton.jit(do_not_specialize=["tokens"])
def project_values(
    latents: tensor, of_token: tensor, up: tensor, up_scales: tensor, out: tensor, out_scales: tensor, tokens: tensor,
    RANK: constexpr, VALUE: constexpr, UP_ROWS: constexpr, SCALE_N: constexpr, SCALE_K: constexpr, BLOCK_T: constexpr,
    BLOCK_V: constexpr, BLOCK_R: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr, ROOMY: constexpr,
    HELD: constexpr, PDL: constexpr,
) -> None:
    """A token's latents are in its first split, or without `of_token` in its own row.

    With HELD its weights wait in registers, and all of its latents are asked for at once.
    """
    let_pass(PDL)
    if ROOMY:
        if _unattended(of_token, tokens, BLOCK_T):
            await_inputs(PDL)
            return
    first, head, heads = tl.program_id(0) * BLOCK_V, tl.program_id(2), tl.num_programs(2)
    token = tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)
    sources, attended = token, token < tokens
    if of_token is not None:
        sources = tl.load(of_token + token, attended, 0)
        attended = sources < tl.load(of_token + token + 1, attended, 0)
    rows = (head + 1) * UP_ROWS - VALUE + tl.minimum(first + tl.arange(0, BLOCK_V), VALUE - 1)
    scale_rows = None if up_scales is None else up_scales + rows // SCALE_N * tl.cdiv(RANK, SCALE_K)
    starts, total = latents + (sources.to(tl.int64) * heads + head) * RANK, tl.zeros((BLOCK_V, BLOCK_T), tl.float32)
    if HELD:
        weights, scales, blocks = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
        for start in tl.static_range(0, RANK, BLOCK_R):
            weights = weights + (_strip(up + rows * RANK, rows >= 0, start, BLOCK_R, RANK),)
            if up_scales is not None:
                scales = scales + (tl.load(scale_rows + start // SCALE_K),)
        await_inputs(PDL)
        for start in tl.static_range(0, RANK, BLOCK_R):
            blocks = blocks + (_strip(starts, attended, start, BLOCK_R, RANK),)
        for n in tl.static_range(len(weights)):
            total = _add_strip(total, weights[n], blocks[n], None if up_scales is None else scales[n])
    else:
        LINE: constexpr = 1024 // up.dtype.element_ty.primitive_bitwidth
        lines = tl.minimum(tl.arange(0, triton.next_power_of_2((RANK + LINE - 1) // LINE)) * LINE, RANK - 1)
        prefetch(up + rows[:, None] * RANK + lines[None, :], PDL)
        await_inputs(PDL)
        for start in tl.range(0, RANK, BLOCK_R, num_stages=4):
            block = _strip(starts, attended, start, BLOCK_R, RANK)
            weight = _strip(up + rows * RANK, rows >= 0, start, BLOCK_R, RANK)
            scale = None if up_scales is None else tl.load(scale_rows + start // SCALE_K)
            total = _add_strip(total, weight, block, scale)
    column = head * VALUE + first
    store_rows(
        tl.trans(total), out, out_scales, token, token < tokens, column, VALUE - first, heads * VALUE, GROUP,
        POWER_OF_TWO,
    )

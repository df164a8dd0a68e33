"""Causal prefill attention, bound by arithmetic.

One warp feeds keys and values by TMA, and two warp groups take 64 queries each. A group starts the next block's
scores before it mixes this block's values, so its softmax runs while the tensor cores are busy.

Tiles must be a power of two wide, so a head is a tuple of parts of at most 128 columns, each with its own buffers.
MLA's rotary key is one more part.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from moesaic.kernels.gpu.hopper.pieces import (
    REGISTERS,
    accumulator_layout,
    await_turn,
    barriers,
    buffers,
    copy_in,
    end_turn,
    sync_warps,
    tiled,
)
from moesaic.kernels.gpu.launcher import Launcher, await_inputs
from moesaic.kernels.gpu.pieces import (
    TILE_ENDS,
    TILE_FIRST_KEY,
    TILE_KEY_POSITION,
    TILE_KEYS,
    TILE_LEAD,
    TILE_QUERIES,
    TILE_RESUMES,
    fp8_scale,
)
from moesaic.kernels.operands import PREFILL_TILE, PrefillHeads, Quant

STAGES = constexpr(2)
PART = 128  # columns


@gluon.jit
def _fetch(parts: tensor, columns: tensor, row: tensor, barrier: tensor, rooms: tensor, stage: tensor) -> None:
    for part in gl.static_range(len(parts)):
        copy_in(parts[part], [row, columns[part]], barrier, rooms[part].index(stage))


@gluon.jit
def _feed(
    sources: tensor, columns: tensor, shared: tensor, signals: tensor, tile: tensor, KEY: constexpr, VALUE: constexpr
) -> None:
    queries, keys, values = sources
    query_columns, key_columns, value_columns = columns
    query_buffers, key_buffers, value_buffers = shared
    queries_filled, keys_filled, keys_emptied, values_filled, values_emptied = signals
    BLOCK: constexpr = key_buffers[0].shape[1]
    first_query, first_key = gl.load(tile), gl.load(tile + TILE_FIRST_KEY)
    mbarrier.expect(queries_filled.index(0), 128 * KEY * 2)
    for half in gl.static_range(2):
        _fetch(queries, query_columns, first_query + 64 * half, queries_filled.index(0), query_buffers, half)
    blocks = gl.cdiv(gl.load(tile + TILE_KEYS), BLOCK)
    # Keys are wanted one block ahead of values.
    for block in range(blocks + 1):
        if block < blocks:
            await_turn(keys_emptied, block - STAGES)
            stage = block % STAGES
            mbarrier.expect(keys_filled.index(stage), BLOCK * KEY * 2)
            _fetch(keys, key_columns, first_key + block * BLOCK, keys_filled.index(stage), key_buffers, stage)
        if block > 0:
            await_turn(values_emptied, block - 1 - STAGES)
            before = (block - 1) % STAGES
            mbarrier.expect(values_filled.index(before), BLOCK * VALUE * 2)
            _fetch(
                values, value_columns, first_key + (block - 1) * BLOCK, values_filled.index(before), value_buffers,
                before,
            )


@gluon.jit
def _start_scores(shared: tensor, block: tensor, HALF: constexpr) -> tensor:
    query_buffers, key_buffers, _ = shared
    BLOCK: constexpr = key_buffers[0].shape[1]
    scores = gl.zeros([64, BLOCK], gl.float32, accumulator_layout(BLOCK, 16))
    for part in gl.static_range(len(key_buffers)):
        keys = key_buffers[part].index(block % STAGES).permute((1, 0))
        scores = warpgroup_mma(query_buffers[part].index(HALF), keys, scores, use_acc=part > 0, is_async=True)
    return scores


@gluon.jit
def _start_mix(operand: tensor, value_buffers: tensor, block: tensor, mixed: tensor) -> tensor:
    pending = ()  # type: Any
    for part in gl.static_range(len(mixed)):
        pending += (warpgroup_mma(operand, value_buffers[part].index(block % STAGES), mixed[part], is_async=True),)
    return pending


@gluon.jit
def _by_word(scores: tensor) -> tensor:
    """The third axis is the word of the mask, and the others make up the bit; see `mask_place`."""
    return gl.reshape(scores, [64, scores.shape[1] // 8, 4, 2])


@gluon.jit
def _mask_rows(stride: tensor, tile: tensor, HALF: constexpr, BLOCK: constexpr) -> tensor:
    """Where each thread finds its two words for the first block. Rows past the tile's repeat its last."""
    SCORES: constexpr = _by_word(gl.zeros([64, BLOCK], gl.float32, accumulator_layout(BLOCK, 16))).type.layout
    WORDS: constexpr = gl.SliceLayout(1, gl.SliceLayout(3, SCORES))
    last = gl.load(tile + TILE_QUERIES) - 1
    rows = gl.load(tile) + gl.minimum(64 * HALF + gl.arange(0, 64, gl.SliceLayout(1, WORDS)), last)
    starts = rows * stride + gl.load(tile + TILE_KEY_POSITION) // 32
    return starts[:, None] + gl.arange(0, 4, gl.SliceLayout(0, WORDS))[None, :]


@gluon.jit
def _mask_words(selection: tensor, block: tensor, BLOCK: constexpr) -> tensor:
    """A word covers 128 keys, so a smaller block has a stretch of its bits."""
    mask, rows = selection
    if BLOCK == 128:
        return gl.load(mask + (rows + 4 * block))
    else:
        return gl.load(mask + (rows + block * BLOCK // 128 * 4)) >> (block * BLOCK % 128 // 4)


@gluon.jit
def _selected(scores: tensor, words: tensor) -> tensor:
    by_word = _by_word(scores)
    BITS: constexpr = gl.SliceLayout(0, gl.SliceLayout(2, by_word.type.layout))
    eights = gl.arange(0, by_word.shape[1], gl.SliceLayout(1, BITS))
    bits = 2 * eights[:, None] + gl.arange(0, 2, gl.SliceLayout(0, BITS))[None, :]
    seen = gl.expand_dims(gl.expand_dims(words, 1), 3) & gl.expand_dims(gl.expand_dims(1 << bits, 0), 2) != 0
    kept = gl.reshape(gl.where(seen, by_word, -float("inf")), scores.shape)
    return gl.convert_layout(kept, scores.type.layout, assert_trivial=True)


@gluon.jit
def _soften(
    scores: tensor, peak: tensor, mass: tensor, last_visible: tensor, scale: tensor, MASKED: constexpr
) -> tuple[tensor, tensor, tensor, tensor]:
    if MASKED:
        keys = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(keys[None, :] <= last_visible[:, None], scores, -float("inf"))
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    decay, weights = gl.exp2(peak - new_peak), gl.exp2(scores * scale - new_peak[:, None])
    return weights, decay, new_peak, mass * decay + gl.sum(weights, 1)


@gluon.jit
def _prepare_mix(weights: tensor, decay: tensor, mixed: tensor) -> tensor:
    """The weights as an operand, and then the decayed parts."""
    MIXED: constexpr = mixed[0].type.layout
    prepared = (gl.convert_layout(weights.to(gl.bfloat16), gl.DotOperandLayout(0, MIXED, 2)),)  # type: Any
    for part in gl.static_range(len(mixed)):
        prepared += (mixed[part] * gl.convert_layout(decay, gl.SliceLayout(1, MIXED))[:, None],)
    return prepared


@gluon.jit
def _run_blocks(
    state: tensor, shared: tensor, signals: tensor, first: tensor, end: tensor, last_visible: tensor, scale: tensor,
    selection: tensor, HALF: constexpr, MASKED: constexpr,
) -> tuple[tensor, tensor, tensor, tensor, tensor]:
    """Scores of these blocks, each with the mixing of the block before it."""
    weights, decay, mixed, peak, mass = state
    _, keys_filled, keys_emptied, values_filled, values_emptied = signals
    BLOCK: constexpr = weights.shape[1]
    for block in range(first, end):
        if len(selection) > 0:
            words = _mask_words(selection, block, BLOCK)
        await_turn(keys_filled, block)
        await_turn(values_filled, block - 1)
        prepared = warpgroup_mma_wait(0, deps=_prepare_mix(weights, decay, mixed))
        pending_scores = _start_scores(shared, block, HALF)
        pending_mix = _start_mix(prepared[0], shared[2], block - 1, prepared[1:])
        scores = warpgroup_mma_wait(len(mixed), deps=(pending_scores,))
        end_turn(keys_emptied, block)
        if len(selection) > 0:
            scores = _selected(scores, words)
        weights, decay, peak, mass = _soften(scores, peak, mass, last_visible - block * BLOCK, scale, MASKED)
        done = warpgroup_mma_wait(0, deps=(prepared[0], weights) + pending_mix)
        weights, mixed = done[1], done[2:]
        end_turn(values_emptied, block - 1)
    return weights, decay, mixed, peak, mass


@gluon.jit
def _write(
    values: tensor, buffer: tensor, tile: tensor, results: tensor, out_scales: tensor, part: constexpr,
    PARTS: constexpr, HALF: constexpr, POWER_OF_TWO: constexpr,
) -> None:
    """A spent buffer turns the values around for wide stores."""
    carried, _, out = results
    SIZE: constexpr = values.shape[1]
    WIDE: constexpr = gl.BlockedLayout([1, 16], [512 // SIZE, SIZE // 16], [4, 1], [1, 0])
    if part > 0:
        sync_warps()
    buffer.store(values.to(gl.bfloat16))
    sync_warps()
    result, rows = buffer.load(WIDE), 64 * HALF + gl.arange(0, 64, gl.SliceLayout(1, WIDE))
    places = ((gl.load(tile) + rows) * gl.num_programs(1) + gl.program_id(1)) * PARTS + part
    present = rows < gl.load(tile + TILE_QUERIES)
    offsets = places.to(gl.int64)[:, None] * SIZE + gl.arange(0, SIZE, gl.SliceLayout(0, WIDE))[None, :]
    if gl.load(tile + TILE_ENDS) != 0:
        if out_scales is None:
            gl.store(out + offsets, result, present[:, None])
        else:
            fp8 = fp8_scale(gl.max(gl.abs(result.to(gl.float32)), 1), POWER_OF_TWO)
            gl.store(out_scales + places, fp8, present)
            gl.store(out + offsets, (result.to(gl.float32) * (1.0 / fp8)[:, None]).to(gl.float8e4nv), present[:, None])
    else:
        gl.store(carried + offsets, result, present[:, None])


@gluon.jit
def _work(
    shared: tensor, signals: tensor, tile: tensor, results: tensor, out_scales: tensor, scale: tensor, mask: tensor,
    mask_stride: tensor, HALF: constexpr, POWER_OF_TWO: constexpr,
) -> None:
    carried, lse, _ = results
    queries_filled, keys_filled, keys_emptied, values_filled, _ = signals
    query_buffers, _, value_buffers = shared
    BLOCK: constexpr = value_buffers[0].shape[1]
    SIZE: constexpr = value_buffers[0].shape[2]
    PARTS: constexpr = len(value_buffers)
    MIXED: constexpr = accumulator_layout(SIZE, 16)
    head, heads = gl.program_id(1), gl.num_programs(1)
    first_query, count = gl.load(tile), gl.load(tile + TILE_QUERIES)
    lead, key_count = gl.load(tile + TILE_LEAD), gl.load(tile + TILE_KEYS)
    resumes, ends = gl.load(tile + TILE_RESUMES) != 0, gl.load(tile + TILE_ENDS) != 0
    rows = 64 * HALF + gl.arange(0, 64, gl.SliceLayout(1, accumulator_layout(BLOCK, 16)))
    peak = gl.load(lse + (first_query + rows) * heads + head, (rows < count) & resumes, -1e30)
    mass = gl.full_like(peak, 1.0)  # under a peak of -1e30, the first visible key decays it to nothing
    mixed = ()  # type: Any
    for part in gl.static_range(PARTS):
        earlier = gl.zeros([64, SIZE], gl.float32, MIXED)
        if resumes:
            own = 64 * HALF + gl.arange(0, 64, gl.SliceLayout(1, MIXED))[:, None]
            starts = carried + (((first_query + own) * heads + head) * PARTS + part).to(gl.int64) * SIZE
            columns = gl.arange(0, SIZE, gl.SliceLayout(0, MIXED))[None, :]
            earlier = gl.load(starts + columns, own < count, 0.0).to(gl.float32)
        mixed += (earlier,)
    last_visible, blocks = gl.minimum(lead + rows, key_count - 1), gl.cdiv(key_count, BLOCK)
    unmasked = gl.maximum(gl.minimum(lead + 64 * HALF + 1, key_count) // BLOCK, 1)
    selection = ()  # type: Any
    if mask is not None:  # it is causal itself
        selection, unmasked = (mask, _mask_rows(mask_stride, tile, HALF, BLOCK)), blocks
        words = _mask_words(selection, 0, BLOCK)

    await_turn(queries_filled, 0)
    await_turn(keys_filled, 0)
    scores = warpgroup_mma_wait(0, deps=(_start_scores(shared, 0, HALF),))
    end_turn(keys_emptied, 0)
    if mask is not None:
        scores = _selected(scores, words)
    weights, decay, peak, mass = _soften(scores, peak, mass, last_visible, scale, mask is None)
    state = weights, decay, mixed, peak, mass
    state = _run_blocks(state, shared, signals, 1, unmasked, last_visible, scale, selection, HALF, False)
    if mask is None:
        state = _run_blocks(state, shared, signals, unmasked, blocks, last_visible, scale, (), HALF, True)
    weights, decay, mixed, peak, mass = state
    await_turn(values_filled, blocks - 1)
    prepared = _prepare_mix(weights, decay, mixed)
    done = warpgroup_mma_wait(0, deps=prepared[:1] + _start_mix(prepared[0], value_buffers, blocks - 1, prepared[1:]))

    gl.store(lse + (first_query + rows) * heads + head, peak + gl.log2(mass), (rows < count) & (ends == 0))
    inverse = gl.convert_layout(1.0 / mass, gl.SliceLayout(1, MIXED))[:, None]
    spent = query_buffers[0].index(HALF)
    for part in gl.static_range(PARTS):
        _write(done[1 + part] * inverse, spent, tile, results, out_scales, part, PARTS, HALF, POWER_OF_TWO)


@gluon.jit
def _buffers(parts: tensor, COUNT: constexpr) -> tensor:
    made = ()  # type: Any
    for part in gl.static_range(len(parts)):
        made += (buffers(parts[part], COUNT),)
    return made


@gluon.jit
def _attend(
    queries: tensor, keys: tensor, query_tails: tensor, key_tails: tensor, values: tensor, rotary_queries: tensor,
    rotary_keys: tensor, query_stride: tensor, key_stride: tensor, tiles: tensor, carried: tensor, lse: tensor,
    out: tensor, out_scales: tensor, scale: tensor, mask: tensor, mask_stride: tensor, PER_KEY: constexpr,
    KEY: constexpr, VALUE: constexpr, POWER_OF_TWO: constexpr, PDL: constexpr,
) -> None:
    tile, head = tiles + 8 * gl.program_id(0), gl.program_id(1)
    query_column, key_column = head * query_stride, head // PER_KEY * key_stride
    query_parts, key_parts, value_parts = (queries,), (keys,), (values,)  # type: Any, Any, Any
    query_columns, key_columns, value_columns = (query_column,), (key_column,), (key_column,)  # type: Any, Any, Any
    if key_tails is not None:
        query_parts, query_columns = query_parts + (query_tails,), query_columns + (query_column + 128,)
        key_parts, key_columns = key_parts + (key_tails,), key_columns + (key_column + 128,)
    if rotary_keys is not None:
        query_parts, query_columns = query_parts + (rotary_queries,), query_columns + (head * 64,)
        key_parts, key_columns = key_parts + (rotary_keys,), key_columns + (gl.to_tensor(0),)
    if VALUE > 128:
        value_parts, value_columns = value_parts + (values,), value_columns + (key_column + 128,)
    sources, columns = (query_parts, key_parts, value_parts), (query_columns, key_columns, value_columns)
    shared = _buffers(query_parts, 2), _buffers(key_parts, STAGES), _buffers(value_parts, STAGES)
    signals = barriers(1, 1), barriers(STAGES, 1), barriers(STAGES, 2), barriers(STAGES, 1), barriers(STAGES, 2)
    fence_async_shared()
    await_inputs(PDL)
    if gl.load(tile + TILE_QUERIES) == 0:
        return
    results = carried, lse, out
    gl.warp_specialize(
        [
            (_work, (shared, signals, tile, results, out_scales, scale, mask, mask_stride, 0, POWER_OF_TWO)),
            (_work, (shared, signals, tile, results, out_scales, scale, mask, mask_stride, 1, POWER_OF_TWO)),
            (_feed, (sources, columns, shared, signals, tile, KEY, VALUE)),
        ],
        [4, 1], [240, 24],
    )


def _side_by_side(heads: Tensor, rows: int, columns: int) -> Any:
    """[tokens, heads, size] as a matrix in which head h starts at column h * stride(1)."""
    tokens, count, size = heads.shape
    return tiled(heads.as_strided((tokens, (count - 1) * heads.stride(1) + size), (heads.stride(0), 1)), rows, columns)


def attend_prefill(launch: Launcher, heads: PrefillHeads, work: tuple[Any, ...], quant: Quant | None) -> None:
    (_, count, size), value = heads.queries.shape, heads.values.shape[2]
    block = PREFILL_TILE if value <= PART else 64  # keys at a time; wider values leave less room for scores

    def queries_and_keys(columns: int) -> tuple[Any, Any]:
        if columns <= 0:
            return None, None
        return _side_by_side(heads.queries, 64, columns), _side_by_side(heads.keys, block, columns)

    rotary: tuple[Any, Any] = None, None
    if heads.rotary_queries is not None and heads.rotary_keys is not None:
        rotary = _side_by_side(heads.rotary_queries, 64, 64), tiled(heads.rotary_keys, block, 64)
    launch(
        _attend, (len(work[0]), count), *queries_and_keys(min(size, PART)), *queries_and_keys(size - PART),
        _side_by_side(heads.values, block, min(value, PART)), *rotary, heads.queries.stride(1), heads.keys.stride(1),
        *work, PER_KEY=count // heads.keys.shape[1], KEY=size + (0 if heads.rotary_keys is None else 64), VALUE=value,
        POWER_OF_TWO=bool(quant and quant.power_of_two), num_warps=4, maxnreg=REGISTERS,
    )

"""Choosing each token's best scores exactly, in two passes over them and with no sort. Bound by one SM's reading.

A program folds its scores into COLUMNS columns, at least twice top-k. The top-k-th best of the columns' maxima is a
floor that at least top-k scores reach, and seldom more than COLUMNS. Those candidates fit in registers, where
a search finds the threshold. Where there are more, each round keeps the best so far and takes in the next of them.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from moesaic.kernels.gpu.cache_io import cache_slots
from moesaic.kernels.gpu.launcher import await_inputs, let_pass
from moesaic.kernels.gpu.pieces import LOWEST_KEY, SPAN_END, mask_place, ordered

UNROLLED = constexpr(4)  # lines of the fold in flight
GUESSES = constexpr(12)  # interpolation usually ends a search within these; after them it bisects


@triton.jit
def _value(key: tensor) -> tensor:
    size = tl.abs(key).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -size, size)


@triton.jit
def _threshold(keys: tensor, count: tensor, wanted: tensor, SURPLUS: constexpr) -> tuple[tensor, tensor]:
    """A key that `wanted` of the `count` keys reach, and how many do: at most SURPLUS more, unless they tie."""
    low, high = tl.min(tl.where(keys > LOWEST_KEY, keys, 2**31 - 1)), tl.max(keys)
    count, above, tries = tl.full((), count, tl.int32), 0, 0
    while (low < high) & (count > wanted + SURPLUS):
        guess = _value(low) + (_value(high) - _value(low)) * ((count - wanted - SURPLUS // 2) / (count - above))
        halfway = (low >> 1) + (high >> 1) + ((low | high) & 1)
        middle = tl.where(tries < GUESSES, tl.minimum(tl.maximum(ordered(guess), low + 1), high), halfway)
        reached = tl.sum((keys >= middle).to(tl.int32))
        enough = reached >= wanted
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
        count, above, tries = tl.where(enough, reached, count), tl.where(enough, above, reached), tries + 1
    return low, count


@triton.jit
def _line(scores: tensor, start: tensor, length: tensor, COLUMNS: constexpr) -> tuple[tensor, tensor]:
    places = start + tl.arange(0, COLUMNS)
    # A row of scores is a multiple of 16 long, and a mask that says so leaves the loads wide.
    return tl.load(scores + places, places < tl.cdiv(length, 16) * 16, 0.0), places < length


@triton.jit
def _floor(scores: tensor, length: tensor, TOP_K: constexpr, COLUMNS: constexpr) -> tensor:
    peaks = tl.full((COLUMNS,), -float("inf"), tl.float32)
    for start in range(0, length, UNROLLED * COLUMNS):
        for line in tl.static_range(UNROLLED):
            values, present = _line(scores, start + line * COLUMNS, length, COLUMNS)
            peaks = tl.maximum(peaks, tl.where(present, values, -float("inf")))
    key, _ = _threshold(ordered(peaks), COLUMNS, TOP_K, TOP_K // 8)
    return _value(key)


@triton.jit
def _list_candidates(scores: tensor, length: tensor, floor: tensor, candidates: tensor, COLUMNS: constexpr) -> tensor:
    """Each column marks its candidates in the bits of a word, so that one scan serves 32 lines. Returns their count."""
    found = 0
    for first in range(0, length, 32 * COLUMNS):
        marks, counts = tl.zeros((COLUMNS,), tl.int32), tl.zeros((COLUMNS,), tl.int32)
        for lines in range(0, tl.minimum(tl.cdiv(length - first, COLUMNS), 32), UNROLLED):
            for line in tl.static_range(UNROLLED):
                values, present = _line(scores, first + (lines + line) * COLUMNS, length, COLUMNS)
                # A NaN is a candidate too, or there might be too few.
                reaches = (present & ~(values < floor)).to(tl.int32)
                marks, counts = marks | (reaches << (lines + line)), counts + reaches
        places = found + tl.cumsum(counts) - counts
        for taken in range(tl.max(counts)):
            lowest = marks & -marks
            marked_line = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127
            tl.store(candidates + places + taken, first + marked_line * COLUMNS + tl.arange(0, COLUMNS), marks != 0)
            marks ^= lowest
        found += tl.sum(counts)
    return found


@triton.jit
def _best(keys: tensor, count: tensor, positions: tensor, TOP_K: constexpr) -> tensor:
    threshold, count = _threshold(keys, count, TOP_K, 0)
    chosen = keys >= threshold
    if count > TOP_K:
        better = tl.sum((keys > threshold).to(tl.int32))
        earliness = tl.where(keys == threshold, ordered(-positions.to(tl.float32)), LOWEST_KEY)
        latest, _ = _threshold(earliness, count - better, TOP_K - better, 0)
        chosen = (keys > threshold) | (earliness >= latest)
    return chosen


@triton.jit
def _choose(
    scores: tensor, candidates: tensor, length: tensor, TOP_K: constexpr, COLUMNS: constexpr
) -> tuple[tensor, tensor]:
    """COLUMNS positions, and which TOP_K of them have the best scores."""
    lanes, found = tl.arange(0, COLUMNS), length
    if length > COLUMNS:
        found = _list_candidates(scores, length, _floor(scores, length, TOP_K, COLUMNS), candidates, COLUMNS)
    places, chosen = lanes, lanes < 0
    for start in range(0, tl.maximum(found - TOP_K, 1), COLUMNS - TOP_K):
        if start > 0:
            tl.store(candidates + start + tl.cumsum(chosen.to(tl.int32)) - 1, places, chosen)
        tl.debug_barrier()
        present = start + lanes < found
        places = tl.load(candidates + start + lanes, present & (length > COLUMNS), lanes)
        keys = tl.where(present, ordered(tl.load(scores + places, present, 0.0)), LOWEST_KEY)
        chosen = _best(keys, tl.minimum(found - start, COLUMNS), places, TOP_K)
    return places, chosen


@triton.jit
def select_slots(
    scores: tensor, candidates: tensor, stride: tensor, rows: tensor, positions: tensor, page_table: tensor,
    table_stride: tensor, spans: tensor, of_token: tensor, out: tensor, TOP_K: constexpr, COLUMNS: constexpr,
    PAGE: constexpr, PDL: constexpr,
) -> None:
    token, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    row, length = tl.load(rows + token), tl.load(positions + token) + 1
    first_split, end_split = tl.load(of_token + token), tl.load(of_token + token + 1)
    await_inputs(PDL)
    tl.store(spans + 4 * (end_split - 1) + SPAN_END, tl.minimum(length, TOP_K), first_split < end_split)
    if length <= TOP_K:
        everything = cache_slots(page_table, table_stride, row, lanes, lanes < length, PAGE)
        tl.store(out + token * TOP_K + lanes, tl.where(lanes < length, everything, -1), lanes < TOP_K)
    else:
        places, chosen = _choose(scores + token * stride, candidates + token * stride, length, TOP_K, COLUMNS)
        slots = cache_slots(page_table, table_stride, row, places, chosen, PAGE)
        tl.store(out + token * TOP_K + tl.cumsum(chosen.to(tl.int32)) - 1, slots, chosen)


@triton.jit(do_not_specialize_on_alignment=["positions"])
def select_bits(
    scores: tensor, candidates: tensor, stride: tensor, positions: tensor, out: tensor, TOP_K: constexpr,
    COLUMNS: constexpr, WORDS: constexpr, PDL: constexpr,
) -> None:
    token, words = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(WORDS))
    length = tl.load(positions + token) + 1
    await_inputs(PDL)
    tl.store(out + token * WORDS + words, 0, words < WORDS)
    tl.debug_barrier()
    places = tl.arange(0, COLUMNS)
    chosen = places < length
    if length > TOP_K:
        places, chosen = _choose(scores + token * stride, candidates + token * stride, length, TOP_K, COLUMNS)
    word, bit = mask_place(places)
    tl.atomic_or(out + token * WORDS + word, 1 << bit, chosen, "relaxed", "cta")


@triton.jit(do_not_specialize_on_alignment=["positions"])
def select_numbers(
    scores: tensor, candidates: tensor, stride: tensor, positions: tensor, out: tensor, RATIO: constexpr,
    TOP_K: constexpr, COLUMNS: constexpr, PDL: constexpr,
) -> None:
    """Among the compressed entries that are finished."""
    let_pass(PDL)
    token, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    await_inputs(PDL)
    length = (tl.load(positions + token) + 1) // RATIO
    if length <= TOP_K:
        tl.store(out + token * TOP_K + lanes, lanes, lanes < TOP_K)
    else:
        places, chosen = _choose(scores + token * stride, candidates + token * stride, length, TOP_K, COLUMNS)
        tl.store(out + token * TOP_K + tl.cumsum(chosen.to(tl.int32)) - 1, places, chosen)

"""Launching `four_bit_gemm.cu` and `mxfp4_to_fp8.cu`."""

import ctypes
import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.kernels.four_bit import E8M0, TILE_COLUMNS, TILE_ROWS, Packing
from moesaic.kernels.gpu.hopper.sources import clamping, cuda_source
from moesaic.kernels.gpu.launcher import Launcher
from moesaic.kernels.gpu.nvrtc import SHARED_BYTES, Shape, Source, addresses, tensor_map
from moesaic.kernels.operands import FP8, Activations, Weight

SCALE_DTYPES = (torch.bfloat16, torch.float16, torch.float32, E8M0, FP8)  # in the order of `Scales`
MOST_SLOTS, MOST_PARTS = 1024, 8
SHALLOW_DEPTH = 4  # in tiles
CLAIMED_DEPTH = 8  # with less, the feeders would wait for their claims


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "w", "x_scales", "out", "counts", "pairs", "places", "claims")),
        *((name, ctypes.c_int) for name in ("rows", "slots", "outputs", "row_bytes")),
        *((name, ctypes.c_int) for name in ("splits", "stacked", "read_once")),
    )


class _Copy(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_void_p) for name in ("tiles", "values", "scales")), ("depth", ctypes.c_int))


class Tiling(NamedTuple):
    """The kernel's constants of these names."""

    teams: int
    groups: int
    height: int
    tokens: int
    span: int
    stages: int = 8  # at most
    together: bool = False

    @property
    def weight_rows(self) -> int:
        return 64 * self.groups * self.height

    def span_for(self, packing: Packing) -> int:
        return math.gcd(self.span, packing.data_shape[1])


DECODE = Tiling(teams=4, groups=1, height=1, tokens=16, span=2)
LATENCY = DECODE._replace(together=True)
BATCH = Tiling(teams=2, groups=2, height=1, tokens=32, span=2)
MIXED = Tiling(teams=1, groups=4, height=1, tokens=64, span=2)
PREFILL = Tiling(teams=1, groups=2, height=2, tokens=128, span=1)
DENSE_BATCH = MIXED._replace(tokens=32)
# Fewer tiles, where each is only a few steps deep.
SHALLOW = Tiling(teams=2, groups=2, height=2, tokens=16, span=2)
SHALLOW_BATCH = SHALLOW._replace(tokens=32)
SHALLOW_MIXED = SHALLOW._replace(teams=1, tokens=64)
# With FP8 the rows take half the room, and every sum is held twice.
FP8_BATCH = Tiling(teams=1, groups=4, height=1, tokens=32, span=4)
FP8_MIXED = FP8_BATCH._replace(tokens=48)
FP8_PREFILL = Tiling(teams=1, groups=2, height=1, tokens=128, span=2)
FEW_TILES = Tiling(teams=2, groups=1, height=1, tokens=64, span=1)


class Rows(NamedTuple):
    """Where the rows of a GEMM are, as `Problem` in the kernel says."""

    height: int  # of the output, in each part
    expected: float  # of one weight matrix
    counts: Tensor | None = None
    pairs: Tensor | None = None
    places: Tensor | None = None
    stacked: bool = False
    claims: Tensor | None = None  # for experts


def takes(weight: Weight, gated: bool) -> bool:
    (*slots, height, depth), packing = weight.shape, weight.format.packing
    assert packing is not None
    aligned = height % (TILE_ROWS * (1 + gated)) == 0 and depth % (16 if packing.for_fp8 else 8) == 0
    whole_groups = not (packing.for_fp8 and packing.e2m1) or packing.group == 32
    return aligned and max(slots, default=1) <= MOST_SLOTS and whole_groups


def _has_parts(packing: Packing, tiling: Tiling, parts: int) -> bool:
    """Whether the depth gives so many parts, none of them short or empty."""
    steps = packing.data_shape[1] // tiling.span_for(packing)
    return steps >= 4 * parts and (parts - 1) * ceil_div(steps, parts) < steps


def _expert_tiling(packing: Packing, expected: float) -> Tiling:
    """With room for an expert's luck."""
    depth = packing.data_shape[1]
    if packing.for_fp8:
        if expected <= (8 if depth <= SHALLOW_DEPTH else 4):
            return DECODE
        return FP8_BATCH if expected <= 16 else FP8_MIXED if expected <= 40 else FP8_PREFILL
    if expected > 48:
        return PREFILL._replace(span=2) if depth <= 2 else PREFILL
    if depth <= SHALLOW_DEPTH:
        return SHALLOW if expected <= 4 else SHALLOW_BATCH if expected <= 16 else SHALLOW_MIXED
    return DECODE if expected <= 2 else BATCH if expected <= 16 else MIXED


def choose_tiling(weight: Weight, rows: Rows, sms: int, invariant: bool, may_split: bool = False) -> Tiling:
    packing = weight.format.packing
    assert packing is not None
    matrices = 1 if rows.counts is None else len(rows.counts) * min(rows.expected, 1)  # that have rows
    few_tiles = rows.expected <= 8 and matrices * packing.rows <= 2 * sms * LATENCY.weight_rows
    if few_tiles and not (invariant or may_split) and _has_parts(packing, LATENCY, LATENCY.teams):
        return LATENCY
    if rows.counts is not None:
        return _expert_tiling(packing, rows.expected)
    if rows.expected <= DECODE.tokens:
        return DECODE
    ladder = (FP8_BATCH, FP8_PREFILL) if packing.for_fp8 else (DENSE_BATCH, MIXED, PREFILL)
    tiling = next((each for each in ladder if rows.expected <= each.tokens), ladder[-1])
    parts = _splits(packing, tiling, int(rows.expected), sms) if may_split else 1
    return tiling if parts * _tiles(packing, tiling, int(rows.expected)) >= sms // 2 else FEW_TILES


def _tiles(packing: Packing, tiling: Tiling, rows: int) -> int:
    return ceil_div(max(rows, 1), tiling.tokens) * ceil_div(packing.rows, tiling.weight_rows)


def _splits(packing: Packing, tiling: Tiling, rows: int, sms: int) -> int:
    """Enough to give most teams some work."""
    useful = range(2, min(sms * tiling.teams // _tiles(packing, tiling, rows), MOST_PARTS) + 1)
    return max((parts for parts in useful if _has_parts(packing, tiling, parts)), default=1)


def _claims(packing: Packing, tiling: Tiling, rows: Rows) -> bool:
    return rows.claims is not None and tiling.teams == 1 and packing.data_shape[1] >= CLAIMED_DEPTH


def _by_map(packing: Packing, tiling: Tiling, rows: Rows) -> bool:
    """Small tiles are slower by TMA, and FP8 rows need their scales gathered anyway."""
    return rows.pairs is None and not packing.for_fp8 and tiling.tokens > DECODE.tokens and tiling.groups > 1


def _unpacking(name: str, packing: Packing, **macros: int) -> Source:
    return cuda_source(
        name, "four_bit.cuh", GROUP=packing.group, ZERO_POINTS=packing.zero_points, FP8=packing.for_fp8,
        SCALES=SCALE_DTYPES.index(packing.scale_dtype), TILE_BYTES=packing.data_shape[2], **macros,
    )


@functools.cache
def _source(
    packing: Packing, tiling: Tiling, gated: bool, slots: int, choices: int, invariant: bool, claims: bool, by_map: bool
) -> tuple[Source, int]:
    """With the shared memory that it needs."""
    tile_bytes, span, slots = packing.data_shape[2], tiling.span_for(packing), ceil_div(slots, 32) * 32
    row_bytes, unpacking_bytes = (128 + 4, 2048) if packing.for_fp8 else (256, 4 * span * tiling.tokens + 16)
    stage = tiling.teams * (span * (tiling.tokens * row_bytes + tiling.weight_rows // TILE_ROWS * tile_bytes) + 32)
    handed = tiling.together * (tiling.teams - 1) * tiling.weight_rows * tiling.tokens * 4
    tables = handed + unpacking_bytes + 8 * slots + 192
    stages = min((SHARED_BYTES - tables) // stage, tiling.stages)
    shared_bytes = stages * stage + tables
    source = _unpacking(
        "four_bit_gemm", packing, GATED=gated, SLOTS=slots, TEAMS=tiling.teams, GROUPS=tiling.groups,
        HEIGHT=tiling.height, TOKENS=tiling.tokens, SPAN=span, STAGES=stages, TOGETHER=tiling.together,
        CHOICES=choices, BY_WARP=not invariant, CLAIMS=claims, BY_MAP=by_map, ASKED_BYTES=shared_bytes,
    )
    return source, shared_bytes


def multiply(
    launch: Launcher, x: Activations, weight: Weight, gated: bool, rows: Rows, invariant: bool,
    may_split: bool = False, tiling: Tiling | None = None,
) -> Tensor:
    """[parts, rows.height, outputs]"""
    packing, sms = weight.format.packing, launch.free_sms
    assert packing is not None and x.data.is_contiguous() and packing.for_fp8 == (x.scale is not None)
    slots, may_split = 1 if rows.counts is None else len(rows.counts), may_split and not invariant
    tiling = tiling or choose_tiling(weight, rows, sms, invariant, may_split)
    choices = 1 if rows.places is None else rows.places.shape[1]
    claims, by_map = _claims(packing, tiling, rows), _by_map(packing, tiling, rows)
    source, shared_bytes = _source(packing, tiling, gated, slots, choices, invariant, claims, by_map)
    outputs, splits = packing.rows // (1 + gated), _splits(packing, tiling, int(rows.expected), sms) if may_split else 1
    out = x.data.new_empty(splits, rows.height, outputs, dtype=torch.bfloat16)

    def arguments() -> tuple[Any, ...]:
        problem = _Problem(
            *addresses(x.data, weight.data, x.scale, out, rows.counts, rows.pairs, rows.places, rows.claims),
            rows.pairs.shape[1] if rows.pairs is not None else rows.height // slots, slots, outputs,
            packing.columns * x.data.itemsize, splits, rows.stacked, rows.expected <= tiling.tokens,
        )
        return tensor_map(x.data, tiling.tokens // 4), problem

    threads = 128 * (1 + tiling.teams * tiling.groups)
    source = clamping(source, weight.format.swiglu_limit)
    launch.cuda(source, Shape((sms if rows.height else 0, 1), 1, threads, shared_bytes), arguments)
    return out


def copy_in_fp8(launch: Launcher, weight: Weight) -> Weight:
    """Of experts whose packing `has_fp8_form`."""
    (slots, rows, columns), packing = weight.shape, weight.format.packing
    assert packing is not None
    values = weight.data.new_empty(slots, rows, columns, dtype=FP8)
    scales = values.new_empty(slots, rows // TILE_COLUMNS, columns // TILE_COLUMNS, dtype=torch.float32)
    launch.cuda(
        _unpacking("mxfp4_to_fp8", packing), Shape((scales.numel(), 1), 1, 256, 32),
        lambda: (_Copy(*addresses(weight.data, values, scales), scales.shape[2]),),
    )
    return Weight(values, scales, weight.format._replace(block=(TILE_COLUMNS, TILE_COLUMNS), packing=None))

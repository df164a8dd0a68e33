"""Launching the kernels in CUDA C++ that decode over the paged KV cache."""

import ctypes
from typing import Any

from torch import Tensor

from moesaic.arithmetic import ceil_div, power_of_two
from moesaic.kernels.gpu.hopper.sources import cuda_source
from moesaic.kernels.gpu.launcher import Launcher
from moesaic.kernels.gpu.nvrtc import SHARED_BYTES, Shape, addresses, tensor_map
from moesaic.kernels.operands import KvSplits, Tokens

BLOCK_BYTES = 196 << 10  # of shared memory, which leaves the merge room to start
BESIDE_A_GEMM = 116 << 10  # fits an SM with a block of `skinny_gemm.cu`, but not with another of its own
WIDE_HEADERS = "attention.cuh", "wide_softmax.cuh"
FEW_HEADS = 16  # the most that `mla_fp8.cu` takes
NARROW_HEADS = 32  # the most that `mla_narrow.cu` takes
_POINTERS = ("queries", "kv_cache", "page_table", "of_worker", "spans", "partials", "lse")


class _PagedAttention(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _POINTERS),
        ("scale", ctypes.c_float),
        *((name, ctypes.c_int) for name in ("table_stride", "page_bits", "heads", "kv_heads", "step_tokens")),
    )


def _problem(
    queries: Tensor, kv_cache: Tensor, tokens: Tokens, kv_splits: KvSplits, partials: Tensor, lse: Tensor, scale: float,
    kv_heads: int,
) -> _PagedAttention:
    table, page_bits = tokens.page_table, tokens.page_size.bit_length() - 1
    places = addresses(queries, kv_cache, table, kv_splits.of_worker, kv_splits.spans, partials, lse)
    return _PagedAttention(*places, scale, table.stride(0), page_bits, queries.shape[1], kv_heads, len(tokens.rows))


def _wide_grid(heads: int, kv_splits: KvSplits) -> tuple[tuple[int, int], int]:
    """And the size of a cluster. A block takes 64 heads."""
    return (ceil_div(heads, 64), len(kv_splits.of_worker) - 1), 2 if 64 < heads <= 128 else 1


def decode_gqa(
    launch: Launcher, queries: Tensor, kv_cache: Tensor, tokens: Tokens, kv_splits: KvSplits, partials: Tensor,
    lse: Tensor, scale: float,
) -> None:
    """A block takes 16 heads."""
    (_, heads, size), fp8 = queries.shape, kv_cache.itemsize == 1
    kv_heads, teams = kv_cache.shape[1] // (2 * size), 1 + fp8
    stages = (64 << 10 if fp8 else 96 << 10) // (128 * size * kv_cache.itemsize)  # a second team needs room of its own

    def arguments() -> tuple[Any, ...]:
        return tensor_map(kv_cache, 64), _problem(queries, kv_cache, tokens, kv_splits, partials, lse, scale, kv_heads)

    source = cuda_source("gqa_decode", "attention.cuh", FP8=fp8, SIZE=size, STAGES=stages, ASKED_BYTES=BESIDE_A_GEMM)
    grid = kv_heads * ceil_div(heads // kv_heads, 16), len(kv_splits.of_worker) - 1
    launch.cuda(source, Shape(grid, 1, 128 * teams + 32, BESIDE_A_GEMM), arguments)


def decode_fp8_mla(
    launch: Launcher, queries: Tensor, kv_cache: Tensor, tokens: Tokens, kv_splits: KvSplits, partials: Tensor,
    lse: Tensor, scale: float,
) -> None:
    """With pages of any size."""
    heads = queries.shape[1]
    grid, blocks = _wide_grid(heads, kv_splits)

    def problem() -> _PagedAttention:
        return _problem(queries, kv_cache, tokens, kv_splits, partials, lse, scale, 1)

    if heads <= FEW_HEADS:
        source = cuda_source("mla_fp8", "attention.cuh", BLOCK_BYTES=BLOCK_BYTES)
        launch.cuda(source, Shape(grid, 1, 384, BLOCK_BYTES), lambda: (problem(),))
    else:
        source = cuda_source("mla_wide_fp8", *WIDE_HEADERS, BY_MAP=tokens.page_size >= 64, BLOCKS=blocks)
        shape = Shape(grid, blocks, 512, SHARED_BYTES)
        launch.cuda(source, shape, lambda: (tensor_map(kv_cache, 64), tensor_map(queries, 64), problem()))


def decode_narrow_mla(
    launch: Launcher, queries: Tensor, kv_cache: Tensor, tokens: Tokens, kv_splits: KvSplits, partials: Tensor,
    lse: Tensor, scale: float,
) -> None:
    heads, stage_bytes = power_of_two(queries.shape[1], 8), 3 * 64 * 128 + 16
    fixed_bytes = heads * (10 * 128 + 32) + 16
    stages = min((SHARED_BYTES - fixed_bytes) // stage_bytes, 7)
    shared_bytes = stages * stage_bytes + fixed_bytes

    def arguments() -> tuple[Any, ...]:
        problem = _problem(queries, kv_cache, tokens, kv_splits, partials, lse, scale, 1)
        return tensor_map(kv_cache, 64), tensor_map(queries, heads), problem

    source = cuda_source(
        "mla_narrow", "attention.cuh", leaves_room=True, HEADS=heads, STAGES=stages, ASKED_BYTES=shared_bytes
    )
    launch.cuda(source, Shape((len(kv_splits.of_worker) - 1, 1), 1, 192, shared_bytes), arguments)


def decode_wide_mla(
    launch: Launcher, queries: Tensor, kv_cache: Tensor, tokens: Tokens, kv_splits: KvSplits, partials: Tensor,
    lse: Tensor, scale: float,
) -> None:
    def arguments() -> tuple[Any, ...]:
        problem = _problem(queries, kv_cache, tokens, kv_splits, partials, lse, scale, 1)
        return tensor_map(kv_cache, 64), tensor_map(queries, 64), tensor_map(partials, 16), problem

    shape = Shape(*_wide_grid(queries.shape[1], kv_splits), 384, SHARED_BYTES)
    launch.cuda(cuda_source("mla_wide", *WIDE_HEADERS), shape, arguments)

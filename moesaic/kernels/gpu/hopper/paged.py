"""Launching `gqa_fp8.cu`, `mla_fp8.cu` and `mla_narrow.cu`."""

import ctypes
from typing import Any

from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.kernels.gpu.hopper.sources import cuda_source
from moesaic.kernels.gpu.launcher import Launcher, power_of_two
from moesaic.kernels.gpu.nvrtc import SHARED_BYTES, Shape, addresses, tensor_map
from moesaic.kernels.operands import KvSplits, Tokens

BLOCK_BYTES = 196 << 10  # of shared memory, which leaves the merge room to start
NARROW_HEADS = 32  # the most that `mla_narrow.cu` takes
_POINTERS = ("queries", "kv_cache", "page_table", "of_worker", "spans", "partials", "lse")


class _PagedAttention(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _POINTERS),
        ("scale", ctypes.c_float),
        *((name, ctypes.c_int) for name in ("table_stride", "page_bits", "heads", "kv_heads")),
    )


def _problem(
    queries: Tensor, kv_cache: Tensor, tokens: Tokens, kv_splits: KvSplits, partials: Tensor, lse: Tensor, scale: float,
    kv_heads: int,
) -> _PagedAttention:
    table, page_bits = tokens.page_table, tokens.page_size.bit_length() - 1
    places = addresses(queries, kv_cache, table, kv_splits.of_worker, kv_splits.spans, partials, lse)
    return _PagedAttention(*places, scale, table.stride(0), page_bits, queries.shape[1], kv_heads)


def decode_fp8_cache(
    launch: Launcher, queries: Tensor, kv_cache: Tensor, tokens: Tokens, kv_splits: KvSplits, partials: Tensor,
    lse: Tensor, scale: float,
) -> None:
    """A block takes 16 heads."""
    _, heads, size = queries.shape
    is_mla = size == kv_cache.shape[1]
    kv_heads = 1 if is_mla else kv_cache.shape[1] // (2 * size)

    def arguments() -> tuple[Any, ...]:
        problem = _problem(queries, kv_cache, tokens, kv_splits, partials, lse, scale, kv_heads)
        return (problem,) if is_mla else (tensor_map(kv_cache, 64), problem)

    name, threads = ("mla_fp8", 384) if is_mla else ("gqa_fp8", 288)
    source = cuda_source(name, "attention.cuh", SIZE=size, BLOCK_BYTES=BLOCK_BYTES)
    grid = kv_heads * ceil_div(heads // kv_heads, 16), len(kv_splits.of_worker) - 1
    launch.cuda(source, Shape(grid, 1, threads, BLOCK_BYTES), arguments)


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

    source = cuda_source("mla_narrow", "attention.cuh", HEADS=heads, STAGES=stages, ASKED_BYTES=shared_bytes)
    launch.cuda(source, Shape((len(kv_splits.of_worker) - 1, 1), 1, 192, shared_bytes), arguments)

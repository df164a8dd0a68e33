"""Launching `compressed_attention.cu` and `score_entries.cu`."""

import ctypes

import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div, power_of_two
from moesaic.kernels.gpu.hopper.sources import QUANT_GROUPS, cuda_source
from moesaic.kernels.gpu.launcher import Launcher
from moesaic.kernels.gpu.nvrtc import Shape, addresses
from moesaic.kernels.gpu.pieces import LOG2_E
from moesaic.kernels.operands import Activations, Rotary, Tokens
from moesaic.kernels.reference.compressed import Entries, EntryFormat, Heads, Recent, RunTokens, Span

VECTORS, INDEX_KEYS = EntryFormat(512, 64, torch.uint8), EntryFormat(128, 0, torch.uint8)
ATTENTION_BYTES, SCORING_BYTES = 210 << 10, 35 << 10  # of shared memory


class _Attention(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("queries", "ring", "fresh", "cache", "rows", "positions", "before")),
        *((name, ctypes.c_void_p) for name in ("after", "page_table", "chosen", "angles", "sinks", "out", "scales")),
        *((name, ctypes.c_float) for name in ("eps", "scale")),
        *((name, ctypes.c_int) for name in ("ring_length", "fresh_stride", "span", "to_run_end", "table_stride")),
        *((name, ctypes.c_int) for name in ("chosen_stride", "most_chosen", "ratio", "heads", "per_group")),
        ("power_of_two", ctypes.c_int),
    )


class _Scoring(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("queries", "weights", "cache", "rows", "positions", "table", "scores")),
        *((name, ctypes.c_int) for name in ("heads", "weights_stride", "table_stride", "stride", "top_k", "ratio")),
    )


def attends(format: EntryFormat, rotary: Rotary, out: Activations) -> bool:
    whole_groups = out.quant is None or out.quant.group in QUANT_GROUPS
    return format == VECTORS and rotary.table.shape[1] == VECTORS.exact and whole_groups


def _splits(blocks: int, sms: int) -> int:
    """Large clusters cannot use all of the SMs, since each must lie within one of the GPU's parts."""
    return 4 if 8 * blocks <= sms else 2 if 2 * blocks <= sms else 1


def attend(
    launch: Launcher, queries: Tensor, heads: Heads, window: Recent, span: Span, runs: RunTokens, rotary: Rotary,
    entries: Entries | None, chosen: Tensor | None, out: Activations,
) -> None:
    (count, all_heads, size), tokens, quant = queries.shape, runs.tokens, out.quant
    cache, ratio = (None, 1) if entries is None else (entries.cache, entries.ratio)
    splits = _splits(power_of_two(count) * ceil_div(all_heads, 64), launch.gpu.sm_count)

    def arguments() -> tuple[_Attention]:
        listed = (0, 0) if chosen is None else (chosen.stride(0), chosen.shape[1])
        problem = _Attention(
            *addresses(queries, *window, cache, tokens.rows, tokens.positions, runs.before, runs.after),
            *addresses(tokens.page_table, chosen, rotary.table, heads.sinks, out.data, out.scale), heads.eps,
            size**-0.5 * LOG2_E, window.ring.shape[1], window.fresh.stride(0), *span, tokens.page_table.stride(0),
            *listed, ratio, all_heads, all_heads // heads.groups, bool(quant and quant.power_of_two),
        )
        return (problem,)

    source = cuda_source(
        "compressed_attention", "attention.cuh", "wide_softmax.cuh", ENTRY_BYTES=VECTORS.width,
        PER_PAGE=tokens.page_size // ratio, SPLITS=splits, GROUP=quant.group if quant else 0,
        ASKED_BYTES=ATTENTION_BYTES,
    )
    launch.cuda(source, Shape((count * splits, ceil_div(all_heads, 64)), splits, 512, ATTENTION_BYTES), arguments)


def scores(queries: Tensor, weights: Tensor, keys: Entries, tokens: Tokens) -> bool:
    fits = keys.format == INDEX_KEYS and queries.shape[1] <= 64 and tokens.page_size > keys.ratio
    return fits and weights.dtype == torch.float32


def score(
    launch: Launcher, queries: Tensor, weights: Tensor, keys: Entries, tokens: Tokens, top_k: int, out: Tensor
) -> None:
    (count, heads, _), stride = queries.shape, out.shape[1]

    def arguments() -> tuple[_Scoring]:
        places = addresses(queries, weights, keys.cache, tokens.rows, tokens.positions, tokens.page_table, out)
        return (_Scoring(*places, heads, weights.stride(0), tokens.page_table.stride(0), stride, top_k, keys.ratio),)

    source = cuda_source(
        "score_entries", "attention.cuh", ENTRY_BYTES=INDEX_KEYS.width, PER_PAGE=tokens.page_size // keys.ratio,
        ASKED_BYTES=SCORING_BYTES,
    )
    splits = min(max(4 * launch.free_sms // count, 1), ceil_div(stride, 64))
    launch.cuda(source, Shape((count, splits), 1, 128, SCORING_BYTES), arguments)

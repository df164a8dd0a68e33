"""Launching `compressed_attention.cu`."""

import ctypes

import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.kernels.gpu.hopper.sources import cuda_source
from moesaic.kernels.gpu.launcher import Launcher
from moesaic.kernels.gpu.nvrtc import Shape, addresses
from moesaic.kernels.gpu.pieces import LOG2_E
from moesaic.kernels.operands import Rotary
from moesaic.kernels.reference.compressed import Entries, EntryFormat, Recent, RunTokens, Span

FORMAT = EntryFormat(512, 64, torch.uint8)
ASKED_BYTES = 210 << 10  # of shared memory


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("queries", "ring", "fresh", "cache", "rows", "positions", "before")),
        *((name, ctypes.c_void_p) for name in ("after", "page_table", "chosen", "angles", "partials", "lse")),
        *((name, ctypes.c_float) for name in ("eps", "scale")),
        *((name, ctypes.c_int) for name in ("ring_length", "fresh_stride", "span", "to_run_end", "table_stride")),
        *((name, ctypes.c_int) for name in ("chosen_stride", "most_chosen", "ratio", "per_page", "heads", "splits")),
    )


def takes(format: EntryFormat, rotary: Rotary) -> bool:
    return format == FORMAT and rotary.table.shape[1] == FORMAT.exact


def attend(
    launch: Launcher, queries: Tensor, eps: float, window: Recent, span: Span, runs: RunTokens, rotary: Rotary,
    entries: Entries | None, chosen: Tensor | None, partials: Tensor, lse: Tensor,
) -> None:
    (count, splits, heads), tokens = lse.shape, runs.tokens
    cache, ratio = (None, 1) if entries is None else (entries.cache, entries.ratio)

    def arguments() -> tuple[_Problem]:
        listed = (0, 0) if chosen is None else (chosen.stride(0), chosen.shape[1])
        problem = _Problem(
            *addresses(queries, *window, cache, tokens.rows, tokens.positions, runs.before, runs.after),
            *addresses(tokens.page_table, chosen, rotary.table, partials, lse), eps, FORMAT.size**-0.5 * LOG2_E,
            window.ring.shape[1], window.fresh.stride(0), *span, tokens.page_table.stride(0), *listed, ratio,
            tokens.page_size // ratio, heads, splits,
        )
        return (problem,)

    source = cuda_source("compressed_attention", "fp8_cache.cuh", ENTRY_BYTES=FORMAT.width, ASKED_BYTES=ASKED_BYTES)
    launch.cuda(source, Shape((count * splits, ceil_div(heads, 64)), 1, 384, ASKED_BYTES), arguments)

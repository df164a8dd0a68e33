"""FlashMLA's dense decoding."""

import importlib
import inspect

from torch import Tensor

from moesaic.kernels.gpu.launcher import Launcher
from moesaic.kernels.operands import KvSplits, Tokens

SLAB_TOKENS = 1024  # the library keeps an fp32 result for every token, which would be gigabytes in a large step


def _pdl_barrier(beside: Tensor) -> None:
    """A kernel without PDL: it starts when all before it have ended, and ends before the next starts."""
    beside.new_ones(1)


class FlashMla:
    """Dense MLA decoding over a BF16 KV cache with pages of 64."""

    def __init__(self, launch: Launcher) -> None:
        self._launch = launch
        self._library = importlib.import_module("flash_mla")
        # Builds that still have the dense Hopper kernel keep it behind this argument.
        legacy = "use_legacy" in inspect.signature(self._library.flash_mla_with_kvcache).parameters
        self._options = {"use_legacy": True} if legacy else {}

    def __call__(self, queries: Tensor, kv_cache: Tensor, tokens: Tokens, kv_splits: KvSplits, scale: float) -> Tensor:
        count, heads, _ = queries.shape
        if self._launch.only_compiles:
            return queries.new_empty(count, heads, 512)
        slabs = [slice(first, first + SLAB_TOKENS) for first in range(0, count, SLAB_TOKENS)]
        if not (memo := kv_splits.memo):
            lasts = tokens.positions[:count]
            memo["table"] = tokens.page_table.index_select(0, tokens.rows[:count])
            memo["lengths"] = 1 + (lasts.where(kv_splits.of_token.diff() > 0, 0) if kv_splits.roomy else lasts)
            memo["schedules"] = [self._library.get_mla_metadata()[0] for _ in slabs]

        def attend(slab: slice, schedule: object) -> Tensor:
            mixed: Tensor = self._library.flash_mla_with_kvcache(
                queries[slab, None], kv_cache.view(-1, 64, 1, 576), memo["table"][slab], memo["lengths"][slab], 512,
                schedule, softmax_scale=scale, **self._options,
            )[0]
            return mixed[:, 0]

        # The library's first kernel uses PDL, but reads the queries without waiting for ours to write them.
        _pdl_barrier(queries)
        if len(slabs) == 1:
            out = attend(slabs[0], memo["schedules"][0]).contiguous()
            _pdl_barrier(out)  # its second may end without waiting for the first
            return out
        out = queries.new_empty(count, heads, 512)
        for slab, schedule in zip(slabs, memo["schedules"], strict=True):
            out[slab] = attend(slab, schedule)
        return out

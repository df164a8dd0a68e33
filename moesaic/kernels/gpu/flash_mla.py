"""FlashMLA's dense decoding."""

import importlib
import inspect

from torch import Tensor

from moesaic.kernels.gpu.launcher import Launcher
from moesaic.kernels.operands import Segments, Tokens

SLAB_TOKENS = 1024  # the library keeps an fp32 result for every token, which would be gigabytes in a large step


def _break_chain(beside: Tensor) -> None:
    """A kernel that is not chained: it starts when all before it have ended, and ends before the next starts."""
    beside.new_ones(1)


class FlashMla:
    """Dense MLA decoding over a BF16 cache with pages of 64."""

    def __init__(self, launch: Launcher) -> None:
        self._launch = launch
        self._library = importlib.import_module("flash_mla")
        # Builds that still have the dense Hopper kernel keep it behind this argument.
        legacy = "use_legacy" in inspect.signature(self._library.flash_mla_with_kvcache).parameters
        self._options = {"use_legacy": True} if legacy else {}

    def __call__(self, queries: Tensor, cache: Tensor, tokens: Tokens, segments: Segments, scale: float) -> Tensor:
        count, heads, _ = queries.shape
        if self._launch.only_compiles:
            return queries.new_empty(count, heads, 512)
        slabs = [slice(first, first + SLAB_TOKENS) for first in range(0, count, SLAB_TOKENS)]
        if not (memo := segments.memo):
            lasts = tokens.positions[:count]
            memo["table"] = tokens.page_table.index_select(0, tokens.rows[:count])
            memo["lengths"] = 1 + (lasts.where(segments.of_token.diff() > 0, 0) if segments.roomy else lasts)
            memo["schedules"] = [self._library.get_mla_metadata()[0] for _ in slabs]

        def attend(slab: slice, schedule: object) -> Tensor:
            mixed: Tensor = self._library.flash_mla_with_kvcache(
                queries[slab, None], cache.view(-1, 64, 1, 576), memo["table"][slab], memo["lengths"][slab], 512,
                schedule, softmax_scale=scale, **self._options,
            )[0]
            return mixed[:, 0]

        # The library's first kernel is chained, but reads the queries without waiting for ours to write them.
        _break_chain(queries)
        if len(slabs) == 1:
            out = attend(slabs[0], memo["schedules"][0]).contiguous()
            _break_chain(out)  # its second may end without waiting for the first
            return out
        out = queries.new_empty(count, heads, 512)
        for slab, schedule in zip(slabs, memo["schedules"], strict=True):
            out[slab] = attend(slab, schedule)
        return out

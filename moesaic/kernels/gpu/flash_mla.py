"""FlashMLA's dense decoding."""

import importlib
import inspect

import torch
from torch import Tensor

from moesaic.kernels.gpu.launcher import Launcher
from moesaic.kernels.operands import Segments, Tokens


class FlashMla:
    """Dense MLA decoding over a BF16 cache with pages of 64."""

    def __init__(self, launch: Launcher) -> None:
        self._launch = launch
        self._library = importlib.import_module("flash_mla")
        # Builds that still have the dense Hopper kernel keep it behind this argument.
        legacy = "use_legacy" in inspect.signature(self._library.flash_mla_with_kvcache).parameters
        self._options = {"use_legacy": True} if legacy else {}

    def __call__(self, queries: Tensor, cache: Tensor, tokens: Tokens, segments: Segments, scale: float) -> Tensor:
        count = len(queries)
        if self._launch.only_compiles:
            return torch.empty_like(queries[..., :512]).contiguous()
        if not segments.memo:
            segments.memo["table"] = tokens.page_table.index_select(0, tokens.rows[:count])
            lasts = tokens.positions[:count]
            segments.memo["lengths"] = 1 + (lasts.where(segments.of_token.diff() > 0, 0) if segments.roomy else lasts)
            segments.memo["schedule"] = self._library.get_mla_metadata()[0]
        mixed, _ = self._library.flash_mla_with_kvcache(
            queries[:, None], cache.view(-1, 64, 1, 576), segments.memo["table"], segments.memo["lengths"], 512,
            segments.memo["schedule"], softmax_scale=scale, **self._options,
        )
        result: Tensor = mixed[:, 0].contiguous()
        return result

"""DeepGEMM and FlashMLA, where they are installed."""

import importlib
import inspect
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from moesaic.kernels.gpu.launcher import Launcher
from moesaic.kernels.gpu.rows import GpuRowOps
from moesaic.kernels.operands import Quant, Rows, Segments, Tokens, Weight


@dataclass(frozen=True)
class DeepGemm:
    """Dense and contiguous grouped FP8 products."""

    ops: GpuRowOps
    library: ModuleType
    name: str = "deep_gemm"

    @staticmethod
    def load(ops: GpuRowOps) -> "DeepGemm":
        return DeepGemm(ops, importlib.import_module("deep_gemm"))

    def takes(self, weight: Weight) -> bool:
        return weight.block == (128, 128) and weight.data.shape[-1] % 128 == 0 and weight.data.shape[-2] % 64 == 0

    def __call__(
        self, x: Rows, weight: Weight, gated: bool, quant: Quant | None, layout: tuple[Tensor, Tensor] | None = None,
        splits: int = 1,
    ) -> Rows:
        out = self.ops.empty_rows(len(x.data), weight.data.shape[-2]).data
        self.library.set_num_sms(self.ops.launch.free_cores)
        if self.ops.launch.only_compiles:
            pass  # the layout is garbage
        elif layout is None:
            self.library.fp8_gemm_nt(x[:2], weight[:2], out, compiled_dims="nk")
        else:
            self.library.m_grouped_fp8_gemm_nt_contiguous(x[:2], weight[:2], out, layout[0])
        return self.ops.activate(out, quant) if gated else Rows(out)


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
            segments.memo["lengths"] = tokens.positions[:count] + 1
            segments.memo["schedule"] = self._library.get_mla_metadata()[0]
        mixed, _ = self._library.flash_mla_with_kvcache(
            queries[:, None], cache.view(-1, 64, 1, 576), segments.memo["table"], segments.memo["lengths"], 512,
            segments.memo["schedule"], softmax_scale=scale, **self._options,
        )
        result: Tensor = mixed[:, 0].contiguous()
        return result

"""The GPU's implementation of every operation."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

import torch

from moesaic.kernels.gpu.experts import GpuExpertOps
from moesaic.kernels.gpu.indexer import GpuIndexerOps
from moesaic.kernels.gpu.launcher import Card, Launcher
from moesaic.kernels.gpu.parcels import GpuParcelOps
from moesaic.kernels.gpu.sampling import GpuSamplingOps
from moesaic.kernels.gpu.speculation import GpuSpeculationOps
from moesaic.kernels.gpu.tuning import Tile
from moesaic.kernels.twins import Kernels


class GpuKernels(GpuIndexerOps, GpuExpertOps, GpuParcelOps, GpuSamplingOps, GpuSpeculationOps, Kernels):
    def __init__(self, dtype: torch.dtype, device: torch.device, card: Card, tiles: Mapping[str, Tile]) -> None:
        super().__init__(dtype, device)
        self.launch = Launcher(card)
        self.tiles = tiles
        self.hopper = card.hopper and dtype == torch.bfloat16
        self.mla_library = None
        self.large = None
        if self.hopper:
            from moesaic.kernels.gpu.hopper.gemm import HopperGemm

            self.large = HopperGemm(self)

    def compiling(self) -> AbstractContextManager[None]:
        return self.launch.compiling()

    @property
    def only_compiles(self) -> bool:
        return self.launch.only_compiles

    def sparing(self, cores: int) -> AbstractContextManager[None]:
        return self.launch.sparing(cores)

    def describe(self) -> dict[str, str]:
        return {
            "gemm": "triton",
            "large_gemm": "triton" if self.large is None else self.large.name,
            "attention": "triton" if self.mla_library is None else "flashmla",
        }

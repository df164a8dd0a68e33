"""The GPU's implementation of every operation."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import torch

from moesaic.kernels.gpu.compressed import GpuCompressedOps
from moesaic.kernels.gpu.deep_gemm import DeepGemm
from moesaic.kernels.gpu.four_bit import GpuFourBitOps
from moesaic.kernels.gpu.hopper.gemm import HopperGemm
from moesaic.kernels.gpu.indexer import LIBRARY_HEADS, LIBRARY_TOKENS, GpuIndexerOps
from moesaic.kernels.gpu.int8_sums import GpuInt8SumOps
from moesaic.kernels.gpu.launcher import DeviceProperties, Launcher
from moesaic.kernels.gpu.packing import GpuPackingOps
from moesaic.kernels.gpu.qk_norm import GpuQkNormOps
from moesaic.kernels.gpu.rotated_queries import GpuRotatedQueryOps
from moesaic.kernels.gpu.sampling import GpuSamplingOps
from moesaic.kernels.gpu.speculation import GpuSpeculationOps
from moesaic.kernels.gpu.streams import GpuStreamOps
from moesaic.kernels.gpu.tensor_parallel import GpuTensorParallelOps
from moesaic.kernels.gpu.tuning import GemmConfig
from moesaic.kernels.reference import Kernels


class GpuKernels(
    GpuIndexerOps, GpuFourBitOps, GpuPackingOps, GpuQkNormOps, GpuSamplingOps, GpuSpeculationOps, GpuTensorParallelOps,
    GpuCompressedOps, GpuStreamOps, GpuInt8SumOps, GpuRotatedQueryOps, Kernels,
):
    def __init__(
        self, dtype: torch.dtype, device: torch.device, gpu: DeviceProperties, gemm_configs: Mapping[str, GemmConfig]
    ) -> None:
        super().__init__(dtype, device)
        self.launch = Launcher(gpu)
        self.gemm_configs = gemm_configs
        self.hopper = gpu.hopper and dtype == torch.bfloat16
        self.claims = torch.zeros(1, dtype=torch.int32, device=device)
        self.mla_library, self.always_mla_library = None, False
        self.gemm_library, self.always_gemm_library = None, False
        self.large = HopperGemm(self) if self.hopper else None

    @contextmanager
    def compiling(self) -> Iterator[None]:
        with self.launch.compiling():
            yield
            if isinstance(self.gemm_library, DeepGemm):  # while Triton's threads are at work
                self.gemm_library.build_wanted()

    @property
    def only_compiles(self) -> bool:
        return self.launch.only_compiles

    def reserving_sms(self, sms: int) -> AbstractContextManager[None]:
        return self.launch.reserving_sms(sms)

    def describe(self) -> dict[str, str]:
        large_gemm = attention = "triton"
        if self.gemm_library is not None:
            shapes = sum(config.library for config in self.gemm_configs.values())
            chosen = f"deep_gemm for {shapes} tuned shapes, else triton"
            large_gemm = "deep_gemm" if self.always_gemm_library else chosen
        if self.mla_library is not None:
            chosen = f"flashmla for sparse attention from {LIBRARY_HEADS} heads and {LIBRARY_TOKENS} tokens"
            attention = "flashmla" if self.always_mla_library else f"{chosen}, else triton"
        return {"gemm": "triton", "large_gemm": large_gemm, "attention": attention}

"""Every kernel in plain torch. These define what the GPU kernels compute, and they are the CPU path."""

from contextlib import AbstractContextManager, nullcontext

from moesaic.kernels.reference.compressed import CompressedOps
from moesaic.kernels.reference.experts import ExpertOps
from moesaic.kernels.reference.indexer import IndexerOps
from moesaic.kernels.reference.packing import PackingOps
from moesaic.kernels.reference.qk_norm import QkNormOps
from moesaic.kernels.reference.rotated_queries import RotatedQueryOps
from moesaic.kernels.reference.sampling import SamplingOps
from moesaic.kernels.reference.speculation import SpeculationOps
from moesaic.kernels.reference.streams import StreamOps
from moesaic.kernels.reference.tensor_parallel import TensorParallelOps


class Kernels(
    IndexerOps,
    ExpertOps,
    PackingOps,
    QkNormOps,
    RotatedQueryOps,
    SamplingOps,
    SpeculationOps,
    TensorParallelOps,
    CompressedOps,
    StreamOps,
):
    """The operations that a model is made of. `dtype` is that of activations."""

    invariant = False  # whether a token's results are the same bits in any batch; the engine then orders its sums too

    def compiling(self) -> AbstractContextManager[None]:
        """Within this, GPU kernels are compiled side by side and not run, so results are meaningless."""
        return nullcontext()

    @property
    def only_compiles(self) -> bool:
        return False

    def reserving_sms(self, sms: int) -> AbstractContextManager[None]:
        """Within this, large GEMMs leave `sms` SMs to the exchanges that run beside them."""
        return nullcontext()

    def describe(self) -> dict[str, str]:
        return {"gemm": "torch", "attention": "torch"}

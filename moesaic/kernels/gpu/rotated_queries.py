"""GQA's projection for large steps: `gemm.cu` rotates the queries, which saves writing and reading them again."""

from torch import Tensor

from moesaic.kernels.gpu.gemm import GpuGemmOps
from moesaic.kernels.gpu.hopper.gemm import Layout, rotates
from moesaic.kernels.operands import Activations, QueryRotation, Weight
from moesaic.kernels.reference.rotated_queries import RotatedQueryOps


class GpuRotatedQueryOps(GpuGemmOps, RotatedQueryOps):
    def linear_rotating(self, x: Activations, weight: Weight, rotation: QueryRotation) -> Tensor:
        assert self.large is not None
        layout = Layout((1, len(x.data)), len(x.data))
        out = self.large.run(self.fitted(x, weight), weight, False, None, layout, rotation=rotation)
        return out.data.unflatten(1, (-1, rotation.size))

    def pays_to_rotate(self, weight: Weight, rotation: QueryRotation) -> bool:
        own_kernel = weight.scale is not None and self.runs_whole(len(rotation.positions), weight)
        return super().pays_to_rotate(weight, rotation) and own_kernel and rotates(rotation)

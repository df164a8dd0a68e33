"""Hopper's GEMM for some tens of rows, at sizes that between them have every ragged edge."""

import pytest
import torch

from moesaic.kernels.operands import Activations, PartialSum, Settled
from tests.kernels.rig import REFERENCE, for_reference, mapped
from tests.kernels.test_gemm import FULL


@pytest.mark.parametrize("block", [None, FULL])
@pytest.mark.parametrize(
    ("matrices", "count", "outputs", "depth", "config", "dtype"),
    [
        (1, 128, 2112, 7168, (128, 1, 128, 7), torch.bfloat16),
        (1, 100, 40008, 656, (128, 1, 128, 1), torch.bfloat16),  # each block takes several tiles
        (1, 70, 200, 1424, (64, 2, 32, 4), torch.float32),
        (1, 17, 24, 16, (64, 1, 16, 1), torch.bfloat16),
        (3, 5, 328, 1168, (64, 1, 64, 2), torch.bfloat16),
        (8, 77, 1024, 1024, (64, 2, 64, 1), torch.float32),
        (2, 90, 2112, 7168, (128, 1, 128, 4), torch.bfloat16),  # a tile lies wholly past the last output
    ],
)
def test_it_matches_the_reference(gpu_rig, matrices, count, outputs, depth, config, dtype, block):
    from moesaic.kernels.gpu.hopper import medium_gemm
    from moesaic.kernels.gpu.tuning import MediumConfig

    weight = gpu_rig.weight(matrices, outputs, depth, block=block)
    x = gpu_rig.rows(matrices * count, weight)
    parts = medium_gemm.multiply(gpu_rig.kernels.launch, x, weight, dtype, MediumConfig(*config))
    for matrix, actual in enumerate(parts.float().sum(0).split(outputs, 1)):
        own = mapped(lambda rows, first=matrix * count: rows[first : first + count], x)
        expected = REFERENCE.linear(*for_reference((Activations(*own), mapped(lambda t, n=matrix: t[n], weight))))
        gpu_rig.check(actual, expected)


@pytest.mark.parametrize("block", [None, FULL])
@pytest.mark.parametrize(("outputs", "depth"), [(4096, 1024), (40960, 512)])  # in one round, and in three
def test_a_settled_input_is_multiplied_beside_a_kernel_whose_memory_the_result_takes(gpu_rig, outputs, depth, block):
    kernels, weight = gpu_rig.kernels, gpu_rig.weight(outputs, depth, block=block)
    x, terms = gpu_rig.rows(128, weight), gpu_rig.random(16, 128, outputs, dtype=torch.float32)

    def chain(between):
        kernels.linear(x, weight)
        kernels.reduce(PartialSum(terms))  # slow, and its result is freed at once
        between()
        return kernels.reduce_and_quantize(PartialSum(kernels.linear_split_k(Settled(*x), weight)), None).data

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    gpu_rig.check(expected, REFERENCE.linear(*for_reference((x, weight))))
    with torch.cuda.graph(graph):
        actual = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(actual, expected)

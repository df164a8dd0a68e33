"""The device cuts fixed splits where the host would, had it known the positions."""

import numpy as np
import pytest

from moesaic.attention.kv_splits import cut_fixed_kv_splits
from moesaic.kernels.operands import KvSplits, Tokens


@pytest.mark.parametrize(
    ("count", "padding", "workers", "coarseness"), [(9, 3, 20, 1), (0, 2, 3, 1), (30, 0, 7, 1), (30, 1, 9, 2)]
)
def test_shifted_tokens_get_the_segments_of_their_true_positions(rig, count, padding, workers, coarseness):
    from moesaic.kernels.gpu.invariant import InvariantGpuKernels

    usual, random = rig.kernels, np.random.default_rng(count)
    kernels = InvariantGpuKernels(usual.dtype, usual.device, usual.launch.gpu, {})
    rows, shifts = random.permutation(count), np.append(random.integers(0, 30, count), 0)
    planned = random.choice([1, 3, 4, 16, 64, 256, 1500], count) * coarseness * 64 - 64
    planned = np.maximum(planned - random.integers(0, 20, count), 0)  # just short of where splits double
    padded = np.pad(rows, (0, padding), constant_values=count), np.pad(planned, (0, padding))
    tokens = Tokens(*map(rig.integers, padded), None, 64)
    kv_splits = KvSplits(
        *map(rig.integers, cut_fixed_kv_splits(rows, planned, count + padding, workers, True, coarseness)),
        {},
        coarseness,
    )
    kernels.shift_tokens(tokens, kv_splits, rig.integers(shifts))

    spans, _, of_token = cut_fixed_kv_splits(rows, planned + shifts[rows], count + padding, workers, True, coarseness)
    assert kv_splits.of_token.tolist() == of_token.tolist()
    assert kv_splits.spans[: of_token[-1]].tolist() == spans[: of_token[-1]].tolist()
    of_worker = kv_splits.of_worker.cpu().numpy()
    assert (of_worker[0], of_worker[-1]) == (0, of_token[-1]) and (np.diff(of_worker) >= 0).all()
    lengths = np.append(0, np.cumsum(spans[:, 3] - spans[:, 2] + 64))
    assert np.diff(lengths[of_worker]).max() <= lengths[of_token[-1]] / workers + 2 * np.diff(lengths).max()

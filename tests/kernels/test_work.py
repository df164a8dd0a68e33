"""Attention's work lists."""

import numpy as np
import pytest

from moesaic.attention.work import START_UP_UNITS, cut_segments
from moesaic.kernels.operands import SEGMENT_UNIT


@pytest.mark.parametrize("seed", range(40))
def test_segments_cover_every_context_once_in_equal_shares(seed):
    random = np.random.default_rng(seed)
    count, padding, workers = random.integers(0, 40), random.integers(0, 4), random.integers(1, 140)
    lengths, rows = (2 ** random.uniform(0, 15, count)).astype(int), random.permutation(count)
    spans, of_worker, of_token = cut_segments(rows, lengths - 1, count + padding, workers)
    assert (len(spans), len(of_worker), len(of_token)) == (count + padding + workers, workers + 1, count + padding + 1)
    assert of_worker[0] == of_token[0] == 0 and (of_token[count:] == of_worker[-1]).all()
    for token, length in enumerate(lengths):
        owners, own_rows, begins, ends = spans[of_token[token] : of_token[token + 1]].T
        assert (owners == token).all() and (own_rows == rows[token]).all()
        assert [*begins, length] == [0, *ends] and (begins < ends).all() and not (begins % SEGMENT_UNIT).any()
    units = -(-(spans[:, 3] - spans[:, 2]) // SEGMENT_UNIT)
    share = -(-(units.sum() + count * START_UP_UNITS) // workers)
    assert all(units[of_worker[worker] : of_worker[worker + 1]].sum() <= share for worker in range(workers))

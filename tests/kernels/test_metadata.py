"""Attention's work lists."""

import numpy as np
import pytest

from moesaic.attention.context_chunks import cut_context_chunks
from moesaic.attention.kv_splits import START_UP_UNITS, WHOLE_CONTEXT_SLACK, cut_fixed_kv_splits, cut_kv_splits
from moesaic.kernels.operands import KV_SPLIT_UNIT, MAX_FIXED_KV_SPLITS, PREFILL_TILE


@pytest.mark.parametrize("seed", range(40))
def test_segments_cover_every_context_once_in_equal_shares(seed):
    random = np.random.default_rng(seed)
    count, padding, workers = random.integers(0, 40), random.integers(0, 4), random.integers(1, 140)
    lengths, rows = (2 ** random.uniform(0, 15, count)).astype(int), random.permutation(count)
    spans, of_worker, of_token = cut_kv_splits(rows, lengths - 1, count + padding, workers)
    assert (len(spans), len(of_worker), len(of_token)) == (count + padding + workers, workers + 1, count + padding + 1)
    assert of_worker[0] == of_token[0] == 0 and (of_token[count:] == of_worker[-1]).all()
    for token, length in enumerate(lengths):
        owners, own_rows, begins, ends = spans[of_token[token] : of_token[token + 1]].T
        assert (owners == token).all() and (own_rows == rows[token]).all()
        assert [*begins, length] == [0, *ends] and (begins < ends).all() and not (begins % KV_SPLIT_UNIT).any()
    units = -(-(spans[:, 3] - spans[:, 2]) // KV_SPLIT_UNIT)
    share = -(-(units.sum() + count * START_UP_UNITS) // workers) * WHOLE_CONTEXT_SLACK
    assert all(units[of_worker[worker] : of_worker[worker + 1]].sum() <= share for worker in range(workers))


@pytest.mark.parametrize(("count", "longest", "whole"), [(59, 3000, True), (59, 9000, False), (50, 3000, False)])
def test_contexts_stay_whole_where_that_shares_them_evenly(count, longest, whole):
    positions = np.append(np.linspace(2950, 3000, count - 1).astype(int), longest)[::-1]
    spans, of_worker, of_token = cut_kv_splits(np.arange(count), positions, count, 20)
    assert (of_token[-1] == count) == whole and of_worker[-1] == of_token[-1]
    assert (spans[:, 3] - spans[:, 2]).sum() == (positions + 1).sum()
    assert not whole or np.diff(of_worker).tolist() == [3] * 19 + [2]


@pytest.mark.parametrize(("units", "aligned"), [([64] * 16, True), ([120, 30, 28], True), ([65] * 15, False)])
def test_a_worker_has_one_split_unless_that_makes_the_longest_share_longer(units, aligned):
    positions = np.array(units) * KV_SPLIT_UNIT - 1
    spans, of_worker, _ = cut_kv_splits(np.arange(len(units)), positions, len(units), 66)
    assert (np.diff(of_worker).max() == 1) == aligned
    assert (spans[:, 3] - spans[:, 2]).max() <= -(-(sum(units) + len(units) * START_UP_UNITS) // 66) * KV_SPLIT_UNIT


@pytest.mark.parametrize("seed", range(20))
def test_fixed_segments_are_those_of_each_token_alone(seed):
    random = np.random.default_rng(seed)
    count, padding, workers = random.integers(0, 40), random.integers(1, 4), random.integers(1, 140)
    lengths, rows = (2 ** random.uniform(0, 17, count)).astype(int), random.permutation(count)
    spans, of_worker, of_token = cut_fixed_kv_splits(rows, lengths - 1, count + padding, workers, padded=True)
    assert (len(spans), len(of_worker)) == ((count + padding) * MAX_FIXED_KV_SPLITS, workers + 1)
    assert of_worker[0] == of_token[0] == 0 and (of_token[count:] == of_worker[-1]).all()
    for token, length in enumerate(lengths):
        owners, own_rows, begins, ends = spans[of_token[token] : of_token[token + 1]].T
        assert (owners == token).all() and (own_rows == rows[token]).all()
        assert [*begins, length] == [0, *ends] and (begins < ends).all() and not (begins % KV_SPLIT_UNIT).any()
        assert begins.tolist() == cut_fixed_kv_splits(rows[:1], np.array([length - 1]), 1, 1)[0][:, 2].tolist()
    costs = -(-(spans[:, 3] - spans[:, 2]) // KV_SPLIT_UNIT) + START_UP_UNITS
    share = costs[: of_worker[-1]].sum() / workers + costs.max()
    assert all(costs[of_worker[worker] : of_worker[worker + 1]].sum() <= share for worker in range(workers))


@pytest.mark.parametrize("seed", range(20))
def test_with_a_stretch_a_query_is_carried_at_its_multiples_only(seed):
    random, stretch = np.random.default_rng(seed), 3 * PREFILL_TILE
    starts, counts, limit = random.integers(0, 1500, 3), random.integers(1, 700, 3), random.integers(stretch, 3000)
    positions = np.concatenate([start + np.arange(count) for start, count in zip(starts, counts, strict=True)])
    visits = [[] for _ in positions]
    for number, (blocks, tiles) in enumerate(cut_context_chunks(np.arange(3), starts, counts, 0, limit, stretch)):
        assert len(blocks) <= -(-limit // PREFILL_TILE)
        for first, count, lead, first_key, keys, resumes, ends, _ in tiles:
            begin = blocks[first_key // PREFILL_TILE].position
            for index in range(count):
                visits[first + index].append((number, begin, begin + min(keys, lead + index + 1), resumes, ends))
    for position, own in zip(positions, visits, strict=True):
        begins = range(0, position + 1, stretch)
        expected = [(begin, min(begin + stretch, position + 1), begin > 0, begin == begins[-1]) for begin in begins]
        assert [visit[1:] for visit in own] == expected
        assert len({visit[0] for visit in own}) == len(own), "a pass cannot hand on to itself"

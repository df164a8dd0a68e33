import numpy as np
import torch

from moesaic.attention.kv_splits import cut_kv_splits
from moesaic.kernels.operands import KvSplits, SamplingMetadata, Tokens
from moesaic.kernels.reference.speculation import NO_DRAFT


def test_shifted_segments_cover_each_true_context_once(rig):
    rows, positions = np.array([0, 0, 2, 1] * 70 + [3, 3]), np.array([63, 64, 900, 5] * 70 + [0, 0])
    shifts = np.array([3, 0, 15, 0])
    kv_splits = KvSplits(*map(rig.integers, cut_kv_splits(rows[:279], positions[:279], 280, 50)), {})
    tokens = Tokens(rig.integers(rows), rig.integers(positions), None, 64)
    _, _, (wanted_tokens, wanted_splits, _) = rig.both("shift_tokens", tokens, kv_splits, rig.integers(shifts))
    assert tokens.positions.tolist() == wanted_tokens.positions.tolist() == (positions + shifts[rows]).tolist()
    assert kv_splits.spans.tolist() == wanted_splits.spans.tolist()
    owners, _, firsts, ends = kv_splits.spans.cpu().numpy().T
    assert np.bincount(owners, ends - firsts).tolist() == (tokens.positions[:279] + 1).tolist()


def test_the_longest_and_then_the_latest_match_is_continued(rig):
    cases = [
        ([1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 7, 7, 1, 2, 3], [4, 5, 6]),
        ([2, 3, 4, 0, 2, 3, 5, 6, 1, 2, 3], [5, 6, 1]),
        ([9, 1, 2, 1, 2], [1, 2, 1]),
        ([5, 5, 5], [5, 5, 5]),
        ([1, 2, 3, 2], [NO_DRAFT] * 3),
        ([0], [NO_DRAFT] * 3),
        ([1, 2, 3, 4, *range(10, 9000), 1, 2], [3, 4, 10]),
        ([*range(10, 9000), 4104, 4105, 4106], [4107, 4108, 4109]),
    ]
    table = torch.full((len(cases), 9008), 2)
    for row, (text, _) in enumerate(cases):
        table[row, : len(text)] = torch.tensor(text)
    shifts = [min(row, len(text) - 1) for row, (text, _) in enumerate(cases)]
    newest = [(row, len(text) - 1 - shifts[row]) for row, (text, _) in enumerate(cases)]
    table = rig.integers(table)
    _, _, copies = rig.both("draft_ngrams", table, rig.integers(newest[::-1]), rig.integers(shifts), 3)
    assert torch.equal(table.cpu(), copies[0])
    for row, (text, drafts) in enumerate(cases):
        assert table[row, : len(text) + 4].tolist() == [*text, *drafts, 2]


def test_a_run_stands_up_to_its_first_wrong_draft(rig):
    tokens = [7] + [1, 2, 3] + [1, 9, 3] + [-1, 2] + [4] * 16
    drafts = [7] + [1, 2, 3] + [1, 2, 3] + [NO_DRAFT, 2] + [4] * 16
    counts = [1, 3, 3, 2, 16]
    runs = rig.integers(np.stack([np.cumsum(counts) - counts, counts], 1))
    integers = [(4 - run, 100 * run + n, 0, 0, 0) for run, count in enumerate(counts) for n in range(count)]
    draws, cursors = SamplingMetadata(rig.integers(integers), None), rig.integers([8] * 6)
    lasts, expected, copies = rig.both("accept_drafts", *map(rig.integers, (tokens, drafts)), runs, draws, cursors)
    assert lasts.tolist() == expected.tolist() == [0, 3, 5, 7, 24]
    assert cursors.tolist() == copies[4].tolist() == [415, 300, 201, 102, 0, 8]

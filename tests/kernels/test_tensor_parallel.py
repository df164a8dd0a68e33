import pytest
import torch

from moesaic.config.layout import share
from moesaic.kernels.operands import Routing, SamplingMetadata
from tests.kernels.rig import REFERENCE, for_reference


def test_a_rank_keeps_its_own_slots(rig):
    routing = Routing(rig.integers(torch.randint(-1, 12, (90, 3))), rig.random(90, 3, dtype=torch.float32))
    here = (routing.topk_ids >= 4) & (routing.topk_ids < 8)
    for kept in rig.both("keep_slots", routing, range(4, 8))[:2]:
        assert kept.topk_ids.tolist() == torch.where(here, routing.topk_ids - 4, -1).tolist()
        assert kept.topk_weights.tolist() == (routing.topk_weights * here).tolist()


@pytest.mark.parametrize(("vocabulary", "ranks"), [(263, 3), (4100, 2)])  # the second leaves a rank an empty block
def test_shards_draw_the_tokens_that_whole_rows_do(rig, vocabulary, ranks):
    logits = rig.random(12, vocabulary, dtype=torch.float32) * 2
    logits[0, -1], logits[1, 3], logits[2], logits[3, [200, -1]] = torch.nan, torch.inf, -torch.inf, 99
    seeds = torch.randint(-(2**31), 2**31, (12, 2)).tolist()
    integers = rig.integers([(row, row % 4, 0, *seeds[row]) for row in range(12)])
    draws = SamplingMetadata(integers, rig.put(torch.tensor([(row % 3 * 0.8, 1.0, 0.0) for row in range(12)])))
    table = torch.ones(12, 4, dtype=torch.int32)
    expected = REFERENCE.sample(*for_reference((logits, draws)), table)
    assert expected[:4].tolist() == [-1, -1, -1, 200]
    shards = [share(vocabulary, ranks, rank, 16) for rank in range(ranks)]
    for kernels, place in ((rig.kernels, rig.put), (REFERENCE, for_reference)):
        own_logits, own_draws, own_table = place((logits, draws, torch.ones_like(table)))
        winners = [
            kernels.shard_winners(own_logits[:, ids.start : ids.stop].contiguous(), own_draws, ids[0], len(shards[0]))
            for ids in shards
        ]
        assert kernels.choose_winner(torch.stack(winners), own_draws, own_table).tolist() == expected.tolist()
        assert own_table.tolist() == table.tolist()

"""DeepSeek-V4 on several ranks, through odd chunks, prefix hits, preemption and a worker's death.

`python -m tests.deepseek_v4.offline layouts` runs every layout of 1, 2 and 4 ranks.
"""

import pytest

from tests.deepseek_v4.checkpoints import PAGE
from tests.models.agreement import assert_agrees, cramped_llm, greedy, random_tokens
from tests.speculation.test_outputs import OVERLAP, kill_a_worker_in_mid_run


def cramped(folder, tp, dp, ep, **settings):
    return cramped_llm(
        folder, tp, dp, ep, page_size=PAGE, max_total_tokens=5 * PAGE, chunked_prefill_size=37 * dp, **settings
    )


@pytest.mark.parametrize(("tp", "dp", "ep"), [(4, 1, 2)])
def test_layout(small, tp, dp, ep):
    prompt = random_tokens(4 * PAGE - 1, seed=1)
    with cramped(small, tp, dp, ep) as llm:
        (first,) = llm.generate(prompt, greedy(3), dp_rank=dp - 1)
        (next_turn,) = llm.generate(prompt + first.token_ids + [5], greedy(1, score_prompt=False), dp_rank=dp - 1)
        # Three prompts fit the first group's cache, but not with their outputs.
        crowd = llm.generate([random_tokens(12, seed) for seed in range(4)], greedy(6), dp_rank=[0, 0, 0, dp - 1])
        assert next_turn.cached_tokens == 4 * PAGE
        assert llm.server_info()["counters"]["preemptions"] > 0
    for completion in (first, next_turn, *crowd):
        assert_agrees(completion, small)


def test_overlap_and_rebalances_last_through_a_dead_worker(small):
    eplb = dict(enable_eplb=True, eplb_rebalance_num_iterations=2, eplb_min_gain=0, ep_num_redundant_experts=2)
    with cramped(small, 2, 2, 2, **eplb, **OVERLAP) as llm:
        kill_a_worker_in_mid_run(llm)
        completions = llm.generate([random_tokens(n, seed=n) for n in (45, 20, 7)], greedy(20), dp_rank=[0, 0, 1])
        counters = llm.server_info()["counters"]
    assert counters["worker_restarts"] == 1 and counters["eplb_experts_moved"] and counters["overlapped_steps"]
    for completion in completions:
        assert_agrees(completion, small)

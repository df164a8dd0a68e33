"""Reasoning is closed at its budget, with and without drafts, across preemptions and on several ranks."""

import pytest
import torch

from moesaic import SamplingParams
from moesaic.protocol.sampling import ThinkingBudget
from moesaic.protocol.steps import Admission, pack
from moesaic.worker.sampling.thinking_budget import ThinkingBudgets
from tests.models.agreement import cramped_llm
from tests.speculation.mtp import pattern

CLOSER = (200, 201, 202)


def forced_after(output, budget, barred=None):
    """The one token left, or None. What lies beyond the output in the table is a rejected draft."""
    table = torch.tensor([[*CLOSER, *output, *CLOSER]], dtype=torch.int32)
    budgets, logits = ThinkingBudgets(table), torch.zeros(1, 256)
    sampling = SamplingParams(thinking_budget=budget)
    budgets.admit(Admission(row=0, token_ids=pack(CLOSER), prompt_length=3, sampling=sampling, stop_token_ids=[]))
    if barred is not None:
        logits[0, barred] = -torch.inf
    length = torch.tensor([3 + len(output)], dtype=torch.int32)
    budgets.force(logits, torch.tensor([0]).numpy(), length.numpy() - 1, length)
    left = logits[0].isfinite().nonzero()
    return int(left) if len(left) == 1 else None


@pytest.mark.parametrize(
    ("output", "opener", "token"),
    [
        ([1, 1], (), None),
        ([1, 1, 1], (), 200),
        ([1, 1, 1, 200], (), 201),
        ([1, 200, 201], (), 202),
        ([1, 1, 1, *CLOSER], (), None),
        ([*CLOSER, 1], (), None),
        ([1, 99, 1], (), None),  # a tool call has begun
        ([1, 1, 1, 1, 1], (7,), None),  # it never began to reason
        ([10, 7, 1, 1], (7,), None),
        ([10, 7, 1, 1, 1], (7,), 200),
    ],
)
def test_what_is_forced(output, opener, token):
    assert forced_after(output, ThinkingBudget(3, CLOSER, opener, ((99,),))) == token


def test_a_grammars_mask_is_respected():
    assert forced_after([1, 1, 1], ThinkingBudget(3, CLOSER), barred=200) is None


def test_drafts_and_preemptions_change_nothing(trained):
    budgets = range(0, 16, 2)
    prompts = [pattern(n % 4, 1, 12 + n) for n in budgets]
    fields = {"max_tokens": 24, "temperature": 0, "ignore_eos": True}
    asked = [SamplingParams(thinking_budget=ThinkingBudget(n, CLOSER), **fields) for n in budgets]
    settings = {"max_total_tokens": 128, "speculative_algorithm": "NEXTN", "speculative_num_steps": 3}
    with cramped_llm(trained, 2, 1, 2, **settings) as llm:
        limited = llm.generate(prompts, asked)
        counters = llm.server_info()["counters"]
        free = llm.generate(prompts, SamplingParams(**fields))
    assert counters["preemptions"] and counters["speculative_accepted_tokens"]
    for budget, one, other in zip(budgets, limited, free, strict=True):
        assert one.token_ids[: budget + 3] == [*other.token_ids[:budget], *CLOSER]
        assert one.token_ids[budget + 3 : budget + 6] != list(CLOSER)

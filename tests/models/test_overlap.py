import random

import numpy as np
import pytest
import torch

from moesaic.attention.runs import Runs
from moesaic.config.settings import Settings
from moesaic.parallel.overlap import DECODE_SCHEDULE, PREFILL_SCHEDULE, Pause, interleave
from tests.models.agreement import assert_agrees, cramped_llm, greedy, random_tokens


def _stages(schedule, layers=3):
    """(micro-batch, the pause that it ran up to), in the order of running."""
    log = []

    def forward(name):
        for pause in list(Pause) * layers:
            log.append((name, pause))
            yield pause
        return name

    assert interleave([forward("a"), forward("b")], schedule) == ["a", "b"]
    return log


@pytest.mark.parametrize("schedule", [PREFILL_SCHEDULE, DECODE_SCHEDULE])
def test_every_exchange_spans_work_of_the_other_micro_batch(schedule):
    log = _stages(schedule)
    for at, (name, pause) in enumerate(log):
        done = [sum(entry[0] == each for entry in log[: at + 1]) for each in "ab"]
        assert done[0] >= done[1]
        if pause in (Pause.DISPATCHING, Pause.COMBINING) and log[at + 1][0] == name:
            assert (name, done[0]) == ("b", 15), "only the last layer can be left uncovered"


def test_decode_has_one_exchange_open_at_a_time():
    sender = None
    for name, pause in _stages(DECODE_SCHEDULE):
        if pause is Pause.DISPATCHING:
            assert sender is None
            sender = name
        elif pause is Pause.COMBINED:
            assert sender == name
            sender = None


def test_a_cut_keeps_every_token_in_order_and_within_the_room():
    rng = random.Random(0)
    for _ in range(200):
        counts = np.array([rng.choice([1, 1, 5, 300]) for _ in range(rng.randrange(6))], int)
        runs = Runs(np.arange(len(counts)), np.array([rng.randrange(9000) for _ in counts], int), counts)
        room = rng.randint(-(-runs.tokens // 2), runs.tokens + 1)
        cut = runs.middle(room)
        halves = runs.between(0, cut), runs.between(cut, runs.tokens)
        assert max(half.tokens for half in halves) <= room
        assert np.concatenate([half.positions for half in halves]).tolist() == runs.positions.tolist()
        assert [row for half in halves for row in np.repeat(half.rows, half.counts)] == [*np.repeat(runs.rows, counts)]


def test_a_long_prompt_is_cut_late_because_its_end_costs_more():
    assert 2200 < Runs(np.array([0]), np.array([0]), np.array([4096])).middle(4096) < 2300


@pytest.mark.parametrize(("tp", "dp", "ep"), [(3, 3, 3), (4, 2, 2)])
def test_overlap_on_equals_overlap_off(saved, tp, dp, ep):
    """One token on one group, a long prompt on another, and with three groups an idle one."""
    folder, prompts, results = saved("deepseek_v3"), [random_tokens(1, seed=1), random_tokens(150, seed=2)], []
    for overlap in (False, True):
        with cramped_llm(folder, tp, dp, ep, enable_two_batch_overlap=overlap, tbo_min_tokens=0) as llm:
            results.append(llm.generate(prompts, greedy(6)))
            counters = llm.server_info()["counters"]
        assert counters["overlapped_steps"] == counters["steps"] * overlap
    for off, on in zip(*results, strict=True):
        assert on.token_ids == off.token_ids
        scores = [[score.logprob for score in each.prompt_logprobs + each.logprobs] for each in (off, on)]
        torch.testing.assert_close(*scores, atol=1e-4, rtol=0)
        assert_agrees(on, folder)


def test_by_default_a_step_outside_the_graphs_must_be_far_larger_to_be_split():
    default, chosen = (Settings(model="m", enable_two_batch_overlap=True, tbo_min_tokens=n) for n in (None, 500))
    sizes = (128, 129, 2048, 4096)
    assert [default.splits(tokens) for tokens in sizes] == [False, True, True, True]
    assert [default.splits(tokens, launched=True) for tokens in sizes] == [False, False, False, True]
    assert [chosen.splits(tokens, launched=True) for tokens in sizes] == [False, False, True, True]


def test_small_steps_are_not_split(saved):
    folder = saved("qwen3_moe")  # it has a dense layer between two with experts
    with cramped_llm(folder, enable_two_batch_overlap=True, tbo_min_tokens=30) as llm:
        (completion,) = llm.generate([random_tokens(100, seed=3)], greedy(4))
        assert llm.server_info()["counters"]["overlapped_steps"] == 2  # chunks of 40, 40 and 20
    assert_agrees(completion, folder)

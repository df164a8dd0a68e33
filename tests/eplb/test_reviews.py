"""The scheduler's EPLB controller and the balancer, over workers that only count and hold a table."""

import json
import re

import numpy as np
import pytest

from moesaic.balancer import perform
from moesaic.cli.bench.models import write_config
from moesaic.config.errors import ConfigError
from moesaic.config.settings import Settings
from moesaic.eplb.expert_layout import ExpertLayout
from moesaic.eplb.placement import KEY, Placement
from moesaic.launch.prepare import prepare_job
from moesaic.protocol.commands import Answer, MoveExperts
from moesaic.protocol.steps import pack
from moesaic.scheduler.commands import CommandQueue
from moesaic.scheduler.experts import EplbController
from tests.checkpoints import edit_config

LAYERS, EXPERTS, RANKS = 8, 64, 8


@pytest.fixture
def make_job(tmp_path):
    sizes = dict(num_hidden_layers=LAYERS, n_routed_experts=EXPERTS, n_group=4, topk_group=2)
    edit_config(write_config("v3-rank", tmp_path), **sizes)
    usual = dict(tp_size=RANKS, ep_size=RANKS, ep_num_redundant_experts=8, eplb_rebalance_num_iterations=3)
    return lambda **changes: prepare_job(Settings(model=str(tmp_path), **usual | changes), weights=False)


class Workers:
    def __init__(self, job, nodes=1):
        self.job, self.commands, self.tasks, self.moves = job, CommandQueue(), [], []
        self.table = ExpertLayout.at_start(job, nodes).placement.table.copy()
        self.controller = EplbController(job, self.commands, self.tasks.append)
        self.controller.adopt(pack(self.table), nodes)

    def period(self, counts, crash_after=None):
        for _ in range(3):
            assert self.commands.take() is None
            self.controller.stepped()
        while command := self.commands.take():
            if not isinstance(command, MoveExperts):
                self.commands.answered(Answer({"counts": counts.tobytes()}))
                self.controller.hear_balancer(Answer(perform(self.job, self.tasks.pop())))
            elif len(self.moves) == crash_after:
                self.commands.abandon()
            else:
                self.moves.append(command.layers)
                self.table[command.layers] = command.rows
                self.commands.answered(Answer({"seconds": 0.001}))
        assert self.controller.table == pack(self.table)


def traffic(seed, tokens, drawn=0):
    """Counts for the seven layers with experts. The seed is the workload."""
    shares = np.random.default_rng(seed).dirichlet([2] * EXPERTS, LAYERS - 1)
    return np.random.default_rng([seed, drawn]).multinomial(tokens, shares)


def test_it_follows_a_change_of_workload_a_few_layers_at_a_time_and_then_rests(make_job):
    workers = Workers(make_job(enable_eplb=True, eplb_rebalance_layers_per_chunk=3))
    workers.period(traffic(0, 10**6))
    assert workers.moves == [[1, 2, 3], [4, 5, 6], [7]] and workers.controller.gauges["eplb_balance"] < 0.85
    assert workers.controller.counters["eplb_experts_moved"] == (workers.table != np.arange(72) % 64).sum()
    for period in range(14):
        workers.period(traffic(1, 10**6, period))
    assert workers.controller.gauges["eplb_balance"] > 0.98
    before = dict(workers.controller.counters)
    workers.period(traffic(1, 10**6, 99))
    assert workers.controller.counters == before | {"eplb_skipped_rebalances": before["eplb_skipped_rebalances"] + 1}


def test_the_noise_of_light_traffic_moves_far_fewer_experts_than_a_search_would(make_job):
    moved = []
    for min_gain in (0.07, 0):
        workers = Workers(make_job(enable_eplb=True, eplb_min_gain=min_gain, ep_num_redundant_experts=0))
        for period in range(10):
            workers.period(np.random.default_rng(period).multinomial(1000, np.full((7, EXPERTS), 1 / EXPERTS)))
        moved.append(workers.controller.counters["eplb_experts_moved"])
    assert 10 * moved[0] < moved[1]


def test_a_rebalance_that_a_restart_cuts_short_is_taken_up_by_the_next(make_job):
    workers = Workers(make_job(enable_eplb=True))
    workers.period(traffic(0, 10**6), crash_after=1)
    assert workers.moves == [[1, 2]] and workers.controller.counters["eplb_rebalances"] == 0
    workers.period(traffic(0, 10**6))
    assert workers.moves == [[1, 2], [3, 4], [5, 6], [7]] and workers.controller.counters["eplb_rebalances"] == 1


def test_the_hierarchical_policy_keeps_groups_on_nodes_from_the_start(make_job):
    workers = Workers(make_job(enable_eplb=True, eplb_policy="hierarchical"), nodes=2)
    for seed in range(3):
        nodes_of_groups = Placement(workers.table, EXPERTS).held(2).reshape(LAYERS, 2, 4, -1).any(3).sum(1)
        assert (nodes_of_groups == 1).all()
        workers.period(traffic(seed, 10**6))
    assert workers.moves
    with pytest.raises(ConfigError, match="Use --eplb-policy global"):
        ExpertLayout.at_start(workers.job, 8)


def test_the_start_takes_what_sglang_does(make_job):
    table = np.tile(np.arange(72)[::-1] % 64, (LAYERS, 1)).tolist()
    assert (
        ExpertLayout.at_start(make_job(init_expert_location=json.dumps({KEY: table})), 1).placement.table.tolist()
        == table
    )
    assert ExpertLayout.at_start(make_job(init_expert_location="trivial", ep_num_redundant_experts=0), 1).direct


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(ep_num_redundant_experts=3), "--ep-num-redundant-experts 3: 64 experts and 3 redundant ones do not fill"),
        (dict(init_expert_location="absent.json"), "--init-expert-location: Cannot read absent.json"),
        (dict(init_expert_location='{"counts": []}'), "has neither a placement"),
        (dict(init_expert_location='{"logical_count": [[1, 2]]}'), "1 layers of 2 experts, but the model has 8"),
        (dict(init_expert_location=json.dumps({KEY: [[*range(63)]] * 8})), "Layer 0 has no slot for expert 63"),
        (dict(init_expert_location=json.dumps({KEY: [[*range(64)]] * 8})), "Use --ep-num-redundant-experts 0"),
    ],
    ids=range(6),
)
def test_a_start_that_cannot_work_names_the_cause(make_job, settings, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        ExpertLayout.at_start(make_job(**settings), 1)

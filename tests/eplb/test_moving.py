"""A worker's end of balancing: the bytes that a move leaves, and where its router then sends tokens."""

import numpy as np
import pytest
import torch

from moesaic.cli.bench.models import write_config
from moesaic.config.settings import Settings
from moesaic.eplb.expert_layout import ExpertLayout
from moesaic.eplb.placement import Placement
from moesaic.kernels.reference import Kernels
from moesaic.launch.prepare import prepare_job
from moesaic.moe import moving
from moesaic.parallel.groups import Group, Groups
from moesaic.protocol.commands import MoveExperts
from moesaic.protocol.steps import StepHeader, pack
from moesaic.worker.experts import EplbWorker
from moesaic.worker.startup.loading import load_decoder, open_source
from tests.checkpoints import edit_config
from tests.models.ranks import on_ranks

CPU, STAGING = torch.device("cpu"), 40_000


@pytest.fixture
def make_job(tmp_path):
    sizes = dict(vocab_size=256, hidden_size=128, intermediate_size=128, num_attention_heads=2, q_lora_rank=128)
    sizes |= dict(num_hidden_layers=2, moe_intermediate_size=320, n_routed_experts=8, num_experts_per_tok=2)
    edit_config(write_config("v3-rank", tmp_path), **sizes)
    usual = dict(model=str(tmp_path), load_format="dummy", context_length=16, enable_eplb=True)
    return lambda tp, ep, redundant: prepare_job(
        Settings(**usual, tp_size=tp, attn_dp_size=tp, ep_size=ep, ep_num_redundant_experts=redundant), weights=False
    )


def load(job, groups, row):
    expert_layout = ExpertLayout.of(job, 1, Placement(np.array([row] * 2), 8))
    return load_decoder(job, groups, Kernels(torch.float32, CPU), open_source(job, CPU), expert_layout)


def shuffle_and_compare(this_rank, store, job):
    groups, rng, sound, staged = (
        Groups.connect(job.layout, this_rank.rank, store, CPU),
        np.random.default_rng(0),
        Group.all_to_all,
        [],
    )

    def exchange(group, rows, *more):
        arrived = sound(group, rows, *more)
        staged.append(rows.nbytes + arrived.tensor.nbytes)
        return arrived

    moving.STAGING_BYTES, Group.all_to_all = STAGING, exchange
    decoder = load(job, groups, np.arange(12) % 8)
    keeper = EplbWorker(decoder)
    keeper.prepare(moves=True)
    for _ in range(2):
        row = rng.permutation([*range(8), *rng.integers(8, size=4)]).tolist()
        keeper.move(MoveExperts([1], [row]))
        moved, loaded = decoder.layers[1].mlp, load(job, groups, row).layers[1].mlp
        for ours, theirs in zip(
            *((*moe.gate_up.tensors, *moe.down.tensors, *moe.router.replicas) for moe in (moved, loaded)), strict=True
        ):
            assert torch.equal(ours.float(), theirs.float())
    assert len(staged) > 10 and max(staged) <= 1.25 * STAGING  # slices are rounded up, which only tiny ones notice


@pytest.mark.parametrize(("tp", "ep"), [(4, 2), (8, 2)], ids=["unequal parts", "empty parts"])
def test_a_move_leaves_what_loading_would_within_its_staging(make_job, tp, ep):
    on_ranks(tp, shuffle_and_compare, make_job(tp, ep, 4))


def test_tokens_stay_near_only_while_the_groups_have_as_many_each(make_job):
    job = make_job(2, 2, 8)  # each rank holds every expert
    decoder = load(job, Groups.unconnected(job.layout, 1), np.arange(16) % 8)
    keeper, router = EplbWorker(decoder), decoder.layers[1].mlp.router
    tokens = torch.randn(128, generator=torch.Generator().manual_seed(0)).expand(100, -1)
    for group_tokens, kept in (([95, 100], 200), ([10, 100], 100), ([100, 100], 200)):
        keeper.begin(StepHeader(step=0, group_tokens=pack(group_tokens)))
        assert (router(tokens, torch.ones(100), None, None).topk_ids >= 8).sum() == kept

"""DeepEP's limits and memory, and the suite on a model of the library. test_fixed_shapes.py serves through it."""

import sys

import pytest
import torch

from moesaic.cli.bench.models import write_config
from moesaic.cli.main import main
from moesaic.config.errors import ConfigError
from moesaic.config.job import RankPlacement
from moesaic.config.settings import Settings
from moesaic.kernels.reference import Kernels
from moesaic.launch.prepare import prepare_job
from moesaic.models.memory import MemoryNeeds
from moesaic.moe import deepep_limits
from moesaic.moe.deepep import DeepEpDispatchers
from moesaic.moe.deepep_limits import Shape
from moesaic.parallel.groups import Groups
from moesaic.worker import main as worker
from moesaic.worker.limits import Limits, choose_limits, deepep_shape
from moesaic.worker.startup.capacity import GIB, working_bytes
from moesaic.worker.startup.dispatch_suite import Suite
from moesaic.worker.startup.dispatchers import check_nodes
from moesaic.worker.startup.warm_up import dummy_run
from tests.checkpoints import edit_config
from tests.models import deepep_stand_in
from tests.models.ranks import on_ranks


def v3(folder, **changes):
    edit_config(write_config("v3-rank", folder), **dict(n_routed_experts=256) | changes)
    return str(folder)


def make_job(model, ranks, **flags):
    layout = dict(tp_size=ranks, attn_dp_size=ranks, ep_size=ranks, moe_a2a_backend="deepep")
    return prepare_job(Settings(model=model, **layout | flags), weights=False)


@pytest.mark.parametrize(
    ("config", "flags", "status", "said"),
    [
        ({}, "32", 0, "low_latency mode for up to 256 tokens per rank, and normal mode for more"),
        ({}, "32 --enable-two-batch-overlap --tbo-min-tokens 100", 0, "up to 128 tokens"),
        ({}, "32 --attn-dp-size 8", 0, "up to 64 tokens"),
        ({}, "72", 0, "holds a step to 256 tokens per rank, since its other mode takes 2, 4, 8, 16"),
        (dict(hidden_size=1024), "8", 0, "normal mode, since its other mode takes a hidden size of 2048"),
        (dict(hidden_size=1024), "8 --deepep-mode low_latency", 2, "not 1024. Use --deepep-mode normal or"),
        (dict(hidden_size=8192), "8 --deepep-mode normal", 2, "below 8192"),
        (dict(num_experts_per_tok=12), "8 --deepep-mode low_latency", 2, "at most 11 experts per token"),
        (dict(num_experts_per_tok=9), "96 --deepep-mode normal", 2, "at most 8 experts per token"),
        (dict(n_routed_experts=384), "2 --deepep-mode normal", 2, "at most 128 experts per rank"),
        ({}, "12", 2, "a multiple of 8, not 12. Use --moe-a2a-backend torch"),
        ({}, "1", 2, "needs several ranks"),
        ({}, "8 --ep-size 4", 2, "Use --ep-size 8"),
        ({}, "8 --cuda-graph-max-bs 2048", 2, "no room for 2048 tokens"),
        ({}, "16 --nnodes 4 --dist-init-addr 127.0.0.1:1", 2, "each run of 8 ranks on a node of its own"),
        ({}, "8 --dtype float32", 2, "bfloat16 activations"),
        ({}, "8 --gpu l40s", 2, "needs a Hopper GPU"),
        ({}, "8 --device cpu", 2, "needs a GPU"),
        ({}, "8 --moe-a2a-backend auto --deepep-mode normal", 2, "needs --moe-a2a-backend deepep"),
    ],
)
def test_plan_checks_the_limits(tmp_path, capsys, config, flags, status, said):
    ranks, *flags = flags.split()
    layout = ["--tp-size", ranks, "--attn-dp-size", ranks, "--ep-size", ranks, "--moe-a2a-backend", "deepep"]
    model = v3(tmp_path, num_hidden_layers=1, **config)
    assert main(["plan", model, *layout, *flags]) == status
    assert said in "".join(capsys.readouterr())


def test_the_buffers_are_in_the_memory_plan(tmp_path):
    job = make_job(v3(tmp_path), 32)
    limits = choose_limits(job, on_gpu=True)
    shape = deepep_shape(job, limits)
    # By the library's own arithmetic: four areas of 256 slots x 256 tokens x 14,560 bytes, and the flags.
    assert shape == Shape(32, 8, 7168, True, 256) and 3_816_818_816 <= shape.rdma_bytes < 3.6 * GIB
    needs = MemoryNeeds.from_config(job, Kernels(torch.bfloat16, torch.device("meta")), 0)
    plain = working_bytes(make_job(job.model_dir, 32, moe_a2a_backend="torch"), limits, needs, True)
    assert working_bytes(job, limits, needs, True) - plain >= shape.rdma_bytes + shape.nvlink_bytes


@pytest.mark.parametrize("mode", ["auto", "low_latency"])
def test_no_step_that_needs_low_latency_mode_outgrows_its_buffer(tmp_path, mode):
    for flags in ({}, dict(attn_dp_size=1), dict(attn_dp_size=2, cuda_graph_max_bs=900, chunked_prefill_size=9999)):
        for threshold in (0, 130, 257):
            overlap = dict(enable_two_batch_overlap=True, tbo_min_tokens=threshold)
            job = make_job(v3(tmp_path), 8, deepep_mode=mode, **flags, **overlap)
            limits, ranks = choose_limits(job, on_gpu=True), job.layout.attn_tp_size
            room = deepep_shape(job, limits).low_latency_tokens * ranks
            assert mode == "auto" or limits.step_tokens <= room
            for tokens in range(1, limits.graph_buckets[-1] + 1):
                bucket = min(size for size in limits.graph_buckets if size >= tokens)
                assert bucket <= room * (1 + job.settings.splits(tokens))


def test_ranks_dealt_round_the_nodes_are_refused():
    check_nodes(Shape(16, 16, 7168, True, 0), RankPlacement(rank=9, local_rank=1, local_size=8))
    with pytest.raises(ConfigError, match="rank 9 is number 4 of 8"):
        check_nodes(Shape(16, 16, 7168, True, 0), RankPlacement(rank=9, local_rank=4, local_size=8))


@pytest.mark.parametrize(
    ("tokens", "names"),
    [
        (8, {"deepep normal", "deepep low_latency", "deepep low_latency, padded"}),
        (0, {"deepep normal", "deepep normal fixed, padded"}),
    ],
)
def test_the_suite_passes_on_the_stand_in(tmp_path, tokens, names):
    job = make_job(v3(tmp_path, hidden_size=64, n_routed_experts=16, quantization_config=None), 2)

    def check(this_rank, store):
        sys.modules["deep_ep"], cpu = deepep_stand_in, torch.device("cpu")
        groups = Groups.connect(job.layout, this_rank.rank, store, cpu)
        dispatchers = DeepEpDispatchers(Kernels(torch.float32, cpu), groups, Shape(2, 8, 64, True, tokens), 1000)
        outcomes = list(Suite(job, dispatchers).run(Limits(8, 20, 8, (8,))))
        assert [outcome for outcome in outcomes if outcome.fault] == []
        assert {outcome.dispatcher for outcome in outcomes} == names

    on_ranks(2, check)


def test_the_warm_up_keeps_within_the_low_latency_buffer(saved):
    flags = dict(deepep_mode="low_latency", chunked_prefill_size=128, max_total_tokens=256, device="cpu")
    job = make_job(str(saved("deepseek_v3")), 2, enable_two_batch_overlap=True, tbo_min_tokens=30, **flags)

    def check(this_rank, store):
        sys.modules["deep_ep"], deepep_limits.low_latency_obstacle = deepep_stand_in, lambda job: None
        worker.choose_kernels = lambda job, device: Kernels(torch.float32, torch.device("cpu"))
        runner, _ = worker.load_runner(job, this_rank, store)
        assert runner.batches.dispatchers.shape.low_latency_tokens == runner.limits.step_tokens
        dummy_run(runner, 100)

    on_ranks(2, check)

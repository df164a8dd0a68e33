"""Plain TP and the symmetric-memory kernels, on ranks that share the GPUs that there are."""

import subprocess
import sys
from pathlib import Path

import pytest

from moesaic.cli.bench.models import write_config
from moesaic.config.settings import Settings
from moesaic.launch.prepare import prepare_job
from moesaic.parallel.groups import Groups
from moesaic.worker.limits import Limits
from moesaic.worker.startup.collectives import choose_collectives
from moesaic.worker.startup.device import choose_kernels, claim_device
from moesaic.worker.startup.dispatch_suite import Suite
from moesaic.worker.startup.dispatchers import connect_dispatchers
from tests.checkpoints import edit_config
from tests.gpu.models import as_flags, small_settings, small_v3
from tests.gpu.test_wide import PROMPTS, TOLERANCE, _on_one_rank, ask
from tests.launch.jobs import PATIENCE, SERVE, Jobs
from tests.models.ranks import on_ranks

pytestmark = pytest.mark.gpu

ROOT = Path(__file__).parents[2]
LONE_RANK = """
import torch
from benchmarks.peer_collectives import DeviceProperties, GpuKernels, connect
device = torch.device("cuda", 0)
rank, _ = connect(GpuKernels(torch.bfloat16, device, DeviceProperties.of(device), {}), 2)
rank.peers.set_patience(0.2, fatal=False)
rank.all_reduce(1, 1)
print("gave up:", rank.peers.gave_up, flush=True)
rank.peers.set_patience(0.2, fatal=True)
rank.all_reduce(1, 1)
torch.cuda.synchronize()
"""


def run_trials(this_rank, store, folder, step_tokens):
    from moesaic.worker.startup import qualification

    qualification.CALLS = 3  # ranks on one card take turns, at milliseconds an exchange
    ranks, groups, limits = this_rank.local_size, None, Limits(8, step_tokens, 64, (step_tokens,))
    for dp_size in (1, ranks):
        layout = dict(tp_size=ranks, attn_dp_size=dp_size, ep_size=ranks)
        job = prepare_job(Settings(model=str(folder), collective_backend="symmetric", **layout), weights=False)
        device = claim_device(job, this_rank)
        world = groups.world if groups else Groups.connect(job.layout, this_rank.rank, store, device).world
        groups = Groups(job.layout, world, world)
        usual = connect_dispatchers(job, this_rank, groups, choose_kernels(job, device), limits)
        chosen = choose_collectives(job, this_rank, usual, limits)
        if this_rank.rank == 0:
            print(ranks, chosen.description, *chosen.timings[-3:], flush=True)
        if dp_size == 1:
            assert max(chosen.all_reduces) == step_tokens
        elif ranks == 2:
            outcomes = list(Suite(job, chosen.dispatchers).run(limits._replace(step_tokens=150, graph_buckets=(130,))))
            assert {each.dispatcher for each in outcomes} == {"symmetric", "symmetric, padded"}
            assert [each for each in outcomes if each.fault] == []


@pytest.mark.parametrize(("ranks", "step_tokens"), [(2, 256), (4, 2), (8, 1)])
def test_the_trial_passes(tmp_path, ranks, step_tokens):
    edit_config(write_config("v3-rank", tmp_path), n_routed_experts=256)
    on_ranks(ranks, run_trials, tmp_path, step_tokens, seconds=PATIENCE, method="spawn")


def test_ranks_as_streams_with_random_delays_get_no_wrong_value():
    subprocess.run([sys.executable, "-m", "benchmarks.peer_collectives", "--rounds=10000"], cwd=ROOT, check=True)


def test_a_wait_for_a_missing_peer_ends():
    done = subprocess.run([sys.executable, "-c", LONE_RANK], cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.stdout == "gave up: True\n" and "CUDA error" in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("ranks", "dp_size", "more"),
    [
        pytest.param(2, 1, {}, id="all-reduce"),
        pytest.param(2, 2, {}, id="dispatch"),
        pytest.param(2, 2, dict(enable_two_batch_overlap=True, tbo_min_tokens=0), id="overlap"),
        pytest.param(4, 4, dict(chunked_prefill_size=4 * 8), id="four ranks"),
        pytest.param(8, 1, dict(chunked_prefill_size=8), id="eight ranks"),
    ],
)
def test_a_server_agrees_with_one_rank_and_outlives_one(tmp_path, ranks, dp_size, more):
    operation = "all-reduce and norm" if dp_size == 1 else "dispatch and combine"
    layers = dict(num_hidden_layers=2, first_k_dense_replace=1)
    sizes = dict(cuda_graph_max_bs=2, chunked_prefill_size=64 * dp_size, max_restarts=1)
    settings = small_settings(ranks, dp_size, ranks, collective_backend="symmetric", **sizes | more)
    with Jobs(tmp_path) as job:
        job.start(*SERVE, small_v3(tmp_path / "m", **layers), "--load-format=dummy", "--port=0", *as_flags(settings))
        try:
            job.wait_until_ready()
            answers, stream = [ask(job, PROMPTS[3])], job.stream(PROMPTS[2], 200 // ranks)
            stream.read(1)
            job.worker(1).kill()
            tokens = stream.read()
            job.wait_for_log("Recovered")
            answers.append(ask(job, PROMPTS[2]))
            backends = job.ask("/server_info")["backends"]
        finally:
            print(job.log)
    assert stream.error is None and len(tokens) == 200 // ranks and backends["collectives"].startswith(operation)
    sequences, ours = zip(*answers, strict=True)
    expected = _on_one_rank(tmp_path / "m", sequences, **layers)
    means = [float((a - b).abs().mean()) for a, b in zip(ours, expected, strict=True)]
    print(backends, means)
    assert max(means) < TOLERANCE

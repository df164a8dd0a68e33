"""Weights that outlive a worker, and released memory, with FP8 and CUDA graphs. The ranks may share a GPU."""

import pytest
import torch

from benchmarks.random_checkpoint import weight_bytes, write_weights
from benchmarks.recovery import gpu_bytes
from moesaic.protocol.locker import Locker
from moesaic.worker.memory.region import Region, virtual_memory
from tests.gpu.models import as_flags, small_settings, small_v3
from tests.gpu.test_rebalancing import scored
from tests.launch.jobs import SERVE, Jobs
from tests.models.agreement import random_tokens

pytestmark = pytest.mark.gpu

GIB = 1 << 30


def test_a_graph_is_valid_after_a_release():
    device = torch.device("cuda", 0)
    region = Region(virtual_memory(device), GIB, Locker())
    values, graph = region.allocate((1024,), torch.float32), torch.cuda.CUDAGraph()
    values.add_(1)
    with torch.cuda.graph(graph):
        values.add_(1)
    free = torch.cuda.mem_get_info()[0]
    region.release()
    assert torch.cuda.mem_get_info()[0] - free > 0.9 * GIB
    region.resume()
    graph.replay()
    assert values.tolist() == [1] * 1024
    region.release()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_recovery_needs_no_file_and_a_release_frees_the_weights(tmp_path, ranks):
    write_weights(model := small_v3(tmp_path / "model"))
    torch.cuda.empty_cache()
    settings = small_settings(ranks, ranks, ranks, max_restarts=2, port=0)
    with Jobs(tmp_path) as job:

        def scores():
            assert job.status("/flush_cache") == 200
            return scored(job, random_tokens(40, seed=0), 8)[1][:40]  # the prompt's, and the first draw's

        job.start(*SERVE, model, *as_flags(settings), "--enable-memory-saver", "--skip-tokenizer-init")
        job.wait_until_ready()
        before, capacity, away = scores(), job.ask("/server_info")["capacity"], model.rename(tmp_path / "away")
        assert capacity["graph_buckets"]
        for kills in (1, 2):  # the second is of a worker that did not make the memory
            job.worker(ranks - 1).kill()
            job.wait_for_log(f"(?s)(Recovered.*){{{kills}}}")
            job.wait_until_ready()
            assert job.log.count("Rank 0 read 0 of") == kills and job.ask("/server_info")["capacity"] == capacity
            assert scores() == pytest.approx(before, abs=0.05)

        away.rename(model)
        held = gpu_bytes()
        job.ask("/release_memory_occupation", {})
        assert held - gpu_bytes() > weight_bytes(model)
        job.ask("/resume_memory_occupation", {})
        assert scores() == pytest.approx(before, abs=0.05)
        assert job.ask("/server_info")["counters"]["worker_restarts"] == 2

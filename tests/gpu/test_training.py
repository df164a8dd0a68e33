"""A trainer's rounds against a server with CUDA graphs and rebalancing, over NCCL. All three share the GPUs."""

import copy

import pytest

from tests.checkpoints import reference_model, tiny_checkpoint
from tests.gpu.models import as_flags, small_settings
from tests.launch.faults import RESTLESS
from tests.launch.jobs import SERVE, Jobs
from tests.rl.conftest import trainer_world  # noqa: F401
from tests.rl.test_training import call, kill_a_worker, learn, rollouts
from tests.rl.trainer import Broadcaster, buckets

pytestmark = pytest.mark.gpu


@pytest.mark.usefixtures("trainer_world")
def test_a_broadcast_reaches_the_graphs_and_outlives_a_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    model = tiny_checkpoint("deepseek_v3", tmp_path / "model")
    sizes = dict(cuda_graph_max_bs=4, chunked_prefill_size=128, max_total_tokens=256, context_length=256)
    rl = dict(enable_weight_updates_from=tmp_path, enable_return_routed_experts=True, enable_memory_saver=True)
    settings = small_settings(2, 2, 2, dtype="float32", port=0, max_restarts=1, skip_tokenizer_init=True, **sizes, **rl)
    with Jobs(tmp_path) as job:
        job.start(*SERVE, model, *as_flags(settings), *RESTLESS)
        job.policy, job.call = copy.deepcopy(reference_model(model)), lambda route, **body: call(job, route, body)
        job.wait_until_ready()
        trainer, version = Broadcaster(job.call, 2, backend="nccl"), "default"
        for following, lends in (("1", False), ("2", True)):
            learn(job, rollouts(job, version, routed=True))
            with pytest.raises(AssertionError, match="not close"):
                rollouts(job, version)
            if lends:
                assert job.call("release_memory_occupation")["success"]
                assert job.call("resume_memory_occupation", tags=["weights"])["success"]
            assert job.call("pause_generation")["success"]
            for bucket in buckets(dict(job.policy.named_parameters()), 2):
                assert trainer.send(bucket, following)["success"]
            version = following
            assert job.call("continue_generation")["success"]
            if lends:
                assert job.call("resume_memory_occupation", tags=["kv_cache", "cuda_graph"])["success"]
        rollouts(job, version, routed=True)
        assert job.call("destroy_weights_update_group", group_name="trainer")["success"]
        trainer.close()
        kill_a_worker(job)
        rollouts(job, version, routed=True)
        assert job.ask("/server_info")["counters"]["eager_steps"] == 0

"""The symmetric-memory kernels in Triton's interpreter, on forked ranks that share pages of memory.

tests/gpu/test_collectives.py runs them on a GPU.
"""

import contextlib
import mmap

import pytest
import torch
from msgspec.structs import replace

from moesaic.cli.bench.models import write_config
from moesaic.config.errors import ConfigError
from moesaic.config.settings import Settings
from moesaic.kernels.gpu import peers
from moesaic.kernels.gpu.peer_all_reduce import PeerAllReduce
from moesaic.kernels.operands import PartialSum, Quant
from moesaic.launch.prepare import prepare_job
from moesaic.parallel.groups import Groups
from moesaic.protocol.sampling import SamplingParams
from moesaic.protocol.steps import Admission, GroupPlan, StepHeader, StepPlan, pack
from moesaic.worker import main as worker
from moesaic.worker.limits import Limits
from moesaic.worker.startup import collectives, qualification
from moesaic.worker.startup.dispatch_suite import Suite
from moesaic.worker.startup.dispatchers import connect_dispatchers
from tests.checkpoints import edit_config, reference_logprobs, tiny_checkpoint
from tests.kernels.rig import REFERENCE, Rig
from tests.models.ranks import on_ranks

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the real kernels run here")


@pytest.fixture
def rig(monkeypatch):
    return Rig.interpreted(monkeypatch)


@pytest.fixture
def shared(monkeypatch):
    """Stands for torch's symmetric memory. The areas start as NaN, so that a value which nobody sent shows."""
    memories = torch.frombuffer(mmap.mmap(-1, 4 << 20), dtype=torch.uint8).view(4, -1)
    memories[:, peers.HEAD_BYTES.value :] = 255

    def symmetric_zeros(group, nbytes, device):
        assert nbytes <= memories.shape[1]
        return memories[group.rank, :nbytes], [memory.data_ptr() for memory in memories[: group.size]]

    monkeypatch.setattr(qualification, "symmetric_zeros", symmetric_zeros)
    monkeypatch.setattr(qualification, "CALLS", 1)
    monkeypatch.setattr(qualification, "MOST_PROGRAMS", 1)
    monkeypatch.setattr(collectives, "symmetric_obstacle", lambda *_: "")
    return memories


@pytest.fixture
def folder(tmp_path):
    edit_config(write_config("v3-rank", tmp_path), hidden_size=1152, n_routed_experts=16, num_experts_per_tok=3)
    return tmp_path


def qualify(this_rank, store, rig, folder, gpus=("one", "other"), **settings):
    job = prepare_job(Settings(model=str(folder), tp_size=this_rank.local_size, **settings), weights=False)
    groups, limits = Groups.connect(job.layout, this_rank.rank, store, rig.kernels.device), Limits(8, 1, 8, ())
    usual = connect_dispatchers(job, this_rank, groups, rig.kernels, limits)
    return job, collectives.choose_collectives(job, replace(this_rank, gpus=gpus), usual, limits)


def test_all_ranks_get_the_references_sum_and_the_same_bits_either_way(rig, shared):
    ranks, width, quant = 3, 384, Quant(128)
    norm, stream = rig.norm(width), rig.random(3, width)
    updates = [PartialSum(rig.random(6, width), rig.random(3, 2), plus=rig.random(3, width)) for _ in range(ranks)]

    def check(this_rank, store):
        rank, nbytes = this_rank.rank, peers.memory_bytes(ranks, width, torch.float32, 6, 2)
        own = peers.Peers(rig.kernels, shared[rank, :nbytes], [each.data_ptr() for each in shared[:ranks]], rank, 6, 2)
        own.set_patience(600, fatal=False)
        expected_stream, streams = stream.clone(), []
        total = PartialSum(torch.stack([REFERENCE.reduce(update) for update in updates]))
        expected = REFERENCE.fused_add_rms_norm(expected_stream, total, 0.5, norm, quant)
        for shots in (1, 2):
            streams.append(stream.clone())
            plain, x = PeerAllReduce(own, shots)(streams[-1], updates[rank], 0.5, norm, quant)
            for pair in zip((streams[-1], plain, x), (expected_stream, *expected), strict=True):
                rig.check(*pair)
        store.set(f"bits/{rank}", streams[0].numpy().tobytes())
        assert all(each.numpy().tobytes() == store.get("bits/0") for each in streams)

    on_ranks(ranks, check)


def test_a_wait_for_a_missing_peer_ends(rig, shared):
    own = peers.Peers(rig.kernels, shared[0], [each.data_ptr() for each in shared[:2]], 0, 2, 1)
    own.set_patience(0.003, fatal=False)
    assert not own.gave_up
    PeerAllReduce(own, 1)(rig.random(1, 64), PartialSum(rig.random(1, 1, 64)), 1, rig.norm(64), None)
    assert own.gave_up


@pytest.mark.parametrize("ep_size", [2, 1])
def test_the_dispatcher_passes_its_trial_and_takes_an_idle_rank(rig, shared, folder, ep_size):
    def check(this_rank, store):
        settings = dict(attn_dp_size=2, ep_size=ep_size, collective_backend="symmetric")
        job, chosen = qualify(this_rank, store, rig, folder, **settings)
        assert chosen.description == "dispatch and combine by symmetric up to 1 token(s), nccl beyond"
        dispatcher, suite = chosen.dispatchers.choose(1, fixed_shapes=True), Suite(job, chosen.dispatchers)
        assert (dispatcher.name, chosen.dispatchers.choose(2, fixed_shapes=True).name) == ("symmetric", "torch fixed")
        assert suite.check(dispatcher, [suite.sample(this_rank.rank, one_expert=True)]) is None

    on_ranks(2, check)


@pytest.mark.parametrize("backend", ["symmetric", "auto"])
def test_a_wrong_value_on_one_rank_fails_the_trial_on_all(rig, shared, folder, backend):
    usual = PeerAllReduce.__call__

    def check(this_rank, store):
        def faulty(self, residual, *rest):
            result = usual(self, residual, *rest)
            residual[-1, -1] += self.shots == 2 and this_rank.rank == 1
            return result

        PeerAllReduce.__call__ = faulty
        fault = "the two-shot all-reduce of 1 tokens differs from NCCL's"
        with pytest.raises(ConfigError, match=fault) if backend == "symmetric" else contextlib.nullcontext():
            _, chosen = qualify(this_rank, store, rig, folder, collective_backend=backend)
            assert (chosen.all_reduces, chosen.fault) == ({}, fault)

    on_ranks(2, check)


def test_auto_takes_the_fastest_way_unless_the_ranks_share_a_gpu(rig, shared, folder, monkeypatch):
    times = {1: (9, 5, 7), 2: (9, 8, 7), 4: (6, 8, 7)}
    timings = [
        qualification.Timing("a sum", by, tokens, microseconds)
        for tokens, each in times.items()
        for by, microseconds in zip(("nccl", "one-shot", "two-shot"), each, strict=True)
    ]
    monkeypatch.setattr(qualification.Qualification, "run", lambda _: timings)

    def check(this_rank, store):
        _, chosen = qualify(this_rank, torch.distributed.PrefixStore("own", store), rig, folder)
        assert {tokens: each.shots for tokens, each in chosen.all_reduces.items()} == {1: 1, 2: 2}
        assert chosen.description == "a sum by one-shot up to 1 token(s), two-shot up to 2 token(s), nccl beyond"
        torch.distributed.destroy_process_group()
        _, chosen = qualify(this_rank, store, rig, folder, gpus=("one", "one"))
        assert (chosen.all_reduces, chosen.timings) == ({}, [])

    on_ranks(2, check)


@pytest.mark.parametrize("dp_size", [1, 2])
def test_a_model_on_the_gpus_kernels_matches_transformers(rig, shared, tmp_path, monkeypatch, dp_size):
    folder = tiny_checkpoint("deepseek_v3", tmp_path, num_hidden_layers=2, n_routed_experts=8, n_group=2)
    layout = dict(tp_size=2, attn_dp_size=dp_size, ep_size=2, chunked_prefill_size=2 * dp_size)
    job = prepare_job(Settings(model=str(folder), collective_backend="symmetric", max_total_tokens=64, **layout))
    monkeypatch.setattr(worker, "choose_kernels", lambda *_: rig.kernels)
    monkeypatch.setattr(qualification.Qualification, "run", lambda _: [qualification.Timing("", way, 2, 0)])
    way, prompt = "two-shot" if dp_size == 1 else "symmetric", [5, 9]
    expected = reference_logprobs(folder, prompt)[-1].topk(8).values

    def check(this_rank, store):
        runner, _ = worker.load_runner(job, this_rank, store)
        sampling = SamplingParams(temperature=0, seed=0, logprobs=8)
        admission = Admission(row=0, token_ids=pack(prompt), prompt_length=2, sampling=sampling, stop_token_ids=[])
        runs = dict(rows=pack([0]), starts=pack([0]), counts=pack([2]))
        plan = GroupPlan(admitted=[admission], page_grants=pack([0, 0, 1]), **runs)
        runner.tracer.start()
        result = runner.run(StepPlan(StepHeader(step=0, group_tokens=pack([2] * dp_size)), plan)).result(0, 0)
        assert sum(each.kind.library == "symmetric" for each in runner.tracer.stop().messages) == 4 // dp_size
        torch.testing.assert_close(torch.tensor(result.logprobs[0][0].top_logprobs), expected, atol=1e-3, rtol=0)

    on_ranks(2, check)

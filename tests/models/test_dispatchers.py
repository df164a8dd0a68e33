"""The dispatcher suite on gloo ranks. tests/gpu/test_dispatchers.py runs it on NCCL and DeepEP."""

import dataclasses
import sys

import pytest
import torch

from moesaic.cli.bench.models import write_config
from moesaic.config.layout import Layout
from moesaic.config.settings import Settings
from moesaic.kernels.reference import Kernels
from moesaic.kernels.reference.invariant import InvariantKernels
from moesaic.launch.prepare import prepare_job
from moesaic.moe.deepep import DeepEpDispatchers
from moesaic.moe.deepep_limits import Shape
from moesaic.moe.dispatch import AllToAllDispatcher
from moesaic.parallel.groups import Groups
from moesaic.protocol.sampling import SamplingParams
from moesaic.protocol.steps import Admission, GroupPlan, StepHeader, StepPlan, pack
from moesaic.worker.limits import Limits
from moesaic.worker.main import load_runner
from moesaic.worker.startup.dispatch_suite import Suite
from moesaic.worker.startup.dispatchers import connect_dispatchers
from tests.checkpoints import edit_config, reference_logprobs
from tests.models import deepep_stand_in
from tests.models.ranks import on_ranks

LIMITS = Limits(rows=8, step_tokens=40, page_size=8, graph_buckets=(4, 12))


def make_suites(this_rank, store, folder, layouts, family=Kernels):
    groups = Groups.connect(
        Layout(this_rank.local_size, this_rank.local_size), this_rank.rank, store, torch.device("cpu")
    )
    for model, dtype in (("v3-rank", torch.float32), ("v2-lite", torch.bfloat16)):
        for dp, ep in layouts:
            sizes = dict(tp_size=this_rank.local_size, attn_dp_size=dp, ep_size=ep)
            settings = Settings(model=str(folder / model), enable_two_batch_overlap=True, **sizes)  # so never plain TP
            job, kernels = prepare_job(settings, weights=False), family(dtype, torch.device("cpu"))
            own_groups = dataclasses.replace(groups, layout=job.layout)
            yield Suite(job, connect_dispatchers(job, this_rank, own_groups, kernels, LIMITS))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    for model in ("v3-rank", "v2-lite"):
        edit_config(write_config(model, folder / model), hidden_size=320, n_routed_experts=16)
    return folder


@pytest.mark.parametrize(
    ("ranks", "layouts", "names"),
    [
        (1, [(1, 1)], {"local", "local, padded"}),
        (3, [(3, 3)], {"torch all-to-all", "torch fixed, padded"}),
        (4, [(2, 2), (1, 1)], {"torch all-to-all", "torch fixed", "torch fixed, padded"}),
    ],
)
def test_the_suite_passes(folder, ranks, layouts, names):
    def check(this_rank, store):
        outcomes = [
            outcome for suite in make_suites(this_rank, store, folder, layouts) for outcome in suite.run(LIMITS)
        ]
        assert [outcome for outcome in outcomes if outcome.fault] == []
        assert {outcome.dispatcher for outcome in outcomes} == names

    on_ranks(ranks, check)


@pytest.mark.parametrize("backend", ["torch", "ordered", "deepep"])
def test_a_rank_never_gets_more_pairs_than_it_has_room_for(folder, backend):
    def check(this_rank, store):
        family = InvariantKernels if backend == "ordered" else Kernels
        suite = next(make_suites(this_rank, store, folder, [(2, 2)], family))
        if backend == "deepep":
            sys.modules["deep_ep"], suite.quant = deepep_stand_in, None
            suite.dispatchers = DeepEpDispatchers(suite.kernels, suite.dispatchers.groups, Shape(2, 8, 320, True, 0), 0)
        # Every third token crowds the first rank, so that one of the first slabs is itself too large.
        sample, usual, arrivals = suite.crowded(suite.sample(9 + 15 * this_rank.rank)), suite.experts, []
        sample.routing.topk_ids[torch.arange(len(sample.plain)) % 3 > 0, 1:] = -1
        sample.routing.topk_weights.mul_(sample.routing.topk_ids >= 0)
        suite.experts = lambda arrived, *rest: arrivals.append(arrived.pairs) or usual(arrived)
        results = {}
        for room in (1000, 40):
            arrivals.clear()
            suite.dispatchers.most_pairs = room
            results[room] = suite._run(suite.dispatchers.choose(24, fixed_shapes=False), [sample, sample])
            assert suite.judge([sample] * 4, results[room]) is None and max(arrivals) <= room
        assert len(arrivals) == 4 * (2 + 3)
        assert backend != "ordered" or all(map(torch.equal, *results.values()))

    on_ranks(2, check)


def test_prompts_of_one_repeated_token_take_slabs_and_match_transformers(saved):
    prompt, layout = [7] * 20, dict(tp_size=4, attn_dp_size=4, ep_size=4, chunked_prefill_size=80)
    job = prepare_job(Settings(model=str(saved("deepseek_v3")), device="cpu", max_total_tokens=64, **layout))
    expected = reference_logprobs(saved("deepseek_v3"), prompt)[:-1, 7]

    def check(this_rank, store):
        runner, _ = load_runner(job, this_rank, store)
        sampling = SamplingParams(temperature=0, seed=0, prompt_logprobs=0)
        admission = Admission(row=0, token_ids=pack(prompt), prompt_length=20, sampling=sampling, stop_token_ids=[])
        runs = dict(rows=pack([0]), starts=pack([0]), counts=pack([20]))
        plan = GroupPlan(admitted=[admission], page_grants=pack([0, 0, 1, 0, 1, 2]), **runs)
        runner.tracer.start()
        result = runner.run(StepPlan(StepHeader(step=0, group_tokens=pack([20] * 4)), plan)).result(0, 0)
        assert sum(each.kind.name == "dispatch" for each in runner.tracer.stop().messages) > len(job.model.moe_layers)
        ours = torch.tensor([score.logprob for score in result.prompt_logprobs[0]])
        torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)

    on_ranks(4, check)


def test_the_suite_finds_planted_faults(folder):
    def nudge(tensor, change):
        tensor = tensor.clone()
        tensor[-1:] = change(tensor[-1:])
        return tensor

    faults = [
        lambda a: a._replace(rows=a.rows._replace(scale=nudge(a.rows.scale, lambda scale: scale.roll(1, 1) * 1.1))),
        lambda a: a._replace(routing=a.routing._replace(topk_ids=nudge(a.routing.topk_ids, lambda slots: slots // 2))),
        lambda a: a._replace(routing=a.routing._replace(topk_weights=nudge(a.routing.topk_weights, torch.zeros_like))),
        lambda a: a._replace(pairs=a.pairs - 1),
    ]

    def check(this_rank, store):
        suite, usual = next(make_suites(this_rank, store, folder, [(2, 2)])), AllToAllDispatcher.dispatch
        for fault in faults:
            if this_rank.rank == 1:
                AllToAllDispatcher.dispatch = lambda *given, fault=fault: lambda: fault(usual(*given)())
            assert "came back" in suite.check(suite.dispatchers.choose(9, fixed_shapes=False), [suite.sample(9)])

    on_ranks(2, check)

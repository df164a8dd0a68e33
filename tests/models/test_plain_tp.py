"""One DP group on several ranks: what a step sends, and that replicas and draws by shard change no result."""

from collections import Counter

import pytest

from moesaic import SamplingParams
from moesaic.config.settings import Settings
from moesaic.launch.prepare import prepare_job
from moesaic.protocol.commands import CountExperts
from moesaic.protocol.steps import Admission, GroupPlan, StepHeader, StepPlan, pack
from moesaic.worker.main import load_runner
from tests.checkpoints import VOCAB_SIZE, copy_with_tensors, edit_config
from tests.models.agreement import assert_prefill_and_decode_agree, cramped_llm, random_tokens
from tests.models.ranks import on_ranks

LAYERS, DENSE_LAYERS = 3, 1


def count_collectives(this_rank, store, job):
    runner, _ = load_runner(job, this_rank, store)
    samplings = SamplingParams(temperature=0, seed=0), SamplingParams(seed=0), SamplingParams(top_p=0.9, seed=0)
    for sampling in samplings:
        admission = Admission(row=0, token_ids=pack([5]), prompt_length=1, sampling=sampling, stop_token_ids=[])
        runs = dict(rows=pack([0]), starts=pack([0]), counts=pack([1]))
        group = GroupPlan(admitted=[admission], page_grants=pack([0, 0, 1]), **runs)
        runner.tracer.start()
        runner.run(StepPlan(StepHeader(step=0, group_tokens=pack([1])), group))
        *messages, last = runner.tracer.stop().messages
        assert Counter(each.kind.label for each in messages) == {
            "attention all-reduce": 1,  # the embedding
            "residual all-reduce": 2 * LAYERS,
        }
        assert last.kind.label == ("draws all-gather" if sampling.top_p == 1 else "logits all-gather")
        assert (sum(last.bytes) < VOCAB_SIZE) == (sampling.top_p == 1)
    loads = memoryview(runner.experts.count(CountExperts())()["counts"]).cast("q")
    assert sum(loads) == len(samplings) * (LAYERS - DENSE_LAYERS) * job.model.moe.top_k


@pytest.mark.parametrize("ep_size", [1, 8])
def test_a_layer_of_deepseek_v3_at_tp_8_takes_two_collectives(saved, tmp_path, ep_size):
    folder = copy_with_tensors(saved("deepseek_v3"), tmp_path, {})
    sizes = dict(num_hidden_layers=LAYERS, first_k_dense_replace=DENSE_LAYERS, n_routed_experts=8, n_group=2)
    edit_config(folder, num_attention_heads=8, num_key_value_heads=8, **sizes)
    flags = dict(device="cpu", load_format="dummy", tp_size=8, ep_size=ep_size, max_total_tokens=64)
    on_ranks(8, count_collectives, prepare_job(Settings(model=str(folder), **flags)))


def test_ranks_agree_on_replicas_and_draw_what_one_rank_draws(saved):
    folder, prompts = saved("deepseek_v3"), [random_tokens(length, seed=length) for length in (3, 20, 50)]
    asked = [SamplingParams(max_tokens=12, temperature=each, seed=3, ignore_eos=True) for each in (0, 0.7, 2)]
    with cramped_llm(folder) as llm:
        expected = [each.token_ids for each in llm.generate(prompts, asked)]
    with cramped_llm(folder, 2, 1, 2, ep_num_redundant_experts=8) as llm:
        assert llm.server_info()["backends"]["dispatcher"] == "all-reduce"
        assert [each.token_ids for each in llm.generate(prompts, asked)] == expected
        assert_prefill_and_decode_agree(llm, folder)

"""DeepSeek-V3 in every layout of 1, 2 and 4 ranks, through chunking, idle groups, prefix hits and preemption."""

import pytest

from moesaic import SamplingParams
from moesaic.config.errors import ConfigError
from tests.checkpoints import copy_with_tensors, edit_config, read_tensors
from tests.models.agreement import CACHE_TOKENS, CHUNK, PAGE, assert_agrees, cramped_llm, greedy, random_tokens

SIZES = (1, 2, 4)
LAYOUTS = [(tp, dp, ep) for tp in SIZES for dp in SIZES for ep in SIZES if max(dp, ep) <= tp]
SEEDED = SamplingParams(max_tokens=12, temperature=1.2, top_k=50, top_p=0.95, seed=-7, ignore_eos=True)


@pytest.fixture(scope="module")
def seeded_alone(saved):
    with cramped_llm(saved("deepseek_v3"), chunked_prefill_size=None) as llm:
        return llm.generate(random_tokens(19, seed=0), SEEDED)[0].token_ids


@pytest.mark.parametrize(("tp", "dp", "ep"), LAYOUTS)
def test_layout(saved, seeded_alone, tp, dp, ep):
    folder, last_group, prompt = saved("deepseek_v3"), dp - 1, random_tokens(131, seed=1)
    with cramped_llm(folder, tp, dp, ep) as llm:
        assert len(llm.server_info()["ranks"]) == tp

        (chunked,) = llm.generate(prompt, greedy(3), dp_rank=last_group)
        info = llm.server_info()
        assert info["counters"]["steps"] >= len(prompt) // CHUNK + 3
        assert [load["cached_pages"] > 0 for load in info["loads"]] == [False] * last_group + [True]
        assert_agrees(chunked, folder)

        branches = [prompt[:100] + random_tokens(length, seed=2) for length in (3, 30)]
        for hit in llm.generate(branches, greedy(3, score_prompt=False), dp_rank=last_group):
            assert hit.cached_tokens == 100 // PAGE * PAGE
            assert_agrees(hit, folder)

        # Nine prompts fit the first group's cache, but not with their outputs. The other groups get one each.
        crowd = [random_tokens(15, seed) for seed in range(10, 18 + dp)]
        assert CACHE_TOKENS < 9 * (15 + 22)
        *others, sampled = llm.generate(
            [*crowd, random_tokens(19, seed=0)], [greedy(22)] * len(crowd) + [SEEDED], dp_rank=[0] * 8 + [*range(dp), 0]
        )
        assert llm.server_info()["counters"]["preemptions"] > 0
        for completion in others:
            assert len(completion.token_ids) == 22
            assert_agrees(completion, folder)
        assert sampled.token_ids == seeded_alone


def test_a_model_that_cannot_fit_is_refused_before_it_is_loaded(saved, tmp_path):
    edit_config(copy_with_tensors(saved("deepseek_v3"), tmp_path, {}), hidden_size=2**20, moe_intermediate_size=2**20)
    with pytest.raises(ConfigError, match=r"does not fit: a rank needs \d+\.\d GiB for weights"):
        cramped_llm(tmp_path, load_format="dummy")


def test_a_missing_tensor_ends_the_job_with_its_name(saved, tmp_path):
    tensors = read_tensors(saved("deepseek_v3"))
    del tensors["model.layers.2.mlp.experts.9.down_proj.weight"]
    with pytest.raises(ConfigError, match=r"lacks the tensor model\.layers\.2\.mlp\.experts\.9\.down_proj\.weight"):
        cramped_llm(copy_with_tensors(saved("deepseek_v3"), tmp_path, tensors), 2, 2, 2)

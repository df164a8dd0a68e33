"""Sparse attention against transformers, on prompts several times the top-k of 24."""

import copy
import re
import shutil

import pytest
import torch

from moesaic.attention import slabs
from moesaic.config.errors import ConfigError
from moesaic.kernels.reference import Kernels
from moesaic.models.families import read_model_spec
from tests.checkpoints import (
    edit_config,
    quantize_checkpoint,
    read_tensors,
    reference_logprobs,
    reference_model,
    tiny_checkpoint,
)
from tests.models.agreement import (
    PAGE,
    TOLERANCE,
    assert_agrees,
    cramped_llm,
    greedy,
    random_tokens,
)
from tests.models.test_plan import plan  # noqa: F401
from tests.models.test_verify import report  # noqa: F401
from tests.speculation.mtp import WithMtp

OVERLAP = dict(enable_two_batch_overlap=True, tbo_min_tokens=0)


@pytest.mark.parametrize(
    ("family", "layout", "settings", "cost"),
    [("deepseek_v32", (4, 2, 4), {}, 1), ("glm_moe_dsa", (2, 1, 1), OVERLAP, 5)],
)
def test_chunks_and_prefix_hits(saved, monkeypatch, family, layout, settings, cost):
    """Prefill is masked up to position 36 in the first case, and up to 135 in the second."""
    monkeypatch.setattr(slabs, "SLAB_TOKENS", 16)  # workers are forked, so they inherit these
    monkeypatch.setattr(Kernels, "selected_cost", lambda *_: cost)
    folder, prompt = saved(family), random_tokens(150, seed=1)
    with cramped_llm(folder, *layout, **settings) as llm:
        assert_agrees(llm.generate(prompt, greedy(3), dp_rank=0)[0], folder)
        branches = [prompt[:100] + random_tokens(length, seed=2) for length in (3, 30)]
        for hit in llm.generate(branches, greedy(3, score_prompt=False), dp_rank=0):
            assert hit.cached_tokens == 100 // PAGE * PAGE
            assert_agrees(hit, folder)


def test_fp8_with_idle_indexers_through_preemption(tmp_path):
    """A pattern is often laid over a checkpoint that has an indexer in every layer."""
    source = tiny_checkpoint("glm_moe_dsa", tmp_path / "source", hidden_size=160, indexer_types=["full"] * 4)
    edit_config(source, indexer_types=None, index_topk_pattern="FSSF")
    fp8, dequantized = quantize_checkpoint(source, tmp_path, (32, 64), "ue8m0")
    assert read_tensors(fp8)["model.layers.1.self_attn.indexer.wk.weight"].dtype == torch.float8_e4m3fn
    with cramped_llm(fp8) as llm:
        assert_agrees(llm.generate(random_tokens(100, seed=1), greedy(2))[0], dequantized)
        # These cross the top-k as they decode, and outgrow the cache.
        for completion in llm.generate([random_tokens(15, seed) for seed in range(9)], greedy(22)):
            assert_agrees(completion, dequantized)
        assert llm.server_info()["counters"]["preemptions"]


def test_the_tiny_model_would_show_a_mistake(saved, tmp_path):
    right, tokens = saved("deepseek_v32"), random_tokens(100, seed=3)

    def shows(logprobs):
        return (logprobs - reference_logprobs(right, tokens)).abs().mean() > 20 * TOLERANCE

    shutil.copytree(right, tmp_path, dirs_exist_ok=True)
    for change in (dict(index_topk=25), dict(index_topk=24, model_type="glm_moe_dsa")):  # GLM's rope pairs otherwise
        edit_config(tmp_path, **change)
        assert shows(reference_logprobs(tmp_path, tokens))
    model = copy.deepcopy(reference_model(right)).requires_grad_(False)
    model.model.layers[1].self_attn.indexer.k_norm.bias.zero_()
    assert shows(model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(1))


def test_speculation_changes_no_output(tmp_path):
    """Only two tokens can win, so that drafts are often right and the host's positions lag."""
    model = WithMtp("deepseek_v32", tmp_path)
    head = model.whole.lm_head.weight.data
    head[1], head[2:] = -head[0], head[2:] / 1000
    folder, prompts = model.save(), [random_tokens(length, seed=length) for length in (15, 60)]
    for algorithm in ("NEXTN", "NGRAM"):
        with cramped_llm(folder, speculative_algorithm=algorithm, speculative_num_steps=2) as llm:
            completions, counters = llm.generate(prompts, greedy(18)), llm.server_info()["counters"]
        assert 3 < counters["speculative_accepted_tokens"] < counters["speculative_drafted_tokens"]
        for completion in completions:
            assert_agrees(completion, folder)


def test_deterministic_inference_gives_the_same_bits_in_any_batch(saved):
    folder, prompts = saved("glm_moe_dsa"), [random_tokens(length, seed=length) for length in (50, 22)]
    with cramped_llm(folder, enable_deterministic_inference=True, disable_radix_cache=True, **OVERLAP) as llm:
        together = llm.generate(prompts[::-1], greedy(5))[::-1]
        assert together == [llm.generate([prompt], greedy(5))[0] for prompt in prompts]
    assert_agrees(together[0], folder)


def test_verify_follows_rounding_and_finds_a_faulty_indexer(report, saved):  # noqa: F811
    def wrong_pairing(decoder):
        indexer = decoder.layers[2].attention.indexer
        vars(indexer).update(rotary=indexer.rotary._replace(interleaved=False))

    folder = saved("glm_moe_dsa")
    rounded = report(folder, dtype="bfloat16", kv_cache_dtype="fp8_e4m3", **OVERLAP)
    assert "PASSED" in rounded and re.search(r"top-k of 24\. Its ties that rounding explains: [1-9]", rounded)
    text = report(folder, wrong_pairing, dtype="bfloat16")
    assert re.search(r"FAILED: layer 2's attention .* attended to selections that no rounding explains\.$", text)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (dict(index_topk_freq=2), (2, 4)),
        (dict(index_topk_freq=3, index_skip_topk_offset=1), (1, 2, 4, 5)),
        (dict(index_topk_freq=2, index_topk_pattern="FFFFFS"), (5,)),
        (dict(index_topk_pattern="FS"), "must call each of the 6 layers"),
        (dict(indexer_types=["full"] * 5 + ["half"]), "must call each of the 6 layers"),
        (dict(index_topk_pattern="SFFFFF"), "index_topk_pattern has layer 0 reuse a selection"),
        (dict(index_head_dim=8), "too few for the 16 of qk_rope_head_dim"),
        (dict(q_lora_rank=None), "lacks q_lora_rank"),
    ],
    ids=str,
)
def test_which_layers_share(saved, tmp_path, change, expected):
    shutil.copy(saved("glm_moe_dsa") / "config.json", tmp_path)
    edit_config(tmp_path, **dict(num_hidden_layers=6, indexer_types=None, mlp_layer_types=None) | change)
    if isinstance(expected, str):
        with pytest.raises(ConfigError, match=expected):
            read_model_spec(tmp_path)
    else:
        layers = read_model_spec(tmp_path).layers
        assert tuple(index for index, layer in enumerate(layers) if layer.indexer.reuses_topk) == expected


def test_plan_counts_the_index_keys_and_refuses_a_huge_top_k(plan, tmp_path):  # noqa: F811
    def tokens_per_gib(**changes):
        edit_config(tmp_path, **changes)
        output = plan("--gpu h200 --tp 16 --attn-dp-size 16 --ep 16")
        tokens, gib = (re.search(each, output)[1] for each in (r"in the cache +([\d,]+)", r"([\d.]+) +ranks 0-15"))
        return int(tokens.replace(",", "")) / float(gib)

    assert tokens_per_gib(model_type="deepseek_v32") == pytest.approx(2**30 / (61 * (1152 + 132)), rel=1e-3)
    assert tokens_per_gib(index_topk_pattern="F" + "SF" * 30) == pytest.approx(2**30 / (61 * 1152 + 31 * 132), rel=1e-3)
    with pytest.raises(ConfigError, match="index_topk = 16384, but a GPU selects at most 8192"):
        tokens_per_gib(index_topk=16384)


@pytest.mark.parametrize("context", [3000, 131_072, 1 << 20])
@pytest.mark.parametrize("tokens", [0, 1, 1025, 16_384])
def test_slabs_hold_every_token_and_a_bounded_number_of_scores(tokens, context):
    cut = [range(5 + tokens)[slab] for slab in slabs.cut_slabs(5, 5 + tokens, context)]
    assert [token for slab in cut for token in slab] == list(range(5, 5 + tokens))
    assert all(0 < len(slab) * context <= slabs.SLAB_SCORES for slab in cut)

"""DeepSeek-V4 on one rank, against transformers."""

import argparse
import json
import re

import pytest
import torch
from transformers.models.deepseek_v4 import modeling_deepseek_v4

from moesaic.cli import plan
from moesaic.config.errors import ConfigError
from moesaic.config.settings import Settings
from moesaic.kernels.reference import Kernels, compressed
from moesaic.launch.prepare import prepare_job
from moesaic.models.families import read_model_spec
from moesaic.models.memory import MemoryNeeds
from moesaic.worker import main as worker
from tests.checkpoints import copy_with_tensors, edit_config, read_tensors, reference_logprobs
from tests.deepseek_v4.checkpoints import FLASH, PAGE, RELEASED, SMALL, as_released, random_model, save
from tests.deepseek_v4.drafters import DSPARK
from tests.deepseek_v4.engine import PoisonedEngine
from tests.models.agreement import assert_agrees, greedy, random_tokens
from tests.models.test_fixed_shapes import addresses


def test_the_released_format_well_past_the_window_and_both_ratios(released):
    engine, prompt = PoisonedEngine(released[0], chunked_prefill_size=101), random_tokens(381, seed=0)
    (first,) = engine.complete([prompt], greedy(6))
    assert_agrees(first, released[1])
    (next_turn,) = engine.complete([prompt + first.token_ids + [1, 2, 3]], greedy(2, score_prompt=False))
    assert next_turn.cached_tokens == 384
    assert_agrees(next_turn, released[1])


def test_fp8_experts_under_the_model_type_of_sglangs_copies(real_ratios, tmp_path):
    folder, dequantized = as_released(real_ratios, tmp_path, experts=None)
    edit_config(folder, model_type="deepseek_ref", architectures=["DeepseekV4ForCausalLM"])
    assert_agrees(PoisonedEngine(folder).complete([random_tokens(140, seed=0)], greedy(1))[0], dequantized)


def test_transformers_own_names_and_pros_order_of_layers(tmp_path):
    folder = save(random_model(**SMALL, compress_ratios=[128, 4, 4]), tmp_path, save_original_format=False)
    assert_agrees(PoisonedEngine(folder).complete([random_tokens(50, seed=0)], greedy(2))[0], folder)


@pytest.mark.parametrize("chunk", [3, 37])
def test_chunks_may_end_anywhere_and_attend_in_slabs(small, monkeypatch, chunk):
    monkeypatch.setattr(compressed, "SLAB_VALUES", 4000)
    engine = PoisonedEngine(small, chunked_prefill_size=chunk, disable_radix_cache=True)
    for completion in engine.complete([random_tokens(length, seed=length) for length in (1, 2, 17, 41)], greedy(5)):
        assert_agrees(completion, small)


def test_a_shared_prefix_is_run_once_more_for_its_snapshot_and_then_never(small):
    engine, prefix = PoisonedEngine(small, chunked_prefill_size=512), random_tokens(3 * PAGE + 5, seed=0)
    prompts = [prefix + random_tokens(20 + n, seed=n + 1) for n in range(3)]
    completions = engine.complete([*prompts, prompts[0]], greedy(3, score_prompt=False))
    assert [each.cached_tokens for each in completions] == [0, 0, 3 * PAGE, 4 * PAGE]
    for completion in completions:
        assert_agrees(completion, small)


def test_the_padded_steps_of_a_graph_have_one_shape_and_the_same_addresses(small, monkeypatch):
    usual = worker.choose_limits
    monkeypatch.setattr(worker, "choose_limits", lambda *each: usual(*each)._replace(graph_buckets=(8,)))
    engine, shapes, steps = PoisonedEngine(small, context_length=64), set(), []
    forward = engine.runner._forward

    def noting(step):
        runs = step.batches[0].attention.runs
        if len(runs.runs.before) == 8:
            steps.append(step)  # which keeps a temporary tensor's address from being used again
            shapes.add((runs.context, *addresses(step.batches)))
        return forward(step)

    engine.runner._forward = noting
    for completion in engine.complete([random_tokens(length, seed=length) for length in (5, 14, 30)], greedy(6)):
        assert_agrees(completion, small)
    assert len(shapes) == 1


def as_cached(values, exact):
    """FP8 with a power of two for each 64 values, but for the `exact` last ones."""
    groups = values[..., : values.shape[-1] - exact].split(64, -1)
    scales = [(group.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448).log2().ceil().exp2() for group in groups]
    rounded = [(group / by).to(torch.float8_e4m3fn).float() * by for group, by in zip(groups, scales, strict=True)]
    return torch.cat([*rounded, values[..., values.shape[-1] - exact :].bfloat16()], -1)


def test_a_packed_entry_is_deepseeks_584_bytes_padded_to_16():
    format, values = compressed.EntryFormat(512, 64, torch.uint8), torch.randn(5, 512) * torch.logspace(-3, 3, 512)
    packed = format.encode(values)
    assert packed.shape == (5, 592) and torch.equal(format.decode(packed), as_cached(values, 64))


def test_an_fp8_cache_is_transformers_with_its_keys_rounded(small, monkeypatch):
    """By the median, since fp32's own errors may tip a rounding, and that a choice of experts."""
    engine, prompt = PoisonedEngine(small, kv_cache_dtype="fp8_e4m3", chunked_prefill_size=7), random_tokens(40, seed=0)
    ours = torch.tensor([each.logprob for each in engine.complete([prompt], greedy(1))[0].prompt_logprobs])
    rotate = modeling_deepseek_v4.apply_rotary_pos_emb

    def error():
        return (ours - reference_logprobs(small, prompt)[range(39), prompt[1:]]).abs().median()

    def rounding(x, *angles, **axis):
        rotated, is_key = rotate(x, *angles, **axis), x.shape[1] == 1
        return as_cached(rotated, 16 if x.shape[-1] == RELEASED["head_dim"] else 0) if is_key else rotated

    assert error() > 0.02
    monkeypatch.setattr(modeling_deepseek_v4, "apply_rotary_pos_emb", rounding)
    assert error() < 1e-3


def test_plan_sizes_flash(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(FLASH))
    job = prepare_job(Settings(model=str(tmp_path), tp_size=4, attn_dp_size=4, ep_size=4), weights=False)
    needs = MemoryNeeds.from_config(job, Kernels(torch.bfloat16, torch.device("meta")), 0)
    assert needs.kv_bytes_per_token == pytest.approx(21 * (592 + 144) / 4 + 20 * 592 / 128, abs=1)
    experts = 43 * 64 * 3 * 4096 * 2048 * 17 // 32
    assert 7e9 < needs.weight_bytes - experts < 10e9
    plan.add_arguments(parser := argparse.ArgumentParser())
    assert plan.run(parser.parse_args(f"{tmp_path} --gpu h200 --tp-size 4 --attn-dp-size 4 --ep-size 4".split())) == 0
    assert re.search(r"Requests of 1,048,576 tokens +1\d ", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("config", "settings", "words"),
    [
        (dict(model_type="deepseek_v41"), {}, "DeepSeek-V4.1, which is another architecture"),
        (dict(engram_layer_ids=[1]), {}, "DeepSeek-V4.1"),
        (dict(compress_ratios=[0, 2, 1]), {}, "compress_ratios must give each of the 3 layers one of 0, 4, 128"),
        (dict(compress_ratios=[4]), {}, "compress_ratios must give"),
        (dict(scoring_func="sigmoid"), {}, "only 'sqrtsoftplus'"),
        (dict(o_groups=3), {}, "o_groups do not divide"),
        ({}, dict(tp_size=3), "groups of heads cannot be shared evenly"),
        ({}, dict(page_size=64), "--page-size 64 is less than the 128 tokens"),
        ({}, dict(enable_deterministic_inference=True), "not supported for DeepSeek-V4"),
        (DSPARK, dict(speculative_algorithm="NEXTN"), "has DSpark in its place"),
        (DSPARK, dict(speculative_algorithm="DSPARK"), "drafts 4 tokens"),
        (DSPARK | dict(dspark_target_layer_ids=[1, 3]), {}, "must be some of the model's layers"),
        ({}, dict(speculative_algorithm="DSPARK"), "needs DSpark's stages"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, config, settings, words):
    (tmp_path / "config.json").write_text(json.dumps(RELEASED | dict(model_type="deepseek_v4") | config))
    with pytest.raises(ConfigError, match=words):
        prepare_job(Settings(model=str(tmp_path), **settings), weights=False)


def test_both_spellings_of_config_json_and_an_override_mean_the_same(real_ratios, released):
    layers = read_model_spec(released[0], dict(index_topk=7)).layers
    assert layers == read_model_spec(real_ratios, dict(index_topk=7)).layers
    assert layers[1].attention.indexer.top_k == 7


def test_a_hash_table_with_an_unknown_expert_and_a_missing_mtp_layer_are_named(small, tmp_path):
    tensors = read_tensors(small)
    tensors["model.layers.0.ffn.gate.tid2eid"][7, 1] = 8
    with pytest.raises(ConfigError, match=r"layers\.0\.ffn\.gate\.tid2eid must hold numbers from 0 to 7"):
        PoisonedEngine(copy_with_tensors(small, tmp_path, tensors))
    with pytest.raises(ConfigError, match=r"NEXTN needs an MTP layer, but .* lacks mtp\.0\.e_proj"):
        PoisonedEngine(small, speculative_algorithm="NEXTN")

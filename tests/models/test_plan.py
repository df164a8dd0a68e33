"""`moesaic plan` against what serving really does."""

import argparse
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from moesaic.cli import plan as command
from moesaic.config.errors import ConfigError
from moesaic.config.settings import Settings
from moesaic.kernels.reference import Kernels
from moesaic.launch.prepare import prepare_job
from moesaic.models.memory import MemoryNeeds
from tests.checkpoints import FAMILIES, quantize_checkpoint
from tests.models.agreement import cramped_llm
from tests.models.test_loading import held_storages, load

V3 = dict(model_type="deepseek_v3", vocab_size=129280, hidden_size=7168, num_hidden_layers=61, intermediate_size=18432)
V3 |= dict(num_attention_heads=128, q_lora_rank=1536, kv_lora_rank=512, max_position_embeddings=163840)
V3 |= dict(qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
V3 |= dict(n_routed_experts=256, num_experts_per_tok=8, moe_intermediate_size=2048)
V3 |= dict(quantization_config=dict(quant_method="fp8", weight_block_size=[128, 128]))


@pytest.fixture
def plan(tmp_path, capsys):
    """Plans the config.json in tmp_path, which is DeepSeek-V3's until a test replaces it."""
    (tmp_path / "config.json").write_text(json.dumps(V3))

    def run(flags):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        assert command.run(parser.parse_args([str(tmp_path), *flags.split()])) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("buffering", [[], ["-u"]])
def test_a_reader_that_leaves_early_gets_no_traceback(saved, buffering):
    closed, pipe = os.pipe()
    os.close(closed)
    line = [sys.executable, *buffering, "-m", "moesaic", "plan", saved("qwen3_moe")]
    result = subprocess.run(line, stdout=pipe, stderr=subprocess.PIPE, text=True)
    os.close(pipe)
    assert (result.returncode, result.stderr) == (141, "")


@pytest.mark.parametrize("family", [*FAMILIES, "fp8"])
def test_the_weight_figure_is_what_loading_takes(saved, tmp_path, family):
    folder = quantize_checkpoint(saved("deepseek_v3"), tmp_path)[0] if family == "fp8" else saved(family)
    job = prepare_job(Settings(model=str(folder), tp_size=4, ep_size=2))
    for rank in (0, 3):
        held = sum(held_storages(load(folder, job.layout, rank)[0]).values())
        planned = MemoryNeeds.from_config(job, Kernels(torch.float32, torch.device("meta")), rank).weight_bytes
        assert held == planned


def test_the_capacity_is_what_serving_reports(plan, saved, tmp_path):
    shutil.copy(saved("deepseek_v3") / "config.json", tmp_path)
    output = plan(
        "--device cpu --tp 2 --attn-dp-size 2 --max-total-tokens 1001 --page-size 8 --chunked-prefill-size 80"
    )
    with cramped_llm(saved("deepseek_v3"), 2, 2, max_total_tokens=1001) as llm:
        capacity = llm.server_info()["capacity"]
    assert re.search(rf"Tokens in the cache +{capacity['pages'] * 8:,} ", output)
    assert re.search(rf"Tokens in a step +{capacity['step_tokens']} +80", output)
    assert re.search(rf"Running requests, at most +{capacity['rows']} ", output)
    assert f"limits the context to {capacity['context_length']:,} tokens" in output


def test_deepseek_v3_weighs_what_its_parameters_do(plan):
    output = plan("--gpu h200 --tp 16 --attn-dp-size 16 --ep 16")
    weights, buffers, cache = map(float, re.search(r"([\d.]+) +([\d.]+) +([\d.]+) +ranks 0-15", output).groups())
    routed, unquantised = 58 * 256 * 3 * 7168 * 2048, 2 * 129280 * 7168 + 58 * 256 * 7168
    assert weights * 2**30 == pytest.approx(671.03e9 - routed * 15 / 16 + unquantised, rel=0.005)
    assert weights + buffers + cache == pytest.approx(138, abs=0.03)
    tokens = int(re.search(r"Tokens in the cache +([\d,]+)", output)[1].replace(",", ""))
    assert tokens * 61 * 576 * 2 / 2**30 == pytest.approx(cache, abs=0.01)


def test_redundant_experts_and_staging_take_their_memory(plan):
    def gib(flags):
        output = plan(f"--gpu h200 --tp 32 --attn-dp-size 32 --ep 32 {flags}")
        return [float(figure) for figure in re.search(r"([\d.]+) +([\d.]+) +[\d.]+ +ranks 0-31", output).groups()]

    (weights, buffers), more = gib(""), gib("--ep-num-redundant-experts 32 --enable-eplb")
    assert more == pytest.approx([weights + 58 * 3 * 7168 * 2048 / 2**30, buffers + 0.25], abs=0.02)


def test_the_listed_layouts_are_those_that_can_be_planned(plan):
    listed = re.findall(r"^ +(\d+) +(\d+) +[\d.]+ ", plan("--gpu h20 --gpu-memory 100 --gpus 8"), re.MULTILINE)
    assert 0 < len(listed) < 16
    for dp in "1248":
        for ep in "1248":
            with contextlib.nullcontext() if (dp, ep) in listed else pytest.raises(ConfigError):
                plan(f"--gpu-memory 100 --tp 8 --attn-dp-size {dp} --ep {ep}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tp 4", "The model does not fit"),
        ("--gpus 4", "No layout of 4 rank(s) works"),
        ("--tp 16 --ep 3", "--ep-size 3 does not divide"),
        ("--tp 16 --context-length 200000", "more than the model's 163840"),
        ("--tp 16 --context-length 9000 --max-total-tokens 4096", "tokens that the KV cache holds"),
        ("--tp 16 --ep 16 --ep-num-redundant-experts 8", "Use 0, 16, 32, ... redundant experts"),
        ("--tp 16 --init-expert-location absent.json", "Cannot read absent.json"),
        ("--tp 16 --gpu a100", "FP8 needs compute capability 8.9"),
        ("--tp 16 --attention-backend flashmla --page-size 16", "flashmla needs"),
        ("--device cpu --attention-backend flashmla", "needs a GPU"),
        ("--tp 16 --tool-call-parser other", "--tool-call-parser other is not known"),
        ("--tp 16 --chat-template absent.jinja", "Cannot read the chat template"),
        ("--gpus 8 --tp 4", "equal to --tp-size"),
        ("--gpu-memory nan", "--gpu-memory is in GiB"),
    ],
)
def test_it_raises_what_serve_would(plan, flags, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        plan(flags)

"""Checkpoints that keep a supported network under other names: as stacks of experts, or beside a vision tower."""

import json

import pytest
import torch

from moesaic.config.errors import ConfigError
from moesaic.config.layout import Layout
from moesaic.models.families import read_model_spec
from tests.checkpoints import (
    copy_with_tensors,
    edit_config,
    quantize_checkpoint,
    read_config,
    read_tensors,
    reference_model,
)
from tests.models.agreement import assert_prefill_and_decode_agree, cramped_llm
from tests.models.test_loading import load, snapshot
from tests.models.test_verify import report  # noqa: F401
from tests.quantizers import quantized_pair


def assert_load_alike(first, second):
    ours, theirs = (snapshot(load(folder, Layout(4, 2, 2), 3)[0]) for folder in (first, second))
    assert len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


@pytest.mark.parametrize("family", ["deepseek_v3", "granitemoe", "minimax_m2"])
def test_experts_that_transformers_saved_as_stacks(saved, report, tmp_path, family):  # noqa: F811
    reference_model(saved(family)).save_pretrained(tmp_path / "stacks", save_original_format=False)
    tensors = read_tensors(tmp_path / "stacks")
    assert any(name.endswith("experts.gate_up_proj") for name in tensors)
    stacked = copy_with_tensors(saved(family), tmp_path / "model", tensors)
    assert_load_alike(stacked, saved(family))
    assert "PASSED" in report(stacked)


def test_stacks_in_fp8(saved, tmp_path):
    folder, _ = quantize_checkpoint(saved("kimi_k2"), tmp_path, (32, 32))
    apart = read_tensors(folder)
    tensors = {name: tensor for name, tensor in apart.items() if ".experts." not in name}
    for block in ("model.layers.1.mlp.experts", "model.layers.2.mlp.experts"):
        for stack, modules in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
            for suffix in ("", "_scale_inv"):
                experts = [
                    torch.cat([apart[f"{block}.{n}.{each}.weight{suffix}"] for each in modules]) for n in range(16)
                ]
                tensors[f"{block}.{stack}{suffix}"] = torch.stack(experts)
    assert_load_alike(copy_with_tensors(folder, tmp_path / "stacked", tensors), folder)


def test_minimax_as_released_spells_its_partial_rope_as_rotary_dim(saved, tmp_path):
    config = read_config(saved("minimax_m2"))
    del config["rope_parameters"]["partial_rotary_factor"]
    (tmp_path / "config.json").write_text(json.dumps(config | dict(rotary_dim=16, qk_norm_type="per_layer")))
    assert read_model_spec(tmp_path) == read_model_spec(saved("minimax_m2"))
    for change in (dict(sliding_window=128), dict(attn_type_list=[1, 0, 1]), dict(qk_norm_type="per_head")):
        with pytest.raises(ConfigError, match=next(iter(change))):
            read_model_spec(tmp_path, change)


@pytest.mark.parametrize("format", ["ct-int4", "modelopt-nvfp4"])
def test_the_language_model_of_kimi_k25(saved, tmp_path, format):
    """Moonshot's release describes its format inside text_config. NVIDIA's does outside, with the names' prefix."""
    text_only, dequantized = quantized_pair(saved("kimi_k2"), tmp_path, format)
    tensors = {f"language_model.{name}": tensor for name, tensor in read_tensors(text_only).items()}
    tensors |= {name: torch.ones(3) for name in ("vision_tower.encoder.blocks.0.wo.bias", "mm_projector.proj.0.bias")}
    folder = copy_with_tensors(text_only, tmp_path / "k25", tensors)
    config = dict(model_type="kimi_k25", text_config=read_config(text_only), vision_config=dict(vt_hidden_size=3))
    (folder / "config.json").write_text(json.dumps(config))
    if format == "modelopt-nvfp4":
        (folder / "hf_quant_config.json").unlink()
        ignored = ["language_model.lm_head", "language_model.model.layers.0*", "vision_tower*"]
        edit_config(folder, quantization_config=dict(quant_method="modelopt", quant_algo="NVFP4", ignore=ignored))
    scheme_of = read_model_spec(folder).quantization.scheme_of
    assert scheme_of("model.layers.1.mlp.experts.0.up_proj") and not scheme_of("model.layers.0.mlp.up_proj")
    assert len(read_model_spec(folder, dict(text_config=dict(num_hidden_layers=2))).layers) == 2
    with cramped_llm(folder) as llm:
        assert_prefill_and_decode_agree(llm, dequantized)

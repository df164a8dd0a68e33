"""config.json as it is released, as transformers saves it, and as people break it."""

import copy
import json
import math
import re

import pytest
import transformers
from msgspec.structs import replace

from moesaic.config.errors import ConfigError
from moesaic.config.layout import Layout
from moesaic.models.families import read_model_spec
from tests.checkpoints import FAMILIES, read_config


@pytest.fixture
def spec_of(tmp_path):
    def read(config, encoding="utf-8"):
        (tmp_path / "config.json").write_text(json.dumps(config), encoding=encoding)
        return read_model_spec(tmp_path)

    return read


def test_released_and_saved_spellings_are_one_model_and_no_remote_code_runs(saved, spec_of, tmp_path):
    config = read_config(saved("deepseek_v3"))
    rope = config["rope_parameters"].copy()
    released = {name: value for name, value in config.items() if name not in ("rope_parameters", "dtype")} | {
        "rope_theta": int(rope.pop("rope_theta")),
        "rope_scaling": {"type": rope.pop("rope_type"), "beta_fast": 32, "beta_slow": 1, **rope},
        "torch_dtype": "float32",
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
        "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    }
    del released["rope_interleave"]
    (tmp_path / "configuration_deepseek.py").write_text("raise SystemExit('remote code ran')")
    assert spec_of(released) == spec_of(config) == spec_of(config, "utf-8-sig") == spec_of(config, "utf-16")


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3"])
def test_yarn_scales_both_the_rotation_and_the_softmax(saved, spec_of, family):
    sizes = dict(qk_nope_head_dim=128, qk_rope_head_dim=64, kv_lora_rank=512)
    config = read_config(saved(family)) | sizes
    config["rope_parameters"] |= dict(factor=40, mscale=2, mscale_all_dim=1)
    attention = spec_of(config).layers[0].attention
    assert attention.softmax_scale == pytest.approx(1.368888**2 / math.sqrt(192))
    assert attention.rope.yarn.amplitude == pytest.approx(1.737776 / 1.368888)
    assert attention.rope.interleaved


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"kimi_k2"}))
def test_a_field_left_out_means_what_it_does_to_transformers(saved, spec_of, family):
    """Fields that decide a tensor's name or shape are exempt: the loader catches those."""
    whole = read_config(saved(family))
    exempt = {"q_lora_rank", "num_key_value_heads", "eos_token_id", "dtype", "model_type"}
    compared = 0
    for name in sorted(whole.keys() - exempt):
        config = {key: value for key, value in whole.items() if key != name}
        try:
            ours = spec_of(config)
        except ConfigError:
            continue
        assert ours == spec_of(transformers.AutoConfig.for_model(**copy.deepcopy(config)).to_dict()), name
        compared += 1
    assert compared > 10


@pytest.mark.parametrize("family", FAMILIES)
def test_no_value_of_any_field_gives_a_traceback_or_a_number_out_of_range(saved, spec_of, family):
    whole = read_config(saved(family))
    extras = ["moe_layer_freq", "rope_scaling", "quantization_config", "scoring_func"]
    for value in (0, -1, 0.5, math.nan, 1e30, "x", [], [0], {"a": 1}, None, True):
        configs = [whole | {name: value} for name in [*whole, *extras]]
        configs += [
            whole | {"rope_parameters": whole["rope_parameters"] | {n: value}} for n in whole["rope_parameters"]
        ]
        for config in configs:
            try:
                spec = spec_of(config)
            except ConfigError:
                continue
            assert not re.search(r"=(nan|inf|-|1e\+30)", repr(spec))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(model_type="llama"), "'llama', which is not supported. Use a checkpoint of one of these: deepseek_v2"),
        (dict(quantization_config={"quant_method": "hqq"}), "quantisation is 'hqq', which is not supported"),
        (dict(quantization_config={"quant_method": "fp8", "weight_block_size": [0, 128]}), "weight_block_size"),
        (dict(rope_scaling={"type": "linear", "factor": 2}), "'linear' rope scaling"),
        (dict(scoring_func="softmax"), "scoring_func = 'softmax', but only 'sigmoid'"),
        (dict(hidden_act="gelu"), "hidden_act = 'gelu'"),
        (dict(kv_lora_rank=None), "lacks kv_lora_rank"),
        (dict(routed_scaling_factor=None), "routed_scaling_factor = None, which must be positive"),
        (dict(n_group=3), "cannot route"),
        (dict(n_group=0), "n_group = 0, which must be positive"),
    ],
)
def test_a_model_that_we_would_compute_wrongly_is_refused(saved, spec_of, change, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        spec_of(read_config(saved("deepseek_v3")) | change)


def test_an_absent_or_cut_config_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"Cannot read .*config\.json"):
        read_model_spec(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "deep')
    with pytest.raises(ConfigError, match=r"config\.json is not valid JSON"):
        read_model_spec(tmp_path)


def test_end_tokens_come_from_both_files(saved, spec_of, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [5, 257]}')
    assert spec_of(read_config(saved("qwen3_moe"))).eos_token_ids == (257, 5)
    assert spec_of(read_config(saved("qwen3_moe")) | {"eos_token_id": 0.0}).eos_token_ids == (0, 5, 257)


def test_an_end_token_outside_the_vocabulary_is_dropped_with_a_warning(saved, spec_of, caplog):
    assert spec_of(read_config(saved("qwen3_moe")) | {"eos_token_id": [263, 262, 100001]}).eos_token_ids == (262,)
    assert "eos_token_id [263, 100001] is outside the vocabulary of 263" in caplog.text


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (Layout(4, 3, 1), "--attn-dp-size 3 does not divide --tp-size 4. Use one of: 1, 2, 4."),
        (Layout(4, 1, 8), "--ep-size 8 does not divide"),
        (Layout(32, 32, 32), "more than the model's 16 experts"),
        (Layout(8, 1, 1), "4 attention heads are too few"),
        (Layout(3, 1, 1), "2 key-value heads cannot be shared evenly"),
    ],
)
def test_impossible_layouts_are_refused(saved, layout, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        layout.check(read_model_spec(saved("qwen3_moe")))


def test_kimi_is_v3_by_another_name(saved, spec_of):
    config = read_config(saved("deepseek_v3"))
    assert spec_of(config | {"model_type": "kimi_k2"}) == replace(spec_of(config), model_type="kimi_k2")

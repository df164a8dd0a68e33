"""Every quantiser's checkpoints: what is read of them, what is computed, and what is refused."""

import functools
import json
import re
import shutil

import pytest
import torch

from moesaic.cli.main import main
from moesaic.config.errors import ConfigError
from moesaic.config.layout import Layout
from moesaic.config.settings import Settings
from moesaic.kernels.operands import Quant, Weight
from moesaic.kernels.reference import Kernels
from moesaic.launch.prepare import prepare_job
from moesaic.models.build import load_weights
from moesaic.models.families import read_model_spec
from moesaic.models.memory import MemoryNeeds
from moesaic.parallel.groups import Groups
from moesaic.verify.decoding import decode
from moesaic.weights.dummy import RandomWeights
from moesaic.weights.source import Piece
from moesaic.worker.startup.loading import load_decoder
from tests.checkpoints import copy_with_tensors, edit_config, read_config, read_tensors, tiny_checkpoint
from tests.eplb.test_serving import RESTLESS
from tests.launch.jobs import wait_for
from tests.models.agreement import assert_agrees, cramped_llm, greedy, random_tokens
from tests.models.test_loading import held_storages, load, opened, snapshot
from tests.models.test_verify import report  # noqa: F401
from tests.quantizers import FORMATS, PROJECTION, quantized_pair

each_format = pytest.mark.parametrize("format", FORMATS)
EIGHT_BIT = "ct-fp8-channels", "modelopt-fp8", "fp8-tensors"
EXPERT = "model.layers.1.mlp.experts.7.up_proj"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A head has 48 values, so the second rank's part of o_proj starts inside a group."""
    sizes = dict(hidden_size=128, q_lora_rank=128, num_hidden_layers=2, n_routed_experts=8, moe_intermediate_size=256)
    source = tiny_checkpoint("deepseek_v3", tmp_path_factory.mktemp("source"), **sizes)
    return functools.cache(lambda format: quantized_pair(source, tmp_path_factory.mktemp(format), format))


def weights_of(decoder):
    dense, moe = (layer.mlp for layer in decoder.layers)
    blocks = [decoder.layers[1].attention, dense, moe]
    return [each for block in blocks for each in vars(block).values() if isinstance(each, Weight)]


def values_of(weight):
    matrices = map(weight.of_slot, range(weight.shape[0])) if len(weight.shape) == 3 else [weight]
    return [matrix.dequantized(torch.float32) for matrix in matrices]


@each_format
def test_weights_stay_packed_with_their_values_and_take_what_plan_says(pair, format):
    folder, dequantized = pair(format)
    job = prepare_job(Settings(model=str(folder), tp_size=6, attn_dp_size=2, ep_size=6))
    for rank in range(3):
        ours, exact = (load(each, job.layout, rank)[0] for each in (folder, dequantized))
        for weight, plain in zip(weights_of(ours), weights_of(exact), strict=True):
            torch.testing.assert_close(values_of(weight), values_of(plain), rtol=3e-7, atol=0)
        experts = ours.layers[1].mlp.gate_up
        assert experts.nbytes < experts.shape.numel() * (1.05 if format in EIGHT_BIT else 0.6)
        planned = MemoryNeeds.from_config(job, Kernels(torch.float32, torch.device("meta")), rank).weight_bytes
        assert sum(held_storages(ours).values()) == planned


@each_format
def test_verify_decodes_the_same_values_and_passes_with_dummy_weights(pair, report, format):  # noqa: F811
    folder, dequantized = pair(format)
    source, dummy = opened(folder), RandomWeights(read_model_spec(folder), torch.device("cpu"))
    for name, exact in read_tensors(dequantized).items():
        if re.search(PROJECTION, name) and not re.search(r"experts\.[1-9]", name):
            piece = Piece.of(name.removesuffix(".weight"), *exact.shape)
            (scheme, values), (described, drawn) = (decode(each, piece, "cpu") for each in (source, dummy))
            torch.testing.assert_close(values, exact, rtol=3e-7, atol=0)
            deviation = exact.shape[1] ** -0.5 * (0.2 if re.search("o_proj|down_proj", name) else 1)
            assert described == scheme and 0.6 < drawn.std() / deviation < 1.6
            assert abs(drawn.mean() / deviation) < 0.06
    assert "PASSED" in report(folder, load_format="dummy")


@pytest.mark.parametrize(
    ("format", "layout", "settings"),
    [
        ("ct-int4", (4, 2, 2), dict(enable_two_batch_overlap=True, tbo_min_tokens=0)),
        ("gptq", (2, 1, 2), {}),
        ("deepseek-mxfp4", (2, 2, 2), {}),
        ("modelopt-nvfp4", (3, 3, 3), dict(enable_deterministic_inference=True)),
        ("ct-fp8-channels", (2, 1, 2), {}),
    ],
)
def test_log_probabilities_are_transformers_when_sharded_and_through_a_rebalance(pair, format, layout, settings):
    """With one format for each layout in memory."""
    folder, dequantized = pair(format)
    with cramped_llm(folder, *layout, **RESTLESS, **settings, ep_num_redundant_experts=4) as llm:
        completions, seeds = [], iter(range(1000))

        def experts_had_moved():
            moved = llm.server_info()["counters"]["eplb_experts_moved"]
            completions.extend(llm.generate([random_tokens(length, next(seeds)) for length in (1, 45)], greedy(4)))
            return moved

        wait_for(experts_had_moved, interval=0)
    for completion in completions:
        assert_agrees(completion, dequantized)


@pytest.mark.parametrize("format", ["ct-int4", "awq"])
def test_ranks_with_unequal_parts_of_an_expert_or_none(pair, format):
    """256 columns are 96, 96 and 64 in groups of 32, and 64 on four of the five ranks in groups of 64."""
    folder, dequantized = pair(format)
    with cramped_llm(folder, *((3, 1, 1) if format == "ct-int4" else (5, 5, 1)), speculative_algorithm="NGRAM") as llm:
        assert_agrees(llm.generate([random_tokens(9, 0) * 3], greedy(6))[0], dequantized)


def test_w4afp8_experts_get_fp8_activations_where_a_gpu_would_quantise(pair, report, monkeypatch):  # noqa: F811
    folder, dequantized = pair("w4afp8")
    ours, exact = (load(each, quantizes=True)[0].layers[1] for each in (folder, dequantized))
    for name in ("gate_up", "down"):
        weight = getattr(ours.mlp, name)
        assert weight.format.input_quant == ours.attention.input_quant == Quant(128)
        routed = values_of(getattr(exact.mlp, name))[:8]  # unquantised, the shared expert follows them
        torch.testing.assert_close(values_of(weight), routed, rtol=3e-7, atol=0)
    monkeypatch.setattr(Kernels, "quantizes", True)
    assert "PASSED" in report(folder, dtype="bfloat16")


def test_dummy_weights_are_the_same_in_a_shard_of_one_group(pair):
    def down(ranks, rank):
        job = prepare_job(Settings(model=str(pair("ct-int4")[0]), tp_size=ranks, attn_dp_size=ranks))
        parts = Groups.unconnected(job.layout, rank), Kernels(torch.float32, torch.device("cpu"))
        decoder = load_decoder(job, *parts, RandomWeights(job.model, torch.device("cpu")))
        return decoder.layers[1].mlp.down.of_slot(5).dequantized(torch.float32)

    assert torch.equal(down(8, 3), down(1, 0)[:, 96:128])


def test_verify_finds_a_fault_in_the_engines_unpacking(pair, report, monkeypatch):  # noqa: F811
    assert "PASSED" in report(pair("awq")[0], dtype="bfloat16")
    monkeypatch.setattr("moesaic.weights.four_bit.AWQ_NIBBLES", tuple(range(8)))
    assert "FAILED" in report(pair("awq")[0], dtype="bfloat16")


def test_loading_again_overwrites_packed_weights_in_place(pair, tmp_path):
    folder = pair("modelopt-nvfp4")[0]
    tensors = {name: each ^ 0x88 if each.dtype == torch.uint8 else each for name, each in read_tensors(folder).items()}
    negated, decoder = copy_with_tensors(folder, tmp_path, tensors), load(folder, Layout(2, 1, 1), 1)[0]
    before, addresses = snapshot(decoder), held_storages(decoder)
    load_weights(decoder, opened(negated), decoder.expert_layout.placement)
    expected = snapshot(load(negated, Layout(2, 1, 1), 1)[0])
    assert all(map(torch.equal, snapshot(decoder), expected)) and not all(map(torch.equal, before, expected))
    assert held_storages(decoder) == addresses


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        ("ct-int4", {f"{EXPERT}.weight_scale": None}, f"lacks the tensor {EXPERT}.weight_scale"),
        ("ct-int4", {f"{EXPERT}.weight_scale": torch.ones(256, 1)}, "has shape [256, 1], but config.json calls for"),
        ("ct-int4", {f"{EXPERT}.weight_g_idx": torch.ones(128).int()}, f"holds {EXPERT}.weight_g_idx"),
        ("ct-int4", {f"{EXPERT}.weight_zero_point": torch.ones(32, 4).int()}, f"holds {EXPERT}.weight_zero_point"),
        ("modelopt-nvfp4", {f"{EXPERT}.pre_quant_scale": torch.ones(128)}, f"holds {EXPERT}.pre_quant_scale"),
        ("modelopt-nvfp4", {"lm_head.weight": torch.ones(263, 64).byte()}, "lm_head is NVFP4"),
        ("gptq", {f"{EXPERT}.g_idx": torch.arange(128).int() % 4}, "reorders the inputs (activation order)"),
        ("gptq", {f"{EXPERT}.bias": torch.ones(256)}, f"holds {EXPERT}.bias"),
    ],
)
def test_a_tensor_that_would_change_the_model_is_named(pair, tmp_path, format, changes, message):
    tensors = read_tensors(pair(format)[0]) | changes
    copy_with_tensors(pair(format)[0], tmp_path, {name: each for name, each in tensors.items() if each is not None})
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(tmp_path)


@pytest.mark.parametrize("format", ["gptq", "ct-int4", "w4afp8"])
def test_quantised_weights_with_no_description_are_named(pair, tmp_path, format):
    edit_config(shutil.copytree(pair(format)[0], tmp_path / "copy"), quantization_config=None)
    with pytest.raises(ConfigError, match="quantization_config"):
        load(tmp_path / "copy")


def ct(format="pack-quantized", ignore=("lm_head",), top=None, **weights):
    group = dict(targets=["Linear"], weights=dict(num_bits=4, type="int", strategy="group", group_size=32) | weights)
    config = dict(quant_method="compressed-tensors", format=format, ignore=ignore, config_groups=dict(group_0=group))
    return config | (top or {})


@pytest.mark.parametrize(
    ("description", "message"),
    [
        (ct(actorder="group"), "activation order"),
        (ct(num_bits=8), "compressed-tensors int8 by group"),
        (ct("dense"), "stored as dense"),
        (ct("mxfp8-quantized", num_bits=8, type="float"), "stored as mxfp8-quantized"),
        (ct(group_size=24), "groups of 24"),
        (ct(group_size="wide"), "group_size"),
        (ct(ignore=[]), "quantises lm_head"),
        (ct(ignore=["re:("]), "a bad pattern"),
        (ct(top=dict(transform_config=dict(config_groups={}))), "rotations"),
        (ct(top=dict(sparsity_config=dict(format="sparse-24-bitmask"))), "sparse-24-bitmask"),
        (dict(quant_method="gptq", bits=4, desc_act=True), "GPTQ with activation order"),
        (dict(quant_method="gptq", bits=3), "GPTQ with 3 bits"),
        (dict(quant_method="gptq", checkpoint_format="marlin"), "the marlin layout"),
        (dict(quant_method="gptq", dynamic={"+:.*gate.*": dict(bits=8)}), "(dynamic)"),
        (dict(quant_method="awq", version="GEMV"), "AWQ in the gemv layout"),
        (dict(quant_method="fp8", fmt="e5m2"), "fp8 (e5m2"),
        (dict(quant_method="modelopt", quant_algo="W4A8_AWQ"), "ModelOpt's W4A8_AWQ"),
        (dict(quant_method="bitsandbytes"), "'bitsandbytes'"),
    ],
)
def test_plan_refuses_by_name_with_no_weights(saved, tmp_path, capsys, description, message):
    shutil.copy(saved("deepseek_v3") / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config=description)
    assert main(["plan", str(tmp_path)]) == 2 and message in capsys.readouterr().err


def test_plan_names_the_format_and_what_is_not_done_as_it_intends(pair, tmp_path, capsys):
    described = json.loads((pair("modelopt-nvfp4")[0] / "hf_quant_config.json").read_text())["quantization"]
    config = read_config(pair("modelopt-nvfp4")[0]) | dict(
        quantization_config=described | dict(quant_method="modelopt")
    )
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["plan", str(tmp_path), "--quantization", "modelopt_fp4"]) == 0
    said = capsys.readouterr().out
    assert "NVFP4 weights" in said and "meant for quantised activations" in said and "KV cache are not used" in said


def test_plan_follows_formats_that_differ_from_layer_to_layer(saved, tmp_path):
    def planned(*ignored):
        shutil.copy(saved("deepseek_v3") / "config.json", tmp_path)
        edit_config(tmp_path, quantization_config=ct(ignore=["lm_head", *ignored]))
        job = prepare_job(Settings(model=str(tmp_path)), weights=False)
        return MemoryNeeds.from_config(job, Kernels(torch.float32, torch.device("meta")), 0).weight_bytes

    none, last, both = planned(), planned(r"re:model\.layers\.2\."), planned(r"re:model\.layers\.[12]\.")
    assert last - none == both - last > 0

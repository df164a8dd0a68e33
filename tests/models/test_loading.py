"""What a rank reads and holds, and what it says of a broken checkpoint."""

import json
import re
import shutil
import threading
from collections import Counter

import numpy as np
import psutil
import pytest
import torch

from moesaic.config.errors import ConfigError
from moesaic.config.files import INDEX
from moesaic.config.job import Job
from moesaic.config.layout import Layout
from moesaic.config.settings import Settings
from moesaic.eplb.expert_layout import ExpertLayout
from moesaic.eplb.placement import Placement
from moesaic.kernels.operands import Activations
from moesaic.kernels.reference import Kernels
from moesaic.launch.prepare import prepare_job
from moesaic.models.build import load_weights
from moesaic.models.families import read_model_spec
from moesaic.parallel.groups import Groups
from moesaic.weights import shard_file
from moesaic.weights.checkpoint import Checkpoint
from moesaic.weights.shard_file import read_header
from moesaic.worker.startup.loading import load_decoder, memory_needs
from tests.checkpoints import copy_with_tensors, edit_config, quantize_checkpoint, read_tensors, tiny_checkpoint

EXPERT = "model.layers.1.mlp.experts.15.up_proj.weight"


class CountingCheckpoint(Checkpoint):
    def __init__(self, folder):
        super().__init__(folder, read_model_spec(folder).quantization)
        self.values_read, self.lock = Counter(), threading.Lock()

    def read_into(self, name, shape, where, target):
        super().read_into(name, shape, where, target)
        with self.lock:
            self.values_read[name] += target.numel()


def opened(folder):
    return Checkpoint(folder, read_model_spec(folder).quantization)


def load(folder, layout=None, rank=0, dtype=torch.float32, quantizes=False):
    layout = layout or Layout()
    kernels = Kernels(dtype, torch.device("cpu"))
    kernels.quantizes = quantizes
    job = Job(settings=Settings(model=str(folder)), model=read_model_spec(folder), layout=layout, model_dir=str(folder))
    source = CountingCheckpoint(folder)
    weight_bytes = memory_needs(job, rank, kernels, source).weight_bytes
    assert all("bias" in name for name in source.values_read), "weights were read before everything had been checked"
    return load_decoder(job, Groups.unconnected(layout, rank), kernels, source), source.values_read, weight_bytes


def held_tensors(value):
    if isinstance(value, torch.Tensor | Checkpoint):
        return [value] * isinstance(value, torch.Tensor)
    children = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
    return [tensor for child in children for tensor in held_tensors(child)]


def held_storages(value):
    return {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in held_tensors(value)}


@pytest.mark.parametrize("layout", [Layout(4, 1, 1), Layout(4, 2, 2), Layout(4, 4, 4), Layout(3, 1, 3)], ids=str)
def test_each_rank_reads_and_holds_only_its_shard(saved, layout):
    folder = saved("deepseek_v3")
    stored, read_by_all = read_tensors(folder), Counter()
    for rank in range(layout.world_size):
        decoder, values_read, weight_bytes = load(folder, layout, rank)
        read_by_all += values_read
        assert sum(held_storages(decoder).values()) == weight_bytes
        experts = decoder.layers[1].mlp
        assert experts.down.data.numel() <= (16 // layout.world_size + 1) * stored[EXPERT].numel()
    for name, tensor in stored.items():
        if ".experts." in name:
            copies = 1 + (int(name.split(".")[5]) < -16 % layout.ep_size)  # spare slots repeat the first experts
            assert read_by_all[name] == copies * tensor.numel(), name
        elif re.search("embed_tokens|lm_head|q_b_proj|kv_b_proj|o_proj", name):
            assert read_by_all[name] == tensor.numel() * layout.attn_dp_size, name


def test_fp8_weights_stay_fp8_and_are_never_requantised(tmp_path):
    source = tiny_checkpoint("deepseek_v3", tmp_path / "source", kv_lora_rank=512, qk_rope_head_dim=64)
    fp8, dequantized = quantize_checkpoint(source, tmp_path, block=(128, 128))
    assert len(read_tensors(fp8)["model.layers.1.self_attn.kv_a_proj_with_mqa.weight_scale_inv"]) == 5
    for rank in range(4):
        ours, exact = (load(folder, Layout(4, 1, 4), rank)[0].layers[1] for folder in (fp8, dequantized))
        for name in ("qkv_a_proj", "q_b_proj", "kv_b_proj", "o_proj"):
            weight = getattr(ours.attention, name)
            assert weight.data.dtype == torch.float8_e4m3fn
            assert torch.equal(weight.dequantized(torch.float32), getattr(exact.attention, name).data)
        assert ours.mlp.gate_up.data.dtype == ours.mlp.down.data.dtype == torch.float8_e4m3fn


@pytest.mark.parametrize("scale_fmt", [None, "ue8m0"])
def test_scale_fmt_rounds_the_scales_of_every_products_activations(saved, tmp_path, scale_fmt):
    folder, _ = quantize_checkpoint(saved("deepseek_v3"), tmp_path, (32, 32), scale_fmt)
    decoder = load(folder, Layout(2, 2, 2), quantizes=True)[0]
    attention, dense, moe = decoder.layers[0].attention, decoder.layers[0].mlp, decoder.layers[1].mlp
    weights = [getattr(attention, name) for name in ("qkv_a_proj", "q_b_proj", "kv_b_proj", "o_proj")]
    weights += [weight for mlp in (dense, moe, moe.shared) for weight in (mlp.gate_up, mlp.down)]
    for weight in weights:
        rows = decoder.kernels.fitted(Activations(torch.full((1, 32), 3 * 448.0)), weight)
        assert (rows.scale.item(), rows.data[0, 0].item()) == ((4, 320) if scale_fmt else (3, 448))


def test_the_router_keeps_its_bias_and_logits_in_fp32_and_breaks_ties_by_index(saved, tmp_path):
    tensors, gate = read_tensors(saved("kimi_k2")), "model.layers.1.mlp.gate"
    tensors[f"{gate}.weight"].zero_()
    tensors[f"{gate}.weight"][9, :2] = torch.tensor([1, 2**-12])  # in bf16 this logit would tie with the next
    tensors[f"{gate}.weight"][8, 0] = 1
    bias = tensors[f"{gate}.e_score_correction_bias"].fill_(7)
    bias[12] += 1e-3  # and this bias with all the others
    moe = load(copy_with_tensors(saved("kimi_k2"), tmp_path, tensors), dtype=torch.bfloat16)[0].layers[1].mlp
    tokens = torch.stack([torch.ones(64), torch.zeros(64)]).bfloat16()
    routing = moe.router(tokens, torch.tensor([2]), None, None)
    assert routing.topk_ids[:, :3].tolist() == [[9, 8, 12], [12, 0, 1]]


def snapshot(decoder):
    return [tensor.clone().view(torch.uint8) for tensor in held_tensors(decoder)]


@pytest.mark.parametrize(("family", "fp8"), [("deepseek_v32", True), ("glm4_moe", False), ("granitemoe", False)])
def test_loading_again_overwrites_in_place_with_what_a_first_load_would_give(saved, tmp_path, family, fp8):
    negated = {name: -tensor for name, tensor in read_tensors(saved(family)).items()}
    first, second = saved(family), copy_with_tensors(saved(family), tmp_path / "negated", negated)
    if fp8:
        first, second = (quantize_checkpoint(each, tmp_path / each.name, (32, 32))[0] for each in (first, second))
    job = prepare_job(Settings(model=str(first), tp_size=4, ep_size=2, ep_num_redundant_experts=2))
    parts = job, Groups.unconnected(job.layout, 3), Kernels(torch.float32, torch.device("cpu"))
    shuffled = Placement(np.array([np.random.default_rng(n).permutation(18) % 16 for n in range(3)]), 16)
    decoder = load_decoder(*parts, opened(first))
    addresses, before = [tensor.data_ptr() for tensor in held_tensors(decoder)], snapshot(decoder)
    load_weights(decoder, opened(second), shuffled)
    expected = snapshot(load_decoder(*parts, opened(second), ExpertLayout.of(job, 1, shuffled)))
    assert [tensor.data_ptr() for tensor in held_tensors(decoder)] == addresses
    assert all(map(torch.equal, snapshot(decoder), expected)) and not all(map(torch.equal, before, expected))


def test_weights_that_do_not_fit_a_loaded_model_change_nothing(saved, tmp_path):
    fp8, dequantised = quantize_checkpoint(saved("deepseek_v3"), tmp_path, (32, 32))
    decoder = load(fp8)[0]
    lacking = {name: tensor.view(torch.uint8).zero_().view(tensor.dtype) for name, tensor in read_tensors(fp8).items()}
    del lacking["lm_head.weight"]
    before = snapshot(decoder)
    for folder, message in (
        (copy_with_tensors(fp8, tmp_path / "lacking", lacking), "lacks the tensor lm_head.weight"),
        (dequantised, "is unquantised in these weights, but was FP8"),
    ):
        with pytest.raises(ConfigError, match=message):
            load_weights(decoder, opened(folder), decoder.expert_layout.placement)
    assert all(map(torch.equal, snapshot(decoder), before))


def test_matrices_of_one_gemm_must_be_stored_alike(saved, tmp_path):
    folder, _ = quantize_checkpoint(saved("deepseek_v3"), tmp_path, (32, 32), unquantised="gate_proj")
    with pytest.raises(ConfigError, match=r"gate_proj is unquantised and .*up_proj is FP8, but they run as"):
        load(folder)


@pytest.mark.parametrize("band_bytes", [1, 700, 1 << 20])
def test_any_part_of_a_tensor_is_read_right_in_bands(saved, tmp_path, monkeypatch, band_bytes):
    monkeypatch.setattr(shard_file, "BAND_BYTES", band_bytes)
    tensors = dict(vector=torch.randn(50), matrix=torch.randn(21, 33).bfloat16(), stack=torch.randn(3, 9, 17).half())
    source = opened(copy_with_tensors(saved("deepseek_v3"), tmp_path, tensors))
    for name, tensor in tensors.items():
        for axes in range(1, tensor.ndim + 1):
            for part in (slice(None), slice(1, 3), slice(2, None)):
                assert torch.equal(source.read(name, tensor.shape, (part,) * axes), tensor[(part,) * axes])


def test_a_file_that_is_replaced_during_a_load_is_named(saved, tmp_path):
    tensors = read_tensors(saved("deepseek_v3"))
    source = opened(copy_with_tensors(saved("deepseek_v3"), tmp_path, tensors))
    copy_with_tensors(saved("deepseek_v3"), tmp_path, tensors | {"extra": torch.ones(8)})
    with pytest.raises(ConfigError, match=r"model\.safetensors changed while it was being loaded"):
        source.read(EXPERT, (128, 64), (slice(None),))


def test_harmless_extras_are_left_unread(saved, tmp_path):
    tensors = read_tensors(saved("deepseek_v3"))
    extras = {name.replace("layers.2.", "layers.3."): tensors[name].clone() for name in tensors if "layers.2." in name}
    for name in ("enorm", "hnorm", "eh_proj", "embed_tokens", "shared_head.norm", "shared_head.head"):
        extras[f"model.layers.3.{name}.weight"] = torch.ones(64)
    extras["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8, dtype=torch.float64)
    folder = copy_with_tensors(saved("deepseek_v3"), tmp_path, tensors | extras)
    (folder / "._model.safetensors").write_bytes(b"\0\5\26\7")
    assert load(folder)[1].keys() == tensors.keys()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({EXPERT: None}, f"lacks the tensor {EXPERT}"),
        ({"lm_head.weight": None}, "lacks the tensor lm_head.weight"),
        ({EXPERT: torch.ones(64, 128)}, "has shape [64, 128], but config.json calls for [128, 64]"),
        ({EXPERT: torch.ones(128, 64, dtype=torch.int8)}, "is stored as I8"),
        ({EXPERT: torch.ones(128, 64).to(torch.float8_e4m3fn)}, "with a quantization_config"),
        ({EXPERT + "_scale_inv": torch.ones(1, 1)}, f"holds {EXPERT}_scale_inv, which a deepseek_v3 model"),
        ({"model.layers.0.self_attn.o_proj.bias": torch.ones(64)}, "holds model.layers.0.self_attn.o_proj.bias"),
    ],
)
def test_a_wrong_tensor_is_named_even_by_a_rank_that_would_not_hold_it(saved, tmp_path, changes, message):
    tensors = read_tensors(saved("deepseek_v3")) | changes
    copy_with_tensors(saved("deepseek_v3"), tmp_path, {name: t for name, t in tensors.items() if t is not None})
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(tmp_path, Layout(2, 2, 2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(num_hidden_layers=2), r"holds model\.layers\.2\.input_layernorm\.weight and \d+ more"),
        (dict(num_hidden_layers=4), r"lacks the tensor model\.layers\.3\."),
        (dict(n_shared_experts=0), "holds .*shared_experts"),
        (dict(q_lora_rank=None), "lacks the tensor .*q_proj"),
        (dict(quantization_config=dict(quant_method="fp8", weight_block_size=[64, 64])), "_scale_inv .* has shape"),
        (dict(quantization_config=None), "with a quantization_config"),
    ],
)
def test_a_config_that_belongs_to_other_weights_is_caught(saved, tmp_path, changes, message):
    folder, _ = quantize_checkpoint(saved("deepseek_v3"), tmp_path, block=(32, 32))
    edit_config(folder, **changes)
    with pytest.raises(ConfigError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shard: shard.unlink(), "lacks model-00002-of-00002.safetensors, which .* names"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:-1]), "00002.safetensors is truncated"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:100]), "00002.safetensors is truncated"),
        (lambda shard: shard.write_bytes(b""), "00002.safetensors is truncated"),
        (lambda shard: shard.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda shard: shutil.copy(shard.with_name("model-00001-of-00002.safetensors"), shard), "is in both"),
        (lambda shard: shard.with_name(INDEX).write_text("{"), "index.json is not valid JSON"),
        (lambda shard: shard.with_name(INDEX).write_text(json.dumps({"weight_map": {"a": 1}})), "no weight_map"),
        (lambda shard: [file.unlink() for file in shard.parent.glob("model*")], "has no .safetensors files"),
    ],
)
def test_a_damaged_download_is_named(saved, tmp_path, damage, message):
    copy_with_tensors(saved("deepseek_v3"), tmp_path, read_tensors(saved("deepseek_v3")), shards=2)
    damage(tmp_path / "model-00002-of-00002.safetensors")
    with pytest.raises(ConfigError, match=message):
        load(tmp_path)


def test_a_file_larger_than_the_hosts_memory_opens(tmp_path):
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    header = json.dumps({"weight": dict(dtype="U8", shape=[size], data_offsets=[0, size])}).encode()
    with (path := tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + size)  # a hole, which takes no room
    assert read_header(path).text == header

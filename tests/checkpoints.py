"""Tiny checkpoints of every family, saved by transformers, which is also their reference.

Freshly initialised models hide mistakes: norms are one, biases zero, YaRN is off and attention is nearly uniform.
These have none of that. Their sizes suit the GPU kernels too.
"""

import copy
import functools
import json
import re
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

# Token n below 256 is byte n. These follow, which makes a prime number: no shard count divides the vocabulary.
SPECIAL_TOKENS = ("<|bos|>", "<|eos|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|pad|>")
BOS, EOS = 256, 257
VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

_YARN = dict(rope_type="yarn", rope_theta=1000.0, factor=8.0, original_max_position_embeddings=256)
_COMMON = dict(
    vocab_size=VOCAB_SIZE,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=3,
    num_attention_heads=4,
    num_experts_per_tok=3,
    max_position_embeddings=2048,
    rope_parameters=_YARN,
    rms_norm_eps=1e-6,
    bos_token_id=BOS,
    eos_token_id=EOS,
)
_MLA = dict(
    q_lora_rank=96,
    kv_lora_rank=64,
    qk_nope_head_dim=32,
    qk_rope_head_dim=16,
    v_head_dim=48,
    rope_parameters=_YARN | dict(mscale=1.3, mscale_all_dim=0.7),
)
_GQA = dict(num_key_value_heads=2, attention_bias=True)
_EXPERTS = dict(n_routed_experts=16, moe_intermediate_size=128, n_shared_experts=1, routed_scaling_factor=2.5)
_GROUPS = dict(n_group=4, topk_group=2, first_k_dense_replace=1)
# With few heads, many scores would be exactly zero, and transformers breaks ties in no fixed way.
_INDEXER = dict(index_n_heads=24, index_head_dim=32, index_topk=24)
_V2 = _MLA | _EXPERTS | _GROUPS | dict(n_shared_experts=2)

# A family's name here: the model type that transformers builds, and its configuration.
FAMILIES = {
    "deepseek_v2": ("deepseek_v2", _V2 | dict(topk_method="group_limited_greedy")),
    "deepseek_v2_lite": ("deepseek_v2", _V2 | dict(topk_method="greedy", q_lora_rank=None)),
    "deepseek_v3": ("deepseek_v3", _MLA | _EXPERTS | _GROUPS),
    "deepseek_v32": ("deepseek_v32", _MLA | _EXPERTS | _GROUPS | _INDEXER),
    "glm_moe_dsa": (
        "glm_moe_dsa",
        _MLA
        | _EXPERTS
        | _INDEXER
        | dict(qk_nope_head_dim=48, v_head_dim=64, first_k_dense_replace=1, num_hidden_layers=4)
        | dict(index_head_dim=24, indexer_types=["full", "shared", "full", "shared"]),
    ),
    "kimi_k2": ("deepseek_v3", _MLA | _EXPERTS | _GROUPS | dict(n_group=1, topk_group=1)),
    "glm4_moe_lite": ("glm4_moe_lite", _MLA | _EXPERTS | dict(qk_nope_head_dim=48, v_head_dim=64)),
    "glm4_moe": ("glm4_moe", _GQA | _EXPERTS | _GROUPS | dict(head_dim=32, use_qk_norm=True)),
    "qwen3_moe": (
        "qwen3_moe",
        _GQA | dict(head_dim=32, num_experts=16, moe_intermediate_size=128, norm_topk_prob=True, mlp_only_layers=[1]),
    ),
    "granitemoe": (
        "granitemoe",
        _GQA
        | dict(num_local_experts=16, tie_word_embeddings=True, logits_scaling=0.7)
        | dict(embedding_multiplier=3.0, residual_multiplier=0.6, attention_multiplier=0.2),
    ),
    "mixtral": ("mixtral", dict(num_local_experts=16, num_key_value_heads=2, head_dim=32)),
    "minimax_m2": (
        "minimax_m2",
        dict(num_local_experts=16, num_key_value_heads=2, head_dim=32)
        | dict(rope_parameters=_YARN | dict(partial_rotary_factor=0.5)),
    ),
}


def tiny_checkpoint(family, folder, **config_overrides) -> Path:
    """Save a seeded fp32 model of `family` in `folder`, with a tokenizer."""
    model_type, sizes = FAMILIES[family]
    fields = copy.deepcopy(_COMMON | sizes | config_overrides)
    fields.setdefault("num_key_value_heads", fields["num_attention_heads"])
    with torch.random.fork_rng(devices=[]):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(model_type, **fields), dtype=torch.float32
        )
    generator = torch.Generator().manual_seed(0)
    for name, tensor in sorted(model.state_dict().items()):
        tensor.copy_(_random_like(name, tensor, generator))
    model.save_pretrained(folder)
    if family == "kimi_k2":
        edit_config(folder, model_type="kimi_k2")
    _save_tokenizer(folder)
    return Path(folder)


def _random_like(name, tensor, generator):
    noise = torch.randn(tensor.shape, generator=generator)
    if "norm" in name:
        return 1 + 0.3 * noise
    if name.endswith("bias"):
        return 0.15 * noise
    return noise * tensor.shape[-1] ** -0.5 * (2 if "embed_tokens" in name or "lm_head" in name else 1)


def _save_tokenizer(folder):
    # Byte-level vocabularies spell a byte as itself if it is printable, and the others as U+0100 onwards.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) >= 256))
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.post_processor = processors.TemplateProcessing(single="<|bos|> $A", special_tokens=[("<|bos|>", BOS)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<|bos|>", eos_token="<|eos|>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


def read_config(folder) -> dict:
    return json.loads((Path(folder) / "config.json").read_text())


def edit_config(folder, **changes) -> None:
    (Path(folder) / "config.json").write_text(json.dumps(read_config(folder) | changes, indent=2))


def read_tensors(folder) -> dict[str, torch.Tensor]:
    shards = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor.clone() for shard in shards for name, tensor in load_file(shard).items()}


def copy_with_tensors(source, folder, tensors, shards=1) -> Path:
    """Copy the checkpoint `source` to `folder` with other tensors. Several shards get an index."""
    folder = Path(folder)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    # Dealt in turn, so that a weight and its scales lie in different files, as they sometimes do in releases.
    homes = {name: files[n % shards] for n, name in enumerate(sorted(tensors))}
    for file in files:
        own = {name: tensors[name].contiguous() for name, home in homes.items() if home == file}
        save_file(own, folder / file, metadata={"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    return folder


def quantize_checkpoint(source, folder, block=(128, 128), scale_fmt=None, unquantised=None) -> tuple[Path, Path]:
    """Write `source` in DeepSeek's block-FP8 layout, and an fp32 copy that holds exactly the same values.

    Weights whose names match the pattern `unquantised` are left as they are.
    """
    quantized = read_tensors(source)
    dequantized, generator = dict(quantized), torch.Generator().manual_seed(0)
    for name, weight in sorted(dequantized.items()):
        if unquantised and re.search(unquantised, name):
            continue
        if name.endswith(("_proj.weight", "_mqa.weight", "wq_b.weight", "wk.weight")) and "weights_proj" not in name:
            quantized[name], quantized[name + "_scale_inv"], dequantized[name] = _quantize(
                weight, block, scale_fmt, generator
            )
    fp8_folder = copy_with_tensors(source, Path(folder) / "fp8", quantized, shards=3)
    config = dict(activation_scheme="dynamic", fmt="e4m3", quant_method="fp8", weight_block_size=list(block))
    edit_config(fp8_folder, quantization_config=config | ({"scale_fmt": scale_fmt} if scale_fmt else {}))
    return fp8_folder, copy_with_tensors(source, Path(folder) / "dequantised", dequantized)


def _quantize(weight, block, scale_fmt, generator):
    rows, columns = weight.shape
    scales = torch.nn.functional.max_pool2d(weight.abs().float()[None], tuple(block), ceil_mode=True)[0] / 448
    # Blocks of a random matrix have much the same maximum. Unequal headroom makes a wrong scale show.
    scales *= 1 + 3 * torch.rand(scales.shape, generator=generator)
    if scale_fmt == "ue8m0":
        scales = scales.log2().ceil().exp2()
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :columns]
    values = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return values, scales, values.float() * spread


@functools.lru_cache(maxsize=2)
def _load_reference(folder, _file_times):
    fields = read_config(folder)
    model_type = fields.pop("model_type").replace("kimi_k2", "deepseek_v3")
    config = transformers.AutoConfig.for_model(model_type, **fields)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    ).eval()


def reference_model(folder):
    """transformers' fp32 model of the checkpoint. It is shared between callers: do not change it."""
    return _load_reference(str(folder), tuple(file.stat().st_mtime_ns for file in sorted(Path(folder).iterdir())))


def reference_logprobs(folder, token_ids) -> torch.Tensor:
    """transformers' fp32 log-probabilities, [len(token_ids), vocab]. Row n is for the token that follows token n."""
    model = reference_model(folder)
    with torch.no_grad():
        return model(torch.as_tensor(token_ids)[None], use_cache=False).logits[0].log_softmax(-1)

"""Checkpoints in each quantiser's format, each with an fp32 copy that holds exactly the same values.

compressed-tensors writes its own formats here, and reads them back for the copy. The other libraries are too heavy to
test with, so their layouts are written out below. docs/measurements/formats.md says how those were checked.
"""

import functools
import json
import re
from pathlib import Path

import torch

from tests.checkpoints import copy_with_tensors, edit_config, read_tensors

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
PROJECTION = r"(_proj|_mqa|wq_b|\.wk|\.w[123]|put_linear)\.weight$"
ROUTED = r"\.experts\.|put_linear"


def _grouped(weight, group):
    """Groups get unequal sizes, so that a wrong scale shows."""
    groups = weight.unflatten(-1, (-1, group or weight.shape[-1]))
    return groups, groups.abs().amax(-1) * (1 + torch.rand(groups.shape[:-1]))


def _pairs(codes):
    return (codes[..., ::2] & 15 | codes[..., 1::2] << 4).to(torch.uint8)


def _words(codes):
    return _pairs(codes).contiguous().view(torch.int32)


def _e2m1(groups, scales):
    scaled = groups / scales[..., None]
    nearest = (scaled.abs()[..., None] - E2M1).abs().argmin(-1)
    return _pairs((nearest + 8 * (scaled < 0)).flatten(-2)), (
        E2M1[nearest] * scaled.sign() * scales[..., None]
    ).flatten(-2)


def modelopt_nvfp4(weight):
    groups, largest = _grouped(weight, 16)
    factor = largest.max() / 6 / 448 * (1 + torch.rand(()))
    scales = (largest / 6 / factor).to(FP8)
    pairs, values = _e2m1(groups, scales.float() * factor)
    return dict(weight=pairs, weight_scale=scales, weight_scale_2=factor, input_scale=torch.tensor(0.01)), values


def deepseek_mxfp4(weight):
    groups, largest = _grouped(weight, 32)
    scales = (largest / 6).log2().ceil().exp2()
    pairs, values = _e2m1(groups, scales)
    return dict(weight=pairs.view(torch.int8), scale=scales.to(torch.float8_e8m0fnu)), values


def fp8_blocks(weight, name="weight_scale_inv", dtype=torch.float32):
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
    scales = (scales * (2 + 3 * torch.rand(scales.shape))).to(dtype)
    spread = torch.kron(scales.float(), torch.ones(128, 128))[: len(weight), : weight.shape[1]]
    values = (weight / spread).to(FP8)
    return {"weight": values, name: scales}, values.float() * spread


def fp8_tensor(weight):
    scale = weight.abs().max() / 448 * (1 + torch.rand(()))
    values = (weight / scale).to(FP8)
    return dict(weight=values, weight_scale=scale, input_scale=torch.tensor(0.01)), values.float() * scale


def w4afp8(weight):
    groups, largest = _grouped(weight, 128)
    codes = (groups / (largest / 7)[..., None]).round()
    tensors = dict(weight=_pairs(codes.flatten(1).int()).view(torch.int8), weight_scale_inv=largest / 7)
    return tensors | dict(input_scale=torch.ones(1)), (codes * (largest / 7)[..., None]).flatten(1)


def asymmetric_int4(weight, group, symmetric=False):
    """Codes, scales and zero points, each transposed, and the values."""
    groups, largest = _grouped(weight, group)
    scales, zeros = (largest / 7).half(), torch.randint(5, 12, largest.shape)
    zeros[::7, 0] = 0
    zeros = torch.full_like(zeros, 8) if symmetric else zeros
    codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15).int()
    values = ((codes - zeros[..., None]) * scales[..., None].float()).flatten(1)
    return codes.flatten(1).T, scales.T, zeros.T, values


def awq(weight):
    codes, scales, zeros, values = asymmetric_int4(weight, 64)
    qweight, qzeros = (_words(each.unflatten(1, (-1, 4, 2)).mT.flatten(1)) for each in (codes, zeros))
    return dict(qweight=qweight, qzeros=qzeros, scales=scales), values


def gptq(weight, symmetric=False):
    codes, scales, zeros, values = asymmetric_int4(weight, 32, symmetric)
    tensors = dict(qweight=_words(codes.T).T, qzeros=_words(zeros) - 0x11111111, scales=scales)
    return tensors | dict(g_idx=torch.arange(len(codes)).int() // 32, bias=torch.zeros(len(weight)).half()), values


def ct_scheme(preset, targets=("Linear",), **changes):
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, list(targets))
    scheme.weights = scheme.weights.model_copy(update=changes)
    return scheme


def compressed(scheme, weight):
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize, initialize_module_for_quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    module, arguments = torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=torch.bfloat16), scheme.weights
    module.weight.data = weight.bfloat16()
    initialize_module_for_quantization(module, scheme, force_zero_point=not arguments.symmetric)
    block = arguments.block_structure or (len(weight) if arguments.strategy == "tensor" else 1, arguments.group_size)
    block = block[0], block[1] or weight.shape[1]
    low, high = (sign * torch.max_pool2d(sign * weight[None], block, ceil_mode=True)[0] for sign in (-1, 1))
    low, high, factor = low * (1 + torch.rand(low.shape)), high * (1 + torch.rand(low.shape)), None
    if hasattr(module, "weight_global_scale"):
        module.weight_global_scale.data = factor = generate_gparam(low.min(), high.max())
    scale, zero_point = calculate_qparams(low, high, arguments, factor)
    module.weight_scale.data = scale.view(module.weight_scale.shape).to(module.weight_scale.dtype)
    if not arguments.symmetric:
        module.weight_zero_point.data = zero_point
    compress_module(module)
    tensors = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    if factor is not None:  # for which `decompress_module` always rounds to bfloat16
        values = unpack_fp4_from_uint8(module.weight_packed, *weight.shape, dtype=torch.float32)
        return tensors, dequantize(values, module.weight_scale.float(), args=arguments, global_scale=factor)
    if module.weight_scale.dtype == torch.bfloat16:  # so that the fp32 products are not rounded
        module.weight_scale.data = module.weight_scale.float()
    decompress_module(module)
    return tensors, module.weight.data.float()


def _ct(ignore, *groups):
    """Each group is a scheme and its format."""
    described = {
        f"group_{n}": scheme.model_dump(mode="json") | dict(format=kind) for n, (scheme, kind) in enumerate(groups)
    }
    config = dict(quant_method="compressed-tensors", quantization_status="compressed", config_groups=described)
    config |= dict(format=groups[0][1] if len(groups) == 1 else "mixed-precision", ignore=["lm_head", *ignore])
    rules = [(pattern.removeprefix("re:"), None) for pattern in ignore]
    for scheme, _ in groups:
        rules.append(
            (scheme.targets[0].removeprefix("re:").replace("Linear", ""), functools.partial(compressed, scheme))
        )
    return config, rules


def _modelopt(algorithm, *excluded):
    details = dict(quant_algo=algorithm, kv_cache_quant_algo="FP8", exclude_modules=["lm_head", *excluded])
    return dict(producer=dict(name="modelopt"), quantization=details)


KIMI_IGNORES = ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
EXPERTS_ONLY = [r"re:.*\.experts\..*"]
# Each gives its description, and how to write the modules that match each pattern. They mix formats as releases do.
FORMATS = {
    "ct-int4": lambda: _ct(KIMI_IGNORES, (ct_scheme("W4A16", group_size=32), "pack-quantized")),
    "ct-int4-asymmetric": lambda: _ct([], (ct_scheme("W4A16_ASYM", group_size=32), "pack-quantized")),
    "ct-int4-channels": lambda: _ct([], (ct_scheme("W4A16", group_size=None, strategy="channel"), "pack-quantized")),
    "ct-mxfp4": lambda: _ct([], (ct_scheme("MXFP4A16"), "mxfp4-pack-quantized")),
    "ct-nvfp4-and-fp8-blocks": lambda: _ct(
        [],
        (ct_scheme("NVFP4A16", EXPERTS_ONLY), "nvfp4-pack-quantized"),
        (ct_scheme("FP8_BLOCK", block_structure=[32, 32]), "float-quantized"),
    ),
    "ct-fp8-channels": lambda: _ct([], (ct_scheme("FP8_DYNAMIC"), "float-quantized")),
    "modelopt-nvfp4": lambda: (
        _modelopt("NVFP4", "model.layers.0*", "*.self_attn.q_*", "*.self_attn.kv_*"),
        [(r"layers\.0|self_attn\.(q|kv)_", None), ("", modelopt_nvfp4)],
    ),
    "modelopt-fp8": lambda: (_modelopt("FP8"), [("", fp8_tensor)]),
    "fp8-tensors": lambda: (dict(quant_method="fp8", activation_scheme="static"), [("", fp8_tensor)]),
    "deepseek-mxfp4": lambda: (
        dict(quant_method="fp8", weight_block_size=[128, 128], scale_fmt="ue8m0"),
        [(ROUTED, deepseek_mxfp4), ("", functools.partial(fp8_blocks, name="scale", dtype=torch.float8_e8m0fnu))],
    ),
    "w4afp8": lambda: (dict(quant_method="w4afp8"), [(ROUTED, w4afp8), ("", fp8_blocks)]),
    "awq": lambda: (
        dict(quant_method="awq", bits=4, group_size=64, modules_to_not_convert=["self_attn.kv_a_proj_with_mqa"]),
        [("kv_a_proj", None), ("", awq)],
    ),
    "gptq": lambda: (dict(quant_method="gptq", bits=4, group_size=32, sym=False), [("", gptq)]),
    "gptq-symmetric": lambda: (
        dict(quant_method="gptq", bits=4, group_size=32, dynamic={"-:.*attn.*": {}}),
        [("attn", None), ("", functools.partial(gptq, symmetric=True))],
    ),
}


def quantized_pair(source, folder, format) -> tuple[Path, Path]:
    """`source` in that format, and its fp32 copy."""
    (description, rules), tensors = FORMATS[format](), read_tensors(source)
    dequantized = dict(tensors)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for name in sorted(filter(re.compile(PROJECTION).search, dequantized)):
            write = next(write for pattern, write in rules if re.search(pattern, name))
            if write is not None and not re.search("weights_proj|eh_proj", name):
                parts, dequantized[name] = write(tensors.pop(name))
                tensors = {f"{name.removesuffix('weight')}{part}": each for part, each in parts.items()} | tensors
    quantized = copy_with_tensors(source, Path(folder) / format, tensors, shards=3)
    if "producer" in description:
        (quantized / "hf_quant_config.json").write_text(json.dumps(description))
    else:
        edit_config(
            quantized, quantization_config=description, **{"expert_dtype": "fp4"} if "deepseek" in format else {}
        )
    return quantized, copy_with_tensors(source, Path(folder) / "dequantised", dequantized)

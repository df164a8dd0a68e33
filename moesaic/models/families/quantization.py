"""Reading each quantiser's description of a checkpoint. What we cannot compute is refused by name."""

import fnmatch
import re
from collections.abc import Iterable
from typing import Annotated, Any, TypeVar

import msgspec

from moesaic.config.checks import Positive
from moesaic.config.errors import ConfigError
from moesaic.config.quantization import WHOLE, Quantization, Rule, Scheme

Described = TypeVar("Described")
GroupSize = Annotated[int, msgspec.Meta(ge=-1)]  # -1 is a whole row

EVERY_MODULE = ".*"
ROUTED_EXPERTS = r".*\.experts(\..*)?"
BLOCK_FP8 = Scheme("fp8", (128, 128))
W4AFP8 = Scheme("w4afp8", (1, 128))
MODELOPT_SCHEMES = (
    ("FP8", Scheme("fp8", (WHOLE, WHOLE))),
    ("FP8_PER_CHANNEL_PER_TOKEN", Scheme("fp8", (1, WHOLE))),
    ("FP8_PB_WO", BLOCK_FP8),
    ("FP8_BLOCK_SCALES", BLOCK_FP8),
    ("NVFP4", Scheme("modelopt_nvfp4", (1, 16))),
    ("W4A16_NVFP4", Scheme("modelopt_nvfp4", (1, 16))),
)

NOT_QUANTIZED = "The checkpoint's 4-bit weights are meant for quantised activations. Here those stay in --dtype."
GROUPED_FP8 = (
    "On a GPU, FP8 activations get a dynamic scale for each group of channels, "
    "which is not what the checkpoint was calibrated for."
)
KV_SCALES = "The checkpoint's scales for a quantised KV cache are not used: --kv-cache-dtype decides."


def _unsupported(found: str) -> ConfigError:
    return ConfigError(
        f"The checkpoint's quantisation is {found}, which is not supported. "
        "Use an unquantised checkpoint, or one in FP8, INT4, MXFP4 or NVFP4: docs/models.md lists the formats."
    )


def _parsed(description: Any, kind: type[Described], where: str = "config.json's quantization_config") -> Described:
    """Null counts as absent."""

    def present(value: Any) -> Any:
        return {key: present(each) for key, each in value.items() if each is not None} if type(value) is dict else value

    try:
        return msgspec.convert(present(description), kind, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{where} cannot be read: {error}.") from None


def _rule(patterns: Iterable[str], scheme: Scheme | None) -> Rule:
    modules = "|".join(f"(?:{pattern})" for pattern in dict.fromkeys(patterns))
    try:
        re.compile(modules)
    except (re.error, OverflowError) as error:
        raise ConfigError(f"The checkpoint's quantisation names modules by a bad pattern: {error}.") from None
    return Rule(modules, scheme)


def _skipping(names: Iterable[str]) -> Rule:
    """A name may be any run of a module's dotted parts."""
    return Rule(rf"(.*\.)?({_rule(map(re.escape, names), None).modules})(\..*)?", None)


def _group(size: int) -> tuple[int, int]:
    if size > 0 and size % 16:
        raise _unsupported(f"4-bit with groups of {size}, not a multiple of 16")
    return 1, max(size, WHOLE)


class _Fp8(msgspec.Struct):
    fmt: str = "e4m3"
    activation_scheme: str = "dynamic"
    weight_block_size: tuple[Positive, Positive] | None = None
    scale_fmt: str = "float"
    modules_to_not_convert: list[str] = []
    ignored_layers: list[str] = []


def _fp8(config: _Fp8, method: str, expert_dtype: Any) -> Quantization:
    if config.fmt not in ("e4m3", "float8_e4m3fn") or config.activation_scheme not in ("dynamic", "static"):
        raise _unsupported(f"fp8 ({config.fmt}, with {config.activation_scheme} activations)")
    block = config.weight_block_size or ((WHOLE, WHOLE) if method == "fp8" else BLOCK_FP8.block)
    rules = [_skipping(config.modules_to_not_convert + config.ignored_layers)]
    notes = [GROUPED_FP8] if WHOLE in block or config.activation_scheme == "static" or method == "w4afp8" else []
    if method == "w4afp8" or expert_dtype == "fp4":
        rules.append(Rule(ROUTED_EXPERTS, W4AFP8 if method == "w4afp8" else Scheme("deepseek_mxfp4", (1, 32))))
    rules.append(Rule(EVERY_MODULE, Scheme("fp8", block, power_of_two_scales=config.scale_fmt == "ue8m0")))
    return Quantization(tuple(rules), (method,), tuple(notes))


class _Awq(msgspec.Struct):
    bits: int = 4
    group_size: GroupSize = 128
    zero_point: bool = True
    version: str = "gemm"
    format: str = "gemm"
    modules_to_not_convert: list[str] = []


def _awq(config: _Awq) -> Quantization:
    if config.bits != 4:
        raise _unsupported(f"AWQ with {config.bits} bits")
    if other := {config.version.lower(), config.format.lower()} - {"gemm"}:
        raise _unsupported(f"AWQ in the {min(other)} layout")
    scheme = Scheme("awq", _group(config.group_size), config.zero_point)
    return Quantization((_skipping(config.modules_to_not_convert), Rule(EVERY_MODULE, scheme)), ("awq", "awq_marlin"))


class _Gptq(msgspec.Struct):
    bits: int = 4
    group_size: GroupSize = 128
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    lm_head: bool = False
    checkpoint_format: str = "gptq"
    pack_dtype: str = "int32"
    dynamic: dict[str, dict[str, Any]] = {}


def _gptq(config: _Gptq) -> Quantization:
    for found, refused in (
        (f"{config.bits} bits", config.bits != 4),
        ("activation order (desc_act)", config.desc_act and not config.static_groups and config.group_size > 0),
        ("a quantised lm_head", config.lm_head),
        (f"the {config.checkpoint_format} layout", config.checkpoint_format not in ("gptq", "gptq_v2")),
        (f"words of {config.pack_dtype}", config.pack_dtype != "int32"),
        ("settings of their own for some modules (dynamic)", any(key[:2] != "-:" for key in config.dynamic)),
    ):
        if refused:
            raise _unsupported(f"GPTQ with {found}")
    scheme = Scheme(
        "gptq" if config.checkpoint_format == "gptq" else "gptq_v2", _group(config.group_size), not config.sym
    )
    skipped = _rule((f"(?:{key[2:]}).*" for key in config.dynamic), None)
    return Quantization((skipped, Rule(EVERY_MODULE, scheme)), ("gptq", "gptq_marlin"))


class _CtArguments(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: GroupSize = -1
    block_structure: tuple[Positive, Positive] | None = None
    actorder: str | bool = False
    dynamic: str | bool = False


class _CtGroup(msgspec.Struct):
    targets: list[str]
    weights: _CtArguments | None = None
    input_activations: _CtArguments | None = None
    format: str | None = None


class _CompressedTensors(msgspec.Struct):
    config_groups: dict[str, _CtGroup] = {}
    format: str = "dense"
    ignore: list[str] = []
    kv_cache_scheme: dict[str, Any] = {}
    sparsity_config: dict[str, Any] = {}
    transform_config: dict[str, Any] = {}


def _ct_scheme(weights: _CtArguments, format: str) -> Scheme:
    kind, size = f"{weights.type}{weights.num_bits}", weights.group_size
    strategy = weights.strategy or ("group" if size > 0 else "tensor")
    if weights.actorder in (True, "group", "dynamic"):
        raise _unsupported("compressed-tensors with activation order (actorder: group)")
    if (kind, format) == ("int4", "pack-quantized") and strategy in ("group", "channel"):
        return Scheme("ct_int4", _group(size), not weights.symmetric)
    if (kind, format, size) == ("float4", "mxfp4-pack-quantized", 32):
        return Scheme("ct_mxfp4", (1, 32))
    if (kind, format, size) == ("float4", "nvfp4-pack-quantized", 16):
        return Scheme("ct_nvfp4", (1, 16))
    block = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE), "block": weights.block_structure}.get(strategy)
    if kind == "float8" and format in ("float-quantized", "naive-quantized") and weights.symmetric and block:
        return Scheme("fp8", block)
    raise _unsupported(f"compressed-tensors {kind} by {strategy}, stored as {format}")


def _ct_pattern(target: str) -> str:
    if target == "Linear":
        return EVERY_MODULE
    return f"(?:{target[3:]}).*" if target.startswith("re:") else re.escape(target)


def _compressed_tensors(config: _CompressedTensors) -> Quantization:
    if config.transform_config:
        raise _unsupported("compressed-tensors with rotations (transform_config)")
    if (sparse := config.sparsity_config.get("format", "dense")) != "dense":
        raise _unsupported(f"compressed-tensors with sparse storage ({sparse})")
    rules, notes = [], [KV_SCALES] if config.kv_cache_scheme else []
    # A module's name goes before its class.
    for group in sorted(config.config_groups.values(), key=lambda group: "Linear" in group.targets):
        if group.weights is not None:
            scheme, inputs = _ct_scheme(group.weights, group.format or config.format), group.input_activations
            rules.append(_rule(map(_ct_pattern, group.targets), scheme))
            if scheme.fp8 is None:
                notes += [NOT_QUANTIZED] * (inputs is not None)
            elif inputs is None or not inputs.dynamic or inputs.group_size != scheme.fp8.block[1]:
                notes.append(GROUPED_FP8)
    ignored = _rule(map(_ct_pattern, config.ignore), None)
    return Quantization((ignored, *rules), ("compressed-tensors",), tuple(dict.fromkeys(notes)))


class _ModelOptLayer(msgspec.Struct):
    quant_algo: str
    group_size: int | None = None


class _ModelOpt(msgspec.Struct):
    """As hf_quant_config.json spells it, or config.json."""

    quant_algo: str | None = None
    group_size: int | None = None
    exclude_modules: list[str] = []
    ignore: list[str] = []
    quantized_layers: dict[str, _ModelOptLayer] = {}
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: Any = None


def _modelopt(config: _ModelOpt) -> Quantization:
    known, layers = dict(MODELOPT_SCHEMES), config.quantized_layers
    if config.quant_algo == "MIXED_PRECISION" and layers:
        known["W4A8_AWQ"] = W4AFP8  # as DeepSeek-R1-W4AFP8 describes its experts
    else:
        layers = {"*": _ModelOptLayer(config.quant_algo or "", config.group_size)}
    patterns: dict[Scheme, list[str]] = {}
    for name, layer in layers.items():
        if (scheme := known.get(layer.quant_algo)) is None:
            raise _unsupported(f"ModelOpt's {layer.quant_algo}")
        if scheme.fp8 is None and layer.group_size not in (None, scheme.block[1]):
            raise _unsupported(f"ModelOpt's {layer.quant_algo} with groups of {layer.group_size}")
        patterns.setdefault(scheme, []).append(_glob(re.sub(r"\.experts\.\d+\..*", ".experts", name)))
    notes = [GROUPED_FP8 for scheme in patterns if WHOLE in scheme.block or scheme == W4AFP8]
    notes += [NOT_QUANTIZED for layer in layers.values() if layer.quant_algo == "NVFP4"]
    notes += [KV_SCALES] * bool(config.kv_cache_quant_algo or config.kv_cache_scheme)
    ignored = _rule(map(_glob, config.exclude_modules + config.ignore), None)
    names = {"w4afp8" if each == W4AFP8 else "modelopt_fp8" if each.fp8 else "modelopt_fp4" for each in patterns}
    rules = (_rule(modules, scheme) for scheme, modules in patterns.items())
    return Quantization((ignored, *rules), ("modelopt", *sorted(names)), tuple(dict.fromkeys(notes)))


def _glob(name: str) -> str:
    """The modules that it matches, and those within them."""
    return rf"{fnmatch.translate(name)}|{fnmatch.translate(name + '.*')}"


def read_quantization(config: dict[str, Any], modelopt_file: dict[str, Any], expert_dtype: Any) -> Quantization:
    """From config.json's quantization_config, and hf_quant_config.json, where ModelOpt may say it alone."""
    method = config.get("quant_method")
    beside = _parsed(modelopt_file.get("quantization", modelopt_file), _ModelOpt, "hf_quant_config.json")
    says_the_same = method == "w4afp8" or (method == "fp8" and str(beside.quant_algo).startswith("FP8"))
    if method == "fp8" and beside.quant_algo == "MIXED_PRECISION":  # ModelOpt left the other modules in FP8
        listed, rest = _modelopt(beside), _fp8(_parsed(config, _Fp8), method, expert_dtype)
        notes = tuple(dict.fromkeys(listed.notes + rest.notes))
        return Quantization(listed.rules[1:] + rest.rules, listed.names + rest.names, notes)
    if beside.quant_algo and not says_the_same:
        return _modelopt(beside)
    if not config:
        return Quantization()
    if method in ("fp8", "w4afp8"):
        return _fp8(_parsed(config, _Fp8), method, expert_dtype)
    if method == "compressed-tensors":
        return _compressed_tensors(_parsed(config, _CompressedTensors))
    if method == "awq":
        return _awq(_parsed(config, _Awq))
    if method == "gptq":
        return _gptq(_parsed(config, _Gptq))
    if str(method).startswith("modelopt"):
        return _modelopt(_parsed(config.get("quantization", config), _ModelOpt))
    raise _unsupported(repr(method))

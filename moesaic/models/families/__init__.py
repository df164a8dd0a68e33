"""From `config.json` to a `ModelSpec`. Nothing here imports torch, and no code of the checkpoint's is run."""

from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from moesaic.config.errors import ConfigError
from moesaic.config.files import read_json, read_optional_json
from moesaic.config.model import ModelSpec
from moesaic.models.families import deepseek, deepseek_v4, glm, granite, mixtral, qwen
from moesaic.models.families.fields import Fields, SideFiles

FAMILIES: Mapping[str, Callable[[Fields], ModelSpec]] = MappingProxyType(
    {
        "deepseek_v2": deepseek.v2,
        "deepseek_v3": deepseek.v3,
        "deepseek_v32": deepseek.v32,
        "deepseek_v4": deepseek_v4.v4,
        "kimi_k2": deepseek.v3,
        "kimi_k25": deepseek.v3,
        "glm_moe_dsa": glm.dsa,
        "glm4_moe_lite": glm.lite,
        "glm4_moe": glm.moe,
        "qwen3_moe": qwen.moe,
        "granitemoe": granite.moe,
        "mixtral": mixtral.mixtral,
        "minimax_m2": mixtral.minimax_m2,
    }
)


def read_model_spec(model_dir: str | Path, overrides: Mapping[str, Any] | None = None) -> ModelSpec:
    """Nothing else reads config.json, so `overrides` reach every part of a job."""
    folder, overrides = Path(model_dir), dict(overrides or {})
    config = read_json(folder / "config.json")
    if config.get("model_type") == "kimi_k25":
        config, overrides = _language_model(config), _language_model(overrides)
    if "rope_parameters" in overrides:
        rope = overrides.pop("rope_parameters")
        if overrides.setdefault("rope_scaling", rope) != rope:
            raise ConfigError(
                "--hf-overrides has both rope_scaling and rope_parameters, which are one field. Give one."
            )
    saved = _with_released_rope(config) if overrides else config
    config = saved | overrides
    model_type = config.get("model_type")
    if str(model_type).startswith("deepseek_v41") or config.get("engram_layer_ids"):
        raise ConfigError(
            f"{folder / 'config.json'} is that of DeepSeek-V4.1, which is another architecture than DeepSeek-V4 and is "
            "not supported."
        )
    if model_type == "deepseek_ref" and config.get("architectures") == ["DeepseekV4ForCausalLM"]:
        model_type = config["model_type"] = "deepseek_v4"  # as SGLang's FP8 copies say
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ConfigError(
            f"{folder / 'config.json'} has model_type {model_type!r}, which is not supported. "
            f"Use a checkpoint of one of these: {', '.join(FAMILIES)}."
        )
    files = SideFiles(*(read_optional_json(folder / f"{name}_config.json") for name in ("generation", "hf_quant")))
    read = {"model_type"}
    spec = FAMILIES[model_type](Fields(config, files, read))
    if unread := sorted(name for name in overrides.keys() - read if overrides[name] != saved.get(name)):
        raise ConfigError(
            f"--hf-overrides changes {', '.join(unread)}, which Moesaic does not read for this {model_type} model. "
            "Check the spelling, or leave it out."
        )
    return spec


def _language_model(config: dict[str, Any]) -> dict[str, Any]:
    """The fields of a model with a vision tower, as if it had none. Either level may describe the quantisation."""
    outer = {name: value for name, value in config.items() if value is not None}
    if not isinstance(text := outer.pop("text_config", {}), dict):
        raise ConfigError(f"text_config should be a JSON object, not {text!r}.")
    return outer | text | {name: outer[name] for name in ("model_type", "quantization_config") if name in outer}


def _with_released_rope(config: dict[str, Any]) -> dict[str, Any]:
    """transformers saves rope's base together with its scaling. Apart, an override of one leaves the other."""
    given = [rope for name in ("rope_scaling", "rope_parameters") if isinstance(rope := config.get(name), dict)]
    scaling = {name: value for rope in reversed(given) for name, value in rope.items()}
    base = {name: value for name in ("rope_theta", "partial_rotary_factor") if (value := scaling.pop(name, None))}
    return config | base | {"rope_scaling": scaling, "rope_parameters": None}

"""From `config.json` to a `ModelSpec`. Nothing here imports torch, and no code of the checkpoint's is run."""

from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType

from moesaic.config.errors import ConfigError
from moesaic.config.files import read_json, read_optional_json
from moesaic.config.model import ModelSpec
from moesaic.models.families import deepseek, glm, granite, qwen
from moesaic.models.families.fields import Fields

FAMILIES: Mapping[str, Callable[[Fields], ModelSpec]] = MappingProxyType(
    {
        "deepseek_v2": deepseek.v2,
        "deepseek_v3": deepseek.v3,
        "deepseek_v32": deepseek.v32,
        "kimi_k2": deepseek.v3,
        "glm_moe_dsa": glm.dsa,
        "glm4_moe_lite": glm.lite,
        "glm4_moe": glm.moe,
        "qwen3_moe": qwen.moe,
        "granitemoe": granite.moe,
    }
)


def read_model_spec(model_dir: str | Path) -> ModelSpec:
    folder = Path(model_dir)
    config = read_json(folder / "config.json")
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ConfigError(
            f"{folder / 'config.json'} has model_type {model_type!r}, which is not supported. "
            f"Use a checkpoint of one of these: {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type](Fields(config, read_optional_json(folder / "generation_config.json")))

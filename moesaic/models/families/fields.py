"""The parts of `config.json` that all families spell alike, whether as released or as transformers saves them."""

import logging
import math
from collections.abc import Container, Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec

from moesaic.config.checks import INT32_MAX, Count
from moesaic.config.errors import ConfigError
from moesaic.config.model import AttentionSpec, DenseSpec, GqaSpec, LayerSpec, MlaSpec, ModelSpec, MoeSpec, Rope, Yarn
from moesaic.config.quantization import Quantization
from moesaic.models.families.quantization import read_quantization

logger = logging.getLogger("moesaic")

Value = TypeVar("Value")
Number = TypeVar("Number", int, float)


def _yarn_gain(factor: float, mscale: float) -> float:
    return 1.0 + 0.1 * mscale * math.log(factor) if factor > 1 else 1.0


def _typed(name: str, value: Any, kind: type[Value]) -> Value:
    try:
        typed = msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"config.json has {name} = {value!r}: {error}.") from None
    if isinstance(typed, int | float) and not 0 <= typed <= INT32_MAX:
        raise ConfigError(f"config.json has {name} = {value!r}, which must be from 0 to {INT32_MAX}.")
    return typed


class SideFiles(NamedTuple):
    """Empty where the checkpoint has none."""

    generation: dict[str, Any]  # generation_config.json
    modelopt: dict[str, Any]  # hf_quant_config.json


class Fields:
    def __init__(self, config: dict[str, Any], files: SideFiles, read: set[str]) -> None:
        """The name of every field that is asked for goes into `read`."""
        self._config, self._read = config, read
        self._files = files
        self._rope: dict[str, Any] = self.get("rope_scaling", {}) or self.get("rope_parameters", {})

    def assuming(self, **defaults: Any) -> "Fields":
        """With the values that transformers gives a family's fields when the file leaves them out."""
        return Fields(defaults | self._config, self._files, self._read)

    def with_rope(self, rope: dict[str, Any]) -> "Fields":
        """For a family with several kinds of rope."""
        return Fields(self._config | dict(rope_scaling=rope, rope_parameters=None), self._files, self._read)

    def get(self, name: str, default: Value) -> Value:
        """A field of the default's type. Null counts as absent."""
        value = self.raw(name)
        return default if value is None else _typed(name, value, type(default))

    def raw(self, name: str) -> Any:
        """For a field that has several types."""
        self._read.add(name)
        return self._config.get(name)

    def positive(self, name: str, default: Number) -> Number:
        if not (value := self.get(name, default)):
            raise ConfigError(f"config.json has {name} = {self.raw(name)!r}, which must be positive.")
        return value

    def size(self, *names: str) -> int:
        """A positive integer that must be there, under one of its names."""
        for name in names:
            if self.raw(name) is not None:
                return self.positive(name, 0)
        raise ConfigError(f"config.json lacks {names[0]}, which a {self._config['model_type']} model needs.")

    def require(self, name: str, *supported: Any) -> None:
        """Refuse a setting that would change the model in a way that we do not compute."""
        if self.raw(name) not in (None, *supported):
            choices = " or ".join(map(repr, supported))
            raise ConfigError(f"config.json has {name} = {self._config[name]!r}, but only {choices} is supported.")

    def _rope_number(self, name: str, default: float) -> float:
        saved: dict[str, Any] = self.get("rope_parameters", {})
        return _typed(name, self._rope.get(name) or saved.get(name) or self.raw(name) or default, float)

    def _yarn(self) -> Yarn | None:
        kind = self._rope.get("rope_type") or self._rope.get("type") or "default"
        if kind == "default":
            return None
        if kind != "yarn":
            raise ConfigError(f"config.json asks for {kind!r} rope scaling, but only 'yarn' is supported.")
        context = self.size("max_position_embeddings")
        original = math.ceil(self._rope_number("original_max_position_embeddings", context))
        factor = self._rope_number("factor", context / original)
        mscale, all_dims = self._rope_number("mscale", 0), self._rope_number("mscale_all_dim", 0)
        both = mscale and all_dims
        amplitude = _yarn_gain(factor, mscale) / _yarn_gain(factor, all_dims) if both else _yarn_gain(factor, 1)
        return Yarn(
            factor=factor,
            original_context=original,
            beta_fast=self._rope_number("beta_fast", 32),
            beta_slow=self._rope_number("beta_slow", 1),
            truncate=_typed("truncate", self._rope.get("truncate", True), bool),
            amplitude=self._rope_number("attention_factor", amplitude),
        )

    def rope(self, dim: int, *, interleaved: bool) -> Rope:
        theta = self._rope_number("rope_theta", 10000)
        if dim < 2 or dim % 2 or theta <= 1:
            raise ConfigError(
                f"config.json gives rope {dim} dimensions and rope_theta {theta:g}. "
                "They must be a positive even number, and above 1."
            )
        return Rope(dim=dim, theta=theta, interleaved=interleaved, yarn=self._yarn())

    def mla(self) -> MlaSpec:
        self.require("attention_bias", False)
        nope_dim = self.size("qk_nope_head_dim")
        rope = self.rope(self.size("qk_rope_head_dim"), interleaved=self.get("rope_interleave", True))
        gain = _yarn_gain(rope.yarn.factor, self._rope_number("mscale_all_dim", 0)) if rope.yarn else 1.0
        return MlaSpec(
            heads=self.size("num_attention_heads"),
            q_rank=self.get("q_lora_rank", 0) or None,
            kv_rank=self.size("kv_lora_rank"),
            nope_dim=nope_dim,
            v_dim=self.size("v_head_dim"),
            rope=rope,
            softmax_scale=(nope_dim + rope.dim) ** -0.5 * gain**2,
        )

    def gqa(self, rotary_dim: int = 0, **differences: Any) -> GqaSpec:
        heads = self.size("num_attention_heads")
        kv_heads = self.positive("num_key_value_heads", heads)
        if heads % kv_heads:
            raise ConfigError(
                f"config.json has {heads} attention heads, which {kv_heads} key-value heads do not divide."
            )
        head_dim = self.positive("head_dim", self.size("hidden_size") // heads)
        fraction = self._rope_number("partial_rotary_factor", 0)
        rotary_dim = min(int(head_dim * fraction) if fraction else rotary_dim or head_dim, head_dim)
        usual = GqaSpec(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            rope=self.rope(rotary_dim, interleaved=False),
            softmax_scale=head_dim**-0.5,
            qkv_bias=self.get("attention_bias", False),
            output_bias=self.get("attention_bias", False),
        )
        return msgspec.structs.replace(usual, **differences)

    def _quantization(self) -> Quantization:
        found = read_quantization(self.get("quantization_config", {}), self._files.modelopt, self.raw("expert_dtype"))
        names_its_exceptions = "compressed-tensors" in found.names and not self.get("tie_word_embeddings", False)
        if names_its_exceptions and found.scheme_of("lm_head"):
            raise ConfigError("The checkpoint quantises lm_head, which is not supported. Use one that ignores it.")
        return found

    def _eos_token_ids(self) -> tuple[int, ...]:
        found: list[int] = []
        for value in (self.raw("eos_token_id"), self._files.generation.get("eos_token_id")):
            if value is not None:
                found += _typed("eos_token_id", value if isinstance(value, list) else [value], list[Count])
        vocab_size = self.size("vocab_size")
        if beyond := sorted({token for token in found if token >= vocab_size}):
            logger.warning(
                "eos_token_id %s is outside the vocabulary of %d, so it ends no request.", beyond, vocab_size
            )
        return tuple(token for token in dict.fromkeys(found) if token < vocab_size)

    def model(
        self,
        attention: AttentionSpec,
        moe: MoeSpec,
        moe_layers: Container[int],
        by_layer: Mapping[int, MlaSpec | GqaSpec] | None = None,
        **differences: Any,
    ) -> ModelSpec:
        """`by_layer` has the layers whose attention differs from the usual."""
        self.require("hidden_act", "silu")
        self.require("mlp_bias", False)
        if moe.experts % moe.groups or moe.top_k > moe.experts // moe.groups * min(moe.top_groups, moe.groups):
            raise ConfigError(
                f"config.json cannot route: {moe.top_k} experts a token, from {moe.top_groups} of {moe.groups} equal "
                f"groups of {moe.experts} experts."
            )
        context, yarn = self.size("max_position_embeddings"), attention.rope.yarn
        dense = DenseSpec(width=self.size("intermediate_size"))
        layers = tuple(
            LayerSpec((by_layer or {}).get(index, attention), moe if index in moe_layers else dense)
            for index in range(self.size("num_hidden_layers"))
        )
        mtp_layers = (
            self.get("num_nextn_predict_layers", self.get("num_mtp_layers", 1)) if moe.scoring == "sigmoid" else 0
        )
        return ModelSpec(
            model_type=self._config["model_type"],
            vocab_size=self.size("vocab_size"),
            hidden_size=self.size("hidden_size"),
            layers=layers,
            norm_eps=self.get("rms_norm_eps", 1e-6),
            max_context=max(context, int(yarn.factor * yarn.original_context)) if yarn else context,
            moe=moe,
            quantization=self._quantization(),
            eos_token_ids=self._eos_token_ids(),
            tied_embeddings=self.get("tie_word_embeddings", False),
            mtp_layer=LayerSpec(attention, moe) if mtp_layers else None,
            **differences,
        )

"""A model's architecture, in terms that every family shares."""

from typing import Literal, TypeAlias

import msgspec

from moesaic.config.quantization import Fp8Spec, Quantization


class Yarn(msgspec.Struct, frozen=True, kw_only=True):
    factor: float
    original_context: int
    beta_fast: float
    beta_slow: float
    truncate: bool
    amplitude: float  # multiplies cos and sin


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    dim: int
    theta: float
    interleaved: bool  # pairs (0, 1), (2, 3), ... rather than (0, dim/2), (1, dim/2 + 1), ...
    yarn: Yarn | None = None


class IndexerSpec(msgspec.Struct, frozen=True, kw_only=True):
    """Sparse attention: a token attends only to the `top_k` tokens that the indexer scores highest."""

    heads: int
    head_dim: int
    top_k: int
    interleaved: bool  # its rope has MLA's angles, but may pair the columns otherwise
    reuses_topk: bool = False  # the layer has no indexer of its own, and takes the last one's top-k indices


class MlaSpec(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    heads: int
    q_rank: int | None
    kv_rank: int
    nope_dim: int
    v_dim: int
    rope: Rope
    softmax_scale: float
    indexer: IndexerSpec | None = None


class GqaSpec(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    softmax_scale: float
    qk_norm: bool = False
    qk_norm_spans_heads: bool = False  # rather than one head at a time
    qkv_bias: bool = False
    output_bias: bool = False


class CompressedSpec(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """DeepSeek-V4's attention: a sliding window, and entries that each stand for `ratio` earlier tokens."""

    heads: int
    head_dim: int
    q_rank: int
    groups: int  # of heads; each has its own projection to `o_rank`
    o_rank: int
    window: int
    rope: Rope
    ratio: int = 0  # 0 leaves the window alone
    indexer: IndexerSpec | None = None  # chooses among the entries
    block: int = 0  # in a DSpark stage: the tokens of a run, which all see each other and the window before the first


AttentionSpec: TypeAlias = MlaSpec | GqaSpec | CompressedSpec


class StreamsSpec(msgspec.Struct, frozen=True, kw_only=True):
    """Hyper-connections: several residual streams."""

    count: int
    sinkhorn_rounds: int
    eps: float


class Names(msgspec.Struct, frozen=True, kw_only=True):
    """Where a checkpoint keeps the parts that every model has."""

    embedding: str = "model.embed_tokens"
    lm_head: str = "lm_head"
    norm: str = "model.norm"
    layer: str = "model.layers.{}"
    draft_layer: str | None = None  # unless a drafter's layers are numbered after the last
    # Below a layer:
    attention: str = "self_attn"
    attention_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    renames: tuple[tuple[str, str], ...] = ()  # for `re.sub`, in order: from other writers' names to these


class DenseSpec(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    width: int  # the intermediate size


class MoeNames(msgspec.Struct, frozen=True, kw_only=True):
    """Where a checkpoint keeps an MoE block, below a layer."""

    router: str = "mlp.gate"
    bias: str = "mlp.gate.e_score_correction_bias"
    # Gate, up and down, with {} for the expert. Or gate-and-up and down, where one tensor is a stack of all experts.
    experts: tuple[str, ...] = ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj", "mlp.experts.{}.down_proj")
    bare: bool = False  # the stacks' names are those of tensors, with no ".weight"
    shared: tuple[str, ...] = tuple(f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down"))

    @property
    def stacked(self) -> bool:
        return len(self.experts) == 2

    def under(self, prefix: str) -> "MoeNames":
        experts, shared = (tuple(prefix + name for name in names) for names in (self.experts, self.shared))
        router, bias = prefix + self.router, prefix + self.bias
        return MoeNames(router=router, bias=bias, experts=experts, bare=self.bare, shared=shared)


def stacks(block: str) -> tuple[str, str]:
    """As transformers 5 can save experts."""
    return f"{block}.experts.gate_up_proj", f"{block}.experts.down_proj"


class MoeSpec(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    experts: int
    top_k: int
    width: int  # one expert's intermediate size
    shared_experts: int = 0
    # "sigmoid" adds a bias for the choice and scores a group by its best two; "softmax" scores it by its best one.
    # "sqrtsoftplus" adds a bias too, and has no groups.
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    hashed: bool = False  # a table gives each token id its experts, and the scores only weigh them
    swiglu_limit: float | None = None  # see `WeightFormat`
    groups: int = 1
    top_groups: int = 1
    normalize: bool = False
    routed_scale: float = 1.0
    namings: tuple[MoeNames, ...] = (MoeNames(), MoeNames(experts=stacks("mlp"), bare=True))  # the released one first


class LayerSpec(msgspec.Struct, frozen=True):
    attention: AttentionSpec
    mlp: DenseSpec | MoeSpec

    @property
    def indexer(self) -> IndexerSpec | None:
        return self.attention.indexer if isinstance(self.attention, MlaSpec) else None


class DsparkSpec(msgspec.Struct, frozen=True, kw_only=True):
    """See models/dspark.py."""

    stages: tuple[LayerSpec, ...]
    block: int
    noise_token_id: int
    target_layers: tuple[int, ...]  # whose outputs it reads; ascending
    markov_rank: int


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    model_type: str
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    max_context: int
    moe: MoeSpec  # that of every MoE layer, since dispatch and EPLB are sized once for all
    quantization: Quantization
    eos_token_ids: tuple[int, ...]  # all within the vocabulary
    tied_embeddings: bool
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    mtp_layer: LayerSpec | None = None  # the checkpoint's multi-token prediction layer, numbered after the last
    mtp: bool = False  # whether this job runs it
    dspark: DsparkSpec | None = None  # the checkpoint's
    runs_dspark: bool = False
    streams: StreamsSpec | None = None
    names: Names = Names()

    def layer_name(self, index: int) -> str:
        if index >= len(self.layers) and self.names.draft_layer:
            return self.names.draft_layer.format(index - len(self.layers))
        return self.names.layer.format(index)

    @property
    def ratios(self) -> tuple[int, ...]:
        """Those of compressed attention, ascending. It is in all layers or in none."""
        specs = self.attention_specs
        return tuple(sorted({spec.ratio for spec in specs if isinstance(spec, CompressedSpec) and spec.ratio}))

    @property
    def draft_block(self) -> int:
        """The tokens that DSpark runs for each request, however few of them are verified. 0 unless it runs."""
        return self.dspark.block if self.runs_dspark and self.dspark else 0

    @property
    def all_layers(self) -> tuple[LayerSpec, ...]:
        """With the MTP layer or DSpark's stages, if they run."""
        if self.runs_dspark and self.dspark:
            return *self.layers, *self.dspark.stages
        return (*self.layers, self.mtp_layer) if self.mtp and self.mtp_layer else self.layers

    @property
    def fp8(self) -> Fp8Spec | None:
        """If any weights are FP8."""
        return next((scheme.fp8 for scheme in self.quantization.schemes if scheme.fp8), None)

    @property
    def expert_fp8(self) -> Fp8Spec | None:
        """If every scheme is FP8, so that tokens are sure to travel to quantised experts in FP8."""
        return self.fp8 if all(scheme.fp8 for scheme in self.quantization.schemes) else None

    @property
    def moe_layers(self) -> tuple[int, ...]:
        return tuple(index for index, layer in enumerate(self.layers) if isinstance(layer.mlp, MoeSpec))

    @property
    def attention_specs(self) -> list[AttentionSpec]:
        """The distinct ones."""
        return list(dict.fromkeys(layer.attention for layer in self.all_layers))

    @property
    def indexer(self) -> IndexerSpec | None:
        """Sparse attention is in all layers or in none."""
        return self.layers[0].indexer

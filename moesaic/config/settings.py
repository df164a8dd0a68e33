"""What the user chose. Each field is a flag of `moesaic serve` and a keyword of `LLM`."""

import re
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta

from moesaic.config.checks import Count, Positive, Text, check_fields
from moesaic.config.errors import ConfigError
from moesaic.config.kv_events import read_kv_events_config

Seconds: TypeAlias = Annotated[float, Meta(gt=0, le=1e6)]

# Where overlap starts to pay in benchmarks/overlap_simulation.py.
TBO_MIN_TOKENS, TBO_MIN_LAUNCHED_TOKENS = 129, 3072
BOOTSTRAP_PORT = 8998  # SGLang's


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`None` and "auto" leave the choice to the engine; `Capacity` reports what the workers chose."""

    model: Text
    revision: Text | None = None
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    skip_tokenizer_init: bool = False
    hf_overrides: dict[str, Any] | None = None
    quantization: Text | None = None

    tp_size: Positive | None = None
    attn_dp_size: Positive = 1
    ep_size: Positive = 1

    device: Literal["auto", "cuda", "cpu"] = "auto"
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    kv_cache_dtype: Literal["auto", "fp8_e4m3"] = "auto"
    moe_a2a_backend: Literal["auto", "torch", "deepep"] = "auto"
    collective_backend: Literal["auto", "nccl", "symmetric"] = "auto"
    deepep_mode: Literal["auto", "normal", "low_latency"] = "auto"
    moe_runner_backend: Literal["auto", "triton", "deep_gemm"] = "auto"
    attention_backend: Literal["auto", "triton", "flashmla"] = "auto"
    kernel_tuning: Text | None = None
    disable_cuda_graph: bool = False
    cuda_graph_max_bs: Positive | None = None
    enable_two_batch_overlap: bool = False
    tbo_min_tokens: Count | None = None
    enable_deterministic_inference: bool = False

    enable_eplb: bool = False
    ep_num_redundant_experts: Count = 0
    eplb_rebalance_num_iterations: Positive = 1000
    eplb_rebalance_layers_per_chunk: Positive = 2
    eplb_min_gain: Annotated[float, Meta(ge=0, le=100)] = 0.07
    eplb_policy: Literal["global", "hierarchical"] = "global"
    init_expert_location: Text | None = None
    expert_distribution_dir: Text | None = None
    profile_dir: Text | None = None

    speculative_algorithm: Literal["NEXTN", "NGRAM", "DSPARK"] | None = None
    speculative_num_steps: Annotated[int, Meta(ge=1, le=15)] | None = None

    enable_weight_updates_from: Text | None = None
    enable_return_routed_experts: bool = False
    enable_memory_saver: bool = False

    context_length: Positive | None = None
    mem_fraction_static: Annotated[float, Meta(gt=0, le=1)] | None = None
    max_total_tokens: Positive | None = None  # for each DP group
    page_size: Positive | None = None
    disable_radix_cache: bool = False
    enable_hierarchical_cache: bool = False
    hicache_ratio: Annotated[float, Meta(gt=0, le=1e6)] = 2.0
    hicache_size: Annotated[float, Meta(ge=0, le=1e6)] = 0.0  # in GB; 0 leaves it to the ratio
    kv_events_config: dict[str, Any] | None = None

    disaggregation_mode: Literal["prefill", "decode", "both"] | None = None
    disaggregation_bootstrap_port: Annotated[int, Meta(ge=0, le=65535)] = BOOTSTRAP_PORT
    disaggregation_ib_device: Text | None = None
    prefill_url: tuple[Text, ...] | None = None
    remote_prefill_min_tokens: Count = 1024
    remote_prefill_timeout: Seconds = 30.0

    # Totals for the job, shared equally by the DP groups.
    max_running_requests: Positive | None = None
    chunked_prefill_size: Positive | None = None
    max_queued_requests: Count | None = None

    host: Text = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 30000
    health_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    served_model_name: Text | None = None
    served_model_aliases: tuple[Text, ...] | None = None
    api_key: Text | None = None
    admin_api_key: Text | None = None
    allowed_origins: Text | None = None
    ssl_certfile: Text | None = None
    ssl_keyfile: Text | None = None
    chat_template: Text | None = None
    default_chat_template_kwargs: dict[str, Any] | None = None
    tool_call_parser: Text | None = None
    reasoning_parser: Text | None = None
    metrics_names: Literal["moesaic", "vllm", "sglang"] = "moesaic"

    nnodes: Positive = 1
    node_rank: Count = 0
    dist_init_addr: Text | None = None

    watchdog_timeout: Seconds = 300.0
    dist_timeout: Seconds = 300.0
    load_timeout: Seconds = 3600.0
    drain_timeout: Annotated[float, Meta(ge=0, le=1e6)] = 30.0
    max_restarts: Count = 8
    weights_on_restart: Literal["auto", "keep", "reload"] = "auto"
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @property
    def drafts(self) -> int:
        """The most tokens that are drafted for a request in one step."""
        if self.speculative_algorithm is None:
            return 0
        return self.speculative_num_steps or dict(NEXTN=1, NGRAM=3, DSPARK=5)[self.speculative_algorithm]

    @property
    def exports_kv(self) -> bool:
        """Whether decode jobs may have their prompts computed here."""
        return self.disaggregation_mode in ("prefill", "both")

    @property
    def imports_kv(self) -> bool:
        return self.disaggregation_mode in ("decode", "both")

    @property
    def copies_kv(self) -> bool:
        return self.enable_hierarchical_cache or self.disaggregation_mode is not None

    @property
    def origins(self) -> list[str]:
        """Of the web pages that may call the API. They come between commas, or as vLLM's JSON list."""
        return re.findall(r"""[^\s,"'\[\]]+(?:\[[0-9a-fA-F:]+\](?::\d+)?)?""", self.allowed_origins or "")

    def splits(self, tokens: int, *, launched: bool = False) -> bool:
        """Whether a step runs as two micro-batches, when its busiest group has this many tokens.

        A `launched` step is one that no graph holds, so a split doubles the host's work of launching its kernels.
        """
        default = TBO_MIN_LAUNCHED_TOKENS if launched else TBO_MIN_TOKENS
        least = default if self.tbo_min_tokens is None else max(self.tbo_min_tokens, 1)
        return self.enable_two_batch_overlap and tokens >= least

    def __post_init__(self) -> None:
        check_fields(self, flag_name)
        if self.page_size and self.page_size & (self.page_size - 1):
            raise ConfigError(f"--page-size must be a power of two, not {self.page_size}.")
        if self.deepep_mode != "auto" and self.moe_a2a_backend != "deepep":
            raise ConfigError(f"--deepep-mode {self.deepep_mode} needs --moe-a2a-backend deepep.")
        if self.collective_backend == "symmetric" and (self.moe_a2a_backend == "deepep" or self.nnodes > 1):
            raise ConfigError("--collective-backend symmetric is for one node without DeepEP. Leave the flag out.")
        for origin in self.origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*]+", origin):
                raise ConfigError(f"--allowed-origins takes * or origins such as https://example.com, not {origin!r}.")
        if self.enable_return_routed_experts and self.speculative_algorithm:
            raise ConfigError("--enable-return-routed-experts does not work with --speculative-algorithm.")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ConfigError("--ssl-keyfile needs --ssl-certfile.")
        if self.health_port == self.port:
            raise ConfigError(f"--health-port and --port are both {self.port}. Give each a port of its own.")
        if self.node_rank >= self.nnodes:
            raise ConfigError(f"--node-rank {self.node_rank} must be below --nnodes {self.nnodes}.")
        if self.nnodes > 1 and not self.dist_init_addr:
            raise ConfigError("--nnodes needs --dist-init-addr HOST:PORT, the address of node 0.")
        for name in ("max_running_requests", "chunked_prefill_size"):
            total = getattr(self, name)
            if total is not None and total < self.attn_dp_size:
                raise ConfigError(
                    f"{flag_name(name)} {total} is the total for the job, and leaves nothing for some of its "
                    f"{self.attn_dp_size} DP groups. Use at least {self.attn_dp_size}."
                )
        self._check_kv_transfers()

    def _check_kv_transfers(self) -> None:
        events = read_kv_events_config(self.kv_events_config)
        if self.disable_radix_cache and (self.enable_hierarchical_cache or events):
            flag = "--kv-events-config" if events else "--enable-hierarchical-cache"
            raise ConfigError(f"{flag} needs the prefix cache. Leave out --disable-radix-cache.")
        if (self.hicache_size or self.hicache_ratio != 2) and not self.enable_hierarchical_cache:
            raise ConfigError("--hicache-size and --hicache-ratio need --enable-hierarchical-cache.")
        if self.enable_memory_saver and self.copies_kv:  # a copy could touch released pages
            flag = "--disaggregation-mode" if self.disaggregation_mode else "--enable-hierarchical-cache"
            raise ConfigError(f"--enable-memory-saver cannot be used with {flag}. Leave one out.")
        if self.prefill_url and not self.imports_kv:
            raise ConfigError("--prefill-url needs --disaggregation-mode decode.")
        for url in self.prefill_url or ():
            if not re.fullmatch(r"https?://(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::\d{1,5})?/?", url, re.ASCII):
                raise ConfigError(f"--prefill-url takes addresses such as http://node1:30000, not {url!r:.80}.")

"""What the user chose. Each field is a flag of `moesaic serve` and a keyword of `LLM`."""

from typing import Literal

import msgspec


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`None` and "auto" leave the choice to the engine; `Capacity` reports what the workers chose."""

    model: str
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    skip_tokenizer_init: bool = False

    tp_size: int | None = None
    attn_dp_size: int = 1
    ep_size: int = 1

    device: Literal["auto", "cuda", "cpu"] = "auto"
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    kv_cache_dtype: Literal["auto", "fp8_e4m3"] = "auto"
    moe_a2a_backend: Literal["auto", "torch"] = "auto"
    moe_runner_backend: Literal["auto", "triton", "deep_gemm"] = "auto"
    attention_backend: Literal["auto", "triton", "flashmla"] = "auto"
    disable_cuda_graph: bool = False
    cuda_graph_max_bs: int | None = None

    context_length: int | None = None
    mem_fraction_static: float | None = None
    max_total_tokens: int | None = None  # for each DP group
    page_size: int | None = None
    disable_radix_cache: bool = False

    # Totals for the job, shared equally by the DP groups.
    max_running_requests: int | None = None
    chunked_prefill_size: int | None = None
    max_queued_requests: int | None = None

    host: str = "127.0.0.1"
    port: int = 30000
    served_model_name: str | None = None
    api_key: str | None = None
    admin_api_key: str | None = None

    watchdog_timeout: float = 300.0

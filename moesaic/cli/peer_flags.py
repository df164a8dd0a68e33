"""Turning SGLang's and vLLM's flags into settings. Each is used, refused, or ignored with a warning."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from moesaic.cli.flag_tables import ALWAYS_ON, IGNORED_OPTIONS, IGNORED_SWITCHES, ONLY_VALUES
from moesaic.config.checks import Count, Positive, Text, describe
from moesaic.config.errors import ConfigError
from moesaic.config.settings import flag_name
from moesaic.frontend.chat_template import built_in_template
from moesaic.launch.launchers import is_follower, launched_ranks

logger = logging.getLogger(__name__)

PEER_TYPES: dict[str, Any] = {
    **dict.fromkeys((*ALWAYS_ON, *IGNORED_SWITCHES, "enable_dp_attention", "enable_expert_parallel", "headless"), bool),
    **dict.fromkeys((*ONLY_VALUES, *IGNORED_OPTIONS), str),
    **dict.fromkeys(("tokenizer_mode", "master_addr", "data_parallel_address"), Text),
    **dict.fromkeys(("dp_size", "data_parallel_size_local", "speculative_num_draft_tokens"), Positive),
    **dict.fromkeys(("master_port", "data_parallel_rpc_port"), Positive),
    "disable_custom_all_reduce": bool,
    "data_parallel_start_rank": Count,
    **dict.fromkeys(("speculative_config", "kv_transfer_config"), dict[str, Any]),
}
# vLLM's flags for the host and port of node 0, with its default port.
_ADDRESSES = (("master_addr", "master_port", 29501), ("data_parallel_address", "data_parallel_rpc_port", 29550))


def fold_peer_flags(values: dict[str, Any], spellings: Mapping[str, str]) -> None:
    """Leaves only settings in `values`. `spellings` has the flag by which each value came."""
    for name in values.keys() & PEER_TYPES.keys():
        _check(spellings[name], values[name], PEER_TYPES[name])
    warnings = [*_drop_idle_flags(values), *_fold_speculation(values), *_fold_kv_transfer(values)]
    _fold_formats(values)
    if values.pop("disable_custom_all_reduce", False):
        _imply(values, "collective_backend", "nccl", "--disable-custom-all-reduce")
    _fold_nodes(values)
    _fold_layout(values)
    warnings += _other_meanings(values, spellings)
    if not is_follower():
        for warning in warnings:
            logger.warning("%s", warning)


def _check(flag: str, value: Any, kind: Any) -> None:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        raise ConfigError(f"{flag} must be {describe(msgspec.inspect.type_info(kind))}, not {value!r:.40}.") from None


def _imply(values: dict[str, Any], name: str, value: Any, flag: str) -> None:
    if values.setdefault(name, value) != value:
        raise ConfigError(f"{flag} means {flag_name(name)} {value}, but that is given as {values[name]}. Give one.")


def _drop_idle_flags(values: dict[str, Any]) -> Iterator[str]:
    for name in ALWAYS_ON:
        if not values.pop(name, True) and name != "trust_remote_code":
            raise ConfigError(f"{flag_name(name)} cannot be turned off. Leave it out.")
    for name, only in ONLY_VALUES.items():
        if (value := values.pop(name, only[0])) not in only:
            raise ConfigError(f"{flag_name(name)} {value} is not supported. Use {only[0]}, or leave the flag out.")
    for name, reason in (IGNORED_SWITCHES | IGNORED_OPTIONS).items():
        if values.pop(name, False):
            yield f"{flag_name(name)} is ignored: {reason}."


def _fold_speculation(values: dict[str, Any]) -> Iterator[str]:
    if (config := values.pop("speculative_config", None)) is not None:
        method, drafts = config.pop("method", None), config.pop("num_speculative_tokens", None)
        if method not in ("mtp", "deepseek_mtp", "glm4_moe_mtp", "glm4_moe_lite_mtp", "ngram", "dspark"):
            raise ConfigError(
                f"--speculative-config has method {method!r:.40}, which is not supported. Use mtp or ngram, or dspark."
            )
        _imply(
            values, "speculative_algorithm", method.upper() if "mtp" not in method else "NEXTN", "--speculative-config"
        )
        if drafts is not None:
            _imply(values, "speculative_num_steps", drafts, "--speculative-config")
        for key in config:
            if key not in ("prompt_lookup_min", "prompt_lookup_max"):
                raise ConfigError(f"--speculative-config has {key!r:.40}, which is not supported. Leave it out.")
            yield f"{key} in --speculative-config is ignored: the n-gram lengths are fixed."
    if (verified := values.pop("speculative_num_draft_tokens", None)) is not None:
        drafts = verified - 1
        if not drafts or values.setdefault("speculative_num_steps", drafts) != drafts:
            raise ConfigError("--speculative-num-draft-tokens must be --speculative-num-steps plus 1. Leave it out.")


def _fold_kv_transfer(values: dict[str, Any]) -> Iterator[str]:
    if (config := values.pop("kv_transfer_config", None)) is None:
        return
    modes = {"kv_producer": "prefill", "kv_consumer": "decode", "kv_both": "both"}
    connector, role = config.pop("kv_connector", None), str(config.pop("kv_role", None))
    if connector != "NixlConnector" or role not in modes:
        raise ConfigError(
            f"--kv-transfer-config needs kv_connector NixlConnector, and a kv_role of {', '.join(modes)}."
        )
    _imply(values, "disaggregation_mode", modes[role], "--kv-transfer-config")
    for key in config:
        yield f"{key:.40} in --kv-transfer-config is ignored: pages go from GPU to GPU, or are computed again."


def _fold_formats(values: dict[str, Any]) -> None:
    if values.get("kv_cache_dtype") == "bfloat16":  # the cache has the activations' type
        del values["kv_cache_dtype"]
        if values.get("dtype") == "auto":
            del values["dtype"]
        _imply(values, "dtype", "bfloat16", "--kv-cache-dtype bfloat16")
    if (mode := values.pop("tokenizer_mode", "auto")) in ("deepseek_v32", "deepseek_v4"):  # vLLM's way to choose them
        _imply(values, "chat_template", str(built_in_template(mode)), f"--tokenizer-mode {mode}")
    elif mode != "auto":
        raise ConfigError(f"--tokenizer-mode {mode} is not supported. Use auto, deepseek_v32 or deepseek_v4.")


def _fold_nodes(values: dict[str, Any]) -> None:
    """vLLM can say where a node is by the DP groups that it holds."""
    for host, port, default in _ADDRESSES:
        if host in values:
            _imply(values, "dist_init_addr", f"{values.pop(host)}:{values.pop(port, default)}", flag_name(host))
        elif port in values:
            raise ConfigError(f"{flag_name(port)} needs {flag_name(host)}.")
    groups, first = values.get("dp_size", 1), values.pop("data_parallel_start_rank", 0)
    local = values.pop("data_parallel_size_local", groups)
    if groups % local or first % local or first >= groups:
        raise ConfigError(
            f"Every node must hold as many DP groups as every other, which {local} from number {first} of {groups} do "
            "not. Check --data-parallel-size-local and --data-parallel-start-rank."
        )
    if local < groups:
        _imply(values, "nnodes", groups // local, "--data-parallel-size-local")
    if first:
        _imply(values, "node_rank", first // local, "--data-parallel-start-rank")
    headless = values.pop("headless", False)
    if (headless and not values.get("node_rank")) or (first and not headless):
        raise ConfigError("Node 0 serves the API, and no other node does. Give --headless on the others only.")


def _fold_layout(values: dict[str, Any]) -> None:
    dp_attention, groups = values.pop("enable_dp_attention", False), values.pop("dp_size", 1)
    if values.pop("enable_expert_parallel", False):
        if dp_attention or "attn_dp_size" in values:
            raise ConfigError(
                "--enable-expert-parallel is vLLM's layout, where -tp counts one DP group's ranks. With "
                "--enable-dp-attention or --attn-dp-size, --tp-size counts all ranks: give --ep-size instead."
            )
        ranks = values.get("tp_size", 1 if "nnodes" in values else max(launched_ranks() // groups, 1))
        _check("--tp-size", ranks, Positive)
        values["tp_size"], dp_attention = ranks * groups, True
        _imply(values, "ep_size", ranks * groups, "--enable-expert-parallel")
    if values.get("moe_a2a_backend") == "deepep" and "tp_size" in values:
        values.setdefault("ep_size", values["tp_size"])  # as in SGLang, whose recipes count on it
    if groups > 1:
        if not dp_attention:
            raise ConfigError(
                f"--dp-size {groups} alone asks for whole replicas, which is not supported. Add SGLang's "
                "--enable-dp-attention or vLLM's --enable-expert-parallel, or start one server for each replica."
            )
        _imply(values, "attn_dp_size", groups, f"--dp-size {groups}")


def _other_meanings(values: Mapping[str, Any], spellings: Mapping[str, str]) -> Iterator[str]:
    """For vLLM's spellings of settings that count something else here."""
    groups = values.get("attn_dp_size", 1)
    for name, flag in (
        ("max_running_requests", "--max-num-seqs"),
        ("chunked_prefill_size", "--max-num-batched-tokens"),
    ):
        total = values.get(name)
        if spellings.get(name) == flag and isinstance(total, int) and isinstance(groups, int) and groups > 1:
            yield (
                f"{flag} {total} is the total for the job here, so each of the {groups} DP groups gets "
                f"{total // groups}. In vLLM each gets {total}: for that, give {flag_name(name)} {total * groups}."
            )
    if spellings.get("mem_fraction_static") == "--gpu-memory-utilization":
        yield (
            "--gpu-memory-utilization covers only the weights and the KV cache here, like --mem-fraction-static. In "
            "vLLM it covers a step's working memory too, so the same number takes more of the GPU here."
        )

"""One model and one set of limits for the GPU's engine tests, so that they share compiled kernels."""

from moesaic.cli.bench.models import write_config
from tests.checkpoints import EOS, VOCAB_SIZE, _save_tokenizer, edit_config


def small_v3(folder, **changes):
    """The config of three FP8 layers with DeepSeek-V3's dimensions, and a tokenizer. Load it as "dummy"."""
    write_config("v3-rank", folder)
    sizes = dict(num_hidden_layers=3, vocab_size=VOCAB_SIZE, eos_token_id=EOS, n_group=4, topk_group=3)
    edit_config(folder, **sizes | changes)
    _save_tokenizer(folder)
    return folder


def small_v4(folder, **changes):
    """Likewise of V4-Flash, with one layer of each kind. Random weights would never reach its own clamp."""
    write_config("v4-rank", folder)
    sizes = dict(num_hidden_layers=3, compress_ratios=[0, 4, 128], num_hash_layers=1, n_routed_experts=16)
    edit_config(folder, **sizes | dict(vocab_size=VOCAB_SIZE, eos_token_id=EOS, swiglu_limit=1.0) | changes)
    _save_tokenizer(folder)
    return folder


def small_settings(tp=1, dp=1, ep=1, **changes):
    """Ranks on one card take turns, at milliseconds an exchange, so there are few graphs to capture."""
    limits = dict(max_total_tokens=8192, chunked_prefill_size=512 * dp, max_running_requests=8 * dp)
    layout = dict(tp_size=tp, attn_dp_size=dp, ep_size=ep)
    return limits | layout | dict(cuda_graph_max_bs=8, context_length=4096, max_restarts=0) | changes


def as_flags(settings):
    flags = {"--" + name.replace("_", "-"): value for name, value in settings.items()}
    return [flag if value is True else f"{flag}={value}" for flag, value in flags.items()]

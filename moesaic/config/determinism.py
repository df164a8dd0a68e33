"""What `--enable-deterministic-inference` cannot be combined with."""

from moesaic.config.errors import ConfigError
from moesaic.config.settings import Settings, flag_name

_REFUSED = {
    ("moe_a2a_backend", "deepep"): "sums a token's expert outputs rank by rank in its normal mode",
    ("collective_backend", "symmetric"): "sums a token's expert outputs rank by rank",
    ("moe_runner_backend", "deep_gemm"): "would run only the GEMMs with many rows",
    ("attention_backend", "flashmla"): "splits each request's context according to the whole batch",
}


def check_determinism(settings: Settings) -> None:
    if not settings.enable_deterministic_inference:
        return
    for (field, backend), reason in _REFUSED.items():
        if getattr(settings, field) == backend:
            raise ConfigError(
                f"--enable-deterministic-inference cannot use {flag_name(field)} {backend}, which {reason}. "
                "Leave one of the flags out."
            )

"""What a model with compressed attention (DeepSeek-V4) asks of the settings."""

from moesaic.config.errors import ConfigError
from moesaic.config.model import ModelSpec
from moesaic.config.settings import Settings


def check_compressed(model: ModelSpec, settings: Settings) -> None:
    if not model.ratios:
        return
    if (settings.page_size or model.ratios[-1]) < model.ratios[-1]:
        raise ConfigError(
            f"--page-size {settings.page_size} is less than the {model.ratios[-1]} tokens that one entry of this "
            "model's KV cache stands for. Raise it, or leave it out."
        )
    for flag, asked in (
        ("--enable-deterministic-inference", settings.enable_deterministic_inference),
        ("--collective-backend symmetric", settings.collective_backend == "symmetric"),
    ):
        if asked:
            raise ConfigError(f"{flag} is not supported for DeepSeek-V4. Leave the flag out.")

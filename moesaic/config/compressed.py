"""What a model with compressed attention (DeepSeek-V4) asks of the settings."""

from moesaic.config.errors import ConfigError
from moesaic.config.model import ModelSpec
from moesaic.config.settings import Settings

NO_GPU_PATH = (
    "DeepSeek-V4 runs only with --device cpu: Moesaic has no GPU kernels for its attention, its residual streams or "
    "its clamped activation."
)


def check_compressed(model: ModelSpec, settings: Settings) -> None:
    if not model.ratios:
        return
    if (settings.page_size or model.ratios[-1]) < model.ratios[-1]:
        raise ConfigError(
            f"--page-size {settings.page_size} is less than the {model.ratios[-1]} tokens that one entry of this "
            "model's KV cache stands for. Raise it, or leave it out."
        )
    if settings.enable_deterministic_inference:
        raise ConfigError("--enable-deterministic-inference is not supported for DeepSeek-V4. Leave the flag out.")

"""What speculative decoding asks of the other settings, and of the model."""

from msgspec.structs import replace

from moesaic.config.errors import ConfigError
from moesaic.config.model import ModelSpec
from moesaic.config.settings import Settings

MOST_DRAFTS = 15  # the limit of --speculative-num-steps; a token and its drafts still attend straight from the cache
# A step verifies at most this many tokens for a DP group, or one for each row if that is more. Each needs logits.
VERIFIED_TOKENS = 256


def speculating(model: ModelSpec, settings: Settings) -> ModelSpec:
    """The model as these settings load it. Raises ConfigError if they cannot speculate with it."""
    algorithm = settings.speculative_algorithm
    if algorithm is None:
        if settings.speculative_num_steps is not None:
            raise ConfigError("--speculative-num-steps needs --speculative-algorithm NEXTN, DSPARK or NGRAM.")
        return model
    least = 2 * (1 + settings.drafts) * settings.attn_dp_size
    if (settings.chunked_prefill_size or least) < least:
        raise ConfigError(
            f"--chunked-prefill-size {settings.chunked_prefill_size} leaves no room for the draft tokens of "
            f"--speculative-algorithm {algorithm}. Use at least {least}, or lower --speculative-num-steps."
        )
    if algorithm == "NGRAM":
        return model
    if algorithm == "DSPARK":
        if model.dspark is None:
            raise ConfigError(
                f"--speculative-algorithm DSPARK needs DSpark's stages, and this {model.model_type} checkpoint has "
                "none (dspark_block_size in config.json). Use NEXTN or NGRAM."
            )
        if settings.drafts > (block := model.dspark.block):
            raise ConfigError(
                f"This checkpoint's DSpark drafts {block} tokens. Use --speculative-num-steps {block} or less."
            )
        return replace(model, runs_dspark=True)
    if model.dspark:
        raise ConfigError(
            "--speculative-algorithm NEXTN needs an MTP layer, and this checkpoint has DSpark in its place. Use DSPARK."
        )
    if model.mtp_layer is None:
        raise ConfigError(
            f"--speculative-algorithm NEXTN needs an MTP layer, and this {model.model_type} checkpoint has none "
            "(num_nextn_predict_layers in config.json). Use NGRAM."
        )
    return replace(model, mtp=True)

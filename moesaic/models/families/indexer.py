"""The fields of sparse attention, which DeepSeek-V3.2 and GLM-5 spell alike."""

from msgspec.structs import replace

from moesaic.config.errors import ConfigError
from moesaic.config.model import IndexerSpec, MlaSpec
from moesaic.models.families.fields import Fields


def _shared_layers(fields: Fields) -> tuple[int, ...]:
    layers = fields.size("num_hidden_layers")
    name = next((name for name in ("indexer_types", "index_topk_pattern") if fields.raw(name) is not None), None)
    if name is None:
        period, offset = max(fields.get("index_topk_freq", 1), 1), fields.get("index_skip_topk_offset", 2)
        shared = tuple(layer for layer in range(layers) if max(layer - offset + 1, 0) % period)
    else:
        kinds = fields.raw(name)
        listed = isinstance(kinds, str | list) and all(kind in ("full", "F", "shared", "S") for kind in kinds)
        if not listed or len(kinds) < layers:
            raise ConfigError(
                f"config.json has {name} = {kinds!r}, which must call each of the {layers} layers 'full' or 'shared' "
                "(or F or S)."
            )
        shared = tuple(layer for layer in range(layers) if kinds[layer] in ("shared", "S"))
    if 0 in shared:
        raise ConfigError(
            f"config.json's {name or 'index_skip_topk_offset'} has layer 0 reuse a selection, but none comes before."
        )
    return shared


def sparse_mla(fields: Fields, *, interleaved: bool) -> tuple[MlaSpec, dict[int, MlaSpec]]:
    """The attention of a layer with an indexer, and by layer that of those which reuse the last one's top-k."""
    mla = fields.mla()
    indexer = IndexerSpec(
        heads=fields.size("index_n_heads"),
        head_dim=fields.positive("index_head_dim", 128),
        top_k=fields.positive("index_topk", 2048),
        interleaved=fields.get("indexer_rope_interleave", interleaved),
    )
    if indexer.head_dim < mla.rope.dim:
        raise ConfigError(
            f"config.json has index_head_dim = {indexer.head_dim}, too few for the {mla.rope.dim} of qk_rope_head_dim."
        )
    mla = replace(mla, q_rank=fields.size("q_lora_rank"), indexer=indexer)
    return mla, dict.fromkeys(_shared_layers(fields), replace(mla, indexer=replace(indexer, reuses_topk=True)))

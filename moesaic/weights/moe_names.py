"""Which of its family's namings a checkpoint uses for an MoE block."""

from moesaic.config.model import MoeNames, MoeSpec
from moesaic.weights.source import Source


def moe_names(source: Source, layer: str, spec: MoeSpec) -> MoeNames:
    """With the layer's prefix. If none fits, the released one, so that errors speak of that."""
    prefixed = [names.under(f"{layer}.") for names in spec.namings]
    return next((names for names in prefixed if source.holds(names.experts[0].format(0))), prefixed[0])

"""MiniMax-M2's attention: one RMSNorm spans all of a token's query heads, and another all of its key heads."""

from dataclasses import dataclass

from torch import Tensor

from moesaic.attention.base import LayerKv
from moesaic.attention.gqa import Gqa
from moesaic.attention.kv_cache import KV
from moesaic.attention.metadata import AttentionMetadata
from moesaic.kernels.operands import Activations, Norm
from moesaic.parallel.groups import Group


@dataclass(frozen=True)
class WideNormGqa(Gqa):
    """Each rank has some of the heads, so the ranks exchange two sums of squares for each token."""

    group: Group
    norm: Norm  # the gains of this rank's query heads, then of its key heads

    def store(self, x: Activations, metadata: AttentionMetadata, kv: LayerKv) -> Tensor:
        kernels, spec, size = self.kernels, self.spec, self.spec.head_dim
        parts, widths = kernels.linear_split_k(x, self.qkv_proj), (self.heads * size, len(self.kv_heads) * size)
        squares = self.group.all_gather(kernels.qk_squares(parts, widths)[None], "QK norm").wait()
        # With more ranks than key heads, every rank adds one head, and each head is added equally often.
        counts = spec.heads * size, max(spec.kv_heads, self.group.size) * size
        normed = kernels.qk_normalized(parts, widths, squares, counts, self.norm).unflatten(1, (-1, size))
        return kernels.gqa_store(normed[None], None, None, self.rotary, metadata.tokens, kv[KV])

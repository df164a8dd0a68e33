"""The GEMMs of a model's decode step, for tuning."""

from collections.abc import Iterator
from typing import Literal

import torch

from moesaic.attention.gqa import Gqa
from moesaic.attention.mla import Mla
from moesaic.attention.sparse import SparseMla
from moesaic.config.job import Job
from moesaic.kernels.gpu.tuner import Site
from moesaic.kernels.operands import Weight
from moesaic.kernels.reference import Kernels
from moesaic.models.build import DecoderBuilder
from moesaic.models.layer import Layer
from moesaic.moe.block import Moe
from moesaic.parallel.groups import Groups
from moesaic.weights.dummy import RandomWeights


def _site(
    kind: Literal["dense", "parts", "gated", "experts"], weight: Weight, result: torch.dtype | None = None
) -> Site:
    """4-bit kernels have nothing to tune, so such a site gets no shape."""
    shape = tuple(weight.shape) if weight.format.packing is None else ()
    return Site(kind, shape, None if weight.scale is None else weight.format.block, result)


def _layer_sites(layer: Layer) -> Iterator[Site]:
    attention, mlp = layer.attention, layer.mlp
    if isinstance(attention, Gqa):
        yield _site("parts", attention.qkv_proj)
    if isinstance(attention, Mla):
        yield from (_site("parts", weight) for weight in (attention.qkv_a_proj, attention.q_b_proj) if weight)
    if isinstance(attention, SparseMla) and attention.indexer is not None:
        yield _site("parts", attention.indexer.wk_weights_proj, torch.float32)
        yield _site("parts", attention.indexer.wq_b)
    yield _site("parts", attention.o_proj)
    if isinstance(mlp, Moe):
        yield _site("parts", mlp.router.weight, torch.float32)
        rule = mlp.router.rule
        yield _site("experts", mlp.gate_up)._replace(top_k=rule.top_k, always=rule.always, share=mlp.router.share)
    if (dense := mlp.shared if isinstance(mlp, Moe) else mlp) is not None:
        yield _site("gated", dense.gate_up)
        yield _site("parts", dense.down)


def gemm_sites(job: Job, dtype: torch.dtype) -> list[Site]:
    meta = torch.device("meta")
    kernels = Kernels(dtype, meta)
    kernels.quantizes = True
    decoder = DecoderBuilder(
        job, Groups.unconnected(job.layout, 0), kernels, RandomWeights(job.model, meta), meta
    ).decoder()
    sites = [site for layer in decoder.layers for site in _layer_sites(layer) if site.shape]
    return list(dict.fromkeys([*sites, _site("dense", decoder.lm_head, torch.float32)]))

"""The GEMMs of a model's decode step, for tuning."""

from collections.abc import Iterator
from typing import Literal

import torch

from moesaic.attention.layers import Mla
from moesaic.attention.sparse import SparseMla
from moesaic.config.job import Job
from moesaic.eplb.expert_layout import ExpertLayout
from moesaic.kernels.gpu.tuner import Site
from moesaic.kernels.operands import Weight
from moesaic.kernels.reference import Kernels
from moesaic.models.build import build_decoder
from moesaic.models.decoder import Layer
from moesaic.moe.block import Moe
from moesaic.parallel.groups import Groups
from moesaic.weights.dummy import RandomWeights
from moesaic.weights.shards import ShardReader


def _site(
    kind: Literal["dense", "parts", "gated", "experts"], weight: Weight, result: torch.dtype | None = None
) -> Site:
    return Site(kind, tuple(weight.data.shape), None if weight.scale is None else weight.block, result)


def _layer_sites(layer: Layer) -> Iterator[Site]:
    attention, mlp = layer.attention, layer.mlp
    yield _site("parts", attention.project)
    if isinstance(attention, Mla) and attention.q_b_proj is not None:
        yield _site("parts", attention.q_b_proj)
    if isinstance(attention, SparseMla) and attention.indexer is not None:
        yield _site("parts", attention.indexer.project, torch.float32)
        yield _site("parts", attention.indexer.q_b_proj)
    yield _site("parts", attention.output)
    if isinstance(mlp, Moe):
        yield _site("parts", mlp.router.weight, torch.float32)
        rule = mlp.router.rule
        yield _site("experts", mlp.gate_up)._replace(top_k=rule.top_k, always=rule.always, share=mlp.router.share)
    if (dense := mlp.shared if isinstance(mlp, Moe) else mlp) is not None:
        yield _site("gated", dense.gate_up)
        yield _site("parts", dense.down)


def gemm_sites(job: Job, dtype: torch.dtype) -> list[Site]:
    meta = torch.device("meta")
    reader = ShardReader(RandomWeights(job.model, meta), job.model.fp8, dtype, meta, quantizes=True)
    decoder = build_decoder(
        job.model, 1, Groups.unconnected(job.layout, 0), Kernels(dtype, meta), reader, ExpertLayout.of(job)
    )
    sites = [site for layer in decoder.layers for site in _layer_sites(layer)]
    return list(dict.fromkeys([*sites, _site("dense", decoder.head, torch.float32)]))

"""Sharing a rank's memory between weights, a step's working tensors and the KV cache."""

from typing import NamedTuple

import torch

from moesaic.arithmetic import ceil_div
from moesaic.attention.kv_cache import RingRoom
from moesaic.attention.metadata import PAGED_RUN_TOKENS
from moesaic.config.errors import ConfigError
from moesaic.config.job import Job
from moesaic.config.speculation import VERIFIED_TOKENS
from moesaic.config.workspace import StepBounds
from moesaic.kernels.operands import PREFILL_TILE
from moesaic.models.memory import MemoryNeeds
from moesaic.moe.moving import STAGING_BYTES
from moesaic.protocol.steps import STEPS_IN_FLIGHT, Capacity
from moesaic.worker.copies.stream import BLOCK_BYTES, STAGING_BUFFERS
from moesaic.worker.limits import REPLAY_TOKENS, SCORED_ROWS, Limits, deepep_shape

GIB = 1 << 30
GPU_OVERHEAD = 2 * GIB  # CUDA graphs, loaded kernels, symmetric memory, and the buffers of NCCL and cuBLAS
CPU_CACHE_SHARE = 0.3  # of what is left; other programs live there too
GRAPH_CONTEXT_TOKENS = 1 << 18  # reading this much costs a layer less than launching its kernels from the host
# Each running request has one at its prompt's end and one that follows its output. Cached tokens get a share too.
SNAPSHOTS_PER_ROW, TOKENS_PER_SNAPSHOT = 2, 4096


class Memory(NamedTuple):
    """One rank's share of its device, in bytes."""

    free: int
    total: int


def exchange_bytes(job: Job, limits: Limits, dtype: torch.dtype) -> int:
    """What the dispatchers keep to themselves: DeepEP's buffers, and the room for every token that a graph needs."""
    moe, hidden, shape = job.model.moe, job.model.hidden_size, deepep_shape(job, limits)
    rows = max(limits.graph_buckets, default=0) * job.layout.attn_dp_size * moe.top_k * (job.layout.world_size > 1)
    if shape and shape.low_latency_tokens:
        rows = shape.slot_rows * (1 + job.settings.enable_two_batch_overlap)
    row_bytes = hidden * dtype.itemsize + (hidden + moe.width) * (1 if job.model.expert_fp8 else dtype.itemsize)
    return rows * row_bytes + (shape.nvlink_bytes + shape.rdma_bytes if shape else 0)


def _step_bounds(job: Job, limits: Limits, tokens: int, context_chunk_tokens: int) -> StepBounds:
    outputs = max(limits.rows, VERIFIED_TOKENS * limits.speculates) + REPLAY_TOKENS
    return StepBounds(
        layout=job.layout,
        plain_tp=job.plain_tp,
        tokens=tokens,
        paged_tokens=min(tokens, limits.rows * PAGED_RUN_TOKENS),
        context_chunk_tokens=context_chunk_tokens,
        context_length=job.context_length,
        graph_tokens=max(limits.graph_buckets, default=0),
        eager_output_tokens=min(tokens, outputs),
    )


def working_bytes(job: Job, limits: Limits, needs: MemoryNeeds, on_gpu: bool) -> int:
    """A generous estimate of what the largest step, the graphs and the per-request tables need."""
    model = job.model
    workspace = needs.workspace_bytes(_step_bounds(job, limits, limits.step_tokens, limits.context_chunk_tokens))
    kept = 0
    if mixed := limits.mixed_graphs:  # they share their working memory, but each keeps its result
        largest = _step_bounds(job, limits, mixed[-1].tokens, mixed[-1].context_tiles * PREFILL_TILE)
        kept = sum(graph.tokens for graph in mixed) * model.hidden_size * needs.dtype.itemsize
        if job.piecewise_graphs:  # whose pieces all ask for the same blocks
            kept += needs.workspace_bytes(largest, routed_experts=False)
        else:
            workspace += needs.workspace_bytes(largest)
            if job.layout.ep_size > 1 and not job.plain_tp:  # room for every token's every expert
                pair_bytes = (2 * model.hidden_size + model.moe.width) * needs.dtype.itemsize
                kept += largest.tokens * model.moe.top_k * pair_bytes
    # Half as much again covers the allocator's fragmentation.
    activations = workspace * 3 // 2 + kept
    logits = 4 * max(limits.rows, SCORED_ROWS) * model.vocab_size * 4
    tables = limits.rows * job.context_length * 5
    staging = STAGING_BYTES if job.settings.enable_eplb else 0
    staging += BLOCK_BYTES * (3 * job.settings.enable_hierarchical_cache + STAGING_BUFFERS * job.settings.imports_kv)
    fixed = staging + exchange_bytes(job, limits, needs.dtype) + (GPU_OVERHEAD if on_gpu else 0)
    return activations + logits + tables + fixed


def ring_room(job: Job, limits: Limits, pages: int) -> RingRoom:
    if not job.model.ratios:
        return RingRoom()
    snapshots = SNAPSHOTS_PER_ROW * limits.rows + pages * limits.page_size // TOKENS_PER_SNAPSHOT
    slack = STEPS_IN_FLIGHT * (1 + job.settings.drafts)
    needed = not job.settings.disable_radix_cache or job.settings.copies_kv
    return RingRoom(limits.rows + 1, slack, snapshots if needed else 0)


def affordable_pages(job: Job, limits: Limits, needs: MemoryNeeds, on_gpu: bool, memory: Memory) -> int:
    """Cache pages that fit beside the weights. Raises ConfigError if the model does not fit."""
    settings, weight_bytes = job.settings, needs.weight_bytes
    working = working_bytes(job, limits, needs, on_gpu)
    page_bytes, rings = limits.page_size * needs.kv_bytes_per_token, ring_room(job, limits, 0)
    ring_bytes = needs.ring_bytes(rings)
    if rings.snapshots:
        page_bytes += ceil_div(needs.ring_bytes(RingRoom(snapshots=limits.page_size)), TOKENS_PER_SNAPSHOT)
    fraction, left = settings.mem_fraction_static, memory.free - weight_bytes - working - ring_bytes
    if fraction is not None:
        left = min(int(memory.total * fraction), memory.free) - weight_bytes - ring_bytes
    elif not on_gpu and settings.max_total_tokens is None:
        left = int(left * CPU_CACHE_SHARE)
    if left < 2 * page_bytes:
        room = f"{memory.free / GIB:.1f} GiB of {'GPU ' * on_gpu}memory free"
        if fraction is not None:
            room += f", and --mem-fraction-static allows {memory.total * fraction / GIB:.1f} GiB"
        raise ConfigError(
            f"The model does not fit: a rank needs {weight_bytes / GIB:.1f} GiB for weights and "
            f"{(working + ring_bytes) / GIB:.1f} GiB to work in, before any KV cache, but has {room}. "
            "Use more GPUs (--tp-size, --ep-size), or lower --chunked-prefill-size and --max-running-requests."
        )
    wanted = settings.max_total_tokens or limits.rows * job.context_length
    return min(left // page_bytes - 1, max(wanted // limits.page_size, 1))


def make_capacity(job: Job, limits: Limits, pages: int) -> Capacity:
    tokens, deterministic = pages * limits.page_size, job.settings.enable_deterministic_inference
    if job.settings.context_length is not None and job.settings.context_length > tokens:
        raise ConfigError(
            f"--context-length {job.settings.context_length} is more than the {tokens} tokens that the KV cache holds. "
            "Lower it, or make room with --max-total-tokens, --mem-fraction-static or more GPUs."
        )
    rings = ring_room(job, limits, pages)
    return Capacity(
        page_size=limits.page_size,
        pages=pages,
        rows=limits.rows,
        step_tokens=limits.step_tokens,
        context_length=min(job.context_length, tokens),
        graph_buckets=limits.graph_buckets,
        graph_row_tokens=0 if deterministic else PAGED_RUN_TOKENS,
        graph_context_tokens=0 if deterministic else GRAPH_CONTEXT_TOKENS,
        mixed_graphs=limits.mixed_graphs,
        tile_tokens=PREFILL_TILE,
        replay_tokens=REPLAY_TOKENS if deterministic else 0,
        snapshots=rings.snapshots,
        ring_slack=rings.slack,
    )

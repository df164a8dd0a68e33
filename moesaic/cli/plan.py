"""`moesaic plan`: what `serve` would do with the same flags, worked out from config.json by the workers' own rules."""

import argparse
import math
from collections.abc import Iterable
from types import MappingProxyType
from typing import NamedTuple

import torch
from msgspec.structs import replace

from moesaic.cli.flags import add_settings_flags, settings_from_args
from moesaic.config.errors import ConfigError
from moesaic.config.job import Job, RankPlacement
from moesaic.config.layout import Layout
from moesaic.eplb.expert_layout import ExpertLayout
from moesaic.frontend.chat_template import ChatTemplate
from moesaic.frontend.input_processor import read_sampling_defaults
from moesaic.kernels.reference import Kernels
from moesaic.launch.diagnosis import name_ranks
from moesaic.launch.launchers import detect_launch
from moesaic.launch.prepare import prepare_job
from moesaic.models.memory import MemoryNeeds
from moesaic.protocol.steps import Capacity
from moesaic.worker.copies import host_memory
from moesaic.worker.limits import choose_limits, deepep_shape
from moesaic.worker.startup.capacity import GIB, Memory, affordable_pages, make_capacity, ring_room, working_bytes
from moesaic.worker.startup.device import activation_dtype, choose_kernels
from moesaic.worker.startup.dispatchers import check_nodes, describe_deepep
from moesaic.worker.startup.gpu_checks import check_gpu_flags
from moesaic.worker.startup.loading import measure_memory


class Gpu(NamedTuple):
    gib: float
    capability: tuple[int, int]


GPUS = MappingProxyType(
    {
        "a100": Gpu(79, (8, 0)),
        "l40s": Gpu(44, (8, 9)),
        "h100": Gpu(79, (9, 0)),
        "h800": Gpu(79, (9, 0)),
        "h20": Gpu(95, (9, 0)),
        "h200": Gpu(139, (9, 0)),
        "b200": Gpu(178, (10, 0)),
    }
)
TAKEN_AT_START = GIB  # by CUDA and NCCL, before a worker measures what is free


class Device(NamedTuple):
    name: str
    memory: Memory
    kernels: Kernels
    on_gpu: bool


class Share(NamedTuple):
    """A rank's memory, in bytes."""

    weights: int
    working: int
    cache: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_flags(parser)
    parser.add_argument(
        "--gpu", type=str.lower, choices=GPUS, default="h100", help="the type of GPU (default: %(default)s)"
    )
    parser.add_argument("--gpu-memory", type=float, metavar="GIB", help="its memory, if not the usual size")
    parser.add_argument("--gpus", type=int, metavar="N", help="list every layout of N GPUs, and whether it fits")


def run(args: argparse.Namespace) -> int:
    settings = settings_from_args(args)
    if args.gpus is not None:
        if args.gpus < 1 or settings.tp_size not in (None, args.gpus):
            raise ConfigError("--gpus must be positive, and equal to --tp-size if that is given.")
        settings = replace(settings, tp_size=args.gpus, attn_dp_size=1, ep_size=1)
    ranks = detect_launch(settings).world_size
    job = prepare_job(
        replace(settings, tp_size=1) if args.gpus else settings, None if args.gpus else ranks, weights=False
    )
    if not args.gpus:
        ExpertLayout.at_start(job, settings.nnodes)
    read_sampling_defaults(job.model_dir)
    template = ChatTemplate(job, {})
    if not settings.skip_tokenizer_init:
        template.compile()
    device, model = _device(job, args, ranks), job.model
    weights = model.quantization.summary or str(device.kernels.dtype).removeprefix("torch.")
    print(
        f"{settings.model}: {model.model_type}, {len(model.layers)} layers, "
        f"{model.moe.experts} experts, {weights} weights"
    )
    for note in model.quantization.notes:
        print(note)
    print(f"{ranks} x {device.name}, each with {device.memory.free / GIB:.1f} GiB free\n")
    if args.gpus:
        _list_layouts(job, device, ranks)
    else:
        _describe(job, device)
    return 0


def _device(job: Job, args: argparse.Namespace, ranks: int) -> Device:
    if job.settings.device == "cpu":
        cpu, this_rank = torch.device("cpu"), RankPlacement(local_size=ranks // job.settings.nnodes)
        return Device("CPU rank", measure_memory(this_rank, cpu), choose_kernels(job, cpu), on_gpu=False)
    gpu = GPUS[args.gpu]
    gib = gpu.gib if args.gpu_memory is None else args.gpu_memory
    if not 1 < gib < 1e6:
        raise ConfigError(f"--gpu-memory is in GiB, and cannot be {gib:g}.")
    check_gpu_flags(job, args.gpu.upper(), gpu.capability)
    kernels = Kernels(activation_dtype(job, on_gpu=True), torch.device("meta"))
    kernels.quantizes, kernels.invariant = True, job.settings.enable_deterministic_inference
    return Device(args.gpu.upper(), Memory(int(gib * GIB) - TAKEN_AT_START, int(gib * GIB)), kernels, on_gpu=True)


def _needs(job: Job, device: Device, ranks: Iterable[int]) -> dict[int, MemoryNeeds]:
    return {rank: MemoryNeeds.from_config(job, device.kernels, rank) for rank in ranks}


def _size(job: Job, device: Device, by_rank: dict[int, MemoryNeeds]) -> tuple[dict[int, Share], Capacity]:
    limits = choose_limits(job, device.on_gpu)
    pages = min(affordable_pages(job, limits, needs, device.on_gpu, device.memory) for needs in by_rank.values())
    slots, rings = (pages + 1) * limits.page_size, ring_room(job, limits, pages)
    shares = {
        rank: Share(
            needs.weight_bytes,
            working_bytes(job, limits, needs, device.on_gpu),
            slots * needs.kv_bytes_per_token + needs.ring_bytes(rings),
        )
        for rank, needs in by_rank.items()
    }
    return shares, make_capacity(job, limits, pages)


def _describe(job: Job, device: Device) -> None:
    layout, groups = job.layout, job.layout.attn_dp_size
    print(f"Attention: DP {groups} x TP {layout.attn_tp_size}. Group 0 is {name_ranks(layout.group_ranks(0))}.")
    print(
        f"Experts: EP {layout.ep_size} x TP {layout.expert_tp_size}, in {job.routed_slots} slots per layer. "
        f"The first {job.routed_slots // layout.ep_size} slots are on {name_ranks(range(layout.expert_tp_size))}.\n"
    )
    if shape := deepep_shape(job, choose_limits(job, device.on_gpu)):
        if shape.normal and job.settings.nnodes > 1:
            check_nodes(shape, RankPlacement(local_size=layout.world_size // job.settings.nnodes))
        print(describe_deepep(job, shape), end="\n\n")
    if drafts := job.settings.drafts:
        drafter = "the MTP layer" if job.model.mtp else "DSpark" if job.model.runs_dspark else None
        source = f"{drafter}, which the figures include" if drafter else "the request's own text"
        print(f"Speculation: up to {drafts} draft token(s) per request and step, from {source}.\n")
    period = math.lcm(layout.attn_tp_size, layout.expert_tp_size)  # after which ranks repeat each other's sizes
    by_rank = _needs(job, device, range(period))
    shares, capacity = _size(job, device, by_rank)
    alike: dict[str, list[int]] = {}
    for rank in range(layout.world_size):
        alike.setdefault("".join(f"{part / GIB:9.2f}" for part in shares[rank % period]), []).append(rank)
    print("  weights  buffers    cache  (GiB)")
    for figures, ranks in alike.items():
        print(f"{figures}  {name_ranks(ranks)}")
    tokens = capacity.pages * capacity.page_size
    print(f"\n{'':34}{'per DP group':>12}{'total':>12}")
    for label, each in (
        ("Tokens in the cache", tokens),
        ("Tokens in a step", capacity.step_tokens),
        ("Running requests, at most", capacity.rows),
        *(
            (f"Requests of {length:,} tokens", min(tokens // length, capacity.rows))
            for length in sorted({min(4096, capacity.context_length), capacity.context_length})
        ),
    ):
        print(f"{label:34}{each:12,}{each * groups:12,}")
    if capacity.context_length < job.context_length:
        print(f"\nThe KV cache limits the context to {capacity.context_length:,} tokens, not {job.context_length:,}.")
    if job.settings.enable_hierarchical_cache:
        _describe_host_tier(job, device, capacity, [by_rank[rank] for rank in range(layout.attn_tp_size)])


def _describe_host_tier(job: Job, device: Device, capacity: Capacity, needs: list[MemoryNeeds]) -> None:
    """`needs` are those of one attention group's ranks."""
    layout = job.layout
    sized = host_memory.with_host_tier(capacity, min(host_memory.host_pages(job, each, capacity) for each in needs))
    on_node = {rank: needs[layout.attn_tp_rank(rank)] for rank in range(layout.world_size // job.settings.nnodes)}
    files = {(layout.dp_rank(rank), host_memory.kv_heads(own)): own for rank, own in on_node.items()}
    size = sized.page_size, sized.host_pages, sized.host_snapshots
    nbytes = sum(host_memory.host_bytes(each, *size) for each in files.values())
    if not device.on_gpu:  # a plan for GPUs may be made on any machine
        host_memory.check_host_room(nbytes, host_memory.free_host_bytes(), "this machine")
    print(
        f"\nThe host cache holds {sized.host_pages * sized.page_size:,} tokens per DP group, and takes "
        f"{nbytes / host_memory.GB:,.1f} GB of host memory on each of {job.settings.nnodes} node(s)."
    )


def _list_layouts(job: Job, device: Device, ranks: int) -> None:
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    fitting: list[tuple[int, str]] = []
    refusals = []
    for layout in (Layout(ranks, groups, width) for groups in divisors for width in divisors):
        try:
            layout.check(job.model)
            settings = replace(job.settings, tp_size=ranks, attn_dp_size=layout.attn_dp_size, ep_size=layout.ep_size)
            # Rank 0's shard is the largest, and rank 1's is the first that can start off an FP8 block.
            laid_out = replace(job, settings=settings, layout=layout)
            shares, capacity = _size(laid_out, device, _needs(laid_out, device, range(min(ranks, 2))))
        except ConfigError as error:
            refusals.append(f"--attn-dp-size {layout.attn_dp_size} --ep-size {layout.ep_size}: {error}")
            continue
        tokens = capacity.pages * capacity.page_size * layout.attn_dp_size
        figures = f"{shares[0].weights / GIB:13.2f}{tokens:19,}{capacity.context_length:10,}"
        fitting.append((tokens, f"{layout.attn_dp_size:14}{layout.ep_size:11}{figures}"))
    if not fitting:
        raise ConfigError(f"No layout of {ranks} rank(s) works. For instance, {refusals[-1]}")
    print("--attn-dp-size  --ep-size  weights GiB  tokens in the job   context")
    print("\n".join(line for _, line in sorted(fitting, reverse=True)))
    if refusals:
        print(f"\n{len(refusals)} other layout(s) do not fit or cannot be sharded. Plan one to see why.")

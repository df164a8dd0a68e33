"""A worker's life: load, report, then answer plans."""

import gc
import logging
import os
import socket
from collections import deque
from collections.abc import Callable

import msgspec
import torch
from torch.distributed import Store

from moesaic.config.job import Job, RankPlacement
from moesaic.moe.deepep import DeepEpDispatchers
from moesaic.parallel.groups import Groups
from moesaic.protocol.commands import Answer, CountExperts, StartProfile, StopProfile
from moesaic.protocol.copies import CopyOrder
from moesaic.protocol.locker import Locker
from moesaic.protocol.steps import (
    STEPS_IN_FLIGHT,
    Capacity,
    FromWorker,
    Int32s,
    KvReport,
    Resume,
    StepPlan,
    ToWorker,
    WorkerLoading,
    WorkerReady,
    pack,
)
from moesaic.protocol.transport import Link
from moesaic.worker.commands import Handlers, handle
from moesaic.worker.copies.copier import Copier
from moesaic.worker.copies.host_memory import HostMemory
from moesaic.worker.copies.nixl import configure_ucx, import_nixl
from moesaic.worker.experts import agree_on_expert_layout
from moesaic.worker.limits import choose_limits
from moesaic.worker.memory.pools import Pools
from moesaic.worker.memory.saver import MemorySaver
from moesaic.worker.profiler import Profiler
from moesaic.worker.routed_experts import Collected, RoutedExperts
from moesaic.worker.runner import ModelRunner
from moesaic.worker.sampling.sampler import Sampled
from moesaic.worker.startup.capacity import GIB, affordable_pages, make_capacity
from moesaic.worker.startup.collectives import choose_collectives
from moesaic.worker.startup.device import choose_kernels, claim_device
from moesaic.worker.startup.dispatchers import connect_dispatchers, open_connections, try_deepep
from moesaic.worker.startup.invariance import start_deterministic
from moesaic.worker.startup.loading import load_decoder, measure_memory, open_origin
from moesaic.worker.startup.warm_up import release_spare_memory, warm_up
from moesaic.worker.state import DeviceState
from moesaic.worker.weight_origin import WeightOrigin
from moesaic.worker.weight_updates import WeightUpdater

logger = logging.getLogger("moesaic")


def load_runner(
    job: Job,
    this_rank: RankPlacement,
    store: Store,
    placement: Int32s = b"",
    origin: WeightOrigin | None = None,
    host_memory: HostMemory | None = None,
    pools: Pools | None = None,
) -> tuple[ModelRunner, Capacity]:
    expert_layout = agree_on_expert_layout(job, this_rank, store, placement)
    device = claim_device(job, this_rank)
    origin, pools = origin or WeightOrigin(job), pools or Pools()
    on_gpu, kernels = device.type == "cuda", choose_kernels(job, device)
    source, needs = open_origin(job, this_rank.rank, kernels, origin)
    groups, limits = Groups.connect(job.layout, this_rank.rank, store, device), choose_limits(job, on_gpu)
    if on_gpu:
        open_connections(job, groups, limits, device)
        release_spare_memory()
    memory = measure_memory(this_rank, device, pools.kept_bytes)
    pages = affordable_pages(job, limits, needs, on_gpu, memory)
    capacity = make_capacity(job, limits, groups.world.least(pages, device))
    if host_memory is not None:
        capacity = host_memory.size(capacity, needs)
    dispatchers = connect_dispatchers(job, this_rank, groups, kernels, limits)
    if isinstance(dispatchers, DeepEpDispatchers):
        try_deepep(job, dispatchers)
    collectives = choose_collectives(job, this_rank, dispatchers, limits)
    if on_gpu:
        release_spare_memory()  # or weights would be cut from the trials' blocks, and pin them
    pool = pools.for_weights(device, needs.pool_bytes)
    decoder = load_decoder(job, groups, kernels, source, expert_layout, origin, pool)
    decoder.all_reduces = collectives.all_reduces
    if on_gpu:
        torch.cuda.empty_cache()
    state = DeviceState(capacity, decoder.all_layers, device, pools.for_kv_cache(device))
    if this_rank.rank == 0:
        tokens = capacity.pages * capacity.page_size
        sizes = needs.weight_bytes / GIB, state.kv_cache.nbytes / GIB
        logger.info("Rank 0 holds %.2f GiB of weights and %.2f GiB of KV cache (%d tokens).", *sizes, tokens)
        for note in job.model.quantization.notes:
            logger.info(note)
        if capacity.context_length < job.context_length:
            logger.warning("The KV cache limits the context to %d tokens, not %d.", tokens, job.context_length)
    return ModelRunner(job, decoder, state, limits, collectives.dispatchers, collectives.description), capacity


def run_worker(
    job: Job,
    this_rank: RankPlacement,
    store: Store,
    connect: Callable[[bytes], Link[FromWorker, ToWorker]],
    supervisor: str,
    host_file: str | None,
    locker: Locker,
) -> None:
    """`connect` makes a link to the scheduler, whose name ends in the given bytes."""
    if job.settings.disaggregation_mode:
        configure_ucx(job.settings.disaggregation_ib_device)
        import_nixl()
    link = connect(b"")
    link.send(WorkerLoading(this_rank.rank))
    resume = link.receive()
    assert isinstance(resume, Resume)
    pools = Pools.of(job, locker)
    origin = WeightOrigin(job, supervisor, resume.files, resume.stamp, pools.locker)
    host_memory = HostMemory(job, this_rank, store, host_file, resume.host_tier) if host_file else None
    with torch.inference_mode():
        runner, capacity = load_runner(job, this_rank, store, resume.placement, origin, host_memory, pools)
        kernels, experts = runner.decoder.kernels, runner.experts
        routed = RoutedExperts(runner) if job.settings.enable_return_routed_experts else None
        if not job.settings.skip_tokenizer_init:
            runner.grammars.read_files()
        if kernels.device.type == "cuda":
            if job.model.eos_token_ids and not job.settings.skip_tokenizer_init:
                runner.grammars.prepare()  # the warm-up hides the work
            warm_up(runner, capacity.context_length)
        if kernels.invariant:
            start_deterministic(runner, capacity.context_length)
        experts.prepare(moves=job.settings.enable_eplb)
        copier = None
        if job.settings.copies_kv:
            copier = Copier(job, this_rank.rank, runner.state.kv_cache, host_memory, connect(b" copies"))
        # A full collection would otherwise walk all of torch's objects in mid-step, while every rank waits.
        gc.freeze()
        backends = {
            "device": torch.cuda.get_device_name() if kernels.device.type == "cuda" else "cpu",
            "dtype": str(kernels.dtype).removeprefix("torch."),
            "kv_cache_dtype": str(runner.decoder.layers[0].attention.kv_dtype).removeprefix("torch."),
            "dispatcher": runner.batches.dispatchers.name,
            "collectives": runner.collectives,
            **kernels.describe(),
        }
        host, pid = socket.gethostname(), os.getpid()
        link.send(
            WorkerReady(
                rank=this_rank.rank,
                host=host,
                pid=pid,
                capacity=capacity,
                backends=backends,
                placement=pack(experts.placement.table) if this_rank.rank == 0 else b"",
                nodes=experts.cluster.nodes,
                stamp=origin.stamp,
                kv=copier.report if copier else KvReport(),
            )
        )
        profiler = Profiler(runner)
        handlers: Handlers = {
            StartProfile: profiler.start,
            StopProfile: profiler.stop,
            CountExperts: experts.count,
            **WeightUpdater(runner, origin).handlers,
            **MemorySaver(runner, origin, pools).handlers,
        }
        _serve(runner, profiler, routed, handlers, copier, link, job.layout.dp_rank(this_rank.rank))


def _serve(
    runner: ModelRunner,
    profiler: Profiler,
    routed: RoutedExperts | None,
    handlers: Handlers,
    copier: Copier | None,
    link: Link[FromWorker, ToWorker],
    dp_rank: int,
) -> None:
    """Queue each plan on the device as it comes, and report each step as it ends."""
    in_flight: deque[tuple[int, Sampled, Callable[[], Answer] | None, Collected | None]] = deque()
    while True:
        if in_flight and (len(in_flight) == STEPS_IN_FLIGHT or in_flight[0][1].ready()):
            step, sampled, answer, routing = in_flight.popleft()
            result = sampled.result(step, dp_rank)
            if runner.decoder.groups.attention.rank == 0:
                if routing is not None:
                    result = msgspec.structs.replace(result, routed_experts=routing())
                link.send(result if answer is None else msgspec.structs.replace(result, answer=answer()))
        elif in_flight and not link.poll(0):
            continue  # waiting for the device spins too, and the shortest sleep can outlast a step's slack
        elif isinstance(plan := link.receive(), CopyOrder):
            assert copier is not None
            copier.take(plan)
        else:
            assert isinstance(plan, StepPlan)
            answer = None if plan.header.command is None else handle(plan.header.command, handlers)
            if plan.group.loads:
                assert copier is not None
                runner.state.kv_cache.await_load = copier.load_by_layer(plan.group.loads)
            in_flight.append((plan.header.step, profiler.run(plan), answer, routed.collect(plan) if routed else None))

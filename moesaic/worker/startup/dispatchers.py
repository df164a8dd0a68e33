"""Setting up the job's dispatchers as the flags ask. What is asked for is either used or refused."""

import glob
import importlib.metadata
import logging
import os

import torch

from moesaic.config.errors import ConfigError
from moesaic.config.job import Job, RankPlacement
from moesaic.config.workspace import most_pairs
from moesaic.kernels.reference import Kernels
from moesaic.moe.deepep import DeepEpDispatchers
from moesaic.moe.deepep_limits import NODE_RANKS, Shape, low_latency_obstacle, normal_obstacle
from moesaic.moe.dispatch import Dispatchers, PlainTpDispatchers
from moesaic.moe.ordered import OrderedDispatchers
from moesaic.parallel.groups import Groups
from moesaic.worker.limits import Limits, deepep_shape
from moesaic.worker.startup.capacity import GIB
from moesaic.worker.startup.dispatch_suite import Suite

logger = logging.getLogger("moesaic")

TRIAL_TOKENS = 16
LARGEST_OPENING_BYTES = 64 << 20

NCCL = "nccl"


def connect_dispatchers(
    job: Job, this_rank: RankPlacement, groups: Groups, kernels: Kernels, limits: Limits
) -> Dispatchers:
    """All ranks call this together. It needs no weights."""
    moe = job.model.moe
    shared = moe.shared_experts if job.layout.ep_size == 1 else 0  # which may then be slots too
    room = most_pairs(job.layout, limits.step_tokens, moe.top_k + shared)
    if (shape := deepep_shape(job, limits)) is None:
        family = OrderedDispatchers if kernels.invariant else PlainTpDispatchers if job.plain_tp else Dispatchers
        return family(kernels, groups, job.routed_slots // job.layout.ep_size + shared, room)
    if shape.low_latency_tokens and kernels.device.type == "cuda":
        check_low_latency_build(torch.cuda.get_device_capability(kernels.device))
    if shape.normal:
        check_nodes(shape, this_rank)
        check_nvlink(this_rank)
    if this_rank.local_size == shape.ranks:
        os.environ.setdefault("NVSHMEM_REMOTE_TRANSPORT", "none")  # one node needs no network card
    elif not glob.glob("/dev/infiniband/uverbs*"):
        raise ConfigError(
            f"DeepEP joins nodes by RDMA, and rank {this_rank.rank}'s node has no such device in /dev/infiniband. "
            "Give its container the devices, or use --moe-a2a-backend torch."
        )
    if this_rank.rank == 0:
        logger.info("%s", describe_deepep(job, shape))
    return DeepEpDispatchers(kernels, groups, shape, room)


def open_connections(job: Job, groups: Groups, limits: Limits, device: torch.device) -> None:
    """NCCL takes memory for an algorithm when it first uses it, GiBs for an all-to-all. So run each kind of
    collective that the job will, at sizes for each of NCCL's protocols, before the free memory is measured."""
    settings, world, attention = job.settings, groups.world, groups.attention
    largest = min(2 * limits.step_tokens * job.model.hidden_size, LARGEST_OPENING_BYTES)
    all_to_all = settings.enable_eplb or not (job.plain_tp or settings.moe_a2a_backend == "deepep")
    for group in [world] * (world.size > 1) + [attention] * (1 < attention.size < world.size):
        for nbytes in (largest >> shift for shift in range(0, 20, 4)):
            whole = torch.zeros(group.size, max(nbytes // 2 // group.size, 1), dtype=torch.bfloat16, device=device)
            group.all_gather(group.reduce_scatter(group.all_reduce(whole).wait()).wait()).wait()
            if all_to_all if group is world else settings.enable_deterministic_inference:
                group.all_to_all(whole, [1] * group.size, [1] * group.size).wait()


def try_deepep(job: Job, dispatchers: DeepEpDispatchers) -> None:
    """All ranks send a few tokens through each mode, so that a network that cannot carry them shows before the load."""
    suite, room = Suite(job, dispatchers), dispatchers.shape.low_latency_tokens
    sample = suite.sample(TRIAL_TOKENS)
    dispatchers.groups.world.least(0, dispatchers.kernels.device)  # DeepEP gives up on a peer after 100 seconds
    for most_tokens in [room] * (room > 0) + [room + TRIAL_TOKENS] * dispatchers.shape.normal:
        dispatcher = dispatchers.choose(most_tokens, fixed_shapes=False)
        if fault := suite.check(dispatcher, [sample]):
            raise ConfigError(
                f"A trial of {dispatcher.name} mode failed: {fault}. Run `moesaic bench comm` with the same flags."
            )


def check_low_latency_build(capability: tuple[int, int]) -> None:
    found = next(iter(importlib.metadata.distributions(name="tokenspeed-deepep")), None)
    if capability >= (10, 0) and found is not None and found.version.startswith("1.2.1"):
        raise ConfigError(
            f"On Blackwell GPUs, the low-latency combine of tokenspeed-deepep {found.version} now and then returns a "
            "wrong row. Use --deepep-mode normal, or replace that package with a current build of DeepEP."
        )


def check_nodes(shape: Shape, this_rank: RankPlacement) -> None:
    ranks = min(shape.ranks, NODE_RANKS)
    if (this_rank.local_size, this_rank.local_rank) != (ranks, this_rank.rank % ranks):
        raise ConfigError(
            f"DeepEP's normal mode needs each run of {ranks} ranks on a node of its own, but rank {this_rank.rank} is "
            f"number {this_rank.local_rank} of {this_rank.local_size} on its node. Place the ranks so, or use "
            "--deepep-mode low_latency or --moe-a2a-backend torch."
        )


def check_nvlink(this_rank: RankPlacement) -> None:
    if obstacle := nvlink_obstacle(this_rank):
        raise ConfigError(
            f"DeepEP's normal mode needs NVLink within a node, and {obstacle}. Use --moe-a2a-backend torch."
        )


def nvlink_obstacle(this_rank: RankPlacement) -> str:
    """CUDA reports peer access over PCIe too, so this asks NVML."""
    if not this_rank.gpus:
        return ""
    own, first = this_rank.gpus[this_rank.rank], this_rank.rank - this_rank.local_rank
    for peer in range(first, first + this_rank.local_size):
        if this_rank.gpus[peer] != own and (obstacle := _ask_nvml(own, this_rank.gpus[peer])):
            return f"the GPUs of ranks {this_rank.rank} and {peer} {obstacle}"
    return ""


def _ask_nvml(*uuids: str) -> str:
    import pynvml  # a job on one GPU does without it

    try:
        pynvml.nvmlInit()
        first, second = map(pynvml.nvmlDeviceGetHandleByUUID, uuids)
        status = pynvml.nvmlDeviceGetP2PStatus(first, second, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
    except pynvml.NVMLError as error:
        return f"are not both visible to NVML ({error}), as when Slurm confines each rank to its own"
    return "" if status == pynvml.NVML_P2P_STATUS_OK else "have no NVLink between them (see `nvidia-smi topo -m`)"


def describe_deepep(job: Job, shape: Shape) -> str:
    tokens, gib = shape.low_latency_tokens, (shape.nvlink_bytes + shape.rdma_bytes) / GIB
    if shape.normal and tokens:
        modes = f"low_latency mode for up to {tokens} tokens per rank, and normal mode for more"
    else:
        modes = "normal mode" if shape.normal else f"low_latency mode, which holds a step to {tokens} tokens per rank"
        if job.settings.deepep_mode == "auto":
            modes += f", since its other mode {low_latency_obstacle(job) if shape.normal else normal_obstacle(job)}"
    return f"DeepEP runs in {modes}. Its buffers take {gib:.2f} GiB a rank."

"""Setting up the job's dispatchers as the flags ask. What is asked for is either used or refused."""

import glob
import logging
import os

from moesaic.config.errors import ConfigError
from moesaic.config.job import Job, RankPlacement
from moesaic.kernels.reference import Kernels
from moesaic.moe.deepep import DeepEpDispatchers
from moesaic.moe.deepep_limits import NODE_RANKS, Shape, low_latency_obstacle, normal_obstacle
from moesaic.moe.dispatch import Dispatchers, PlainTpDispatchers
from moesaic.moe.ordered import OrderedDispatchers
from moesaic.parallel.groups import Groups
from moesaic.worker.limits import Limits, deepep_shape
from moesaic.worker.startup.capacity import GIB

logger = logging.getLogger("moesaic")


def connect_dispatchers(
    job: Job, this_rank: RankPlacement, groups: Groups, kernels: Kernels, limits: Limits
) -> Dispatchers:
    """All ranks call this together. It needs no weights."""
    if (shape := deepep_shape(job, limits)) is None:
        # With --ep-size 1 the shared experts may be slots too.
        shared = job.model.moe.shared_experts if job.layout.ep_size == 1 else 0
        family = OrderedDispatchers if kernels.invariant else PlainTpDispatchers if job.plain_tp else Dispatchers
        return family(kernels, groups, job.routed_slots // job.layout.ep_size + shared)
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
    return DeepEpDispatchers(kernels, groups, shape)


def check_nodes(shape: Shape, this_rank: RankPlacement) -> None:
    ranks = min(shape.ranks, NODE_RANKS)
    if (this_rank.local_size, this_rank.local_rank) != (ranks, this_rank.rank % ranks):
        raise ConfigError(
            f"DeepEP's normal mode needs each run of {ranks} ranks on a node of its own, but rank {this_rank.rank} is "
            f"number {this_rank.local_rank} of {this_rank.local_size} on its node. Place the ranks so, or use "
            "--deepep-mode low_latency or --moe-a2a-backend torch."
        )


def check_nvlink(this_rank: RankPlacement) -> None:
    """CUDA reports peer access over PCIe too, so this asks NVML."""
    if not this_rank.gpus:
        return
    own, first = this_rank.gpus[this_rank.rank], this_rank.rank - this_rank.local_rank
    for peer in range(first, first + this_rank.local_size):
        if this_rank.gpus[peer] != own and (obstacle := _nvlink_obstacle(own, this_rank.gpus[peer])):
            raise ConfigError(
                f"DeepEP's normal mode needs NVLink within a node, and the GPUs of ranks {this_rank.rank} and {peer} "
                f"{obstacle}. Use --moe-a2a-backend torch."
            )


def _nvlink_obstacle(*uuids: str) -> str:
    import pynvml  # a job on one GPU does without it

    try:
        pynvml.nvmlInit()
        first, second = map(pynvml.nvmlDeviceGetHandleByUUID, uuids)
        status = pynvml.nvmlDeviceGetP2PStatus(first, second, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
    except pynvml.NVMLError as error:
        return f"are not both visible to NVML ({error}), as when Slurm confines each rank to its own"
    return "" if status == pynvml.NVML_P2P_STATUS_OK else "have none between them (see `nvidia-smi topo -m`)"


def describe_deepep(job: Job, shape: Shape) -> str:
    tokens, gib = shape.low_latency_tokens, (shape.nvlink_bytes + shape.rdma_bytes) / GIB
    if shape.normal and tokens:
        modes = f"low_latency mode for up to {tokens} tokens per rank, and normal mode for more"
    else:
        modes = "normal mode" if shape.normal else f"low_latency mode, which holds a step to {tokens} tokens per rank"
        if job.settings.deepep_mode == "auto":
            modes += f", since its other mode {low_latency_obstacle(job) if shape.normal else normal_obstacle(job)}"
    return f"DeepEP runs in {modes}. Its buffers take {gib:.2f} GiB a rank."

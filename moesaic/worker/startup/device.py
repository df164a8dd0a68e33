"""Choosing a rank's device, number format and kernels."""

import logging
import os

import torch
from msgspec.structs import replace
from torch.distributed import Store

from moesaic.config.errors import ConfigError
from moesaic.config.job import Job, RankPlacement
from moesaic.kernels.reference import Kernels
from moesaic.kernels.reference.invariant import InvariantKernels

logger = logging.getLogger("moesaic")


def identify_gpus(this_rank: RankPlacement, world_size: int, store: Store) -> RankPlacement:
    """All ranks call this together. Only a UUID tells whether ranks that each see one GPU see the same one."""
    uuid = ""
    if gpus := torch.cuda.device_count():
        try:
            uuid = str(torch.cuda.get_device_properties(this_rank.local_rank % gpus).uuid)
        except RuntimeError as error:
            raise ConfigError(
                f"torch {torch.__version__} cannot start CUDA {torch.version.cuda}. "
                f"`nvidia-smi` shows the newest CUDA that the driver supports. torch said: {error}"
            ) from None
    store.set(f"gpu/{this_rank.rank}", f"GPU-{uuid}")
    if not gpus:
        return this_rank
    return replace(this_rank, gpus=tuple(store.get(f"gpu/{rank}").decode() for rank in range(world_size)))


def claim_device(job: Job, this_rank: RankPlacement) -> torch.device:
    # More threads than cores makes every rank wait on the slowest. A GPU's host only launches, and loads weights.
    cores = max(len(os.sched_getaffinity(0)) // this_rank.local_size, 1) if hasattr(os, "sched_getaffinity") else 1
    gpus = 0 if job.settings.device == "cpu" else torch.cuda.device_count()
    torch.set_num_threads(min(cores, 8) if gpus else cores)
    if not gpus:
        if job.settings.enable_deterministic_inference:
            torch.set_num_threads(1)  # threads share a sum out by their number, which follows the layout
        if job.settings.device == "cuda":
            raise ConfigError(
                f"--device cuda was asked for, but torch {torch.__version__} sees no GPU. "
                "Check the driver and CUDA_VISIBLE_DEVICES, or use --device cpu."
            )
        if job.settings.device == "auto" and this_rank.local_rank == 0 and os.path.exists("/dev/nvidiactl"):
            logger.warning(
                "Running on the CPU: there is an NVIDIA driver, but torch %s sees no GPU.", torch.__version__
            )
        return torch.device("cpu")
    if (distinct := len(set(this_rank.gpus))) < len(this_rank.gpus):
        if this_rank.rank == 0:
            logger.warning(
                "%d ranks share %d GPU(s). This is for testing: they take turns.", len(this_rank.gpus), distinct
            )
        # NCCL refuses two ranks on one GPU unless it takes them for two hosts, joined by sockets.
        os.environ.update(NCCL_HOSTID=f"moesaic-{this_rank.rank}", NCCL_IB_DISABLE="1")
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    device = torch.device("cuda", this_rank.local_rank % gpus)
    torch.cuda.set_device(device)
    return device


def ranks_on_device(this_rank: RankPlacement, device: torch.device) -> int:
    if device.type == "cpu":
        return this_rank.local_size
    return this_rank.gpus.count(this_rank.gpus[this_rank.rank]) if this_rank.gpus else 1


def activation_dtype(job: Job, on_gpu: bool) -> torch.dtype:
    """By default bfloat16 on a GPU, and float32 on a CPU, most of which have no fast bfloat16 products."""
    if job.settings.dtype == "auto":
        return torch.bfloat16 if on_gpu else torch.float32
    return torch.bfloat16 if job.settings.dtype == "bfloat16" else torch.float32


def choose_kernels(job: Job, device: torch.device) -> Kernels:
    settings, dtype = job.settings, activation_dtype(job, device.type == "cuda")
    if device.type == "cuda":
        from moesaic.worker.startup.gpu_kernels import gpu_kernels, invariant_gpu_kernels  # a CPU job needs no Triton

        return (invariant_gpu_kernels if settings.enable_deterministic_inference else gpu_kernels)(job, dtype, device)
    backends = {"--moe-runner-backend": settings.moe_runner_backend, "--attention-backend": settings.attention_backend}
    for flag, backend in (*backends.items(), ("--moe-a2a-backend", settings.moe_a2a_backend)):
        if backend not in ("auto", "torch"):
            raise ConfigError(f"{flag} {backend} needs a GPU, and this job runs on the CPU. Leave the flag out.")
    return (InvariantKernels if settings.enable_deterministic_inference else Kernels)(dtype, device)

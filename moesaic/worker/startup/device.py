"""Choosing a rank's device, number format and kernels."""

import logging
import os

import torch

from moesaic.config.errors import ConfigError
from moesaic.config.job import Job, RankPlacement
from moesaic.config.model import MlaSpec
from moesaic.kernels.reference import Kernels
from moesaic.kernels.reference.invariant import InvariantKernels

logger = logging.getLogger("moesaic")

MOST_SELECTED = 8192  # sparse attention's top-k holds twice as many candidates in one program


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
        return torch.device("cpu")
    if this_rank.local_size > gpus:
        if this_rank.local_rank == 0:
            logger.warning(
                "%d ranks share %d GPU(s). This is for testing: they take turns.", this_rank.local_size, gpus
            )
        # NCCL refuses two ranks on one GPU unless it takes them for two hosts, joined by sockets.
        os.environ.update(NCCL_HOSTID=f"moesaic-{this_rank.rank}", NCCL_IB_DISABLE="1")
    device = torch.device("cuda", this_rank.local_rank % gpus)
    torch.cuda.set_device(device)
    return device


def ranks_on_device(this_rank: RankPlacement, device: torch.device) -> int:
    if device.type == "cpu":
        return this_rank.local_size
    return len(range(device.index, this_rank.local_size, torch.cuda.device_count()))


def activation_dtype(job: Job, on_gpu: bool) -> torch.dtype:
    """By default bfloat16 on a GPU, and float32 on a CPU, most of which have no fast bfloat16 products."""
    if job.settings.dtype == "auto":
        return torch.bfloat16 if on_gpu else torch.float32
    return torch.bfloat16 if job.settings.dtype == "bfloat16" else torch.float32


def suits_flash_mla(job: Job) -> bool:
    settings, spec = job.settings, job.model.attention
    deepseek_sizes = isinstance(spec, MlaSpec) and (spec.kv_rank, spec.rope.dim) == (512, 64)
    return deepseek_sizes and settings.kv_cache_dtype == "auto" and settings.page_size in (None, 64)


def check_gpu_flags(job: Job, name: str, capability: tuple[int, int]) -> None:
    """Refuse what this card cannot run. It needs no GPU, so `moesaic plan` asks it too."""
    settings, fp8 = job.settings, job.model.fp8
    needs_fp8 = fp8 is not None or settings.kv_cache_dtype == "fp8_e4m3"
    if capability < (needed := (8, 9) if needs_fp8 else (8, 0)):
        raise ConfigError(
            f"{'FP8' if needs_fp8 else 'Moesaic'} needs compute capability {needed[0]}.{needed[1]}, and the "
            f"{name} has {capability[0]}.{capability[1]}. Use a newer GPU."
        )
    if settings.moe_a2a_backend == "deepep" and (capability < (9, 0) or settings.dtype == "float32"):
        raise ConfigError(
            "--moe-a2a-backend deepep needs a Hopper GPU or a later one, and bfloat16 activations. Leave the flag out."
        )
    if job.model.indexer is not None and job.model.indexer.top_k > MOST_SELECTED:
        raise ConfigError(
            f"config.json has index_topk = {job.model.indexer.top_k}, but a GPU selects at most {MOST_SELECTED} tokens."
        )
    hopper = capability == (9, 0) and activation_dtype(job, on_gpu=True) == torch.bfloat16
    if settings.moe_runner_backend == "deep_gemm" and not (hopper and fp8 and fp8.block == (128, 128)):
        raise ConfigError(
            "--moe-runner-backend deep_gemm needs a Hopper GPU, bfloat16 activations and an FP8 checkpoint with "
            "blocks of 128 by 128. Leave the flag out."
        )
    if settings.attention_backend == "flashmla" and not (hopper and suits_flash_mla(job)):
        raise ConfigError(
            "--attention-backend flashmla needs a Hopper GPU, MLA with a latent of 512 and a rotary key of 64, a "
            "bfloat16 cache and --page-size 64. Leave the flag out."
        )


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

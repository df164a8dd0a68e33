"""Setting up the GPU's kernels as the flags ask. What is asked for is either used or refused."""

from pathlib import Path

import torch

from moesaic.config.errors import ConfigError
from moesaic.config.job import Job
from moesaic.kernels.gpu.invariant import InvariantGpuKernels
from moesaic.kernels.gpu.kernels import GpuKernels
from moesaic.kernels.gpu.launcher import Card
from moesaic.kernels.gpu.libraries import DeepGemm, FlashMla
from moesaic.kernels.gpu.tuning import HOPPER_TUNING, Tile, read_tuning
from moesaic.worker.device import check_gpu_flags


def gpu_kernels(job: Job, dtype: torch.dtype, device: torch.device) -> GpuKernels:
    settings, card = job.settings, Card.of(device)
    check_gpu_flags(job, torch.cuda.get_device_name(device), card.capability)
    kernels = GpuKernels(dtype, device, card, choose_tiles(settings.kernel_tuning, card))
    if settings.moe_runner_backend == "deep_gemm":
        try:
            kernels.large = DeepGemm.load(kernels)
        except ImportError as error:
            raise _missing("--moe-runner-backend deep_gemm", error, "sgl-deep-gemm==0.1.4") from None
    if settings.attention_backend == "flashmla":
        try:
            kernels.mla_library = FlashMla(kernels.launch)
        except ImportError as error:
            raise _missing("--attention-backend flashmla", error, "--no-deps sgl-flash-mla==1.0.0") from None
    return kernels


def invariant_gpu_kernels(job: Job, dtype: torch.dtype, device: torch.device) -> GpuKernels:
    card = Card.of(device)
    check_gpu_flags(job, torch.cuda.get_device_name(device), card.capability)
    return InvariantGpuKernels(dtype, device, card, choose_tiles(job.settings.kernel_tuning, card))


def _missing(flag: str, error: ImportError, package: str) -> ConfigError:
    return ConfigError(f"{flag} cannot load its library ({error}). Install it with: pip install {package}")


def choose_tiles(path: str | None, card: Card) -> dict[str, Tile]:
    tiles = read_tuning(HOPPER_TUNING) if card.hopper else {}
    if path is None:
        return tiles
    try:
        return tiles | read_tuning(Path(path), card)
    except (OSError, ValueError) as error:
        raise ConfigError(f"--kernel-tuning cannot read {path}: {error}. Make it again with `moesaic tune`.") from None

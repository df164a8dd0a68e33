"""Setting up the GPU's kernels as the flags ask. What is asked for is either used or refused."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from moesaic.config.errors import ConfigError
from moesaic.config.job import Job
from moesaic.kernels.gpu.deep_gemm import DeepGemm
from moesaic.kernels.gpu.flash_mla import FlashMla
from moesaic.kernels.gpu.indexer import LIBRARY_HEADS
from moesaic.kernels.gpu.invariant import InvariantGpuKernels
from moesaic.kernels.gpu.kernels import GpuKernels
from moesaic.kernels.gpu.launcher import Card
from moesaic.kernels.gpu.tuning import HOPPER_TUNING, Tile, read_tuning
from moesaic.worker.startup.device import check_gpu_flags, suits_flash_mla

logger = logging.getLogger("moesaic")

Loaded = TypeVar("Loaded")


class Library(NamedTuple):
    flag: str
    package: str


DEEP_GEMM = Library("--moe-runner-backend deep_gemm", "sgl-deep-gemm==0.1.4 apache-tvm-ffi==0.1.11")
FLASH_MLA = Library("--attention-backend flashmla", "--no-deps sgl-flash-mla==1.0.0")


def gpu_kernels(job: Job, dtype: torch.dtype, device: torch.device) -> GpuKernels:
    settings, card = job.settings, Card.of(device)
    check_gpu_flags(job, torch.cuda.get_device_name(device), card.capability)
    kernels = GpuKernels(dtype, device, card, choose_tiles(settings.kernel_tuning, card))
    kernels.always_gemm_library = settings.moe_runner_backend == "deep_gemm"
    kernels.always_mla_library = settings.attention_backend == "flashmla"
    free_choice = kernels.hopper and not settings.enable_deterministic_inference
    tuned_for_library = any(tile.library for tile in kernels.tiles.values()) and job.model.fp8 is not None
    if kernels.always_gemm_library or (free_choice and settings.moe_runner_backend == "auto" and tuned_for_library):
        kernels.gemm_library = _load(DEEP_GEMM, lambda: DeepGemm(kernels.large), kernels.always_gemm_library)
    heads = job.model.attention.heads // job.layout.attn_tp_size
    faster_somewhere = job.model.indexer is not None and heads >= LIBRARY_HEADS
    if kernels.always_mla_library or (
        free_choice and settings.attention_backend == "auto" and suits_flash_mla(job) and faster_somewhere
    ):
        kernels.mla_library = _load(FLASH_MLA, lambda: FlashMla(kernels.launch), kernels.always_mla_library)
    return kernels


def invariant_gpu_kernels(job: Job, dtype: torch.dtype, device: torch.device) -> GpuKernels:
    card = Card.of(device)
    check_gpu_flags(job, torch.cuda.get_device_name(device), card.capability)
    return InvariantGpuKernels(dtype, device, card, choose_tiles(job.settings.kernel_tuning, card))


def _load(library: Library, load: Callable[[], Loaded], asked: bool) -> Loaded | None:
    try:
        return load()
    except (ImportError, OSError, RuntimeError) as error:
        advice = f"cannot load its library ({error}). Install it with: pip install {library.package}"
        if asked:
            raise ConfigError(f"{library.flag} {advice}") from None
        logger.info("Some steps would be faster with %s, which %s", library.flag, advice)
        return None


def choose_tiles(path: str | None, card: Card) -> dict[str, Tile]:
    tiles = read_tuning(HOPPER_TUNING) if card.hopper else {}
    if path is None:
        return tiles
    try:
        return tiles | read_tuning(Path(path), card)
    except (OSError, ValueError) as error:
        raise ConfigError(f"--kernel-tuning cannot read {path}: {error}. Make it again with `moesaic tune`.") from None

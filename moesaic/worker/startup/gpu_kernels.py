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
from moesaic.kernels.gpu.launcher import DeviceProperties
from moesaic.kernels.gpu.tuning import HOPPER_TUNING, GemmConfig, read_tuning
from moesaic.worker.startup.gpu_checks import check_gpu_flags, suits_flash_mla
from moesaic.worker.startup.toolchain import check_c_compiler, check_nvrtc, deep_gemm_obstacle, localize_compile_caches

logger = logging.getLogger("moesaic")

Loaded = TypeVar("Loaded")


class Library(NamedTuple):
    flag: str
    package: str


DEEP_GEMM = Library("--moe-runner-backend deep_gemm", "'moesaic[hopper]'")
FLASH_MLA = Library("--attention-backend flashmla", "--no-deps sgl-flash-mla==1.0.0")


def gpu_kernels(job: Job, dtype: torch.dtype, device: torch.device) -> GpuKernels:
    settings, gpu = job.settings, _prepare(job, device)
    kernels = GpuKernels(dtype, device, gpu, choose_gemm_configs(settings.kernel_tuning, gpu))
    kernels.always_gemm_library = settings.moe_runner_backend == "deep_gemm"
    kernels.always_mla_library = settings.attention_backend == "flashmla"
    free_choice = kernels.hopper and not settings.enable_deterministic_inference
    tuned_for_library = any(config.library for config in kernels.gemm_configs.values()) and job.model.fp8 is not None
    if kernels.always_gemm_library or (free_choice and settings.moe_runner_backend == "auto" and tuned_for_library):
        kernels.gemm_library = _load(
            DEEP_GEMM, lambda: DeepGemm(kernels.large), kernels.always_gemm_library, deep_gemm_obstacle()
        )
    heads = max(spec.heads for spec in job.model.attention_specs) // job.layout.attn_tp_size
    faster_somewhere = job.model.indexer is not None and heads >= LIBRARY_HEADS
    if kernels.always_mla_library or (
        free_choice and settings.attention_backend == "auto" and suits_flash_mla(job) and faster_somewhere
    ):
        kernels.mla_library = _load(FLASH_MLA, lambda: FlashMla(kernels.launch), kernels.always_mla_library)
    return kernels


def invariant_gpu_kernels(job: Job, dtype: torch.dtype, device: torch.device) -> GpuKernels:
    gpu = _prepare(job, device)
    return InvariantGpuKernels(dtype, device, gpu, choose_gemm_configs(job.settings.kernel_tuning, gpu))


def _prepare(job: Job, device: torch.device) -> DeviceProperties:
    gpu = DeviceProperties.of(device)
    check_gpu_flags(job, torch.cuda.get_device_name(device), gpu.capability)
    check_c_compiler()
    if gpu.hopper:
        check_nvrtc()
    localize_compile_caches()
    return gpu


def _load(library: Library, load: Callable[[], Loaded], asked: bool, obstacle: str = "") -> Loaded | None:
    if not obstacle:
        try:
            return load()
        except (ImportError, OSError, RuntimeError, AssertionError) as error:
            obstacle = f"cannot load its library ({error!r}). Install it with: pip install {library.package}"
    if asked:
        raise ConfigError(f"{library.flag} {obstacle}")
    logger.info("Some steps would be faster with %s, which %s", library.flag, obstacle)
    return None


def choose_gemm_configs(path: str | None, gpu: DeviceProperties) -> dict[str, GemmConfig]:
    gemm_configs = read_tuning(HOPPER_TUNING) if gpu.hopper else {}
    if path is None:
        return gemm_configs
    try:
        return gemm_configs | read_tuning(Path(path), gpu)
    except (OSError, ValueError) as error:
        raise ConfigError(f"--kernel-tuning cannot read {path}: {error}. Make it again with `moesaic tune`.") from None

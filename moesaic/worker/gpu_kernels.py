"""Setting up the GPU's kernels as the flags ask. What is asked for is either used or refused."""

from pathlib import Path

import torch

from moesaic.config.errors import ConfigError
from moesaic.config.job import Job
from moesaic.config.model import MlaSpec
from moesaic.kernels.gpu.kernels import GpuKernels
from moesaic.kernels.gpu.launcher import Card
from moesaic.kernels.gpu.libraries import DeepGemm, FlashMla
from moesaic.kernels.gpu.tuning import HOPPER_TUNING, Tile, read_tuning


def gpu_kernels(job: Job, dtype: torch.dtype, device: torch.device) -> GpuKernels:
    settings, card = job.settings, Card.of(device)
    needs_fp8 = job.model.fp8 is not None or settings.kv_cache_dtype == "fp8_e4m3"
    if card.capability < (needed := (8, 9) if needs_fp8 else (8, 0)):
        raise ConfigError(
            f"{'FP8' if needs_fp8 else 'Moesaic'} needs compute capability {needed[0]}.{needed[1]}, and the "
            f"{torch.cuda.get_device_name(device)} has {card.capability[0]}.{card.capability[1]}. Use a newer GPU."
        )
    kernels = GpuKernels(dtype, device, card, _tiles(settings.kernel_tuning, card))
    if settings.moe_runner_backend == "deep_gemm":
        if not (kernels.hopper and job.model.fp8 and job.model.fp8.block == (128, 128)):
            raise ConfigError(
                "--moe-runner-backend deep_gemm needs a Hopper GPU, bfloat16 activations and an FP8 checkpoint with "
                "blocks of 128 by 128. Leave the flag out."
            )
        try:
            kernels.large = DeepGemm.load(kernels)
        except ImportError as error:
            raise _missing("--moe-runner-backend deep_gemm", error, "sgl-deep-gemm==0.1.4") from None
    if settings.attention_backend == "flashmla":
        spec = job.model.attention
        deepseek_sizes = isinstance(spec, MlaSpec) and (spec.kv_rank, spec.rope.dim) == (512, 64)
        if not (kernels.hopper and deepseek_sizes and settings.kv_cache_dtype == "auto" and settings.page_size in (None, 64)):
            raise ConfigError(
                "--attention-backend flashmla needs a Hopper GPU, MLA with a latent of 512 and a rotary key of 64, a "
                "bfloat16 cache and --page-size 64. Leave the flag out."
            )
        try:
            kernels.mla_library = FlashMla(kernels.launch)
        except ImportError as error:
            raise _missing("--attention-backend flashmla", error, "--no-deps sgl-flash-mla==1.0.0") from None
    return kernels


def _missing(flag: str, error: ImportError, package: str) -> ConfigError:
    return ConfigError(f"{flag} cannot load its library ({error}). Install it with: pip install {package}")


def _tiles(path: str | None, card: Card) -> dict[str, Tile]:
    tiles = read_tuning(HOPPER_TUNING) if card.hopper else {}
    if path is None:
        return tiles
    try:
        return tiles | read_tuning(Path(path))
    except (OSError, ValueError) as error:
        raise ConfigError(f"--kernel-tuning cannot read {path}: {error}. Make it again with `moesaic tune`.") from None

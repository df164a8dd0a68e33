"""Which flags and models a GPU can run."""

from moesaic.config.errors import ConfigError
from moesaic.config.job import Job
from moesaic.config.model import GqaSpec, MlaSpec

MOST_SELECTED = 8192  # sparse attention's top-k holds twice as many candidates in one program


def suits_flash_mla(job: Job) -> bool:
    settings, specs = job.settings, job.model.attention_specs
    deepseek_sizes = all(isinstance(spec, MlaSpec) and (spec.kv_rank, spec.rope.dim) == (512, 64) for spec in specs)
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
    if settings.collective_backend == "symmetric" and capability < (9, 0):
        raise ConfigError("--collective-backend symmetric needs Hopper GPUs or later ones. Leave the flag out.")
    indexers = [spec.indexer for spec in job.model.attention_specs if not isinstance(spec, GqaSpec) and spec.indexer]
    if (top_k := max((indexer.top_k for indexer in indexers), default=0)) > MOST_SELECTED:
        raise ConfigError(f"config.json has index_topk = {top_k}, but a GPU selects at most {MOST_SELECTED} tokens.")
    hopper = capability == (9, 0) and settings.dtype != "float32"
    if settings.moe_runner_backend == "deep_gemm" and not (hopper and fp8 and fp8.block == (128, 128)):
        raise ConfigError(
            "--moe-runner-backend deep_gemm needs a Hopper GPU, bfloat16 activations and an FP8 checkpoint with "
            "blocks of 128 by 128. Leave the flag out."
        )
    if settings.attention_backend == "flashmla" and not (hopper and suits_flash_mla(job)):
        raise ConfigError(
            "--attention-backend flashmla needs a Hopper GPU, MLA with a latent of 512 and a rotary key of 64, a "
            "bfloat16 KV cache and --page-size 64. Leave the flag out."
        )

"""`moesaic tune`: time the GEMM kernels' settings for a model and layout on this GPU."""

import argparse
from pathlib import Path

import torch
from msgspec.structs import replace

from moesaic.cli.flags import add_settings_flags, settings_from_args
from moesaic.config.errors import ConfigError
from moesaic.launch.prepare import prepare_job
from moesaic.worker.startup.toolchain import check_c_compiler, deep_gemm_obstacle


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_flags(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, help="the file for `serve --kernel-tuning`")
    parser.add_argument(
        "--tokens", type=int, nargs="+", default=[1 << power for power in range(11)], help="the step sizes to tune for"
    )


def run(args: argparse.Namespace) -> int:
    job = prepare_job(replace(settings_from_args(args), load_format="dummy"), weights=False)
    if min(args.tokens) < 1:
        raise ConfigError(f"--tokens must be positive, not {min(args.tokens)}.")
    if not args.output.parent.is_dir():
        raise ConfigError(f"-o {args.output}: the folder {args.output.parent} does not exist.")
    if not torch.cuda.is_available():
        raise ConfigError(f"Tuning needs a GPU, and torch {torch.__version__} sees none.")
    check_c_compiler()
    if obstacle := deep_gemm_obstacle():
        raise ConfigError(f"DeepGEMM is one of the candidates, but it {obstacle}")
    from moesaic.kernels.gpu import tuner, tuning
    from moesaic.worker.startup.device import activation_dtype
    from moesaic.worker.startup.gemm_sites import gemm_sites

    dtype = activation_dtype(job, on_gpu=True)
    sites, gemm_configs = gemm_sites(job, dtype), {}
    print("Compiling the candidates.", flush=True)
    tuner.compile_candidates(sites, args.tokens, dtype)
    for gemm, times in tuner.tune(sites, args.tokens, dtype):
        microseconds, gemm_configs[gemm.name] = times[0]
        print(f"{gemm.name}: {microseconds:.1f} us, the best of {len(times)}", flush=True)
        tuning.write_tuning(args.output, torch.cuda.get_device_name(), gemm_configs)
    return 0

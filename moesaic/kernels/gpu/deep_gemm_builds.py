"""DeepGEMM compiles a kernel when it is first called, for seconds. Several processes can fill its cache at once."""

import hashlib
import importlib
import logging
import os
import random
import subprocess
import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec
import torch
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from moesaic.arithmetic import ceil_div
from moesaic.kernels.operands import FP8

logger = logging.getLogger("moesaic")

MOST_BUILDERS = 8
BUILDER_BYTES = 2 << 30  # of the GPU's memory: a context, and the largest operands
MASKED_CAPACITY = 128

Kind: TypeAlias = Literal["dense", "contiguous", "masked"]


class Build(NamedTuple):
    """All that chooses one of the library's kernels."""

    kind: Kind
    weight_shape: tuple[int, ...]
    rows: int  # for a masked GEMM, those that a slot can expect
    sms: int


def _blank(shape: tuple[int, ...], block_rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
    scale = torch.empty(*shape[:-2], ceil_div(shape[-2], block_rows), shape[-1] // 128, device=device)
    return torch.empty(shape, dtype=FP8, device=device), scale


def dummy_run(library: Any, build: Build, device: torch.device, weight: tuple[Tensor, ...] | None = None) -> None:
    """Run the kernel once on blank rows."""
    kind, (*slots, outputs, depth), rows, sms = build
    leading = (*slots, MASKED_CAPACITY) if kind == "masked" else (rows,)
    x, weight = _blank((*leading, depth), 1, device), weight or _blank(build.weight_shape, 128, device)
    out = torch.empty(*leading, outputs, dtype=torch.bfloat16, device=device)
    library.set_num_sms(sms)
    if kind == "dense":
        library.fp8_gemm_nt(x, weight, out, compiled_dims="nk")
    elif kind == "contiguous":
        row_slots = torch.full((rows,), -1, dtype=torch.int32, device=device)
        library.m_grouped_fp8_gemm_nt_contiguous(x, weight, out, row_slots)
    else:
        library.fp8_m_grouped_gemm_nt_masked(x, weight, out, torch.zeros(slots, dtype=torch.int32, device=device), rows)


def build_in_parallel(library: Any, builds: Collection[Build], device: torch.device) -> None:
    """A note in Triton's cache spares a later start the processes. What they leave undone compiles on first use."""
    stamp = repr((library.__file__, os.stat(library.__file__).st_mtime, sorted(builds)))
    cache = get_cache_manager(hashlib.sha256(stamp.encode()).hexdigest())
    if not builds or cache.get_file("built"):
        return
    torch.cuda.empty_cache()
    room = torch.cuda.mem_get_info(device)[0] // BUILDER_BYTES
    count = min(len(builds), MOST_BUILDERS, len(os.sched_getaffinity(0)), room)
    logger.info("Compiling DeepGEMM for %d shapes, %d at a time.", len(builds), max(count, 1))
    if count < 2:
        return
    # Ranks that share a cache each go their own way through it, and so find each other's work.
    order = random.Random(os.getpid()).sample(sorted(builds), len(builds))
    program = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; from {__name__} import main; main()"

    def run(first: int) -> subprocess.CompletedProcess[bytes]:
        share = msgspec.json.encode((os.getpid(), str(device), order[first::count]))
        return subprocess.run([sys.executable, "-c", program], input=share, capture_output=True)

    with ThreadPoolExecutor(count) as pool:
        failed = [each for each in pool.map(run, range(count)) if each.returncode]
    if failed:
        cause = failed[0].stderr.decode(errors="replace").strip().rpartition("\n")[2]
        logger.warning("DeepGEMM will compile one shape at a time, since a second process failed: %s", cause)
    else:
        cache.put(b"", "built")


def main() -> None:
    parent, device, builds = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[int, str, list[Build]])
    torch.cuda.set_device(device)
    library = importlib.import_module("deep_gemm")
    for build in builds:
        if os.getppid() == parent:
            dummy_run(library, build, torch.device(device))
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

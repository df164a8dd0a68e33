"""Compiling for Hopper on a machine with no GPU."""

import torch
import triton
from triton.backends.compiler import GPUTarget

from moesaic.kernels.gpu.kernels import GpuKernels
from moesaic.kernels.gpu.launcher import Card, Launcher
from moesaic.kernels.gpu.tuning import HOPPER_TUNING, read_tuning

HOPPER = Card((9, 0), 132, 232_448)


class _AbsentCard:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class Compiler(Launcher):
    def __init__(self):
        super().__init__(HOPPER)
        self.kernels = {}

    def __call__(self, kernel, grid, *arguments, **options):
        if 0 not in grid:
            compiled = kernel.run(*arguments, grid=grid, warmup=True, CHAINED=True, launch_pdl=True, **options)
            self.kernels[compiled.hash] = compiled


def offline_kernels(dtype=torch.bfloat16, device="meta"):
    triton.runtime.driver.set_active(_AbsentCard())
    kernels = GpuKernels(dtype, torch.device(device), HOPPER, read_tuning(HOPPER_TUNING))
    kernels.launch = Compiler()
    return kernels

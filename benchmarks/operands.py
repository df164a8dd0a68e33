"""Inputs on the GPU for the benchmarks of single kernels."""

import numpy as np
import torch


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def integers(values):
    return torch.as_tensor(np.asarray(values)).int().cuda()

"""Making operands, and running an operation on the kernels under test and on their fp32 reference versions."""

from dataclasses import dataclass

import numpy as np
import torch

from moesaic.kernels.operands import FP8, Activations, Norm, Quant, Rotary, Weight, WeightFormat
from moesaic.kernels.reference import Kernels
from moesaic.kernels.reference.rows import dequantized, quantized

REFERENCE = Kernels(torch.float32, torch.device("cpu"))
# Relative errors. bfloat16 rounds by about 0.002, and a result passes through a few roundings. Two FP8 copies of
# nearly equal values differ by a whole step, 6 to 12%, in the few places where they round apart.
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 8e-3, FP8: 3e-2}
FP8_SUM_TOLERANCE = 1e-3  # FP8 tensor cores add with 14 bits


def mapped(change, value):
    if isinstance(value, torch.Tensor):
        return change(value)
    if hasattr(value, "_fields"):
        return type(value)(*(mapped(change, field) for field in value))
    return type(value)(mapped(change, item) for item in value) if isinstance(value, tuple | list) else value


def for_reference(value):
    return mapped(lambda t: t.to("cpu", torch.float32 if t.dtype == torch.bfloat16 else t.dtype, copy=True), value)


@dataclass
class Rig:
    kernels: Kernels

    @staticmethod
    def on_gpu(dtype):
        from moesaic.kernels.gpu.kernels import GpuKernels
        from moesaic.kernels.gpu.launcher import DeviceProperties

        device = torch.device("cuda", 0)
        return Rig(GpuKernels(dtype, device, DeviceProperties.of(device), {}))

    @staticmethod
    def interpreted(monkeypatch):
        """In fp32 only: the interpreter's bfloat16 arithmetic is wrong, as are its FP8 casts, mended here."""
        from triton.runtime import interpreter

        from moesaic.kernels.gpu.kernels import GpuKernels
        from moesaic.kernels.gpu.launcher import DeviceProperties

        convert = interpreter._convert_float

        def convert_float(data, source, target, rounding):
            if source.is_fp32() and target.is_fp8e4nv():
                return torch.tensor(np.array(data)).clamp(-448, 448).to(FP8).view(torch.uint8).numpy()
            if source.is_fp8e4nv() and target.is_fp32():
                return torch.tensor(np.array(data)).view(FP8).float().numpy()
            return convert(data, source, target, rounding)

        def splat(builder, result_type, scalar):
            # The interpreter would turn a comparison of floats into floats.
            return interpreter.TensorHandle(np.full(result_type.shape, scalar.data.ravel()[0]), scalar.dtype.scalar)

        monkeypatch.setattr(interpreter, "_convert_float", convert_float)
        monkeypatch.setattr(interpreter.InterpreterBuilder, "create_splat", splat)
        return Rig(GpuKernels(torch.float32, torch.device("cpu"), DeviceProperties((8, 9), 4, 101_376), {}))

    def put(self, value):
        return mapped(lambda tensor: tensor.to(self.kernels.device), value)

    def random(self, *shape, dtype=None):
        return torch.randn(shape, device=self.kernels.device).to(dtype or self.kernels.dtype)

    def integers(self, values):
        return self.put(torch.as_tensor(np.asarray(values)).int())

    def norm(self, size):
        return Norm(1 + self.random(size) / 2, 1e-5)

    def rotary(self, positions, dim, interleaved):
        angles = self.random(positions, dim // 2, dtype=torch.float32) * 3
        return Rotary(torch.cat([angles.cos(), angles.sin()], 1) * 1.2, interleaved)

    def weight(self, *shape, block=None):
        if block is None:
            return Weight(self.random(*shape) * shape[-1] ** -0.5)
        blocks = (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))
        scale = (0.5 + torch.rand(blocks, device=self.kernels.device)) * shape[-1] ** -0.5 / 50
        return Weight((self.random(*shape) * 50).to(FP8), scale, WeightFormat(block, Quant(block[1])))

    def rows(self, count, weight):
        width = weight.data.shape[-1]
        values = self.random(count, width) * (0.2 + self.random(count, 1).abs())
        return (
            Activations(values) if weight.format.input_quant is None else quantized(values, weight.format.input_quant)
        )

    def both(self, operation, *arguments):
        """The results of the kernel and of its reference, and the reference's copy of the arguments."""
        copies = for_reference(arguments)
        return getattr(self.kernels, operation)(*arguments), getattr(REFERENCE, operation)(*copies), copies

    def check(self, actual, expected, at_least=0.0):
        tolerance = max(TOLERANCES[self.kernels.dtype], at_least)
        if isinstance(actual, Activations):
            assert actual.quant == expected.quant
            if actual.quant is not None:
                assert (actual.scale.cpu() / expected.scale).log().abs().mean() < 0.02
                tolerance = max(TOLERANCES[FP8], tolerance)
            actual, expected = dequantized(for_reference(actual)), dequantized(expected)
        actual, expected = actual.cpu().float(), expected.float()
        assert actual.shape == expected.shape
        assert (actual - expected).norm() <= tolerance * expected.norm()
        # One wrong row must not hide among many right ones.
        worst = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-3)).max()
        assert worst <= 4 * tolerance

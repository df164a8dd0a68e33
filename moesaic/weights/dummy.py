"""Seeded random weights for `--load-format dummy`. Every rank and layout sees the same model."""

import zlib

import torch
from torch import Tensor
from torch.nn import functional

from moesaic.config.model import ModelSpec
from moesaic.kernels.operands import FP8, FP8_MAX
from moesaic.weights.source import SCALE_SUFFIX


class RandomWeights:
    """The embedding dominates the residual stream, so tokens spread over the experts as they do in a trained model."""

    def __init__(self, model: ModelSpec, device: torch.device) -> None:
        self._fp8 = model.fp8
        self._device = device
        self._fp8_shapes: dict[str, tuple[int, ...]] = {}

    def expect(self, name: str, shape: tuple[int, ...], quantizable: bool) -> torch.dtype:
        quantizable &= "eh_proj" not in name  # as in the released checkpoints
        if quantizable:
            self._fp8_shapes[name] = shape
        return FP8 if quantizable else torch.float32

    def read(self, name: str, shape: tuple[int, ...], where: tuple[slice, ...]) -> Tensor:
        weight_name = name.removesuffix(SCALE_SUFFIX)
        if self._fp8 is None or weight_name not in self._fp8_shapes:
            return self._draw(name, shape)[where]
        values = self._draw(weight_name, self._fp8_shapes[weight_name])
        (rows, columns), (height, width) = values.shape[-2:], self._fp8.block
        padded = functional.pad(values, (0, -columns % width, 0, -rows % height))
        blocks = padded.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))
        scale = blocks.abs().amax((-3, -1), keepdim=True) / FP8_MAX
        if name != weight_name:
            return scale[..., 0, :, 0][where]
        return (blocks / scale).view_as(padded)[..., :rows, :columns][where].to(FP8)

    def read_into(self, name: str, shape: tuple[int, ...], where: tuple[slice, ...], target: Tensor) -> None:
        target.copy_(self.read(name, shape, where).view(target.shape))

    def _draw(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if "norm" in name:
            return torch.ones(shape, device=self._device)
        if "embed_tokens" in name:
            deviation = 1.0
        elif name.endswith("bias"):
            deviation = 0.01
        else:
            joins_residual = any(part in name for part in ("o_proj", "down_proj", "output_linear"))
            deviation = shape[-1] ** -0.5 * (0.2 if joins_residual else 1.0)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return torch.empty(shape, device=self._device).normal_(0, deviation, generator=generator)

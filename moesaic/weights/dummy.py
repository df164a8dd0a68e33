"""Seeded random weights for `--load-format dummy`. Every rank and layout sees the same model."""

import zlib

import torch
from torch import Tensor
from torch.nn import functional

from moesaic.config.model import ModelSpec
from moesaic.config.quantization import Scheme
from moesaic.kernels.operands import FP8, FP8_MAX
from moesaic.weights.source import Piece
from moesaic.weights.stored import Role, StoredModule, StoredTensor, block_of, expected_tensors

# The root mean squares of the 4-bit codes that are drawn.
INT4_SPREAD, E2M1_SPREAD = 4.18, 2.93
NVFP4_SCALE = 256.0  # about which its FP8 scales lie


def _deviation(name: str, inputs: int) -> float:
    joins_residual = any(part in name for part in ("o_proj", "down_proj", "output_linear", ".w2.", ".wo_b."))
    return inputs**-0.5 * (0.2 if joins_residual else 1.0)


class RandomWeights:
    """The embedding dominates the residual stream, so tokens spread over the experts as they do in a trained model."""

    checked = False

    def __init__(self, model: ModelSpec, device: torch.device) -> None:
        self._quantization = model.quantization
        self._device, self._experts = device, model.moe.experts
        self.modules: dict[str, StoredModule] = {}  # those asked for so far
        self._quantized: dict[str, tuple[Scheme, Role, Piece]] = {}  # by tensor

    def holds(self, module: str) -> bool:
        return True

    def expect(self, name: str, shape: tuple[int, ...], integers: bool = False) -> None:
        pass

    def module(self, piece: Piece, quantizable: bool = True) -> StoredModule:
        if piece.module not in self.modules:
            quantizable &= "eh_proj" not in piece.module  # as in the released checkpoints
            scheme = self._quantization.scheme_of(piece.module) if quantizable else None
            tensors: dict[Role, StoredTensor] = {}
            for role, (names, shape, dtypes) in expected_tensors(scheme, *piece.shape[-2:]).items():
                if role != "groups":
                    tensors[role] = StoredTensor(piece.name(names[0]), (*piece.shape[:-2], *shape), dtypes[0])
                    if scheme is not None:
                        self._quantized[tensors[role].name] = scheme, role, piece
            self.modules[piece.module] = StoredModule(scheme, tensors)
        return self.modules[piece.module]

    def read(self, name: str, shape: tuple[int, ...], where: tuple[slice, ...]) -> Tensor:
        if name not in self._quantized:
            return self._draw(name, shape)[where]
        scheme, role, piece = self._quantized[name]
        if scheme.fp8 is None:
            return self._four_bit(self.modules[piece.module].tensors[role], scheme, role, piece)[where]
        values = self._draw(piece.name(), piece.shape)
        (rows, columns), (height, width) = values.shape[-2:], block_of(scheme, *values.shape[-2:])
        padded = functional.pad(values, (0, -columns % width, 0, -rows % height))
        blocks = padded.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))
        scale = blocks.abs().amax((-3, -1), keepdim=True) / FP8_MAX
        if role == "scales":
            return scale[..., 0, :, 0][where]
        return (blocks / scale).view_as(padded)[..., :rows, :columns][where].to(FP8)

    def read_into(self, name: str, shape: tuple[int, ...], where: tuple[slice, ...], target: Tensor) -> None:
        target.copy_(self.read(name, shape, where).view(target.shape))

    def _generator(self, name: str) -> torch.Generator:
        return torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))

    def _draw(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if "norm" in name:
            return torch.ones(shape, device=self._device)
        if name.endswith(".tid2eid"):
            lots = torch.rand(shape[0], self._experts, device=self._device, generator=self._generator(name))
            return lots.topk(shape[1]).indices
        deviation = 1.0 if "embed" in name else 0.01 if name.endswith("bias") else _deviation(name, shape[-1])
        return torch.empty(shape, device=self._device).normal_(0, deviation, generator=self._generator(name))

    def _four_bit(self, tensor: StoredTensor, scheme: Scheme, role: Role, piece: Piece) -> Tensor:
        """Even codes, under scales that give about the deviation of an unquantised weight."""
        (name, shape, dtype), kind = tensor, scheme.name
        if role in ("values", "zero_points"):
            pairs = torch.empty(*shape[:-1], shape[-1] * dtype.itemsize, dtype=torch.uint8, device=self._device)
            pairs.random_(256, generator=self._generator(name))
            if kind == "INT4" and not scheme.zero_points:
                # -8 becomes 0. A mean below zero would pull all tokens the same way, and so to the same experts.
                pairs |= (pairs & 15 == 0).byte() << 3 | (pairs < 16).byte() << 7
                pairs ^= 0x88 * (scheme.storage == "w4afp8")  # which is in two's complement
            sevens = 0x66 if scheme.storage == "gptq" else 0x77  # which stores each zero point less one
            return (pairs if role == "values" else (pairs & 0x11) + sevens).view(dtype)
        step = _deviation(name, piece.shape[-1]) / (INT4_SPREAD if kind == "INT4" else E2M1_SPREAD)
        drawn = torch.empty(shape, device=self._device).uniform_(0.75, 1.25, generator=self._generator(name))
        if role == "factor":
            return drawn * (NVFP4_SCALE / step if scheme.storage == "ct_nvfp4" else step / NVFP4_SCALE)
        scales = drawn * (NVFP4_SCALE if kind == "NVFP4" else step)
        return (scales.log2().round() + 127 if kind == "MXFP4" else scales).to(dtype)

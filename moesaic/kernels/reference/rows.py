"""Operations on one token's row at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from moesaic.kernels.operands import (
    FP8,
    FP8_MAX,
    INT8_GROUP,
    SMALLEST_AMAX,
    Activations,
    Norm,
    PartialSum,
    Quant,
    Tokens,
)


def to_fp8(values: Tensor) -> Tensor:
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def quantized(values: Tensor, quant: Quant) -> Activations:
    width = values.shape[1]
    groups = functional.pad(values.float(), (0, -width % quant.group)).unflatten(1, (-1, quant.group))
    scale = groups.abs().amax(2).clamp(min=SMALLEST_AMAX) / FP8_MAX
    if quant.power_of_two:
        scale = scale.log2().ceil().exp2()
    return Activations(to_fp8(groups / scale[..., None]).flatten(1)[:, :width].contiguous(), scale, quant)


def dequantized(rows: Activations) -> Tensor:
    if rows.scale is None or rows.quant is None:
        return rows.data
    return rows.data.float() * rows.scale.repeat_interleave(rows.quant.group, 1)[:, : rows.data.shape[1]]


def normalized(values: Tensor, norm: Norm) -> Tensor:
    values = values.float()
    return values * torch.rsqrt(values.square().mean(-1, keepdim=True) + norm.eps) * norm.weight


def added(parts: Tensor) -> Tensor:
    return parts[0].float() if len(parts) == 1 else parts.float().sum(0)


def in_group_order(row_scales: Tensor) -> Tensor:
    return row_scales.unflatten(1, (-1, 4, 4)).mT.flatten(1).float()


def _summed(terms: PartialSum) -> Tensor:
    if terms.weights is None:
        total = added(terms.rows)
    else:
        tokens, choices = terms.weights.nonzero(as_tuple=True)
        index = tokens * terms.terms + choices if terms.places is None else terms.places[tokens, choices]
        total = terms.weights.new_zeros(terms.tokens, terms.rows.shape[1])
        rows = terms.rows[index]
        if terms.row_scales is not None:
            rows = rows * in_group_order(terms.row_scales[index]).repeat_interleave(INT8_GROUP, 1)
        total.index_add_(0, tokens, rows * terms.weights[tokens, choices, None])
    return total if terms.plus is None else total + terms.plus


class RowOps:
    quantizes = False  # whether a model's FP8 weights take FP8 activations

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device

    def empty_activations(self, rows: int, width: int, quant: Quant | None = None) -> Activations:
        return Activations.empty(rows, width, quant, self.dtype, self.device)

    def embed(self, token_table: Tensor, tokens: Tokens, weight: Tensor, first_id: int, scale: float) -> Tensor:
        """Look tokens up in a shard of the vocabulary. One outside the shard gives zeros."""
        ids = token_table[tokens.rows, tokens.positions] - first_id
        held = (ids >= 0) & (ids < len(weight))
        return (weight[ids * held].float() * scale * held[:, None]).to(self.dtype)

    def quantize(self, values: Tensor, quant: Quant | None) -> Activations:
        return Activations(values.to(self.dtype)) if quant is None else quantized(values, quant)

    def reduce(self, terms: PartialSum, dtype: torch.dtype | None = None) -> Tensor:
        return _summed(terms).to(dtype or self.dtype)

    def fused_add_rms_norm(
        self,
        residual: Tensor,
        update: PartialSum | None,
        update_scale: float,
        norm: Norm,
        quant: Quant | None,
        wants_plain: bool = True,
    ) -> tuple[Tensor, Activations]:
        """Add the update to the residual in place. Returns its RMSNorm, plain and in the form that `quant` names.

        Without `wants_plain`, the first may be left empty.
        """
        if update is not None:
            residual.copy_(torch.add(residual, _summed(update), alpha=update_scale))
        normed = normalized(residual, norm)
        return normed.to(self.dtype), self.quantize(normed, quant)

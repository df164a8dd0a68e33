"""A stored matrix as plain fp32, decoded an element at a time. It shares no unpacking or layout with the engine."""

import torch
from torch import Tensor

from moesaic.config.quantization import Scheme
from moesaic.weights.source import Piece, Source


def _nibbles(stored: Tensor, axis: int, count: int, interleaved: bool = False) -> Tensor:
    """The first `count` along an axis whose elements each hold several, lowest first."""
    each, index = 2 * stored.itemsize, torch.arange(count, device=stored.device)
    place = index % each // 2 + index % 2 * 4 if interleaved else index % each
    return stored.int().index_select(axis, index // each) >> (4 * place.int()).unsqueeze(1 - axis) & 15


def _e2m1(codes: Tensor) -> Tensor:
    exponent, half = (codes >> 1 & 3).float(), (codes & 1) / 2
    return torch.where(exponent > 0, (1 + half) * 2 ** (exponent - 1), half) * (1 - 2 * (codes >> 3))


def decode(source: Source, piece: Piece, device: torch.device) -> tuple[Scheme | None, Tensor]:
    """The whole of the piece's matrix."""
    scheme, tensors = source.module(piece)
    where = (slice(None),) if piece.matrix is None else (slice(piece.matrix, piece.matrix + 1),)
    stored = {
        role: source.read(name, shape, where).to(device).flatten(0, -2) for role, (name, shape, _) in tensors.items()
    }
    if scheme is None:
        return None, stored["values"].float()
    (rows, columns), storage = piece.shape[-2:], scheme.storage
    if storage in ("awq", "gptq", "gptq_v2"):
        stored = {role: tensor.T for role, tensor in stored.items()}
    row_block = torch.arange(rows, device=device) // (scheme.block[0] or rows)
    group = torch.arange(columns, device=device) // (scheme.block[1] or columns)
    scales = 2 ** (stored["scales"].view(torch.uint8) - 127.0) if scheme.name == "MXFP4" else stored["scales"].float()
    scales = scales[row_block][:, group]
    if storage == "fp8":
        return scheme, stored["values"].float() * scales
    codes = _nibbles(stored["values"], 0, rows, True) if storage == "awq" else _nibbles(stored["values"], 1, columns)
    if scheme.name != "INT4":
        factor = stored["factor"].float() if "factor" in stored else 1
        return scheme, _e2m1(codes) * (scales / factor if storage == "ct_nvfp4" else scales * factor)
    if storage == "w4afp8":
        return scheme, torch.where(codes < 8, codes, codes - 16) * scales
    if not scheme.zero_points:
        return scheme, (codes - 8) * scales
    # GPTQ's first version stores each word less 0x11111111, so a zero point of 0 borrows from its neighbour.
    words = stored["zero_points"] + (0x11111111 if storage == "gptq" else 0)
    return scheme, (codes - _nibbles(words, 0, rows, storage == "awq")[:, group]) * scales

"""Which tensors a module has in a checkpoint, under each scheme."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

import torch

from moesaic.arithmetic import ceil_div
from moesaic.config.quantization import Scheme
from moesaic.kernels.operands import FP8

FLOATS = torch.bfloat16, torch.float16, torch.float32
BYTES = torch.uint8, torch.int8
E8M0_BYTES = torch.uint8, torch.float8_e8m0fnu
WORDS = (torch.int32,)

Role: TypeAlias = Literal["values", "scales", "zero_points", "factor", "groups"]


class Expected(NamedTuple):
    names: tuple[str, ...]  # below the module; the first is the usual one
    shape: tuple[int, ...]  # of one matrix of a stack
    dtypes: tuple[torch.dtype, ...]  # the first is the usual one


class StoredTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class StoredModule(NamedTuple):
    scheme: Scheme | None
    tensors: Mapping[Role, StoredTensor]


def block_of(scheme: Scheme, rows: int, columns: int) -> tuple[int, int]:
    return scheme.block[0] or rows, scheme.block[1] or columns


def expected_tensors(scheme: Scheme | None, rows: int, columns: int) -> dict[Role, Expected]:
    if scheme is None:
        return {"values": Expected(("weight",), (rows, columns), FLOATS)}
    height, width = block_of(scheme, rows, columns)
    groups, storage = ceil_div(columns, width), scheme.storage
    grid, pairs = (ceil_div(rows, height), groups), (rows, ceil_div(columns, 2))
    tensors: dict[Role, Expected]
    if storage == "fp8":  # its scales multiply, whatever their name says
        scales = Expected(("weight_scale_inv", "weight_scale", "scale"), grid, (*FLOATS[::-1], torch.float8_e8m0fnu))
        return {"values": Expected(("weight",), (rows, columns), (FP8,)), "scales": scales}
    if storage == "ct_int4":
        tensors = {
            "values": Expected(("weight_packed",), (rows, ceil_div(columns, 8)), WORDS),
            "scales": Expected(("weight_scale",), grid, FLOATS),
            "zero_points": Expected(("weight_zero_point",), (ceil_div(rows, 8), groups), WORDS),
        }
    elif storage in ("awq", "gptq", "gptq_v2"):  # these are transposed
        words = (columns, ceil_div(rows, 8)) if storage == "awq" else (ceil_div(columns, 8), rows)
        tensors = {
            "values": Expected(("qweight",), words, WORDS),
            "scales": Expected(("scales",), (groups, rows), (torch.float16, *FLOATS)),
            "zero_points": Expected(("qzeros",), (groups, ceil_div(rows, 8)), WORDS),
        }
        if storage != "awq":
            tensors["groups"] = Expected(("g_idx",), (1, columns), WORDS)
    else:
        values, scales = {
            "ct_mxfp4": ("weight_packed", Expected(("weight_scale",), grid, E8M0_BYTES)),
            "deepseek_mxfp4": ("weight", Expected(("scale", "weight_scale_inv"), grid, E8M0_BYTES)),
            "ct_nvfp4": ("weight_packed", Expected(("weight_scale",), grid, (FP8,))),
            "modelopt_nvfp4": ("weight", Expected(("weight_scale",), grid, (FP8,))),
            "w4afp8": ("weight", Expected(("weight_scale_inv",), grid, FLOATS[::-1])),
        }[storage]
        tensors = {"values": Expected((values,), pairs, BYTES), "scales": scales}
        if scheme.name == "NVFP4":
            factor = "weight_global_scale" if storage == "ct_nvfp4" else "weight_scale_2"
            tensors["factor"] = Expected((factor,), (1, 1), FLOATS[::-1])
    return {role: tensor for role, tensor in tensors.items() if role != "zero_points" or scheme.zero_points}

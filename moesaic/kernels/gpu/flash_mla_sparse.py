"""FlashMLA's sparse attention over a BF16 KV cache."""

import importlib
import inspect

import torch
from torch import Tensor
from torch.nn import functional


def attend_slots(queries: Tensor, kv_cache: Tensor, slots: Tensor, scale: float) -> Tensor:
    """From absorbed queries to [tokens, heads, 512]. The kernel takes heads in 64s, and slots in 128s."""
    kernel, heads = importlib.import_module("flash_mla").flash_mla_sparse_fwd, queries.shape[1]
    # Builds that still have the Hopper kernel keep it behind this argument.
    options = {"use_legacy": True} if "use_legacy" in inspect.signature(kernel).parameters else {}
    if heads % 64:
        queries = functional.pad(queries, (0, 0, 0, -heads % 64))
    if slots.shape[1] % 128:
        slots = functional.pad(slots, (0, -slots.shape[1] % 128), value=-1)
    lengths = (slots >= 0).sum(1, dtype=torch.int32)
    mixed: Tensor = kernel(queries, kv_cache[:, None], slots[:, None], scale, topk_length=lengths, **options)[0]
    return mixed[:, :heads].contiguous()

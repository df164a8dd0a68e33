"""Memory that every rank of a node can address, from torch's symmetric memory."""

import torch
from torch import Tensor

from moesaic.parallel.groups import Group


def symmetric_zeros(group: Group, nbytes: int, device: torch.device) -> tuple[Tensor, list[int]]:
    """All ranks call this together. Returns this rank's bytes, and the address at which it finds each rank's."""
    from torch.distributed import _symmetric_memory

    assert group.handle is not None
    memory = _symmetric_memory.empty(nbytes, dtype=torch.uint8, device=device).zero_()
    blocks = _symmetric_memory.rendezvous(memory, group.handle).buffer_ptrs
    offset = memory.data_ptr() - blocks[group.rank]  # torch may cut the tensor from a larger block
    return memory, [block + offset for block in blocks]

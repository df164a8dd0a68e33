"""A rank's membership of a trainer's process group, which stands apart from the job's own groups."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed


class TrainerGroup:
    """The trainer is rank 0, and made its end as slime does. Failures raise RuntimeError."""

    def __init__(
        self, address: tuple[str, int], name: str, rank: int, size: int, device: torch.device, seconds: float
    ) -> None:
        """NCCL for a GPU `device`, and otherwise gloo."""
        self._device, timeout = device, timedelta(seconds=seconds)
        store: distributed.Store = distributed.TCPStore(*address, world_size=size, timeout=timeout)
        for prefix in (name, f"{name}/", f"{device.type}/"):  # the trainer's own, and the two that torch adds
            store = distributed.PrefixStore(prefix, store)
        # A bare back end, because torch would try to split a whole group off the job's communicator.
        self._backend: Any
        if device.type == "cuda":
            options = distributed.ProcessGroupNCCL.Options()
            options._timeout = timeout
            self._backend = distributed.ProcessGroupNCCL(store, rank, size, options)
        else:
            self._backend = distributed.ProcessGroupGloo(store, rank, size, timeout)

    def receive(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self._device)
        self._backend.broadcast(tensor.view(torch.uint8) if dtype.itemsize == 1 else tensor, 0).wait()  # gloo lacks FP8
        return tensor

    def close(self) -> None:
        self._backend.abort()
        del self._backend

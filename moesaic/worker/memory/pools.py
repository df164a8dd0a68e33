"""Where a rank's weights and KV cache lie: in regions, if they must outlive the worker or be released."""

import functools
import logging
import math
from typing import Self

import torch
from torch import Tensor

from moesaic.config.errors import ConfigError
from moesaic.config.job import Job
from moesaic.protocol.locker import Locker
from moesaic.protocol.weights import MemoryTag
from moesaic.weights.formats import Allocate
from moesaic.worker.memory.region import Region, virtual_memory

logger = logging.getLogger("moesaic")


class Pools:
    """Where an allocator is None, torch's own serves."""

    def __init__(self, releasable: bool = False, locker: Locker | None = None, insists: bool = True) -> None:
        """Unless it `insists`, a device that cannot share its memory does without the `locker`."""
        self._releasable, self.locker, self._insists = releasable, locker, insists or releasable
        self.regions: dict[MemoryTag, list[Region]] = {"weights": [], "kv_cache": [], "cuda_graph": []}

    @classmethod
    def of(cls, job: Job, locker: Locker) -> Self:
        settings = job.settings
        asked = settings.weights_on_restart == "keep"
        by_default = settings.weights_on_restart == "auto" and settings.max_restarts > 0
        return cls(settings.enable_memory_saver, locker if asked or by_default else None, insists=asked)

    @property
    def kept_bytes(self) -> int:
        """Of the last worker's weights. They are not free, and yet this worker may count on them."""
        return self.locker.nbytes if self.locker else 0

    @property
    def released(self) -> bool:
        return not all(region.mapped for regions in self.regions.values() for region in regions)

    def for_weights(self, device: torch.device, nbytes: int) -> Allocate | None:
        if not (self._releasable or self.locker):
            return None
        try:
            return self._region("weights", device, nbytes, self.locker).allocate
        except ConfigError as error:
            if self._insists:
                raise
            logger.warning("A restart will read the weights again. %s", error)
            return None

    def for_kv_cache(self, device: torch.device) -> Allocate | None:
        return functools.partial(self._allocate_kv, device) if self._releasable else None

    def _allocate_kv(self, device: torch.device, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._region("kv_cache", device, math.prod(shape) * dtype.itemsize).allocate(shape, dtype)

    def _region(self, tag: MemoryTag, device: torch.device, nbytes: int, locker: Locker | None = None) -> Region:
        try:
            self.regions[tag].append(Region(virtual_memory(device), nbytes, locker))
        except OSError as error:
            if locker is not None:
                locker.empty()  # so that the next worker starts afresh
            raise ConfigError(
                f"Cannot map {nbytes / (1 << 30):.1f} GiB of shareable memory for the {tag} on {device}: "
                f"{error.strerror}. With --weights-on-restart reload and no --enable-memory-saver, none is needed."
            ) from None
        return self.regions[tag][-1]

"""The workers' end of lending their memory to a trainer. Addresses stay, so CUDA graphs stay valid."""

from typing import Any

import torch

from moesaic.config.errors import ConfigError
from moesaic.protocol.commands import MoveExperts
from moesaic.protocol.weights import RefillWeights, ReleaseMemory, ResumeMemory
from moesaic.worker.agreement import Agreement
from moesaic.worker.commands import CommandError, Handlers, Later
from moesaic.worker.memory.pools import Pools
from moesaic.worker.runner import ModelRunner
from moesaic.worker.weight_origin import WeightOrigin


class MemorySaver:
    def __init__(self, runner: ModelRunner, origin: WeightOrigin, pools: Pools) -> None:
        self._runner, self._origin, self._pools = runner, origin, pools
        self._device = runner.decoder.kernels.device
        self._ranks = Agreement(runner.decoder.groups.world, self._device)

    @property
    def handlers(self) -> Handlers:
        return {
            ReleaseMemory: self._release,
            ResumeMemory: self._resume,
            RefillWeights: self._refill,
            MoveExperts: self._move,
        }

    def _release(self, command: ReleaseMemory) -> dict[str, Any]:
        for tag in command.tags or ():
            for region in self._pools.regions[tag]:
                region.release()
        if self._device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # a step's working tensors
        self._ranks.share(b"")  # rank 0 answers for all
        return {}

    def _resume(self, command: ResumeMemory) -> dict[str, Any]:
        """All or nothing, since the trainer may need the room to move out."""
        regions = [region for tag in command.tags or () for region in self._pools.regions[tag] if not region.mapped]
        try:
            with self._ranks.together():
                try:
                    for region in regions:
                        region.resume()
                except OSError as error:
                    wanted = sum(region.nbytes for region in regions) / (1 << 30)
                    raise ConfigError(
                        f"Cannot take back {wanted:.1f} GiB on {self._device}: {error.strerror}. Free it and try again."
                    ) from None
        except CommandError:
            for region in regions:
                region.release()
            self._ranks.share(b"")
            raise
        return {}

    def _refill(self, _: RefillWeights) -> dict[str, Any]:
        decoder = self._runner.decoder
        with self._ranks.together():
            self._origin.restore(decoder, self._origin.open(self._device), self._runner.experts.placement)
        return {}

    def _move(self, command: MoveExperts) -> Later:
        """The balancer may finish a plan at any time."""
        if self._pools.released:
            raise CommandError("Experts cannot move while memory is released.")
        return self._runner.experts.move(command)

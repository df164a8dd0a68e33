"""The experts that a request's tokens chose, on their way from the workers to its client."""

from moesaic.config.model import ModelSpec
from moesaic.protocol.steps import Int32s, RoutedRun


class RoutingLog:
    """A position is sent once. If it is computed again, as after a preemption, the first routing stands."""

    def __init__(self, model: ModelSpec) -> None:
        self._position_bytes = 4 * len(model.layers) * model.moe.top_k
        self._sent = 0  # positions
        self._unsent = bytearray()

    def note(self, run: RoutedRun) -> None:
        offset = (run.start - self._sent) * self._position_bytes
        self._unsent[max(offset, 0) :] = run.experts[max(-offset, 0) :]

    def take(self, positions: int) -> Int32s:
        """What has not been sent of this many."""
        size, self._sent = (positions - self._sent) * self._position_bytes, positions
        taken, self._unsent = bytes(self._unsent[:size]), self._unsent[size:]
        return taken

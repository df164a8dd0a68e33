"""Putting the times of several machines on rank 0's clock."""

from typing import NamedTuple

import numpy as np


class Reading(NamedTuple):
    """In nanoseconds."""

    time: int  # on this rank's clock
    ahead: int  # of rank 0's
    error: int  # the most that `ahead` may be out


def read_clock(meetings: np.ndarray, machines: list[int], rank: int) -> Reading:
    """`meetings` is [ranks, barriers, 2]: when each rank entered and left each barrier, by its own clock.

    No rank leaves a barrier before all have entered it, which bounds the difference of two clocks from both sides.
    """
    time = int(meetings[rank, -1, 1])
    if machines[rank] == machines[0]:
        return Reading(time, 0, 0)
    here, there = (meetings[np.array(machines) == machines[each]] for each in (rank, 0))
    least = int((here[..., 0].max(0) - there[..., 1].min(0)).max())
    most = int((here[..., 1].min(0) - there[..., 0].max(0)).min())
    return Reading(time, (least + most) // 2, abs(most - least) // 2)


class Clock(NamedTuple):
    """Two readings, at the start and the end of a profile, also correct a steady drift."""

    origin: int  # on rank 0's clock
    first: Reading
    last: Reading

    @property
    def error(self) -> float:
        return max(self.first.error, self.last.error) / 1000

    def conversion(self, base: int) -> tuple[float, float]:
        """The rate and shift that take microseconds since `base` here to microseconds since the origin."""
        drift = (self.last.ahead - self.first.ahead) / max(self.last.time - self.first.time, 1)
        return 1 - drift, (base - self.origin - self.first.ahead - drift * (base - self.first.time)) / 1000

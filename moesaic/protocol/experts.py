"""Messages about the experts' loads and placement: from a front end to the scheduler, and from it to the balancer."""

from typing import Literal, TypeAlias

import msgspec

from moesaic.protocol.steps import Int32s


class StartRecord(msgspec.Struct, frozen=True, tag=True):
    pass


class StopRecord(msgspec.Struct, frozen=True, tag=True):
    pass


class DumpRecord(msgspec.Struct, frozen=True, tag=True):
    format: Literal["pt", "json"] = "pt"


class FetchPlacement(msgspec.Struct, frozen=True, tag=True):
    pass


class FetchReport(msgspec.Struct, frozen=True, tag=True):
    pass


ExpertCall: TypeAlias = StartRecord | StopRecord | DumpRecord | FetchPlacement | FetchReport


class Task(msgspec.Struct, frozen=True, kw_only=True):
    """The balancer sends an `Answer` to each, in order."""

    kind: Literal["review", "report", "pt", "json"]
    loads: bytes  # [layers, experts] float64
    table: Int32s  # [layers, slots], as it is now
    first_table: Int32s  # as it was when the job started
    nodes: int


def balancer_address(front_address: str) -> str:
    return front_address + "-eplb"

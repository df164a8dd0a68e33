"""What a rank notes while it is profiled, and the summary that it leaves. Times are in microseconds."""

from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Meta

from moesaic.config.layout import Layout

FORMAT_VERSION = 1
STEP = "step"  # the name of a step's range
# The operations whose traffic depends on the routing.
DEEPEP_NORMAL, LOW_LATENCY, SYMMETRIC = "DeepEP normal", "DeepEP low-latency", "symmetric"
FINISHED_BY_KERNEL = (LOW_LATENCY, SYMMETRIC)  # and not by a wait

Library: TypeAlias = Literal["torch", "deepep", "symmetric"]
Span: TypeAlias = tuple[float, float]
Amount: TypeAlias = Annotated[int, Meta(ge=0)]
Time: TypeAlias = Annotated[float, Meta(ge=0)]


class Kind(msgspec.Struct, frozen=True):
    name: str  # what it is for
    operation: str
    first_rank: Amount  # of its group, whose ranks are neighbours
    ranks: Annotated[int, Meta(ge=1)]
    library: Library = "torch"
    homeward: bool = False  # its bytes are counted where they arrive
    in_graph: bool = False

    @property
    def label(self) -> str:
        return f"{self.name} {self.operation}"

    @property
    def estimated(self) -> bool:
        """A graph never shows its routing to the host."""
        return self.in_graph and self.operation in (DEEPEP_NORMAL, LOW_LATENCY, SYMMETRIC)


class Message(msgspec.Struct):
    """One collective, as the host launched it."""

    kind: Kind
    bytes: list[int]  # for each rank of the group, this one included
    place: dict[str, int]  # in the forward pass

    def moved(self, rank: int) -> int:
        """The bytes between `rank`, whose message this is, and the others."""
        return sum(self.bytes) - self.bytes[rank - self.kind.first_rank]


class Mark(msgspec.Struct):
    """Goes with the range whose name ends in "#" and its number."""

    details: dict[str, int]
    # The message that the range starts or finishes; or, for a graph's replay, the message of each of its kernels.
    messages: list[int] = []


class Log(msgspec.Struct):
    marks: list[Mark] = []
    messages: list[Message] = []


class Call(msgspec.Struct, array_like=True, gc=False):
    """One collective, as it ran."""

    kind: Amount  # its place in `Summary.kinds`
    bytes: Amount  # to or from other ranks
    flight: Span | None  # None if the trace does not show it
    exposed: list[Span]  # the parts of its flight in which it kept the rank from computing
    hidden: Time  # for how much of its flight the rank computed


class Summary(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    started: int  # nanoseconds since 1970 on rank 0; the same in all summaries of one profile
    rank: Amount
    host: str
    device: str
    model: str
    layout: Layout
    clock_error: Time  # the most that this rank's times may be out, against rank 0's
    steps: Amount
    graph_steps: Amount
    tokens: Amount  # that its DP group ran
    window: Time  # from the start of the first step to the end of the last
    compute: Time
    hidden: Time  # the part of `compute` with a call in flight
    unnamed: Time  # spent in communication that belongs to no call
    kinds: list[Kind]
    traffic: list[list[Amount]]  # [kinds, ranks of the group] bytes
    calls: list[Call]  # in the order of their launch, which is the same throughout a group

"""The supervisors that make up a job, and those that ask to take a lost one's place."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from moesaic.launch.diagnosis import name_ranks
from moesaic.protocol.control import ExitReport, Join


@dataclass
class Member:
    join: Join
    joined: float = field(default_factory=time.monotonic)
    heard: float = field(default_factory=time.monotonic)
    checkpoint: str | None = None  # its digest, once the weights are on that node
    halted: list[ExitReport] | None = None


def describe(members: Iterable[Member]) -> str:
    joins = [member.join for member in members]
    hosts = ", ".join(sorted({join.host for join in joins}))
    return f"{name_ranks(rank for join in joins for rank in join.ranks)} on {hosts}"


class Roster:
    """By the name of each supervisor's link."""

    def __init__(self, world_size: int) -> None:
        self.members: dict[bytes, Member] = {}
        self.applicants: dict[bytes, Member] = {}  # they joined after the job had started
        self._world_size = world_size

    @property
    def leader(self) -> Member | None:
        return next((member for member in self.members.values() if 0 in member.join.ranks), None)

    @property
    def hosts(self) -> dict[int, str]:
        return {rank: member.join.host for member in self.members.values() for rank in member.join.ranks}

    @property
    def missing(self) -> set[int]:
        return set(range(self._world_size)).difference(self.hosts)

    @property
    def has_duplicates(self) -> bool:
        return len(self.hosts) < sum(len(member.join.ranks) for member in self.members.values())

    def silent_for(self, seconds: float) -> list[Member]:
        since = time.monotonic() - seconds
        return [member for member in self.members.values() if 0 not in member.join.ranks and member.heard < since]

    def holder(self, ranks: list[int]) -> bytes | None:
        return next((name for name, member in self.members.items() if set(ranks) & set(member.join.ranks)), None)

    def disagreement(self, member: Member) -> str | None:
        """What keeps it from working with rank 0."""
        if (leader := self.leader) is None:
            return None
        facts, theirs, who = leader.join.facts, member.join.facts, describe([member])
        if key := next((key for key in facts if theirs.get(key) != facts[key]), None):
            return f"{key} is {facts[key]} for rank 0, but {theirs.get(key)} for {who}. Make all nodes agree."
        if None not in (leader.checkpoint, member.checkpoint) and leader.checkpoint != member.checkpoint:
            return f"The checkpoint of {who} is not rank 0's. Copy it again."
        return None

    def name_missing(self) -> str:
        size = max((member.join.local_size for member in self.members.values()), default=1)
        nodes = name_ranks({rank // size for rank in self.missing}).replace("rank", "node")
        return f"{name_ranks(self.missing)} ({nodes})"

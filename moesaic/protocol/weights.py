"""Which weights a job serves, and the messages that pause it and replace them."""

from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Meta

FIRST_VERSION = "default"
DEFAULT_GROUP = "weight_update_group"
UPDATES_ARE_OFF = "Weight updates are off. Start the job with --enable-weight-updates-from DIR."
SAVER_IS_OFF = "Memory cannot be released. Start the job with --enable-memory-saver."

MemoryTag: TypeAlias = Literal["weights", "kv_cache", "cuda_graph"]


class FileStamp(msgspec.Struct, frozen=True):
    """Tells whether the files that a rank loaded have changed since."""

    samples: str  # a digest of their names, sizes and some of their bytes
    times: str  # and one of when they were last written
    supervisor: str  # under which the times were read: a replaced node may have its own copy of the files

    def matches(self, earlier: "FileStamp") -> bool:
        return self.samples == earlier.samples and (
            self.times == earlier.times or self.supervisor != earlier.supervisor
        )


class WeightFiles(msgspec.Struct, frozen=True):
    """A tensor in one of `paths` hides any in the files before it."""

    paths: list[str] = []
    over_checkpoint: bool = True  # whether the job's own checkpoint comes first


# What a front end asks of the scheduler. The fields are SGLang's.

Name: TypeAlias = Annotated[str, Meta(min_length=1, max_length=256)]


class Pause(msgspec.Struct, frozen=True, tag=True):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class Continue(msgspec.Struct, frozen=True, tag=True):
    pass


class UpdateFromDisk(msgspec.Struct, frozen=True, tag=True):
    model_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    weight_version: Name | None = None
    load_format: Literal["auto", "safetensors"] = "auto"
    abort_all_requests: bool = False
    flush_cache: bool = True  # every update does


class JoinTrainer(msgspec.Struct, frozen=True, tag=True):
    master_address: Name
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Annotated[int, Meta(ge=1, le=1 << 20)]  # the trainer is rank 0
    world_size: Annotated[int, Meta(ge=2, le=1 << 20)]
    group_name: Name = DEFAULT_GROUP
    backend: Literal["nccl", "gloo"] = "nccl"


class LeaveTrainer(msgspec.Struct, frozen=True, tag=True):
    group_name: Name = DEFAULT_GROUP


class UpdateFromTrainer(msgspec.Struct, frozen=True, tag=True):
    """One bucket of an update."""

    names: Annotated[list[Name], Meta(min_length=1)]
    dtypes: list[Name]
    shapes: list[Annotated[list[Annotated[int, Meta(ge=0, le=2**31)]], Meta(max_length=8)]]
    group_name: Name = DEFAULT_GROUP
    weight_version: Name | None = None
    abort_all_requests: bool = False
    flush_cache: bool = True  # every update does


class ReleaseMemory(msgspec.Struct, frozen=True, tag=True):
    tags: list[MemoryTag] | None = None  # from a front end, none means all


class ResumeMemory(msgspec.Struct, frozen=True, tag=True):
    tags: list[MemoryTag] | None = None


MemoryCall: TypeAlias = ReleaseMemory | ResumeMemory
UpdateCall: TypeAlias = UpdateFromDisk | JoinTrainer | LeaveTrainer | UpdateFromTrainer
RolloutCall: TypeAlias = Pause | Continue | UpdateCall | MemoryCall


# What the scheduler asks of the workers, besides `JoinTrainer`, `LeaveTrainer` and a `MemoryCall`.
# A `number` is never used twice.


class Settle(msgspec.Struct, frozen=True, tag=True):
    """Does nothing. Its answer shows that the steps before it are over."""


class ReceiveWeights(msgspec.Struct, frozen=True, tag=True):
    """Set a bucket aside.

    Answers with the number of tensors still `missing`, an `example` of them, and whether it is an `amendment`.
    """

    bucket: UpdateFromTrainer
    number: int
    amends: bool  # it adds to an update that has taken effect, unless it has a tensor that every update needs


class LoadWeights(msgspec.Struct, frozen=True, tag=True):
    """Answers with a `Loaded`."""

    folder: str | None  # None for what has been set aside
    number: int


class Loaded(msgspec.Struct, frozen=True):
    files: WeightFiles
    stamps: list[FileStamp]  # by rank


class DiscardWeights(msgspec.Struct, frozen=True, tag=True):
    """Forget what has been set aside, and delete the files that a restart no longer needs."""


class RefillWeights(msgspec.Struct, frozen=True, tag=True):
    """Read the version that is in use into memory that has been resumed."""


WeightCommand: TypeAlias = (
    Settle | JoinTrainer | LeaveTrainer | ReceiveWeights | LoadWeights | DiscardWeights | MemoryCall | RefillWeights
)

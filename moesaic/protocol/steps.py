"""Messages between the scheduler and the workers. Fields typed `Int32s` are packed arrays."""

from collections.abc import Sequence
from typing import TypeAlias

import msgspec
import numpy as np
import numpy.typing as npt

from moesaic.protocol.commands import Answer, Command
from moesaic.protocol.copies import CopyDone, CopyOrder, KvSource
from moesaic.protocol.sampling import SamplingParams, TokenLogprobs
from moesaic.protocol.weights import FileStamp, WeightFiles

Int32s: TypeAlias = bytes
GraphName: TypeAlias = tuple[int, bool, bool]

STEPS_IN_FLIGHT = 2
NAN_TOKEN = -1  # sampled in place of a token when the logits hold a NaN


def pack(values: Sequence[int] | Sequence[tuple[int, int]] | npt.NDArray[np.integer]) -> Int32s:
    return np.asarray(values, dtype=np.int32).tobytes()


def unpack(packed: Int32s) -> npt.NDArray[np.int32]:
    return np.frombuffer(packed, dtype=np.int32)


class MixedGraph(msgspec.Struct, frozen=True):
    """What a graph holds whose prompts attend as a prefill does. A tile is up to `Capacity.tile_tokens` of one run."""

    tokens: int
    paged: int  # tokens in runs of at most `Capacity.graph_row_tokens`
    query_tiles: int  # of the other runs
    context_tiles: int  # of all that those attend to


class Capacity(msgspec.Struct, frozen=True, kw_only=True):
    """What each DP group can hold and run. All workers report the same."""

    page_size: int
    pages: int  # the scheduler hands out 1 to `pages`; page 0 takes the writes of padding
    rows: int  # running requests; rows are numbered from 0
    step_tokens: int
    context_length: int  # the most that a prompt and its output may add up to; it always fits the KV cache
    # A step can replay a CUDA graph if no group runs more tokens than the largest bucket, and its prompt chunks of
    # over `graph_row_tokens` read at most `graph_context_tokens`, token by token. Ascending, and empty without graphs.
    graph_buckets: tuple[int, ...] = ()
    graph_row_tokens: int = 1
    graph_context_tokens: int = 0
    mixed_graphs: tuple[MixedGraph, ...] = ()  # for steps with more prompt than that; ascending
    tile_tokens: int = 1
    # Not 0 where output tokens must be recomputed as they were first computed, which is more expensive than a prompt's
    # way: the most of them in one step.
    replay_tokens: int = 0
    # Not 0 where a request's row holds state too, so that a prefix hit needs a snapshot of it. Numbered from 0.
    snapshots: int = 0
    ring_slack: int = 0  # how far a row may have run beyond a position that is run again, or that gets a snapshot
    host_pages: int = 0  # of the host tier, numbered from 1
    host_snapshots: int = 0


class WorkerLoading(msgspec.Struct, frozen=True, tag=True):
    """The worker waits for a `Resume`."""

    rank: int


class Resume(msgspec.Struct, frozen=True, tag=True):
    """What the last workers left; empty for the first."""

    placement: Int32s
    files: WeightFiles
    stamp: FileStamp | None
    host_tier: tuple[int, int] | None = None  # its pages and snapshots


class KvReport(msgspec.Struct, frozen=True):
    """A rank's part in copies."""

    format: str = ""  # of the KV cache, whatever the layout
    source: KvSource | None = None  # on a prefill job
    host_memory: str = ""  # names the host tier's memory, which still has its pages if an earlier worker named it too


class WorkerReady(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    rank: int
    host: str
    pid: int
    capacity: Capacity
    backends: dict[str, str]  # what `/server_info` shows: device, dtype, and the implementation of each part
    placement: Int32s = b""  # from rank 0: [layers, slots] the expert in each slot
    nodes: int = 1  # that the expert-parallel ranks are on
    stamp: FileStamp | None = None
    kv: KvReport = KvReport()


class StepHeader(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The same for all ranks. Whatever changes the order or shape of collectives is here."""

    step: int
    group_tokens: Int32s  # [DP groups] tokens that each runs
    graph_bucket: int = 0  # 0 runs eagerly
    mixed: bool = False  # the bucket is that of a `MixedGraph`
    split: bool = False  # into two micro-batches
    command: Command | None = None
    drafts: int = 0  # tokens that are drafted, and then verified, for each request that speculates
    draft_pass: "StepHeader | None" = None  # runs first: the MTP layer's once for each draft, DSpark's once

    @property
    def graph(self) -> GraphName:
        return self.graph_bucket, self.mixed, self.split


class Admission(msgspec.Struct, frozen=True, kw_only=True):
    """Gives a row to a request, replacing whatever the row held."""

    row: int
    token_ids: Int32s  # the prompt, then what the request produced before it was preempted
    prompt_length: int
    sampling: SamplingParams  # its seed is never None
    stop_token_ids: list[int]  # all that end the request, EOS included; barred until `min_tokens`
    shared_tokens: int = 0  # those on pages that others filled. With snapshots, the request may run some of them again


class GroupPlan(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One DP group's part of a step; empty for an idle group.

    Run i computes positions `starts[i]` to `starts[i] + counts[i] - 1` of row `rows[i]`. A run that reaches the end of
    its row's admitted tokens, or goes beyond it, samples a token. The worker appends that token to the row on the
    device, so the next step can run it before the scheduler has seen it.

    With speculation, each of the first `decodes` runs is its row's newest token, and then none or all of the header's
    drafts. Its start is a lower bound, since only the device knows how many drafts the step before accepted.
    """

    admitted: list[Admission] = []
    page_grants: Int32s = b""  # [grants, 3]: row, index in the row's page table, page. No entry is named twice.
    rows: Int32s = b""
    starts: Int32s = b""
    counts: Int32s = b""
    decodes: int = 0
    retried: list[int] = []  # rows that were late, and whose run is the position before the token that they missed
    released: list[int] = []  # rows whose constrained request has left; one may be admitted again in this plan
    # [copies, 3]: row, snapshot, and the page's end that it is taken at. They come before the runs, saves first.
    saves: Int32s = b""
    restores: Int32s = b""
    loads: list[CopyOrder] = []  # of pages from the host tier that these runs read. Each layer waits for its own part


class StepPlan(msgspec.Struct, frozen=True, tag=True, gc=False):
    header: StepHeader
    group: GroupPlan


class GrammarReport(msgspec.Struct, frozen=True):
    """Constrained rows that drew no token in a step. The steps after it draw none for them either."""

    late: list[int] = []  # the mask was not ready, so the scheduler must retry the row
    errors: dict[int, str] = {}


class RoutedRun(msgspec.Struct, frozen=True, array_like=True):
    start: int
    experts: Int32s  # [positions, layers, top k]; zeros in a dense layer


class StepResult(msgspec.Struct, frozen=True, kw_only=True, tag=True, omit_defaults=True, gc=False):
    """Sent for every step by the first rank of every DP group, idle or not."""

    step: int
    dp_rank: int
    token_counts: Int32s = b""  # [runs] in the plan's order; 0 for a chunk that ends inside its prompt
    token_ids: Int32s = b""  # [sum of token_counts]
    draft_counts: Int32s = b""  # [runs], with speculation: how many drafts each verified
    logprobs: dict[int, list[TokenLogprobs]] = {}  # by row, where asked for: one for each sampled token
    # By row, where asked for: one for each prompt token that follows a position of the run.
    prompt_logprobs: dict[int, list[TokenLogprobs]] = {}
    grammars: GrammarReport | None = None
    routed_experts: dict[int, RoutedRun] | None = None  # by row, where asked for
    answer: Answer | None = None  # from group 0, if the header has a command


ToWorker: TypeAlias = StepPlan | CopyOrder | Resume
FromWorker: TypeAlias = WorkerLoading | WorkerReady | StepResult | CopyDone

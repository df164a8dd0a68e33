"""Messages between a front end (the API or `LLM`) and the scheduler. Text never crosses this line."""

from typing import Any, Literal, TypeAlias

import msgspec

from moesaic.protocol.commands import Command
from moesaic.protocol.experts import ExpertCall
from moesaic.protocol.sampling import SamplingParams, TokenLogprobs
from moesaic.protocol.steps import Capacity, Int32s
from moesaic.protocol.weights import FIRST_VERSION, RolloutCall

FinishReason: TypeAlias = Literal["stop", "length", "abort", "error"]
Failure: TypeAlias = Literal["invalid", "grammar", "too_large", "overloaded", "internal"]
# A command is passed on to the workers.
Action: TypeAlias = Literal["status", "flush_cache"] | ExpertCall | RolloutCall | Command


class Request(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: int  # unique among one front end's requests
    token_ids: Int32s
    sampling: SamplingParams
    priority: int = 0  # lower runs first
    cache_salt: str = ""  # only requests with the same salt share cached prefixes
    dp_rank: int | None = None
    prefill_job: str | None = None  # the HOST:PORT at which a router wants the prompt computed


class Submit(msgspec.Struct, frozen=True, tag=True):
    requests: list[Request]


class Abort(msgspec.Struct, frozen=True, tag=True):
    """Ends requests; ids that have already finished are ignored."""

    ids: list[int]


class Call(msgspec.Struct, frozen=True, tag=True):
    """Answered by a `Reply` with the same id."""

    id: int
    action: Action


class Output(msgspec.Struct, array_like=True):
    """News of one request. The last one has a `finish_reason`. A stop token is included in `token_ids`."""

    id: int
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0  # set on the first output
    logprobs: list[TokenLogprobs] | None = None
    # On the first output, from `pack_logprobs`: an entry for each prompt token but the first.
    prompt_logprobs: list[bytes] | None = None
    failure: Failure | None = None  # with the finish reason "error"
    message: str = ""
    timing: tuple[float, float] | None = None  # on the first output: its seconds in the queue, and then in prefill
    weight_version: str | None = None  # on the first output from each version
    routed_experts: Int32s = b""  # [positions, layers, top k], following those of the last output


class Outputs(msgspec.Struct, tag=True, omit_defaults=True):
    """One message a step for each front end. News that is a token and nothing else travels packed."""

    detailed: list[Output] = []
    plain_ids: bytes = b""  # int64
    plain_tokens: Int32s = b""

    @property
    def outputs(self) -> list[Output]:
        ids, tokens = memoryview(self.plain_ids).cast("q"), memoryview(self.plain_tokens).cast("i")
        return [Output(request, [token]) for request, token in zip(ids, tokens, strict=True)] + self.detailed


class RankInfo(msgspec.Struct, frozen=True):
    rank: int
    host: str
    pid: int


class GroupLoad(msgspec.Struct, kw_only=True):
    dp_rank: int
    running: int
    waiting: int
    used_pages: int  # held by running requests
    cached_pages: int  # held by the prefix cache alone


class Status(msgspec.Struct, kw_only=True, tag=True):
    """Answers "status", and is sent unasked to every front end that has called, whenever `ready` changes."""

    ready: bool
    capacity: Capacity | None = None  # None until the workers have loaded
    backends: dict[str, str] = {}
    ranks: list[RankInfo] = []
    loads: list[GroupLoad] = []
    # Totals since the start, such as steps, prompt_tokens, cached_tokens, generated_tokens and preemptions.
    counters: dict[str, int | float] = {}
    gauges: dict[str, float] = {}
    paused: bool = False
    weight_version: str = FIRST_VERSION
    bootstrap_port: int | None = None  # of a prefill job


class Reply(msgspec.Struct, frozen=True, tag=True):
    id: int
    status: Status
    error: str | None = None
    result: dict[str, Any] = {}


class Fatal(msgspec.Struct, frozen=True, tag=True):
    """The job is ending, and every open request has failed."""

    message: str


ToScheduler: TypeAlias = Submit | Abort | Call
FromScheduler: TypeAlias = Outputs | Reply | Status | Fatal

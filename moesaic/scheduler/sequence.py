"""A request as the scheduler keeps it: enough to run it again from nothing."""

import random
import time
from enum import Enum, auto

import msgspec

from moesaic.config.job import Job
from moesaic.protocol.requests import Request
from moesaic.protocol.steps import Admission, pack, unpack
from moesaic.scheduler.prefix_cache import Lease
from moesaic.scheduler.routed_experts import RoutingLog

TOKEN_BYTES = 4


class State(Enum):
    HELD = auto()  # not yet given to a group
    WAITING = auto()
    FETCHING = auto()  # its KV is on its way from the host tier or a prefill job
    RUNNING = auto()
    PREEMPTED = auto()  # keeps its row until its last step has reported, then waits again
    FINISHED = auto()


class Sequence:
    def __init__(self, request: Request, client: int, arrival: int, job: Job, submission: range) -> None:
        sampling, eos_token_ids = request.sampling, job.model.eos_token_ids
        if sampling.seed is None:
            sampling = msgspec.structs.replace(sampling, seed=random.getrandbits(63))
        self.id = request.id
        self.client = client
        self.order = (request.priority, arrival)  # lower runs first, and is preempted last
        self.sampling = sampling
        self.submission = submission  # numbers the requests that came in one message with it
        self.queued_at = time.monotonic()
        self.admitted_at = 0.0  # when it first left the queue
        self.pinned_group = request.dp_rank
        self.prefill_job, self.cache_salt = request.prefill_job, request.cache_salt
        self.stays_local = False  # since a prefill job has failed it
        self.stop_token_ids = sorted(
            {*(sampling.stop_token_ids or ()), *(() if sampling.ignore_eos else eos_token_ids)}
        )
        self.tokens = bytearray(request.token_ids)  # while it runs, the newest ones are in the row table
        self.prompt_length = len(self)
        self.max_length = 0

        self.state = State.HELD
        self.group = 0
        self.job_row = 0
        self.lease = Lease([], [])
        self.admitted_length = 0
        self.shared_tokens = 0  # on the pages that it found in the cache
        self.backlog = 0  # the tokens that it was expected to prefill when it joined the queue
        self.cached_tokens: int | None = None  # None until it is first admitted
        self.answered = False
        self.vouched = False  # for its pages, by a token since its admission
        self.prompt_logprobs: list[bytes] = []  # packed
        self.routing = RoutingLog(job.model) if sampling.return_routed_experts else None
        self.weight_version: str | None = None  # of its last token
        self.crashes = 0  # of workers that were running it, since its last token

        self._salt = request.cache_salt.encode()
        self._keys: list[bytes] = []
        # Ends the keys of pages that hold output, if those would have other bits as part of a prompt. It is no token.
        self._output_mark = pack([-self.prompt_length]) if job.settings.enable_deterministic_inference else b""
        # The MTP layer's entry at a position depends on the token after it, so a key takes in the next page's first.
        self._overlap = int(job.settings.speculative_algorithm == "NEXTN")

    def __len__(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    @property
    def scores_prompt(self) -> bool:
        return self.sampling.prompt_logprobs is not None and not self.answered

    def page_keys(self, length: int, page_size: int) -> list[bytes]:
        """The prefix cache's keys for the full pages among the first `length` tokens."""
        size, pages = page_size * TOKEN_BYTES, min(length, len(self) - self._overlap) // page_size
        reach = size + self._overlap * TOKEN_BYTES
        for page in range(len(self._keys), pages):
            key = (b"" if page else self._salt) + self.tokens[page * size : page * size + reach]
            self._keys.append(key + self._output_mark if (page + 1) * page_size > self.prompt_length else key)
        return self._keys[:pages]

    def reusable_keys(self, page_size: int) -> list[bytes]:
        """The last token is always computed, for its logits. No page remembers how its tokens were routed."""
        computes_all = self.scores_prompt or (self.routing is not None and not self.answered)
        return [] if computes_all else self.page_keys(len(self) - 1, page_size)

    def admission(self, row: int) -> Admission:
        sampling = self.sampling
        if sampling.prompt_logprobs is not None and self.answered:
            sampling = msgspec.structs.replace(sampling, prompt_logprobs=None)
        return Admission(
            row=row,
            token_ids=bytes(self.tokens),
            prompt_length=self.prompt_length,
            sampling=sampling,
            stop_token_ids=self.stop_token_ids,
            shared_tokens=self.shared_tokens,
        )


def find_fault(request: Request, job: Job) -> str | None:
    """Why `request` cannot run on this model, if it cannot."""
    vocabulary, groups, sampling = job.model.vocab_size, job.layout.attn_dp_size, request.sampling
    if not 0 <= request.id < 2**63:
        return f"The request id {request.id} is out of range."
    if not request.token_ids or len(request.token_ids) % TOKEN_BYTES:
        return "The prompt must hold at least one token."
    prompt = unpack(request.token_ids)
    for name, ids in (
        ("The prompt", (int(prompt.min()), int(prompt.max()))),
        ("stop_token_ids", sampling.stop_token_ids),
        ("logit_bias", sampling.logit_bias),
    ):
        for token in ids or ():
            if not 0 <= token < vocabulary:
                return f"{name} has the token id {token}, but the vocabulary runs from 0 to {vocabulary - 1}."
    for name, count in (("logprobs", sampling.logprobs), ("prompt_logprobs", sampling.prompt_logprobs)):
        if count is not None and count > vocabulary:
            return f"{name} asks for {count} tokens, but the vocabulary has {vocabulary}."
    if sampling.return_routed_experts and not job.settings.enable_return_routed_experts:
        return "return_routed_experts needs the job to be started with --enable-return-routed-experts."
    if request.dp_rank is not None and not 0 <= request.dp_rank < groups:
        return f"There is no data-parallel rank {request.dp_rank}: they run from 0 to {groups - 1}."
    return None


def find_length_fault(sequence: Sequence, context_length: int) -> str | None:
    prompt, wanted = sequence.prompt_length, sequence.sampling.max_tokens
    if max(len(sequence) + 1, prompt + (wanted or 0)) <= context_length:
        return None
    return (
        f"The maximum context length is {context_length} tokens, but the request needs {prompt + (wanted or 1)}: "
        f"{prompt} in the prompt and {wanted or 'at least 1'} for the output. Shorten the prompt or lower max_tokens."
    )

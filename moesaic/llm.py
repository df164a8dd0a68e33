"""The engine as a Python object, with no HTTP."""

import contextlib
import dataclasses
import itertools
import numbers
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import numpy.typing as npt

from moesaic.config.checks import check_fields
from moesaic.config.errors import ConfigError
from moesaic.config.model import ModelSpec
from moesaic.config.settings import Settings
from moesaic.frontend.errors import EngineError, RequestError
from moesaic.frontend.generation import Generation
from moesaic.frontend.info import describe_job
from moesaic.frontend.input_processor import InputProcessor
from moesaic.frontend.output_parser import Expected, OutputParser
from moesaic.frontend.parsing.events import Content, Reasoning
from moesaic.launch.local import LocalJob
from moesaic.protocol import weights as rollouts
from moesaic.protocol.commands import StartProfile, StopProfile
from moesaic.protocol.experts import DumpRecord, FetchPlacement, StartRecord, StopRecord
from moesaic.protocol.requests import (
    Abort,
    Action,
    Call,
    Fatal,
    FromScheduler,
    Outputs,
    Reply,
    Status,
    Submit,
    ToScheduler,
)
from moesaic.protocol.sampling import SamplingParams, TokenLogprobs, unpack_logprobs
from moesaic.protocol.transport import Link

Prompt: TypeAlias = str | Sequence[int]
Conversation: TypeAlias = Sequence[Mapping[str, Any]]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
DpRanks: TypeAlias = int | Sequence[int | None] | None

_CHECK_SECONDS = 0.2  # how long a silent job goes unchecked


@dataclasses.dataclass(frozen=True, slots=True)
class Completion:
    text: str  # empty without a tokenizer, or with detokenize=False
    token_ids: list[int]  # with the stop token, if one ended it
    prompt_token_ids: list[int]
    finish_reason: str  # "stop" or "length"; "abort" if a pause ended it
    cached_tokens: int  # of the prompt, found in the prefix cache
    logprobs: list[TokenLogprobs] | None  # one for each of token_ids
    prompt_logprobs: list[TokenLogprobs] | None  # one for each prompt token but the first
    reasoning: str = ""  # from `chat`: what the model thought before `text`
    weight_version: str | None = None  # of the last token
    # [all tokens but the last, layers, top k], with the prompt's
    routed_experts: npt.NDArray[np.int32] | None = dataclasses.field(default=None, compare=False)


def _completion(generation: Generation, model: ModelSpec) -> Completion:
    sampling = generation.request.sampling
    return Completion(
        text=generation.take_text(),
        token_ids=generation.token_ids,
        prompt_token_ids=generation.prompt_token_ids,
        finish_reason=str(generation.finish_reason),
        cached_tokens=generation.cached_tokens,
        logprobs=None if sampling.logprobs is None else generation.logprobs,
        prompt_logprobs=None if sampling.prompt_logprobs is None else list(unpack_logprobs(generation.prompt_logprobs)),
        weight_version=generation.weight_version,
        routed_experts=generation.routing(model) if sampling.return_routed_experts else None,
    )


def _unwrapped(values: Any) -> Any:
    """Arrays and tensors as lists."""
    return values.tolist() if hasattr(values, "tolist") else values


def _tag_list(tags: Any) -> Any:
    """Anything else is left for the check of the call's fields."""
    return list(tags) if isinstance(tags, tuple | set) else tags


def _one_each(value: Any, count: int, name: str) -> Sequence[Any]:
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise RequestError(f"There are {count} prompts but {len(value)} {name}. Give one, or one for each prompt.")
    return value


class LLM:
    """Starts a job on this node and waits until it is ready. The keywords are the flags of `moesaic serve`."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        if unknown := settings.keys() - set(Settings.__struct_fields__):
            raise ConfigError(
                f"LLM has no setting {min(unknown)!r}. It takes: {', '.join(Settings.__struct_fields__)}."
            )
        self._job = LocalJob(Settings(model=os.fspath(model), **settings))
        self._link: Link[ToScheduler, FromScheduler] = Link(self._job.address, b"llm", FromScheduler)
        self._lock = threading.Lock()  # one socket, so calls from several threads take turns
        # A pause and what follows it must get past a thread that waits for its completions.
        self._rollout_link: Link[ToScheduler, FromScheduler] = Link(self._job.address, b"rollouts", FromScheduler)
        self._rollout_lock = threading.Lock()
        self._paused_by: threading.Thread | None = None
        self._call_ids = itertools.count()
        self._closed, self._owner = False, os.getpid()
        self._closers = contextlib.ExitStack()
        self._closers.callback(self._job.close)
        self._closers.callback(self._link.close)
        self._closers.callback(self._rollout_link.close)
        try:
            self._input_processor = InputProcessor(self._job.job)
            self._closers.callback(self._input_processor.close)
            if settings.get("chat_template") and self._input_processor.tokenizer is not None:
                self._input_processor.chat_template.compile()
            status = self._call("status").status
            while not (status.ready and status.capacity):
                if isinstance(message := self._receive(self._link), Status):
                    status = message
            self._context_length = status.capacity.context_length
        except BaseException:
            self.close()
            raise

    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, *, dp_rank: DpRanks = None
    ) -> list[Completion]:
        """Complete one prompt or many, each text or token ids. The results are in the prompts' order."""
        self._check_open()
        batch = _unwrapped(prompts)
        if isinstance(batch, str) or (batch and isinstance(batch[0], numbers.Number)):
            batch = [batch]
        return self._run([self._input_processor.encode(_unwrapped(prompt)) for prompt in batch], params, dp_rank)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        dp_rank: DpRanks = None,
    ) -> list[Completion]:
        """Answer one conversation or many. Without `params`, an answer runs until the model ends it."""
        self._check_open()
        batch: Any = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        template = self._input_processor.chat_template
        prompts = [template.prompt(one, tools, chat_template_kwargs) for one in batch]
        params = params or SamplingParams(max_tokens=None, **self._input_processor.sampling_defaults)
        encoded = [self._input_processor.encode(prompt.text, add_special_tokens=False) for prompt in prompts]
        states = [(prompt.thinking, prompt.may_think) for prompt in prompts]
        answers = []
        for done, (thinking, _) in zip(self._run(encoded, params, dp_rank, states), states, strict=True):
            events = OutputParser(Expected(reasons=template.reasons, thinking=thinking)).feed(done.text, last=True)
            text = "".join(event.text for event in events if isinstance(event, Content))
            reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
            answers.append(dataclasses.replace(done, text=text, reasoning=reasoning))
        return answers

    def flush_cache(self) -> None:
        """Empty the prefix cache."""
        self._call("flush_cache")

    def start_profile(self, **options: Any) -> None:
        """The options are those of `/start_profile`."""
        check_fields(command := StartProfile(**options), str)
        self._call(command)

    def stop_profile(self) -> str:
        """Returns the folder that holds the traces."""
        return str(self._call(StopProfile()).result["path"])

    def start_expert_distribution_record(self) -> None:
        self._call(StartRecord())

    def stop_expert_distribution_record(self) -> None:
        self._call(StopRecord())

    def dump_expert_distribution_record(self, format: Literal["pt", "json"] = "pt") -> str:
        """Returns the file's path."""
        check_fields(call := DumpRecord(format), str)
        return str(self._call(call).result["path"])

    def expert_placement(self) -> dict[str, Any]:
        """The placement in use. Saved as JSON, it suits `init_expert_location`."""
        return self._call(FetchPlacement()).result

    def pause_generation(self, mode: Literal["abort", "retract", "in_place"] = "abort") -> None:
        """`mode` says what becomes of other threads' requests."""
        self._rollout_call(rollouts.Pause(mode))
        self._paused_by = threading.current_thread()

    def continue_generation(self) -> None:
        self._rollout_call(rollouts.Continue())

    def release_memory_occupation(self, tags: Sequence[rollouts.MemoryTag] | None = None) -> None:
        """By default all of it. Other threads' requests wait until all is resumed."""
        self._rollout_call(rollouts.ReleaseMemory(_tag_list(tags)))
        self._paused_by = threading.current_thread()

    def resume_memory_occupation(self, tags: Sequence[rollouts.MemoryTag] | None = None) -> None:
        self._rollout_call(rollouts.ResumeMemory(_tag_list(tags)))

    def update_weights_from_disk(self, model_path: str | os.PathLike[str], weight_version: str | None = None) -> None:
        self._rollout_call(rollouts.UpdateFromDisk(os.path.abspath(model_path), weight_version))

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = rollouts.DEFAULT_GROUP,
        backend: Literal["nccl", "gloo"] = "nccl",
    ) -> None:
        """Returns once the trainer has joined too."""
        call = rollouts.JoinTrainer(master_address, master_port, rank_offset, world_size, group_name, backend)
        self._rollout_call(call)

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[object],
        shapes: Sequence[Sequence[int]],
        group_name: str = rollouts.DEFAULT_GROUP,
        weight_version: str | None = None,
    ) -> None:
        """Returns once the trainer has broadcast these tensors. `dtypes` are torch's, or their names."""
        tensors = list(names), list(map(str, dtypes)), list(map(list, shapes))
        self._rollout_call(rollouts.UpdateFromTrainer(*tensors, group_name, weight_version))

    def destroy_weights_update_group(self, group_name: str = rollouts.DEFAULT_GROUP) -> None:
        self._rollout_call(rollouts.LeaveTrainer(group_name))

    def get_weight_version(self) -> str:
        return self._call("status", self._rollout_link).status.weight_version

    def server_info(self) -> dict[str, Any]:
        """What `/server_info` shows: settings, backends, ranks, capacity, loads and counters."""
        return describe_job(self._job.job, self._call("status").status)

    def close(self) -> None:
        self._closed = True
        if os.getpid() == self._owner:
            self._closers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(
        self,
        prompts: list[list[int]],
        params: Params,
        dp_rank: DpRanks,
        reasoning: list[tuple[bool, bool]] | None = None,
    ) -> list[Completion]:
        """`reasoning` is for chat: each prompt's `thinking` and `may_think`."""
        if self._paused_by is threading.current_thread():
            raise EngineError("Generation is paused. Call continue_generation, or resume all memory, first.")
        samplings = _one_each(
            params or SamplingParams(**self._input_processor.sampling_defaults), len(prompts), "params"
        )
        if not all(isinstance(sampling, SamplingParams) for sampling in samplings):
            raise TypeError("params must be a SamplingParams or a list of them.")
        ranks, states = _one_each(dp_rank, len(prompts), "DP ranks"), reasoning or [(False, False)] * len(prompts)
        tags = self._input_processor.markup_ids[0] if reasoning else frozenset()
        generations = [
            self._input_processor.admit(
                prompt, sampling, self._context_length, dp_rank=rank, shown_ids=tags, reasoning=state
            )
            for prompt, sampling, rank, state in zip(prompts, samplings, ranks, states, strict=True)
        ]
        unfinished = {generation.request.id: generation for generation in generations}
        with self._lock:
            try:
                self._check_open()
                self._link.send(Submit([generation.request for generation in generations]))
                while unfinished:
                    if isinstance(message := self._receive(self._link), Outputs):
                        self._deliver(message, unfinished)
            finally:
                if unfinished and not self._closed:
                    self._link.send(Abort(list(unfinished)))
        return [_completion(generation, self._job.job.model) for generation in generations]

    def _deliver(self, message: Outputs, unfinished: dict[int, Generation]) -> None:
        for output in message.outputs:
            if (generation := unfinished.get(output.id)) is None:
                continue  # it was aborted, and this was already on its way
            generation.add(output)
            if generation.error is not None:
                raise generation.error
            if generation.finish_reason is not None:
                del unfinished[output.id]
                if output.finish_reason is None:
                    self._link.send(Abort([output.id]))

    def _rollout_call(self, call: rollouts.RolloutCall) -> None:
        check_fields(call, str)
        if not self._call(call, self._rollout_link).status.paused:
            self._paused_by = None

    def _call(self, action: Action, link: Link[ToScheduler, FromScheduler] | None = None) -> Reply:
        self._check_open()
        link = link or self._link
        with self._lock if link is self._link else self._rollout_lock:
            self._check_open()
            link.send(call := Call(next(self._call_ids), action))
            while not (isinstance(reply := self._receive(link), Reply) and reply.id == call.id):
                pass
        if reply.error is not None:
            raise EngineError(reply.error)
        return reply

    def _check_open(self) -> None:
        if os.getpid() != self._owner:
            raise EngineError(
                "This LLM belongs to the process that made it, and a forked child cannot use it. "
                "Call it from that process, or use `moesaic serve`."
            )
        if self._closed:
            raise EngineError("This LLM is closed.")

    def _receive(self, link: Link[ToScheduler, FromScheduler]) -> FromScheduler:
        while not link.poll(_CHECK_SECONDS):
            self._job.check()
        message = link.receive()
        if isinstance(message, Fatal):
            self._job.check()
            raise EngineError(message.message)
        return message

"""What the routes that generate have in common: sampling fields in, choices out."""

import abc
import itertools
import time
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from moesaic.frontend import grammars, limits
from moesaic.frontend.errors import RequestError
from moesaic.frontend.generation import Generation
from moesaic.frontend.info import served_name
from moesaic.frontend.input_processor import InputProcessor
from moesaic.frontend.tokenizer import Tokenizer
from moesaic.protocol.sampling import SamplingParams
from moesaic.server.bodies import OpenAIBody, Sampling, read_json

_SAME_NAMES = tuple(name for name in Sampling.__struct_fields__ if name in SamplingParams.__struct_fields__)


class Context(msgspec.Struct, frozen=True):
    """What a route needs beside its body."""

    input_processor: InputProcessor
    context_length: int
    dp_rank: int | None = None

    def check_model(self, name: str | None) -> None:
        job = self.input_processor.job
        served = served_name(job)
        if name and name not in (served, *(job.settings.served_model_aliases or ())):
            raise RequestError(
                f"The model {name[:200]!r} is not served here. Use {served!r}.", "model", 404, "model_not_found"
            )

    def sampling(self, body: Sampling, **fields: Any) -> SamplingParams:
        """The checkpoint's defaults, under the body's fields, under `fields`."""
        given = {name: value for name in _SAME_NAMES if (value := getattr(body, name)) is not None}
        given["stop"] = [stop for stop in ([body.stop] if isinstance(body.stop, str) else body.stop or ()) if stop]
        return SamplingParams(**(self.input_processor.sampling_defaults | given | fields))

    def truncated(self, token_ids: list[int], kept: int | None, max_tokens: int | None) -> list[int]:
        """The last `kept` tokens, or with -1 as many as leave room for the output."""
        if kept == 0:
            raise RequestError("truncate_prompt_tokens must be at least 1, or -1.", "truncate_prompt_tokens")
        kept = max(self.context_length - (max_tokens or 1), 1) if kept == -1 else kept
        return token_ids if kept is None else token_ids[-kept:]

    def admit(self, token_ids: list[int], body: Sampling, sampling: SamplingParams, **options: Any) -> list[Generation]:
        """The `n` generations of one prompt."""
        options = {"dp_rank": self.dp_rank, "keep_stop": body.include_stop_str_in_output or body.no_stop_trim} | options
        generations = [self.input_processor.admit(token_ids, sampling, self.context_length, **options)]
        for index in range(1, body.n):
            if sampling.seed is not None:  # choices must differ, yet repeat with the seed
                sampling = msgspec.structs.replace(sampling, seed=(sampling.seed + index * 0x9E3779B97F4A7C15) % 2**63)
            generations.append(self.input_processor.admit(token_ids, sampling, self.context_length, **options))
        return generations


def check_batch(sequences: int, prompt_tokens: int = 0) -> None:
    if not 1 <= sequences <= limits.SEQUENCES:
        raise RequestError(f"Prompts times n must be from 1 to {limits.SEQUENCES}, not {sequences}.", "prompt")
    if prompt_tokens > limits.PROMPT_TOKENS:
        raise RequestError(f"Prompt tokens times n must be at most {limits.PROMPT_TOKENS}. Send fewer.", "prompt")


def texts_of(tokenizer: Tokenizer, prompts: Sequence[str | list[int]], skip_special_tokens: bool, n: int) -> list[str]:
    """For a reply that holds each `n` times. A token may stand for hundreds of bytes, so they are measured first."""
    sizes = (len(one) if isinstance(one, str) else sum(len(tokenizer.piece(token)) for token in one) for one in prompts)
    if n * sum(sizes) > limits.ECHOED_BYTES:
        message = f"A reply may hold at most {limits.ECHOED_BYTES // 2**20} MiB of the request's own text. Send less."
        raise RequestError(message, cause="too_large")
    return [one if isinstance(one, str) else tokenizer.decode(one, skip_special_tokens) for one in prompts]


def split_prompts(value: str | Sequence[Any], param: str) -> tuple[list[Any], bool]:
    """The prompts in a field that holds one or a list, and whether it was a list."""
    if isinstance(value, str):
        return [value], False
    # By slices, so that other threads get their turns.
    kinds = {kind for at in range(0, len(value), 2**16) for kind in set(map(type, value[at : at + 2**16]))}
    if kinds <= {int}:
        return [value], False
    if int in kinds:
        raise RequestError(f"{param} mixes token ids with whole prompts.", param)
    return list(value), True


def schema_rule(schema: dict[str, Any] | str) -> str:
    fields = read_json(schema.encode(), "The JSON schema") if isinstance(schema, str) else schema
    grammars.check_size(len(msgspec.json.encode(fields)))  # twenty times as fast as writing the rule
    return grammars.json_rule(fields)


def answer_rule(body: OpenAIBody) -> str | None:
    """The form that the answer must take, however the request spells it."""
    rules = [] if body.regex is None else [grammars.regex_rule(body.regex)]
    if (form := body.response_format) and form.type == "json_object":
        rules.append(schema_rule({"type": "object"}))
    elif form and form.type == "json_schema":
        if form.json_schema is None:
            raise RequestError("response_format needs json_schema.schema.", "response_format")
        rules.append(schema_rule(form.json_schema.schema))
    if outputs := body.structured_outputs:
        rules += [schema_rule({"type": "object"})] if outputs.json_object else []
        rules += [] if outputs.json is None else [schema_rule(outputs.json)]
        rules += [] if outputs.regex is None else [grammars.regex_rule(outputs.regex)]
        rules += [] if outputs.choice is None else [grammars.choice_rule(outputs.choice)]
    if len(rules) > 1:
        raise RequestError("Give only one of response_format, regex and structured_outputs.", "response_format")
    return rules[0] if rules else None


def finite(logprob: float) -> float:
    """JSON has no infinity; this is OpenAI's stand-in."""
    return max(logprob, -9999.0)


class JsonList:
    """A long list, encoded as it grows. As objects it would take ten times the memory, and one long pause to encode."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self._pieces: list[bytes] = []
        self.extend(items)

    def extend(self, items: Iterable[Any]) -> None:
        rest = iter(items)
        while piece := list(itertools.islice(rest, 64)):
            self._pieces.append(msgspec.json.encode(piece)[1:-1])

    def raw(self) -> msgspec.Raw:
        return msgspec.Raw(b"[%b]" % b",".join(self._pieces))


class Answer(abc.ABC):
    """One request's response, whole or as a stream of events."""

    end_of_stream = b"data: [DONE]\n\n"

    def __init__(self, generations: list[Generation], streamed: bool) -> None:
        self.generations = generations
        self.streamed = streamed
        self.ids: list[str] = []  # by which the reply names itself, and so `/abort_request` may name it

    @abc.abstractmethod
    def whole(self) -> Any: ...

    @abc.abstractmethod
    def event(self, index: int) -> Any:
        """What is new in one generation, or None."""

    def first_events(self) -> Iterable[Any]:
        return ()

    def last_events(self) -> Iterable[Any]:
        return ()

    def frame(self, event: Any) -> bytes:
        """An event as server-sent text."""
        return b"data: %b\n\n" % msgspec.json.encode(event)

    def failure_event(self, error_body: dict[str, Any]) -> Any:
        """What ends a stream that fails once it has begun."""
        return error_body


def _version_of(generation: Generation) -> dict[str, Any]:
    """Where SGLang has it."""
    return {"metadata": {"weight_version": generation.weight_version}} if generation.weight_versions else {}


class OpenAIAnswer(Answer):
    """OpenAI's envelope around the choices that a subclass writes."""

    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, context: Context, body: OpenAIBody, generations: list[Generation]) -> None:
        super().__init__(generations, body.stream)
        self.input_processor = context.input_processor
        self.sent_tokens = [0] * len(generations)
        self._n = body.n
        # Without a tokenizer the ids are the whole answer.
        self.returns_token_ids = body.return_token_ids or context.input_processor.tokenizer is None
        self._final_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._running_usage = bool(body.stream_options and body.stream_options.continuous_usage_stats)
        self._envelope = {
            "id": self.id_prefix + uuid.uuid4().hex,
            "object": self.chunk_kind if body.stream else self.whole_kind,
            "created": int(time.time()),
            "model": served_name(context.input_processor.job),
        } | ({"usage": None} if self._final_usage else {})
        self.ids = [str(self._envelope["id"])]

    @abc.abstractmethod
    def choice(self, index: int, start: int) -> dict[str, Any] | None:
        """A generation from token `start` on, or None if there is nothing to say yet."""

    def whole(self) -> dict[str, Any]:
        choices = [self._take(index) for index in range(len(self.generations))]
        usage = self._usage(self.generations, self._n)
        return self._envelope | {"choices": choices, "usage": usage} | _version_of(self.generations[0])

    def event(self, index: int) -> dict[str, Any] | None:
        choice = self._take(index)
        if choice is None:
            return None
        event = self.wrap(choice)
        if self.generations[index].finish_reason is not None:
            event |= _version_of(self.generations[index])
        if self._running_usage:
            event["usage"] = self._usage(self.generations[index : index + 1], 1)
        return event

    def last_events(self) -> Iterable[Any]:
        if self._final_usage:
            yield self._envelope | {"choices": [], "usage": self._usage(self.generations, self._n)}

    def wrap(self, choice: dict[str, Any]) -> dict[str, Any]:
        return {**self._envelope, "choices": [choice]}

    def _take(self, index: int) -> dict[str, Any] | None:
        generation, start = self.generations[index], self.sent_tokens[index]
        choice = self.choice(index, start)
        if choice is not None:
            self.sent_tokens[index] = len(generation.token_ids)
            if self.returns_token_ids:
                choice["token_ids"] = generation.token_ids[start:]
            if generation.finish_reason is not None:
                choice["matched_stop"] = generation.matched_stop
        return choice

    def _usage(self, generations: list[Generation], n: int) -> dict[str, Any]:
        prompt = sum(len(generation.prompt_token_ids) for generation in generations[::n])
        completion = sum(len(generation.token_ids) for generation in generations)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(one.cached_tokens for one in generations[::n])},
        }

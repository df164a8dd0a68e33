"""Turns what a user asks for into checked requests. The API and `LLM` both start here."""

import functools
import itertools
from array import array
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from moesaic.config.errors import ConfigError
from moesaic.config.files import read_optional_json
from moesaic.config.job import Job
from moesaic.frontend import grammars, limits
from moesaic.frontend.chat_template import ChatTemplate
from moesaic.frontend.detokenizer import Detokenizer
from moesaic.frontend.errors import RequestError
from moesaic.frontend.formats import THINK_CLOSE, THINK_OPEN
from moesaic.frontend.generation import Generation
from moesaic.frontend.reasoning import ReasoningSpan
from moesaic.frontend.tokenizer import Tokenizer
from moesaic.protocol.requests import Request
from moesaic.protocol.sampling import SamplingParams
from moesaic.sandbox.checker import Checker
from moesaic.sandbox.messages import refusal


def read_sampling_defaults(model_dir: str) -> dict[str, Any]:
    """What the model's makers recommend in generation_config.json, for requests that do not say."""
    path = Path(model_dir, "generation_config.json")
    config = read_optional_json(path)
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    defaults = {name: config[name] for name in names if config.get(name) is not None}
    try:
        SamplingParams(**defaults)
    except ConfigError as error:
        raise ConfigError(f"In {path}, {error}") from None
    return defaults


class InputProcessor:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.tokenizer = None if job.settings.skip_tokenizer_init else Tokenizer(job.model_dir)
        self._template = ChatTemplate(job, self.tokenizer.named_tokens if self.tokenizer else {})
        self.sampling_defaults = read_sampling_defaults(job.model_dir)
        # A fine-tune often names the token that ends its turns in the tokenizer's files alone.
        eos = self.tokenizer.eos_id if self.tokenizer else None
        self._extra_eos = None if eos in job.model.eos_token_ids or (eos or 0) >= job.model.vocab_size else eos
        self._ids = itertools.count()
        self._checker = Checker()

    def close(self) -> None:
        self._checker.close()

    def need_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{purpose} needs a tokenizer, but the engine was started with --skip-tokenizer-init.")
        return self.tokenizer

    @property
    def chat_template(self) -> ChatTemplate:
        self.need_tokenizer("Chat")
        return self._template

    @property
    def parsers(self) -> dict[str, str | None]:
        """The parsers in use, named or chosen from the checkpoint."""
        reasoning = "think" if self._template.reasons else None
        return {"tool_call_parser": self._template.tool_parser, "reasoning_parser": reasoning}

    @functools.cached_property
    def markup_ids(self) -> tuple[frozenset[int], frozenset[int]]:
        """The added tokens that mark reasoning, and those that mark tool calls."""
        form, added = self._template.tool_format, self.need_tokenizer("Chat").added_ids
        tags = (THINK_OPEN, THINK_CLOSE) if self._template.reasons else ()
        return (
            frozenset(added[tag] for tag in tags if tag in added),
            frozenset(index for token, index in added.items() if form and form.uses(token)),
        )

    def check_grammar(self, grammar: str) -> None:
        """Raise RequestError unless it can be enforced. This may wait, so keep it off the event loop."""
        grammars.check_size(len(grammar.encode()))
        if (error := self._checker.find_error(grammar)) is not None:
            raise RequestError(refusal(error), cause="grammar")

    def token_label(self, token_id: int) -> str:
        """A name that no other token has: its text, or OpenAI's spelling of part of a character."""
        piece = self.tokenizer.piece(token_id) if self.tokenizer else b""
        try:
            return piece.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def encode(self, prompt: str | Sequence[int], add_special_tokens: bool = True, must_fit: bool = True) -> list[int]:
        """Tokenising takes 150 bytes of memory for each byte, so a text that is far too long is refused before that.

        Without `must_fit`, that is only a text over the limit in bytes, however many tokens it has.
        """
        if not isinstance(prompt, str):
            return list(prompt)
        tokenizer, context = self.need_tokenizer("A text prompt"), self.job.context_length
        most = max(limits.PROMPT_BYTES, limits.PROMPT_BYTES_PER_TOKEN * context)
        if len(prompt) > most or len(prompt.encode(errors="replace")) > most:
            raise _too_long(context, f"is over the limit of {most} bytes. Shorten it.")
        if must_fit and tokenizer.clearly_exceeds(prompt, context):
            raise _too_long(context, "has more than that. Shorten it.")
        return tokenizer.encode(prompt, add_special_tokens)

    def pack(self, token_ids: Collection[int], param: str) -> bytes:
        """The ids as int32, once they are known to be in the vocabulary."""
        size = self.job.model.vocab_size
        try:
            packed = array("I", token_ids)  # which refuses negative ids, and fills three times as fast as "i"
            if np.frombuffer(packed, np.uint32).max(initial=0) < size:
                return packed.tobytes()
        except (TypeError, OverflowError):
            pass
        bad = next(token for token in token_ids if not (isinstance(token, int | np.integer) and 0 <= token < size))
        raise RequestError(f"{param} holds {bad!r}, but token ids are integers from 0 to {size - 1}.", param)

    def admit(
        self,
        token_ids: list[int],
        sampling: SamplingParams,
        context_length: int,
        *,
        priority: int = 0,
        cache_salt: str = "",
        dp_rank: int | None = None,
        shown_ids: frozenset[int] = frozenset(),
        keep_stop: bool = False,
        prompt_only: bool = False,
        reasoning: tuple[bool, bool] = (False, False),
    ) -> Generation:
        """Check one request. `shown_ids` are special tokens that stay in the text, for a parser to find.

        `reasoning` is a chat prompt's `thinking` and `may_think`: constraints and stop strings apply after that.
        """
        _check_length(len(token_ids), sampling, context_length)
        packed = self.pack(token_ids, "prompt")
        for name in ("stop_token_ids", "logit_bias"):
            if named_ids := getattr(sampling, name):
                self.pack(named_ids, name)
        groups = self.job.layout.attn_dp_size
        if dp_rank is not None and not (isinstance(dp_rank, int) and 0 <= dp_rank < groups):
            raise RequestError(f"The DP rank must be from 0 to {groups - 1}, not {dp_rank!r}.", "dp_rank")

        if sampling.json_schema is not None or sampling.regex or sampling.grammar:
            sampling = self._constrained(sampling, reasoning)
        if self._extra_eos is not None and not sampling.ignore_eos:
            stop_ids = [*(sampling.stop_token_ids or ()), self._extra_eos]
            sampling = msgspec.structs.replace(sampling, stop_token_ids=stop_ids)
        stops = [sampling.stop] if isinstance(sampling.stop, str) else sampling.stop or []
        stream = None
        if stops:
            self.need_tokenizer("A stop string")
            if not sampling.detokenize:
                raise RequestError("A stop string needs detokenize=True.", "stop")
            sampling = msgspec.structs.replace(sampling, stop=None)
        if self.tokenizer is not None and sampling.detokenize:
            skipped: frozenset[int] = self.tokenizer.special_ids if sampling.skip_special_tokens else frozenset()
            form = self._template.tool_format
            span = ReasoningSpan(reasoning[0], form.openers if form else ()) if any(reasoning) else None
            stream = Detokenizer(self.tokenizer, skipped - shown_ids if shown_ids else skipped, stops, keep_stop, span)
        request = Request(
            id=next(self._ids),
            token_ids=packed,
            sampling=sampling,
            priority=priority,
            cache_salt=cache_salt,
            dp_rank=dp_rank,
        )
        if sampling.grammar is not None:
            self.check_grammar(sampling.grammar)
        return Generation(request, token_ids, stream, prompt_only)

    def _constrained(self, sampling: SamplingParams, reasoning: tuple[bool, bool]) -> SamplingParams:
        self.need_tokenizer("Structured output")
        if sampling.ignore_eos or sampling.min_tokens:
            raise RequestError("Structured output ends when it is whole, so ignore_eos and min_tokens cannot apply.")
        if not self.job.model.eos_token_ids:
            raise RequestError("Structured output needs the checkpoint to have an eos_token_id in its vocabulary.")
        rule = grammars.regex_rule(sampling.regex) if sampling.regex else grammars.json_rule(sampling.json_schema or {})
        grammar = sampling.grammar or grammars.build_grammar(rule, thinking=reasoning[0], may_think=reasoning[1])
        # The grammar reads special tokens as their text, so the text must keep them.
        return msgspec.structs.replace(
            sampling, json_schema=None, regex=None, grammar=grammar, skip_special_tokens=False
        )


def _check_length(prompt_tokens: int, sampling: SamplingParams, context_length: int) -> None:
    if prompt_tokens == 0:
        raise RequestError("The prompt is empty.", "prompt")
    wanted = sampling.max_tokens or sampling.min_tokens or 1
    if prompt_tokens + wanted > context_length:
        advice = "Shorten the prompt or lower max_tokens."
        raise _too_long(context_length, f"has {prompt_tokens} and the output needs room for {wanted}. {advice}")


def _too_long(context_length: int, problem: str) -> RequestError:
    # Clients look for these words to know that they should shorten the conversation.
    message = f"This model's maximum context length is {context_length} tokens, but the prompt {problem}"
    return RequestError(message, "prompt", code="context_length_exceeded")

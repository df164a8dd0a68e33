"""One request's result, built up from the scheduler's outputs."""

import numpy as np
import numpy.typing as npt

from moesaic.config.model import ModelSpec
from moesaic.frontend.detokenizer import Detokenizer
from moesaic.frontend.errors import EngineError, RequestError, error_for
from moesaic.protocol.requests import FinishReason, Output, Request
from moesaic.protocol.sampling import TokenLogprobs
from moesaic.protocol.steps import unpack


class Generation:
    """With `prompt_only` the one token that scoring a prompt has to sample is dropped."""

    def __init__(
        self, request: Request, prompt_token_ids: list[int], stream: Detokenizer | None, prompt_only: bool = False
    ) -> None:
        self.request = request
        self.prompt_token_ids = prompt_token_ids
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[bytes] = []  # for `unpack_logprobs`
        self.cached_tokens = 0
        self.weight_versions: list[tuple[str, int]] = []  # each with the number of the first token that it made
        self.routed_experts = bytearray()
        self.finish_reason: FinishReason | None = None
        self.matched_stop: str | int | None = None  # the string or token that ended it
        self.error: RequestError | EngineError | None = None
        self._stream = stream
        self._prompt_only = prompt_only
        self._untaken: list[str] = []

    def add(self, output: Output) -> None:
        """Take in an output. If that finishes the generation before the scheduler does, the caller sends an abort."""
        if not self.token_ids:
            self.cached_tokens = output.cached_tokens
            self.prompt_logprobs = output.prompt_logprobs or []
        if output.weight_version is not None:
            self.weight_versions.append((output.weight_version, len(self.token_ids)))
        self.routed_experts += output.routed_experts
        self.finish_reason = output.finish_reason
        if self.finish_reason == "error":
            self.error = error_for(output.failure, output.message)
        elif self._prompt_only:
            self.finish_reason = "length"
            return
        elif self.finish_reason == "stop" and output.token_ids:
            self.matched_stop = output.token_ids[-1]
        if self._stream is None:
            self.token_ids += output.token_ids
        else:
            self._read(output.token_ids, self._stream)
        if output.logprobs:
            self.logprobs += output.logprobs[: len(self.token_ids) - len(self.logprobs)]

    @property
    def weight_version(self) -> str | None:
        """Of the last token."""
        return self.weight_versions[-1][0] if self.weight_versions else None

    def routing(self, model: ModelSpec) -> npt.NDArray[np.int32]:
        """[all tokens but the last, layers, top k]"""
        experts = unpack(bytes(self.routed_experts)).reshape(-1, len(model.layers), model.moe.top_k)
        return experts[: len(self.prompt_token_ids) + len(self.token_ids) - 1]

    @property
    def reasoning_tokens(self) -> int:
        return self._stream.reasoning.tokens if self._stream and self._stream.reasoning else 0

    def take_text(self) -> str:
        """The text since the last call."""
        text = "".join(self._untaken)
        self._untaken.clear()
        return text

    def _read(self, token_ids: list[int], stream: Detokenizer) -> None:
        min_tokens = self.request.sampling.min_tokens
        # A stop token is counted and reported, but is no part of the text.
        spoken = token_ids if self.matched_stop is None else token_ids[:-1]
        for token_id in spoken:
            self.token_ids.append(token_id)
            self._untaken.append(stream.push(token_id, len(self.token_ids) >= min_tokens))
            if stream.matched_stop is not None:
                self.finish_reason, self.matched_stop = "stop", stream.matched_stop
                return
        if self.finish_reason is not None:
            self.token_ids += token_ids[len(spoken) :]
            self._untaken.append(stream.finish())

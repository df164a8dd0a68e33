"""Structured output: bars the tokens that a request's grammar does not admit next.

A mask depends on the token before it, so a step with constrained rows waits for the previous step's tokens. Its own
forward pass is queued by then, which keeps the device busy meanwhile. Other steps never wait.
"""

import functools
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from moesaic.config.model import ModelSpec
from moesaic.config.vocabulary import Pieces, load_vocabulary
from moesaic.protocol.steps import Admission, unpack
from moesaic.worker.staging import upload

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

MASK_THREADS = 4


class _Vocabulary:
    """What llguidance asks of a tokenizer. Every token but EOS is plain text, as the API's grammars expect."""

    bos_token_id = None

    def __init__(self, model_dir: str, spec: ModelSpec) -> None:
        self._tokenizer = load_vocabulary(model_dir)
        pieces = Pieces(self._tokenizer)
        self.tokens = [pieces[token] for token in range(spec.vocab_size)]
        self.special_token_ids = list(spec.eos_token_ids)
        self.eos_token_id = spec.eos_token_ids[0]

    def __call__(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)


@dataclass
class _Row:
    matcher: "Future[LLMatcher]"
    # The row's last draw, which the matcher has yet to see: a step's tokens, its place there, and their arrival.
    drawn: tuple[Tensor, int, torch.cuda.Event | None] | None = None


class Grammars:
    def __init__(self, model_dir: str, spec: ModelSpec) -> None:
        self._model_dir, self._spec = model_dir, spec
        self._rows: dict[int, _Row] = {}
        self._compiler = ThreadPoolExecutor(1, "grammar")  # works while the request's prompt is computed

    def prepare(self) -> None:
        """Index the vocabulary in the background, so that the first grammar pauses no step.

        This fails unseen without a tokenizer, and then the API admits no grammar.
        """
        self._compiler.submit(lambda: self._tokenizer)

    def admit(self, request: Admission) -> None:
        self._rows.pop(request.row, None)
        if request.sampling.grammar is not None:
            produced = unpack(request.token_ids)[request.prompt_length :].tolist()
            self._rows[request.row] = _Row(self._compiler.submit(self._start, request.sampling.grammar, produced))

    def mask(self, logits: Tensor, draws: Sequence[tuple[int, int]]) -> None:
        """In place. Each draw is a row of `logits` and a constrained row. A grammar that fails bars every token."""
        from llguidance.numpy import fill_next_token_bitmask_par

        matchers = [self._caught_up(self._rows[row]) for _, row in draws]
        words = np.zeros((len(draws), -(-logits.shape[1] // 32)), np.int32)
        fill_next_token_bitmask_par(self._threads, [(matcher, at) for at, matcher in enumerate(matchers)], words)
        for at, matcher in enumerate(matchers):
            if matcher.is_error():
                words[at] = 0
        index, packed = upload([np.array([at for at, _ in draws]), words], logits.device)
        bits = torch.arange(8, dtype=torch.uint8, device=logits.device)
        barred = (packed.view(torch.uint8)[..., None] >> bits & 1 == 0).flatten(1)[:, : logits.shape[1]]
        logits[index] = logits[index].masked_fill_(barred, -torch.inf)

    def record(self, tokens: Tensor, draws: Sequence[tuple[int, int]], arrived: torch.cuda.Event | None) -> None:
        """`tokens` is the step's host copy, which is whole once `arrived` has passed."""
        for at, row in draws:
            self._rows[row].drawn = tokens, at, arrived

    def _caught_up(self, row: _Row) -> "LLMatcher":
        matcher = row.matcher.result()
        if row.drawn is not None:
            tokens, at, arrived = row.drawn
            if arrived is not None:
                arrived.synchronize()
            # A request that has ended or failed may run one step more, whose token is dropped.
            if (token := int(tokens.numpy()[at])) >= 0:
                matcher.consume_token(token)
        return matcher

    def _start(self, grammar: str, produced: list[int]) -> "LLMatcher":
        from llguidance import LLMatcher

        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)  # its warnings would quote the request
        matcher.consume_tokens(produced)
        return matcher

    @functools.cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        vocabulary = _Vocabulary(self._model_dir, self._spec)
        return LLTokenizer(TokenizerWrapper(vocabulary), eos_token=list(self._spec.eos_token_ids))

    @functools.cached_property
    def _threads(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor(MASK_THREADS)

"""Structured output: bars the tokens that a request's grammar does not admit next.

A mask depends on the token before it, so a step with constrained rows waits for the previous step's tokens. Its own
forward pass is queued by then, which keeps the device busy meanwhile. Other steps never wait. With
speculation it waits for its own drafts too, and a copy of the matcher walks them.
"""

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moesaic.config.model import ModelSpec
from moesaic.config.vocabulary import Pieces, load_vocabulary
from moesaic.protocol.commands import CompileGrammar
from moesaic.protocol.steps import Admission, unpack
from moesaic.worker.staging import upload

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

MASK_THREADS = 4
KEPT_GRAMMARS = 32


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


class _Arriving(NamedTuple):
    """Tokens on their way to the host."""

    tokens: Tensor
    arrived: torch.cuda.Event | None

    def read(self) -> list[int]:
        if self.arrived is not None:
            self.arrived.synchronize()
        return self.tokens.tolist()


@dataclass
class _Row:
    matcher: "Future[LLMatcher]"
    drawn: _Arriving | None = None  # the row's last draws, which the matcher has yet to see
    walked: list[int] = field(default_factory=list)  # the drafts that those draws were held against
    drafts: _Arriving | None = None  # for the next mask


@dataclass
class _Ahead:
    """A matcher that has seen no token, for rows to copy."""

    matcher: "Future[LLMatcher]"
    lent: bool = False

    def renew(self, matcher: "Future[LLMatcher]") -> None:
        self.matcher, self.lent = matcher, False


def _places(draws: Sequence[tuple[int, int]]) -> dict[int, list[int]]:
    """Where each row's draws stand in the list. They are neighbours."""
    places: dict[int, list[int]] = {}
    for place, (_, row) in enumerate(draws):
        places.setdefault(row, []).append(place)
    return places


class Grammars:
    def __init__(self, model_dir: str, spec: ModelSpec) -> None:
        self._model_dir, self._spec = model_dir, spec
        self._rows: dict[int, _Row] = {}
        self._compiler = ThreadPoolExecutor(1, "grammar")  # works while the request's prompt is computed
        self._slow_compiler = ThreadPoolExecutor(1, "slow grammar")  # so that no step waits in line behind it
        self._ahead: dict[str, _Ahead] = {}  # by grammar, the last asked for last

    def prepare(self) -> None:
        """Index the vocabulary in the background, so that the first grammar pauses no step.

        This fails unseen without a tokenizer, and then the API admits no grammar.
        """
        self._compiler.submit(lambda: self._tokenizer)

    def compile_ahead(self, command: CompileGrammar) -> dict[str, bool]:
        kept, grammar = self._ahead, command.grammar
        ahead = kept.pop(grammar, None) or _Ahead(self._slow_compiler.submit(self._compile, grammar))
        for stale in [text for text, one in kept.items() if one.matcher.done()][:-KEPT_GRAMMARS]:
            del kept[stale]
        kept[grammar] = ahead
        return {"compiling": not ahead.matcher.done()}

    def admit(self, request: Admission) -> None:
        self._rows.pop(request.row, None)
        if (grammar := request.sampling.grammar) is not None:
            produced = unpack(request.token_ids)[request.prompt_length :].tolist()
            self._rows[request.row] = _Row(self._compiler.submit(self._start, grammar, self._lend(grammar), produced))

    def mask(self, logits: Tensor, draws: Sequence[tuple[int, int]]) -> None:
        """In place. Each draw is a row of `logits` and a constrained row. A grammar that fails bars every token."""
        from llguidance.numpy import fill_next_token_bitmask_par

        words = np.zeros((len(draws), -(-logits.shape[1] // 32)), np.int32)
        walks = [(self._walk(self._rows[row]), places) for row, places in _places(draws).items()]
        for depth in range(max(len(places) for _, places in walks)):
            matchers = [(each, places[depth]) for walk, places in walks if (each := next(walk, None)) is not None]
            if matchers:
                fill_next_token_bitmask_par(self._threads, matchers, words)
            for matcher, place in matchers:
                if matcher.is_error():
                    words[place] = 0
        index, packed = upload([np.array([at for at, _ in draws]), words], logits.device)
        bits = torch.arange(8, dtype=torch.uint8, device=logits.device)
        barred = (packed.view(torch.uint8)[..., None] >> bits & 1 == 0).flatten(1)[:, : logits.shape[1]]
        logits[index] = logits[index].masked_fill_(barred, -torch.inf)

    def record(self, tokens: Tensor, draws: Sequence[tuple[int, int]], arrived: torch.cuda.Event | None) -> None:
        """`tokens` is the step's host copy, which is whole once `arrived` has passed."""
        for row, places in _places(draws).items():
            self._rows[row].drawn = _Arriving(tokens.narrow(0, draws[places[0]][0], len(places)), arrived)

    def expect(self, drafts: Tensor, rows: Sequence[int], arrived: torch.cuda.Event | None) -> None:
        """`drafts` is [rows, drafts] on the host. The next mask has a draw before each draft, and one after all."""
        for row, own in zip(rows, drafts, strict=True):
            self._rows[row].drafts = _Arriving(own, arrived)

    def _walk(self, row: _Row) -> Iterator["LLMatcher"]:
        """The matcher for each of the row's draws, as far as the grammar admits the drafts."""
        matcher = row.matcher.result()
        for token, draft in zip_longest(row.drawn.read() if row.drawn else (), row.walked):
            # A request that has ended or failed may run one step more, whose token is dropped.
            if token < 0 or not matcher.consume_token(token) or token != draft:
                break
        row.walked, row.drafts = row.drafts.read() if row.drafts else [], None
        yield matcher
        if row.walked and row.walked[0] >= 0:
            matcher = matcher.deep_copy()  # not every grammar can be rolled back
            for draft in row.walked:
                if not matcher.consume_token(draft):
                    return
                yield matcher

    def _lend(self, grammar: str) -> "Future[LLMatcher] | None":
        """Copies share a lexer, which grows and can fail for them all. So a matcher, once lent, is soon replaced."""
        if (ahead := self._ahead.get(grammar)) is None:
            return None
        lent = ahead.matcher
        if not ahead.lent:
            ahead.lent = True
            self._slow_compiler.submit(self._compile, grammar).add_done_callback(ahead.renew)
        return lent

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher

        return LLMatcher(self._tokenizer, grammar, log_level=0)  # its warnings would quote the request

    def _start(self, grammar: str, lent: "Future[LLMatcher] | None", produced: list[int]) -> "LLMatcher":
        matcher = lent.result().deep_copy() if lent else self._compile(grammar)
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

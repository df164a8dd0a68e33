"""Structured output: bars the tokens that a request's grammar does not admit next.

A mask depends on the token before it, so a step with constrained rows waits for the previous step's tokens, and with
speculation for its own drafts. Its forward pass is queued by then, which keeps the device busy meanwhile.

The masks come from sandbox processes, and a step waits only briefly for them. A row whose mask is late draws nothing
until the scheduler retries it. The first rank of the attention group alone decides that, and shares its masks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile, zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moesaic.config.model import ModelSpec
from moesaic.parallel.groups import Group
from moesaic.protocol.steps import Admission, GrammarReport, StepPlan, unpack
from moesaic.sandbox.matchers import Matcher, Matchers
from moesaic.sandbox.messages import Advance, Vocabulary, refusal
from moesaic.worker.staging import upload

# How long a step waits for masks, beyond the time in which the device is busy anyway: at first, and for each mask.
WAIT_SECONDS, WAIT_SECONDS_PER_MASK = 0.01, 0.00025
_POLL_SECONDS = 0.001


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
    matcher: Matcher
    drawn: _Arriving | None = None  # the row's last draws, which the matcher has yet to see
    walked: list[int] = field(default_factory=list)  # the drafts that those draws were held against
    drafts: _Arriving | None = None  # for the next mask
    awaited: bool = True  # no step waits twice for one mask, nor for the mask after a slow one
    barred: bool = False  # it was late or has failed, so the steps that are already planned draw nothing for it


def _places(draws: Sequence[tuple[int, int]]) -> dict[int, list[int]]:
    """Where each row's draws stand in the list. They are neighbours."""
    places: dict[int, list[int]] = {}
    for place, (_, row) in enumerate(draws):
        places.setdefault(row, []).append(place)
    return places


class Grammars:
    def __init__(self, model_dir: str, spec: ModelSpec, group: Group) -> None:
        self._group = group
        self._matchers = Matchers(model_dir, Vocabulary(spec.vocab_size, spec.eos_token_ids))
        self._rows: dict[int, _Row] = {}  # empty on all ranks but the group's first
        self._report = GrammarReport()
        self._only_retries = False

    def read_files(self) -> None:
        if self._group.rank == 0:
            self._matchers.read_files()

    def prepare(self) -> None:
        """Index the vocabulary in the background, so that the first constrained request need not wait for that."""
        if self._group.rank == 0:
            self._matchers.prepare()

    def begin(self, plan: StepPlan) -> None:
        if self._group.rank:
            return
        for row in plan.group.released:
            self._release(row)
        for admission in plan.group.admitted:
            self._admit(admission)
        retried = plan.group.retried
        for row in retried:
            self._rows[row].barred = False
        self._only_retries = bool(retried) and len(retried) == unpack(plan.header.group_tokens).sum()

    def mask(self, logits: Tensor, draws: Sequence[tuple[int, int]]) -> None:
        """In place, and a collective. Each draw is a row of `logits` and a constrained row."""
        words = np.zeros((len(draws), -(-logits.shape[1] // 32)), np.int32)
        rows = {row: places for row, places in _places(draws).items() if row in self._rows}
        rows = {row: places for row, places in rows.items() if not self._rows[row].barred}
        if rows:
            device_done = torch.cuda.current_stream().record_event() if logits.is_cuda else None
            self._compute([self._rows[row] for row in rows], device_done)
        for row, places in rows.items():
            self._take(row, words[places[0] : places[-1] + 1])
        index, packed = upload([np.array([at for at, _ in draws]), words], logits.device)
        packed = self._group.all_reduce(packed, "grammar masks").wait()  # the other ranks add zeros
        bits = torch.arange(8, dtype=torch.uint8, device=logits.device)
        barred = (packed.view(torch.uint8)[..., None] >> bits & 1 == 0).flatten(1)[:, : logits.shape[1]]
        logits[index] = logits[index].masked_fill_(barred, -torch.inf)

    def record(self, tokens: Tensor, draws: Sequence[tuple[int, int]], arrived: torch.cuda.Event | None) -> None:
        """`tokens` is the step's host copy, which is whole once `arrived` has passed."""
        for row, places in _places(draws).items():
            if (state := self._rows.get(row)) and not state.barred:
                state.drawn = _Arriving(tokens.narrow(0, draws[places[0]][0], len(places)), arrived)

    def expect(self, drafts: Tensor, rows: Sequence[int], arrived: torch.cuda.Event | None) -> None:
        """`drafts` is [rows, drafts] on the host. The next mask has a draw before each draft, and one after all."""
        for row, own in zip(rows, drafts, strict=True):
            if (state := self._rows.get(row)) and not state.barred:
                state.drafts = _Arriving(own, arrived)

    def take_report(self) -> GrammarReport | None:
        """The rows that were late or failed since the last call."""
        if not (self._report.late or self._report.errors):
            return None
        report, self._report = self._report, GrammarReport()
        return report

    def _admit(self, request: Admission) -> None:
        self._release(request.row)
        if (grammar := request.sampling.grammar) is None:
            return
        try:
            matcher = self._matchers.open(grammar)
        except OSError as error:
            self._report.errors[request.row] = refusal(f"no process can be started for it ({error.strerror}).")
            return
        self._rows[request.row] = _Row(matcher)
        self._matchers.advance(matcher, Advance(unpack(request.token_ids)[request.prompt_length :].tolist()))

    def _release(self, row: int) -> None:
        if (state := self._rows.pop(row, None)) is not None:
            self._matchers.close(state.matcher)

    def _compute(self, rows: list[_Row], device_done: torch.cuda.Event | None) -> None:
        seconds = WAIT_SECONDS
        for row in rows:
            if row.drawn is None:  # its mask was asked for at its admission, or in the step for which it was late
                continue
            standing = []
            for token, draft in zip_longest(row.drawn.read(), row.walked):
                if token >= 0:  # after a NaN the request runs one step more, whose token is dropped
                    standing.append(token)
                if token != draft:
                    break
            row.walked = list(takewhile(lambda draft: draft >= 0, row.drafts.read())) if row.drafts else []
            row.drawn = row.drafts = None
            self._matchers.advance(row.matcher, Advance(standing, row.walked))
            seconds += row.awaited * (1 + len(row.walked)) * WAIT_SECONDS_PER_MASK
        self._matchers.wait([row.matcher for row in rows if row.awaited or self._only_retries], seconds)
        everyone = [row.matcher for row in rows]
        while device_done is not None and not device_done.query() and not self._matchers.wait(everyone, _POLL_SECONDS):
            pass

    def _take(self, row: int, words: np.ndarray) -> None:
        """Fill in a row's masks. Those that stay zero bar every token."""
        state = self._rows[row]
        if (result := state.matcher.result) is None:
            state.barred, state.awaited = True, False
            self._report.late.append(row)
        elif result.error is not None:
            state.barred = True
            self._report.errors[row] = refusal(result.error)
        else:
            masks = np.frombuffer(result.masks, np.int32).reshape(-1, words.shape[1])
            words[: len(masks)] = masks[: len(words)]  # a retry has no drafts
            state.walked = state.walked[: len(words) - 1]
            state.awaited = result.seconds < WAIT_SECONDS * len(masks)

"""One more request for `moesaic verify`, decoded with drafts. Its tokens are judged with all the others.

A bias makes it draw the same token every time, so planted drafts decide how many a step accepts, whatever the weights.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.attention.runs import Runs
from moesaic.protocol.sampling import SamplingParams, TokenLogprobs
from moesaic.protocol.steps import Admission, Capacity, GroupPlan, StepHeader, StepPlan, pack, unpack
from moesaic.verify.mtp import Drafted, MtpProbe
from moesaic.verify.probe import Probe
from moesaic.verify.recording import TOP_LOGPROBS, Recording, step_header
from moesaic.verify.script import CHUNK, PREFILL, SPECULATION, Run
from moesaic.verify.selections import selected_entries
from moesaic.worker.runner import ModelRunner

PROMPT = 60  # tokens; the drafts then cross the end of a page, and of a split


class Turn(NamedTuple):
    start: int
    tokens: int
    kept: int  # of those tokens
    lag: int | None = None  # for a decode: by how much its plan starts too early, as when it is planned ahead

    @property
    def drafts(self) -> int:
        return 0 if self.lag is None else self.tokens - 1


def _turns(capacity: Capacity, most: int) -> list[Turn]:
    chunk = min(CHUNK, capacity.step_tokens)
    turns = [Turn(start, *[min(chunk, PROMPT - start)] * 2) for start in range(0, PROMPT, chunk)]
    start, lag = PROMPT, 0
    for drafts, accepted in ((1, 1), (1, 0), (most, most), (1, 1), (most, most // 2), (1, 0), (0, 0), (1, 1)):
        turns.append(Turn(start, 1 + drafts, 1 + accepted, lag))
        start, lag = start + 1 + accepted, accepted
    return turns


def _plan(runner: ModelRunner, capacity: Capacity, turn: Turn, admission: Admission) -> StepPlan:
    def header(tokens: int, split: bool) -> StepHeader:
        run = Run(0, turn.start, tokens, PREFILL if turn.lag is None else SPECULATION)
        return step_header(0, [[run]] * runner.job.layout.attn_dp_size, capacity, split)

    own = header(turn.tokens, runner.job.settings.enable_two_batch_overlap)
    pages = range(0 if turn.start else min(ceil_div(2 * PROMPT, capacity.page_size), capacity.pages))
    group = GroupPlan(
        admitted=[] if turn.start else [admission],
        page_grants=pack([number for index in pages for number in (0, index, 1 + index)]),
        rows=pack([0]),
        starts=pack([turn.start - (turn.lag or 0)]),
        counts=pack([turn.tokens]),
        decodes=int(turn.lag is not None),
    )
    return StepPlan(replace(own, drafts=turn.drafts, draft_pass=header(1, split=False)), group)


def _selected_tokens(positions: Tensor) -> Tensor:
    """From [tokens, layers, top-k] to `Recording.selected`. A token that names none took dense attention."""
    tokens = torch.arange(len(positions), device=positions.device)
    named = (positions[..., None] == tokens).any(-2)
    return torch.where((positions < 0).all(-1, keepdim=True), tokens <= tokens[:, None, None], named)


def record_drafts(
    runner: ModelRunner, capacity: Capacity, probes: tuple[Probe, MtpProbe | None], text: Sequence[int]
) -> tuple[Recording, Drafted | None]:
    """Returns the tokens that stood, in order, and what the MTP layer computed in the steps with one draft."""
    assert runner.speculation is not None
    (probe, mtp_probe), speculation, draft = probes, runner.speculation, runner.speculation.draft
    device, dp_rank = runner.decoder.kernels.device, runner.job.layout.dp_rank(runner.decoder.groups.world.rank)
    prompt = [text[(53 * dp_rank + n) % len(text)] for n in range(PROMPT)]
    drawn, wrong = prompt[-2], (prompt[-2] + 1) % runner.job.model.vocab_size
    sampling = SamplingParams(
        temperature=0, seed=0, logprobs=TOP_LOGPROBS, prompt_logprobs=TOP_LOGPROBS, logit_bias={drawn: 100}
    )
    admission = Admission(row=0, token_ids=pack(prompt), prompt_length=PROMPT, sampling=sampling, stop_token_ids=[])

    def draft_and_plant(plan: StepPlan, runs: Runs) -> None:
        draft(plan, runs)
        if turn.drafts == 1 and mtp_probe is not None:
            mtp_probe.note(turn.start - 1, speculation.verifier.states[0])
        planted = [drawn if index < turn.kept else wrong for index in range(1, 1 + turn.drafts)]
        runner.state.token_table[0, turn.start + 1 :][: turn.drafts] = torch.tensor(planted, device=device)

    vars(speculation).update(draft=draft_and_plant)
    seen: list[list[Tensor]] = []
    scores: list[TokenLogprobs] = []
    for turn in _turns(capacity, runner.job.settings.drafts):
        plan = _plan(runner, capacity, turn, admission)
        probe.clear()
        result = runner.run(plan).result(0, dp_rank)
        seen.append([noted[: turn.kept] for noted in probe.collect(runner, plan)])
        own = result.prompt_logprobs.get(0, []) + result.logprobs.get(0, [])
        right = len(own) == turn.kept and set(unpack(result.token_ids).tolist()) <= {drawn}
        scores += own if right else [TokenLogprobs(0, [0] * TOP_LOGPROBS, [torch.nan] * TOP_LOGPROBS)] * turn.kept
    states, choices, slots = map(torch.cat, zip(*seen, strict=True))
    selected = _selected_tokens(slots - capacity.page_size) if runner.job.model.indexer else None
    if runner.job.model.ratios:
        positions = torch.arange(len(slots), device=device)
        selected = selected_entries(slots, positions, positions <= positions[:, None], runner.job.model)
    recording = Recording(
        torch.tensor(prompt + [drawn] * (len(scores) - PROMPT), device=device),
        states,
        choices,
        torch.tensor([score.top_ids for score in scores], device=device),
        torch.tensor([score.top_logprobs for score in scores], device=device),
        selected,
    )
    return recording, None if mtp_probe is None else mtp_probe.drafted(capacity.page_size)


def with_drafts(
    recording: Recording, positions: Tensor, phases: Tensor, visible: Tensor, added: Recording
) -> tuple[Recording, Tensor, Tensor, Tensor]:
    """The first four arguments, with the tokens of `record_drafts` after the others."""
    own = torch.arange(len(added.token_ids), device=positions.device)
    joined = Recording(*(torch.cat(pair) for pair in zip(recording[:-1], added[:-1], strict=True)))
    if recording.selected is not None and added.selected is not None:
        layers = zip(recording.selected.unbind(1), added.selected.unbind(1), strict=True)
        joined = joined._replace(selected=torch.stack([torch.block_diag(*pair) for pair in layers], 1))
    return (
        joined,
        torch.cat([positions, own]),
        torch.cat([phases, torch.full_like(own, SPECULATION)]),
        torch.block_diag(visible, own <= own[:, None]),
    )

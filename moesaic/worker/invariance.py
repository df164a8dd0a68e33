"""Deterministic inference at start-up: say what it replaces, and try the promise on this card, compiler and model.

That two tiles give the same bits is a property of the hardware and of Triton, which neither documents.
"""

import logging
from collections.abc import Iterator

import numpy as np

from moesaic.attention.work import PAGED_RUN_TOKENS
from moesaic.config.errors import ConfigError
from moesaic.protocol.sampling import SamplingParams, TokenLogprobs
from moesaic.protocol.steps import Admission, GroupPlan, StepHeader, StepPlan, pack
from moesaic.worker.capacity import REPLAY_TOKENS
from moesaic.worker.runner import Runner

logger = logging.getLogger("moesaic")

PROBE_TOKENS = 300  # enough for several tiles and segments
_ROW = 0


def start_deterministic(runner: Runner, context: int) -> None:
    on_gpu = runner.decoder.kernels.device.type == "cuda"
    steps = check_invariance(runner, context) if on_gpu else 0
    if runner.decoder.groups.world.rank > 0:
        return
    if on_gpu:
        logger.info(
            "Deterministic inference: Moesaic's own kernels and ordered exchanges replace cuBLAS, DeepGEMM, FlashMLA "
            "and DeepEP. A probe had the same bits in %d kinds of step.",
            steps,
        )
    else:
        logger.info("Deterministic inference: each rank computes a token at a time on one thread, in place of batches.")


def _sizes(largest: int) -> Iterator[int]:
    """Kernels are chosen by sizes rounded up to a power of two."""
    return (min(1 << power, largest) for power in range((largest - 1).bit_length() + 1))


def _probe(
    runner: Runner, start: int, count: int, tokens: int, filler: int, bucket: int = 0
) -> list[TokenLogprobs] | None:
    """Run some of the probe's tokens last in a step of `tokens`, behind runs of `filler` on the padding row."""
    others = [min(filler, tokens - count - done) for done in range(0, tokens - count, filler)]
    rows = [runner.state.padding_row] * len(others)
    group = GroupPlan(rows=pack([*rows, _ROW]), starts=pack([0] * len(rows) + [start]), counts=pack([*others, count]))
    group_tokens = pack([tokens] * runner.decoder.groups.layout.attn_dp_size)
    split = runner.job.settings.splits(tokens)
    header = StepHeader(step=0, group_tokens=group_tokens, graph_bucket=bucket, split=split)
    return runner.run(StepPlan(header, group)).result(0, 0).logprobs.get(_ROW)


def check_invariance(runner: Runner, context: int) -> int:
    """Raise ConfigError unless one request's log-probabilities are the same in steps of every size. All ranks call it.

    Returns how many steps agreed. It overwrites a row and some pages, so no request may be running.
    """
    limits, vocabulary = runner.limits, runner.decoder.spec.vocab_size
    length = min(PROBE_TOKENS, limits.step_tokens, context - 1)
    if length < 1:
        return 0
    probe = Admission(
        row=_ROW,
        token_ids=pack(np.random.default_rng(0).integers(vocabulary, size=length)),
        prompt_length=length,
        sampling=SamplingParams(temperature=0, seed=0, logprobs=min(vocabulary, 20)),
        stop_token_ids=[],
    )
    grants = np.array([(_ROW, index, 1 + index) for index in range(length // limits.page_size + 1)])
    idle = StepHeader(step=0, group_tokens=pack([0] * runner.decoder.groups.layout.attn_dp_size))
    runner.run(StepPlan(idle, GroupPlan(admitted=[probe], page_grants=pack(grants))))

    prefills = {"the whole prompt": _probe(runner, 0, length, length, 1)}
    for tokens in _sizes(limits.step_tokens):
        count = min(tokens, length)
        prefills[f"a prefill of {tokens} tokens"] = _probe(runner, length - count, count, tokens, context)
    decodes = {}
    for tokens in _sizes(min(limits.rows + REPLAY_TOKENS, limits.step_tokens)):
        decodes[f"a decode of {tokens} tokens"] = _probe(runner, length, 1, tokens, min(PAGED_RUN_TOKENS, context))
    for bucket in limits.graph_buckets:
        decodes[f"the graph for {bucket} tokens"] = _probe(runner, length, 1, bucket, 1, bucket)
    for steps in (prefills, decodes):
        (first, expected), *_ = steps.items()
        # NaNs differ from themselves, but they are the fault of the weights, and each request will say so.
        if differing := [name for name, found in steps.items() if repr(found) != repr(expected)]:
            raise ConfigError(
                f"--enable-deterministic-inference cannot keep its promise with this GPU, Triton and model: a probe's "
                f"bits in {first} differ from those in {', '.join(differing)}. Leave the flag out."
            )
    return len(prefills) + len(decodes)

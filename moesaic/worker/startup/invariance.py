"""Deterministic inference at start-up: say what it replaces, and try the promise on this card, compiler and model.

That two tiles give the same bits is a property of the hardware and of Triton, which neither documents.
"""

import logging
import zlib

import numpy as np
import torch

from moesaic.attention.metadata import PAGED_RUN_TOKENS
from moesaic.config.errors import ConfigError
from moesaic.protocol.sampling import SamplingParams
from moesaic.protocol.steps import Admission, GroupPlan, StepHeader, StepPlan, pack
from moesaic.worker.limits import REPLAY_TOKENS
from moesaic.worker.runner import ModelRunner

logger = logging.getLogger("moesaic")

PROMPT_TOKENS = 500  # enough for several tiles and splits
OUTPUT_TOKENS = 8  # rounding to 16 bits hides most differences, so one token would be too few
_ROW = 0


def start_deterministic(runner: ModelRunner, context: int) -> None:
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


def _sizes(largest: int) -> list[int]:
    """Kernels are chosen by sizes rounded up to a power of two."""
    return [min(1 << power, largest) for power in range((largest - 1).bit_length() + 1)]


def _probe(runner: ModelRunner, span: range, tokens: int, filler: int, bucket: int = 0) -> tuple[int, str]:
    """Compute these positions again, last in steps of `tokens` that runs of `filler` on the padding row fill up.

    Returns what came of it: a digest of the probe's cache up to there, and any log-probabilities.
    """
    state, groups = runner.state, runner.decoder.groups.layout.attn_dp_size
    split = runner.job.settings.splits(tokens)
    header = StepHeader(step=0, group_tokens=pack([tokens] * groups), graph_bucket=bucket, split=split)
    for start in span[::tokens]:
        count = min(tokens, span.stop - start)
        others = [min(filler, tokens - count - done) for done in range(0, tokens - count, filler)]
        rows, starts = [state.padding_row] * len(others) + [_ROW], [0] * len(others) + [start]
        group = GroupPlan(rows=pack(rows), starts=pack(starts), counts=pack([*others, count]))
        result = runner.run(StepPlan(header, group)).result(0, 0)
    digest = 0
    for layer in runner.decoder.layers:
        for tensor in state.kv_cache.layer(layer.index).values():
            entries = tensor[state.page_size : state.page_size + span.stop]
            digest = zlib.crc32(entries.view(torch.uint8).cpu().numpy().data, digest)
    # As text, since NaNs differ from themselves. They are the weights' fault, and each request will say so.
    return digest, repr(result.logprobs.get(_ROW))


def check_invariance(runner: ModelRunner, context: int) -> int:
    """Raise ConfigError unless one request has the same bits in steps of every size. All ranks call it.

    Returns how many kinds of step agreed. It overwrites a row and some pages, so no request may be running.
    """
    limits, vocabulary = runner.limits, runner.decoder.spec.vocab_size
    outputs = min(OUTPUT_TOKENS, context // 2)
    prompt = min(PROMPT_TOKENS, limits.step_tokens, context - outputs - 1)
    if prompt < 1:
        return 0
    probe = Admission(
        row=_ROW,
        token_ids=pack(np.random.default_rng(0).integers(vocabulary, size=prompt + outputs)),
        prompt_length=prompt,
        sampling=SamplingParams(temperature=0, seed=0, logprobs=min(vocabulary, 20)),
        stop_token_ids=[],
    )
    grants = np.array([(_ROW, index, 1 + index) for index in range((prompt + outputs) // limits.page_size + 1)])
    idle = StepHeader(step=0, group_tokens=pack([0] * runner.decoder.groups.layout.attn_dp_size))
    runner.run(StepPlan(idle, GroupPlan(admitted=[probe], page_grants=pack(grants))))

    prefills = {"the whole prompt": _probe(runner, range(prompt), prompt, 1)}
    for tokens in _sizes(limits.step_tokens):
        span = range(max(prompt - tokens, 0), prompt)
        prefills[f"a prefill of {tokens} tokens"] = _probe(runner, span, tokens, context)
    span, buckets = range(prompt, prompt + outputs), limits.graph_buckets
    decodes = {f"the graph for {size} tokens": _probe(runner, span, size, 1, size) for size in buckets}
    for tokens in _sizes(min(limits.rows + REPLAY_TOKENS, limits.step_tokens)):
        if tokens >= max(buckets, default=0):  # smaller steps have the graphs' kernels
            decodes[f"a decode of {tokens} tokens"] = _probe(runner, span, tokens, min(PAGED_RUN_TOKENS, context))
    for steps in (prefills, decodes):
        (first, expected), *_ = steps.items()
        if differing := [name for name, found in steps.items() if found != expected]:
            raise ConfigError(
                f"--enable-deterministic-inference cannot keep its promise with this GPU, Triton and model: a probe's "
                f"bits in {first} differ from those in {', '.join(differing)}. Leave the flag out."
            )
    return len(prefills) + len(decodes)

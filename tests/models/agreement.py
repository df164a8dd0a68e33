"""Holding an engine's log-probabilities against transformers'."""

import random

import torch

from moesaic import LLM, SamplingParams
from tests.checkpoints import reference_logprobs

TOLERANCE = 1e-3
CHUNK = 40
CACHE_TOKENS = 256
PAGE = 8


def random_tokens(length, seed):
    return random.Random(seed).choices(range(263), k=length)


def cramped_llm(folder, tp=1, dp=1, ep=1, **settings):
    """An engine with so little room that ordinary prompts are chunked, and a few of them cause preemption."""
    sizes = dict(chunked_prefill_size=CHUNK * dp, max_total_tokens=CACHE_TOKENS, page_size=PAGE)
    layout = dict(tp_size=tp, attn_dp_size=dp, ep_size=ep)
    return LLM(folder, **dict(device="cpu", dtype="float32", skip_tokenizer_init=True) | layout | sizes | settings)


def greedy(max_tokens, score_prompt=True):
    return SamplingParams(
        max_tokens=max_tokens, temperature=0, ignore_eos=True, logprobs=8, prompt_logprobs=8 if score_prompt else None
    )


def assert_agrees(completion, reference):
    """`reference` is a checkpoint's folder, or a function from token ids to log-probabilities."""
    tokens, outputs = completion.prompt_token_ids + completion.token_ids, len(completion.token_ids)
    expected = (reference(tokens) if callable(reference) else reference_logprobs(reference, tokens))[:-1]
    scores = (completion.prompt_logprobs or []) + completion.logprobs
    assert len(scores) == (outputs if completion.prompt_logprobs is None else len(tokens) - 1)
    expected = expected[-len(scores) :]
    ids = torch.tensor([[token, *s.top_ids] for token, s in zip(tokens[-len(scores) :], scores, strict=True)])
    ours = torch.tensor([[score.logprob, *score.top_logprobs] for score in scores])
    torch.testing.assert_close(ours, expected.gather(1, ids), atol=TOLERANCE, rtol=0)
    torch.testing.assert_close(ours[:, 1:], expected.topk(8).values, atol=TOLERANCE, rtol=0)
    assert (ours[-outputs:, 0] == ours[-outputs:, 1]).all(), "a greedy token was not the likeliest"


def assert_prefill_and_decode_agree(llm, reference):
    """Prompts short enough to attend as decodes do, long enough for chunks, and longer than one pass of context."""
    prompts = [random_tokens(length, seed=length) for length in (1, 2, 17, 150)]
    for completion in llm.generate(prompts, greedy(6)):
        assert len(completion.token_ids) == 6
        assert_agrees(completion, reference)

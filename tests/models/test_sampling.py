"""Sampling through `LLM`, against transformers' logits and its own logits processors."""

import pytest
import torch
import transformers
from msgspec.structs import replace

from moesaic import LLM, SamplingParams
from tests.checkpoints import EOS, VOCAB_SIZE, reference_logprobs, reference_model
from tests.models.agreement import random_tokens

PROMPT = random_tokens(3, seed=5)
DRAWS = 1500


@pytest.fixture(scope="module")
def folder(saved):
    return saved("qwen3_moe")


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, device="cpu", dtype="float32", max_running_requests=512, max_total_tokens=16384) as llm:
        yield llm


def assert_drawn_from(probabilities, tokens):
    counts, expected = torch.bincount(torch.tensor(tokens), minlength=VOCAB_SIZE), probabilities * len(tokens)
    assert not counts[probabilities == 0].any() and counts[expected > 10].all()
    # Pearson's test, with the rare tokens pooled, at four standard deviations.
    common = expected >= 5
    cells = [torch.cat([each[common], each[~common].sum()[None]]) for each in (counts, expected)]
    assert common.sum() >= 2
    assert ((cells[0] - cells[1]) ** 2 / cells[1].clamp(min=1)).sum() < common.sum() + 4 * (2 * common.sum()) ** 0.5


@pytest.mark.parametrize(
    "asked",
    [
        dict(temperature=1.0),
        dict(temperature=0.5),
        dict(temperature=2.0, top_k=5),
        dict(temperature=0.8, top_p=0.6),
        dict(temperature=1.5, min_p=0.3),
        dict(temperature=1.5, top_k=20, top_p=0.7, min_p=0.1),
    ],
    ids=str,
)
def test_tokens_follow_the_distribution(llm, folder, asked):
    params = SamplingParams(max_tokens=1, **asked)
    scores = reference_logprobs(folder, PROMPT)[-1:] / params.temperature
    for warper in (
        transformers.TopKLogitsWarper(asked.get("top_k", VOCAB_SIZE)),
        transformers.TopPLogitsWarper(params.top_p),
        transformers.MinPLogitsWarper(params.min_p),
    ):
        scores = warper(None, scores)
    drawn = llm.generate([PROMPT] * DRAWS, [replace(params, seed=seed) for seed in range(DRAWS)])
    assert_drawn_from(scores[0].softmax(0), [completion.token_ids[0] for completion in drawn])


def test_draws_at_successive_positions_are_independent(llm):
    """At this temperature the model is nearly uniform, so noise that was used again would repeat a token."""
    (completion,) = llm.generate(PROMPT, SamplingParams(max_tokens=100, temperature=100, seed=1, ignore_eos=True))
    assert len(set(completion.token_ids)) > 70


def test_a_seed_repeats_in_any_batch_and_without_one_draws_differ(llm):
    params = SamplingParams(max_tokens=12, ignore_eos=True, seed=2**40 + 3)
    (alone,) = llm.generate(PROMPT, params)
    others = [replace(params, seed=seed) for seed in (3, 2**40 + 4, None, None)]
    noisy = replace(params, top_k=3, repetition_penalty=2.0)
    _, *different, same = llm.generate([random_tokens(90, seed=0)] + [PROMPT] * 5, [noisy, *others, params])
    assert same.token_ids == alone.token_ids
    assert len({tuple(completion.token_ids) for completion in [alone, *different]}) == 5


def test_greedy_limits(llm):
    limits = [dict(temperature=0), dict(temperature=1e-30), dict(top_k=1), dict(top_p=1e-9), dict(min_p=1)]
    results = llm.generate([PROMPT] * len(limits), [SamplingParams(max_tokens=8, **limit) for limit in limits])
    assert len({tuple(completion.token_ids) for completion in results}) == 1


def test_repetition_penalty_is_that_of_transformers(llm, folder):
    prompt = random_tokens(120, seed=3)
    expected = reference_model(folder).generate(
        torch.tensor([prompt]), do_sample=False, max_new_tokens=20, repetition_penalty=1.7, pad_token_id=EOS
    )
    params = SamplingParams(max_tokens=20, temperature=0)
    plain, penalised = llm.generate([prompt] * 2, [params, replace(params, repetition_penalty=1.7)])
    assert plain.token_ids != penalised.token_ids == expected[0, len(prompt) :].tolist()


def test_presence_and_frequency_penalties_count_the_output_and_leave_logprobs_alone(llm, folder):
    prompt, bias = list(range(100)), {7: 9.0, 8: 8.0, 200: -100.0}
    cases = [(0.0, 0.0), (2.0, 0.0), (0.0, 1.0), (-1.5, 0.5)]
    base = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True, logit_bias=bias, logprobs=0)
    results = llm.generate([prompt] * 4, [replace(base, presence_penalty=p, frequency_penalty=f) for p, f in cases])
    assert len({tuple(completion.token_ids) for completion in results}) == len(cases)
    for (presence, frequency), completion in zip(cases, results, strict=True):
        rows, counts = reference_logprobs(folder, prompt + completion.token_ids)[99:-1], torch.zeros(VOCAB_SIZE)
        for row, token, score in zip(rows, completion.token_ids, completion.logprobs, strict=True):
            assert score.logprob == pytest.approx(row[token].item(), abs=1e-3)
            row[list(bias)] += torch.tensor(list(bias.values()))
            assert token == (row - presence * (counts > 0) - frequency * counts).argmax()
            counts[token] += 1


def test_min_tokens_bars_every_token_that_would_stop(llm):
    eager = SamplingParams(max_tokens=9, temperature=0, logit_bias={EOS: 100, 65: 50}, stop_token_ids=[65])
    at_once, later, never = llm.generate(
        [PROMPT] * 3, [eager, replace(eager, min_tokens=4), replace(eager, ignore_eos=True)]
    )
    assert (at_once.token_ids, at_once.finish_reason) == ([EOS], "stop")
    assert later.token_ids[4:] == [EOS] and not {EOS, 65} & set(later.token_ids[:4])
    assert (never.token_ids, never.finish_reason) == ([EOS] * 9, "length")

"""Wrong drafts never show in the output, so these tests look at the drafts themselves."""

import pytest
import torch

from moesaic import SamplingParams
from moesaic.protocol import graphs
from moesaic.protocol.steps import MixedGraph, unpack
from moesaic.worker import main as worker
from tests.checkpoints import reference_logprobs, reference_model
from tests.models.agreement import TOLERANCE, random_tokens
from tests.speculation.in_process import Engine
from tests.speculation.mtp import SYMBOLS, pattern


def greedy(tokens):
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)


def watch_drafts(engine, reference):
    """Holds the logits of every draft against the reference. Returns the list of the drafts' positions."""
    drafter, kernels, table = (
        engine.runner.speculation.drafter,
        engine.runner.decoder.kernels,
        engine.runner.state.token_table,
    )
    draft, sample, positions = drafter.draft, kernels.sample, []

    def checked_draft(*arguments):
        depths = iter(range(16))

        def checked_sample(logits, draws, *rest):
            depth = next(depths)
            for ours, (row, position, *_) in zip(logits, draws.integers.tolist(), strict=True):
                if row == engine.runner.state.padding_row:
                    continue
                text = table[row, :position].tolist()
                expected = reference.draft_logits(text[: position - depth], text[position - depth :])
                torch.testing.assert_close(ours, expected, atol=TOLERANCE, rtol=0)
                positions.append(position)
            return sample(logits, draws, *rest)

        kernels.sample = checked_sample
        draft(*arguments)
        kernels.sample = sample

    drafter.draft = checked_draft
    return positions


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "glm4_moe_lite", "deepseek_v32", "glm_moe_dsa"])
def test_drafts_are_the_references_through_chunks_and_shared_pages(untrained, family):
    reference, folder = untrained(family)
    engine = Engine(
        folder, speculative_algorithm="NEXTN", speculative_num_steps=2, page_size=8, chunked_prefill_size=20
    )
    positions, prompt = watch_drafts(engine, reference), random_tokens(48, seed=0)
    engine.generate([(prompt, greedy(6))])
    assert positions[:2] == [49, 50]
    # The last entry of the third page depends on the token where this prompt parts from the first.
    engine.generate([([*prompt[:24], prompt[24] ^ 1, 7], greedy(4))])
    assert engine.counters["cached_tokens"] == 16
    engine.generate([([*prompt[:25], 7], greedy(4))])
    assert engine.counters["cached_tokens"] == 16 + 24
    assert positions[-2:] == [27, 28]


@pytest.mark.parametrize(
    ("family", "algorithm", "mixed"),
    [
        ("deepseek_v3", "NEXTN", False),
        ("deepseek_v3", "NEXTN", True),
        ("deepseek_v3", "NGRAM", True),
        ("deepseek_v32", "NEXTN", False),
        ("glm_moe_dsa", "NGRAM", False),
    ],
)
def test_prompts_beside_drafts_in_the_padded_steps_of_graphs(untrained, monkeypatch, family, algorithm, mixed):
    usual, (reference, folder) = worker.choose_limits, untrained(family)
    changes = dict(graph_buckets=(4, 24, 48), mixed_graphs=(MixedGraph(48, 24, 2, 2),) * mixed)
    monkeypatch.setattr(worker, "choose_limits", lambda *each: usual(*each)._replace(**changes))
    monkeypatch.setattr(graphs, "CHEAP_CONTEXT_TOKENS", 0)
    engine = Engine(folder, speculative_algorithm=algorithm, speculative_num_steps=2, chunked_prefill_size=40)
    run, plans = engine.runner.run, []
    engine.runner.run = lambda plan: plans.append(plan) or run(plan)
    positions = watch_drafts(engine, reference) if algorithm == "NEXTN" else None
    prompts = [random_tokens(length, seed=length) for length in (23, 60, 35)]
    for prompt, tokens in zip(prompts, engine.generate([(each, greedy(5)) for each in prompts]), strict=True):
        assert tokens == reference_logprobs(folder, prompt + tokens)[len(prompt) - 1 : -1].argmax(1).tolist()
    assert positions != []
    assert all(plan.header.graph_bucket for plan in plans)
    with_prompts = [plan.header for plan in plans if unpack(plan.group.counts).max() > 16]
    assert any(header.drafts and header.mixed == mixed for header in with_prompts)


def test_drafts_stay_right_after_accepted_ones_and_after_steps_without_any(untrained):
    reference, folder = untrained("deepseek_v3")
    engine = Engine(folder, speculative_algorithm="NEXTN", speculative_num_steps=2, page_size=4)
    positions, depths = watch_drafts(engine, reference), iter([2, 0, 0, 1, 2, 2] + [1] * 20)
    engine.scheduler.planner.policy.choose = lambda *_: next(depths)
    # A hot draw owes much to its noise, which the draft shares.
    engine.generate(
        [(random_tokens(9, seed=0), SamplingParams(max_tokens=18, temperature=2.5, seed=1, ignore_eos=True))]
    )
    assert len(positions) == engine.counters["speculative_drafted_tokens"]
    assert 3 < engine.counters["speculative_accepted_tokens"] < len(positions)


def test_a_trained_mtp_layer_is_mostly_right(trained):
    engine = Engine(trained, speculative_algorithm="NEXTN")
    engine.generate([(pattern(first, 1, 8), greedy(16)) for first in range(SYMBOLS)])
    counters = engine.counters
    assert counters["speculative_accepted_tokens"] > 0.7 * counters["speculative_drafted_tokens"] > 20
    assert counters["steps"] < 14


@pytest.mark.parametrize("algorithm", ["NEXTN", "NGRAM"])
def test_sampled_text_follows_the_models_distribution(trained, algorithm):
    """Pearson's test on the second and third tokens, which come from a verified draft, against transformers."""
    prompt, temperature, top_k, count = pattern(0, 1, 22), 4.0, 3, 600
    expected = {(): 1.0}
    for _ in range(3):
        with torch.no_grad():
            logits = reference_model(trained)(torch.tensor([[*prompt, *text] for text in expected])).logits[:, -1]
        best = (logits / temperature).topk(top_k)
        expected = {
            (*text, token): chance * following
            for (text, chance), tokens, chances in zip(
                expected.items(), best.indices, best.values.softmax(1), strict=True
            )
            for token, following in zip(tokens.tolist(), chances.tolist(), strict=True)
        }
    engine = Engine(
        trained, speculative_algorithm=algorithm, speculative_num_steps=1, max_running_requests=128, page_size=2
    )
    engine.scheduler.planner.policy.choose = lambda *_: 1
    options = dict(max_tokens=3, temperature=temperature, top_k=top_k, ignore_eos=True)
    texts = [*map(tuple, engine.generate([(prompt, SamplingParams(seed=seed, **options)) for seed in range(count)]))]
    assert set(texts) <= set(expected)
    assert 50 < engine.counters["speculative_accepted_tokens"] < engine.counters["speculative_drafted_tokens"] - 50

    common = [text for text, chance in expected.items() if chance * count >= 5]
    cells = [(texts.count(text), expected[text] * count) for text in common]
    cells.append((count - sum(seen for seen, _ in cells), max(count - sum(due for _, due in cells), 1)))
    statistic = sum((seen - due) ** 2 / due for seen, due in cells)
    assert len(common) > 8
    assert torch.special.gammaincc(torch.tensor(len(common) / 2), torch.tensor(statistic / 2)) > 1e-3

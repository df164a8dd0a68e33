"""Speculation with DeepSeek-V4's drafters, trained to be right often, and with NGRAM."""

import pytest
import torch

from moesaic import SamplingParams
from moesaic.config.settings import Settings
from moesaic.launch.prepare import prepare_job
from moesaic.worker import main as worker
from moesaic.worker.batches import runs_of
from moesaic.worker.startup.warm_up import _graph_plans, dummy_run
from tests.deepseek_v4.checkpoints import PAGE
from tests.deepseek_v4.drafters import BLOCK, WithDrafters
from tests.deepseek_v4.engine import PoisonedEngine
from tests.models.agreement import assert_agrees, greedy, random_tokens
from tests.models.ranks import on_ranks
from tests.models.test_fixed_shapes import addresses
from tests.speculation.mtp import pattern

TRAINING_STEPS = 55


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    model = WithDrafters()
    model.learn_pattern(TRAINING_STEPS)
    return model, model.save(tmp_path_factory.mktemp("trained"))


def reference(model):
    return torch.no_grad()(lambda tokens: model.outputs(torch.tensor([tokens]))[0][0].log_softmax(-1))


def drafting(algorithm):
    return dict(speculative_algorithm=algorithm, speculative_num_steps=BLOCK - 1)


@pytest.mark.parametrize("algorithm", ["NEXTN", "DSPARK"])
def test_every_draft_has_the_references_logits_also_after_a_prefix_hit(trained, algorithm):
    model, folders = trained
    engine, seen = PoisonedEngine(folders[algorithm], chunked_prefill_size=13, **drafting(algorithm)), []
    prompt = random_tokens(2 * PAGE + 1, seed=0)
    engine.complete([prompt], greedy(1))
    speculation, kernels = engine.runner.speculation, engine.runner.decoder.kernels
    draft, sample = speculation.draft, kernels.sample

    def noting(logits, draws, table):
        seen.append((logits[0].clone(), table[draws.rows[0], : draws.positions[0]].tolist()))
        return sample(logits, draws, table)

    def draft_and_note(plan, runs):
        kernels.sample = noting
        draft(plan, runs)
        kernels.sample = sample

    speculation.draft = draft_and_note
    assert engine.complete([prompt], greedy(12, score_prompt=False))[0].cached_tokens == 2 * PAGE
    assert len(seen) >= 2 * (BLOCK - 1)
    for number, (logits, text) in enumerate(seen[: 2 * (BLOCK - 1)]):
        known = len(text) - number % (BLOCK - 1)
        torch.testing.assert_close(logits, model.draft_logits(algorithm, text[:known], text[known:]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("algorithm", ["NEXTN", "DSPARK", "NGRAM"])
def test_on_equals_off_while_rejected_drafts_end_groups(trained, algorithm):
    """A hot request strays from the pattern, so its drafts are rejected."""
    model, folders = trained
    hot = SamplingParams(max_tokens=36, temperature=2.5, seed=1, ignore_eos=True)
    on, off = PoisonedEngine(folders[algorithm], **drafting(algorithm)), PoisonedEngine(folders[algorithm])
    (completion,) = on.complete([pattern(0, 1, 27)], greedy(24))
    assert_agrees(completion, reference(model))
    assert on.counters["speculative_accepted_tokens"] > 0.5 * on.counters["speculative_drafted_tokens"] > 5

    verifier, rejected = on.runner.speculation.verifier, set()
    judge = verifier.judge

    def noting(rows, counts, draws, *rest):
        result = judge(rows, counts, draws, *rest)
        rejected.update((draws.positions[int(result.lasts[0]) + 1 :] - 1).tolist())
        return result

    verifier.judge = noting
    assert on.generate([(pattern(1, 3, 25), hot)]) == off.generate([(pattern(1, 3, 25), hot)])
    assert any(position % PAGE == PAGE - 1 for position in rejected), "no rejected draft ended a group of both ratios"

    (next_turn,) = on.complete([completion.prompt_token_ids + completion.token_ids], greedy(2, score_prompt=False))
    assert next_turn.cached_tokens >= 2 * PAGE
    assert_agrees(next_turn, reference(model))


def test_dsparks_graphs_are_all_captured_read_fixed_addresses_and_draft_alike(trained, monkeypatch):
    def accepted(engine):
        tokens = engine.generate([(pattern(n, 1, 12), greedy(6 + 9 * n, score_prompt=False)) for n in range(3)])
        return tokens, engine.counters["speculative_accepted_tokens"]

    expected, usual = accepted(PoisonedEngine(trained[1]["DSPARK"], **drafting("DSPARK"))), worker.choose_limits
    buckets = 1, BLOCK + 1, 4 * BLOCK, 8 * BLOCK
    monkeypatch.setattr(worker, "choose_limits", lambda *each: usual(*each)._replace(graph_buckets=buckets))
    engine, captured, replayed = PoisonedEngine(trained[1]["DSPARK"], **drafting("DSPARK")), {}, set()
    drafter = engine.runner.speculation.drafter

    def inputs(work):
        (batch,), draws = work.args[0].batches, work.args[2:3]
        return addresses((batch.attention.runs.runs, batch.attention.runs.counts, batch.moe.present, batch.read, draws))

    def capture(part, header, work):
        captured[part, header.graph_bucket] = inputs(work)
        return work()

    def run(part, header, work):
        if part != "draft extend":
            assert captured[part, header.graph_bucket] == inputs(work)
            replayed.add(header.graph_bucket)
        return work()

    drafter.graphs.capture, drafter.graphs.run = capture, run
    with torch.inference_mode():
        for plan in _graph_plans(engine.runner):
            drafter.capture_pass(plan.header, runs_of(plan.group))
    replayed.clear()
    assert accepted(engine) == expected and expected[1] > 10
    assert replayed == {bucket for _, bucket in captured} == {BLOCK + 1, 4 * BLOCK}


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_warm_up_runs_dsparks_pass_at_every_size_that_fits_a_step(trained, ranks):
    sizes = dict(max_total_tokens=512, max_running_requests=8 * ranks, chunked_prefill_size=6 * BLOCK * ranks)
    layout = dict(tp_size=ranks, attn_dp_size=ranks, ep_size=ranks)
    job = prepare_job(Settings(model=str(trained[1]["DSPARK"]), device="cpu", **sizes, **layout, **drafting("DSPARK")))

    def check(this_rank, store):
        runner, capacity = worker.load_runner(job, this_rank, store)
        predictor, requests = runner.speculation.drafter.predictor, set()
        bias = predictor.markov_bias
        predictor.markov_bias = lambda previous: requests.add(len(previous)) or bias(previous)
        dummy_run(runner, capacity.context_length)
        assert requests == {1, 2, 4, 6}

    on_ranks(ranks, check)

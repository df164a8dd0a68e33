import pytest

from moesaic.protocol.graphs import Chunk, choose_graph
from moesaic.protocol.steps import STEPS_IN_FLIGHT, Capacity, MixedGraph, unpack
from moesaic.scheduler.policy import PREFILL_GAP
from moesaic.scheduler.prefix_cache import PrefixCache
from moesaic.scheduler.rows import RECENT_TOKENS
from tests.scheduler.simulation import NAN_MAKER, VOCABULARY, Cluster, expected_output

PROMPT = list(range(1, 22))


def run_sizes(cluster, group=0):
    return [unpack(plans[group].group.counts).tolist() for plans in cluster.steps]


def group_of(cluster, request):
    return next(
        group
        for plans in cluster.steps
        for group, plan in enumerate(plans)
        if any(admission.sampling.seed == request.id for admission in plan.group.admitted)
    )


def test_it_plans_ahead_and_never_past_max_tokens():
    cluster = Cluster()
    cluster.submit(PROMPT, max_tokens=3)
    cluster.plan()
    assert len(cluster.steps) == STEPS_IN_FLIGHT
    cluster.finish()
    assert run_sizes(cluster) == [[21], [1], [1]]


def test_a_mixed_step_runs_decodes_then_prompts_up_to_its_tokens():
    cluster = Cluster(step_tokens=8)
    cluster.submit([1, 2], max_tokens=4)
    cluster.submit(PROMPT[3:], max_tokens=1)
    cluster.finish()
    assert run_sizes(cluster) == [[2, 6], [1, 7], [1, 5], [1]]


def test_equal_prompts_share_pages_within_one_step_unless_salted_or_scored():
    cluster = Cluster(step_tokens=100)
    options = [{}, {}, dict(cache_salt="a"), dict(cache_salt="a"), dict(prompt_logprobs=0)]
    requests = [cluster.submit(PROMPT, max_tokens=1, **option) for option in options]
    cluster.finish()
    assert run_sizes(cluster) == [[21, 1, 21, 1, 21]]
    assert [cluster.cached(request) for request in requests] == [0, 20, 0, 20, 0]


def test_the_next_turn_reuses_the_answer_and_a_flush_forgets_it():
    cluster = Cluster(pages=200, context_length=800, step_tokens=800)
    first = cluster.submit(PROMPT, max_tokens=RECENT_TOKENS + 8)
    cluster.finish()
    history = PROMPT + cluster.tokens(first)
    second = cluster.submit(history, max_tokens=1)
    cluster.finish()
    cluster.scheduler.flush_cache()
    third = cluster.submit(history, max_tokens=1)
    cluster.finish()
    assert (cluster.cached(second), cluster.cached(third)) == (len(history) - 1, 0)


@pytest.mark.parametrize("prompt", [PROMPT[:2], PROMPT], ids=["under a page", "several pages"])
def test_a_request_that_runs_through_a_flush_leaves_no_prefix(prompt):
    cluster = Cluster(step_tokens=100)
    running = cluster.submit(prompt, max_tokens=12)
    cluster.plan()
    cluster.scheduler.flush_cache()
    cluster.finish()
    later = cluster.submit(prompt + cluster.tokens(running), max_tokens=1)
    cluster.finish()
    assert cluster.cached(later) == 0


def test_eviction_takes_the_end_of_the_least_recently_used_prefix():
    cluster = Cluster(pages=7, context_length=28)
    old, recent = [1] * 13, [2] * 9
    for prompt in (recent, old, recent, [3] * 9):
        cluster.submit(prompt, max_tokens=1)
        cluster.finish()
    again = [cluster.submit(prompt, max_tokens=1) for prompt in (recent, old)]
    cluster.finish()
    assert [cluster.cached(request) for request in again] == [8, 8]


def test_a_lower_priority_number_runs_first_and_is_preempted_last():
    cluster = Cluster(pages=10, context_length=40)
    late, urgent = cluster.submit([1], max_tokens=35), cluster.submit([2], max_tokens=35, priority=-1)
    cluster.finish()
    admitted = [admission.sampling.seed for plans in cluster.steps for admission in plans[0].group.admitted]
    assert admitted[:3] == [urgent.id, late.id, late.id] and admitted.count(urgent.id) == 1
    assert cluster.scheduler.counters["preemptions"] == len(admitted) - 2


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([], {}, "at least one token"),
        ([VOCABULARY], {}, "vocabulary"),
        ([-1], {}, "vocabulary"),
        ([1], dict(stop_token_ids=[VOCABULARY]), "stop_token_ids"),
        ([1], dict(logit_bias={VOCABULARY: 1}), "logit_bias"),
        ([1], dict(logprobs=VOCABULARY + 1), "logprobs"),
        ([1], dict(prompt_logprobs=VOCABULARY + 1), "prompt_logprobs"),
        ([1], dict(dp_rank=1), "data-parallel rank 1"),
        ([1] * 100, dict(max_tokens=None), "needs 101"),
        ([1] * 90, dict(max_tokens=11), "needs 101"),
    ],
)
def test_a_bad_request_fails_alone(prompt, options, cause):
    cluster = Cluster()
    bad, good = cluster.submit(prompt, **options), cluster.submit([1] * 90, max_tokens=10)
    cluster.finish()
    assert cluster.last(bad).failure == "invalid" and cause in cluster.last(bad).message
    assert len(cluster.tokens(good)) == 10


def test_requests_without_a_seed_get_different_ones():
    cluster = Cluster()
    cluster.submit([1], seed=None), cluster.submit([1], seed=None)
    cluster.plan()
    assert len({admission.sampling.seed for admission in cluster.steps[0][0].group.admitted} - {None}) == 2


def test_a_full_queue_refuses_the_last_in_line():
    cluster = Cluster(rows=2, settings=dict(max_queued_requests=1))
    requests = [cluster.submit([1], priority=priority) for priority in (0, 0, 0, 0, -1)]
    cluster.finish()
    assert [cluster.last(request).failure for request in requests] == [None, None, "overloaded", "overloaded", None]


@pytest.mark.parametrize(
    ("count", "prompt", "others", "failure"),
    [
        (5, 1, 0, None),
        (6, 1, 0, "too_large"),
        (6, 1, 1, "too_large"),
        (5, 1, 1, "overloaded"),
        (4, 20, 0, "too_large"),  # there are rows for them, but no pages
    ],
)
def test_a_batch_is_told_to_try_again_only_if_that_can_help(count, prompt, others, failure):
    cluster = Cluster(rows=4, pages=8, context_length=32, settings=dict(max_queued_requests=1))
    for _ in range(others):
        cluster.submit([1], max_tokens=2)
    requests = [cluster.request([number + 2] * prompt, max_tokens=2) for number in range(2 * count)]
    batch = [request for request in requests if request.id % 2 == 0]
    cluster.scheduler.submit(0, batch)
    cluster.finish()
    assert cluster.last(batch[-1]).failure == failure


def test_steps_outside_the_graphs_are_counted():
    cluster = Cluster(graph_buckets=(2,))
    cluster.submit(PROMPT[:5], max_tokens=4)
    cluster.finish()
    assert (cluster.scheduler.counters["steps"], cluster.scheduler.counters["eager_steps"]) == (4, 1)


def test_the_first_output_times_the_queue_and_the_prefill(monkeypatch):
    cluster = Cluster(rows=1, step_tokens=4)
    monkeypatch.setattr("time.monotonic", lambda: float(cluster.scheduler.counters["steps"]))
    first, second = (cluster.submit([token] * 9, max_tokens=2) for token in (1, 2))
    cluster.finish()
    assert [output.timing for output in cluster.outputs[first.id]] == [(0, 3), None]
    assert cluster.outputs[second.id][0].timing == (4, 3)


def test_the_queue_stays_bounded_when_pages_are_short_or_workers_are_down():
    cluster = Cluster(pages=8, context_length=32, settings=dict(max_queued_requests=1))
    requests = [cluster.submit([token] * 20, max_tokens=8) for token in (1, 2, 3)]
    cluster.step()
    cluster.scheduler.suspend()
    cluster.scheduler.blame()
    requests += [cluster.submit([4]), cluster.submit([5])]
    cluster.start()
    cluster.finish()
    assert [cluster.last(request).failure for request in requests] == [None, None, *["overloaded"] * 3]


def test_a_nan_fails_its_request_and_leaves_only_sound_pages_cached():
    cluster = Cluster()
    cluster.submit(PROMPT[:9], max_tokens=1)
    cluster.finish()
    poisoned = cluster.submit([*PROMPT[:9], NAN_MAKER, *PROMPT])
    cluster.finish()
    assert cluster.last(poisoned).failure == "internal" and not cluster.tokens(poisoned)
    assert cluster.scheduler.loads()[0].cached_pages == 2


@pytest.mark.parametrize(("length", "buckets"), [(4, [8]), (5, [0]), (10, [0, 0]), (9, [0, 8])])
def test_a_prompt_replays_a_graph_while_it_reads_little(length, buckets):
    cluster = Cluster(groups=2, step_tokens=8, graph_buckets=(8,), graph_context_tokens=1 + 2 + 3 + 4)
    for group in range(2):
        cluster.submit(list(range(1, length + 1)), max_tokens=1, dp_rank=group)
    cluster.finish()
    assert [plans[0].header.graph_bucket for plans in cluster.steps] == buckets


MIXED = dict(graph_buckets=(8, 512), graph_row_tokens=4, graph_context_tokens=100_000, tile_tokens=100)
MIXED["mixed_graphs"] = MixedGraph(300, 6, 3, 12), MixedGraph(600, 10, 7, 12)


@pytest.mark.parametrize(
    ("decodes", "runs", "expected"),
    [
        (9, [], (512, False)),
        (2, [(0, 361)], (512, False)),  # cheap enough token by token
        (2, [(0, 362)], (600, True)),
        (6, [(1100, 100)], (300, True)),
        (6, [(1000, 100), (0, 1)], (600, True)),  # too many paged tokens for the smaller
        (0, [(200, 250), (500, 5)], (600, True)),  # too many tiles
        (0, [(0, 600)], (600, True)),
        (1, [(0, 600)], (0, False)),
        (11, [(0, 400)], (512, False)),  # dear token by token, but cheaper than launching
        (0, [(1101, 100)], (0, False)),  # too much context for either
    ],
)
def test_prompts_that_read_much_replay_a_mixed_graph(decodes, runs, expected):
    capacity = Capacity(page_size=4, pages=9, rows=20, step_tokens=999, context_length=36, **MIXED)
    tokens = decodes + sum(count for _, count in runs)
    assert choose_graph(capacity, [tokens], [Chunk(row, *run) for row, run in enumerate(runs)]) == expected


def test_a_mixed_graph_holds_every_groups_tokens():
    capacity = Capacity(page_size=4, pages=9, rows=20, step_tokens=999, context_length=36, **MIXED)
    chunks = [Chunk(0, 1000, 200), Chunk(20, 1000, 200)]  # together, they would fit no graph
    assert choose_graph(capacity, [200, 206, 0], chunks) == (300, True)
    assert choose_graph(capacity, [200, 200, 7], chunks) == (600, True)
    assert choose_graph(capacity, [200, 200, 11], chunks) == (0, False)
    assert choose_graph(capacity, [200, 206, 0], chunks, may_mix=False) == (0, False)


def test_the_graph_bucket_fits_the_busiest_group():
    cluster = Cluster(groups=2, graph_buckets=(1, 2, 4))
    for max_tokens in (2, 2, 3, 4, 5):
        cluster.submit([1, 2], max_tokens=max_tokens, dp_rank=1)
    cluster.submit([1, 2, 3], max_tokens=1, dp_rank=0)
    cluster.finish()
    cluster.submit([1, 2], max_tokens=1)
    cluster.finish()
    assert [plans[0].header.graph_bucket for plans in cluster.steps] == [0, 0, 4, 2, 1, 0]


def test_the_integrity_check_finds_a_leaked_page():
    cache = PrefixCache(4)
    cache.take()
    with pytest.raises(RuntimeError, match="corrupt"):
        cache.check_idle()


def test_a_conversation_returns_to_its_cache_on_a_busier_group():
    cluster = Cluster(groups=4, page_size=16, context_length=600, step_tokens=600)
    history = [1, 2, 3] * 150
    cluster.submit(history, max_tokens=1, dp_rank=2)
    cluster.finish()
    cluster.submit([5], dp_rank=2)
    next_turn = cluster.submit([*history, 4], max_tokens=1)
    cluster.finish()
    assert (group_of(cluster, next_turn), cluster.cached(next_turn)) == (2, 448)


def test_a_popular_prefix_spreads_over_the_groups():
    cluster = Cluster(groups=4, page_size=16, context_length=600, step_tokens=600)
    system = [1, 2, 3] * 150
    cluster.submit(system, max_tokens=1)
    cluster.finish()
    for token in range(28):
        cluster.submit([*system, token])
    cluster.plan()
    assert all(load.running >= 4 and not load.waiting for load in cluster.scheduler.loads())


def test_prompts_that_trickle_in_share_steps():
    cluster = Cluster(groups=8)
    cluster.submit([1], max_tokens=60)
    for token in range(4):
        cluster.step()
        cluster.submit([token] * 10, max_tokens=30)
    cluster.finish()
    prefills = {n: sum(bool(plan.group.admitted) for plan in plans) for n, plans in enumerate(cluster.steps)}
    assert {step: groups for step, groups in prefills.items() if groups} == {0: 1, PREFILL_GAP + 1: 4}


def test_a_request_that_keeps_crashing_the_workers_fails_alone():
    cluster = Cluster()
    requests = [cluster.submit(prompt) for prompt in ([1, 2], [13, 13], [3, 4])]
    while cluster.scheduler.open:
        cluster.plan()
        if any(tokens[0] == 13 for tokens in cluster.workers[0].tokens.values()):
            cluster.crash()
        else:
            cluster.step()
    cluster.finish()
    assert cluster.last(requests.pop(1)).failure == "internal"
    assert cluster.scheduler.counters["worker_restarts"] == 3
    for request in requests:
        assert cluster.tokens(request) == expected_output(unpack(request.token_ids).tolist(), request.sampling, 100)[0]

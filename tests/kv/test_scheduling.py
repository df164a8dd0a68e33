"""What the schedulers decide, and races too narrow for random runs to meet. The workers are simulated."""

import random

import pytest

from moesaic.config.settings import Settings
from moesaic.protocol.copies import RemoteRead
from moesaic.protocol.handover import Pong
from moesaic.protocol.steps import Capacity, unpack
from moesaic.scheduler.kv_imports import Imports
from moesaic.scheduler.prefix_cache import PrefixCache
from moesaic.scheduler.snapshots import SnapshotCopies
from tests.kv.simulation import URL, CopyingCluster, Wire
from tests.kv.test_properties import settle
from tests.scheduler.simulation import expected_output

TIER = dict(enable_hierarchical_cache=True)


def tokens(length, seed=0):
    return random.Random(seed).choices(range(1, 40), k=length)


def pair(least=0, **sizes):
    rng, agents = random.Random(0), {}
    sending = dict(disaggregation_mode="decode", prefill_url=(URL,), remote_prefill_min_tokens=least)
    decode = CopyingCluster(rng, agents, settings=sending)
    prefill = CopyingCluster(rng, agents, settings=dict(disaggregation_mode="prefill"), **sizes)
    return decode, prefill, Wire(decode, prefill)


def computed(job):
    return sum(int(unpack(plan.group.counts).sum()) for plans in job.steps for plan in plans)


def assert_right(job, request):
    assert job.tokens(request) == expected_output(unpack(request.token_ids).tolist(), request.sampling, 100)[0]


def run_until_read(decode, prefill, wire):
    """Returns with a read ordered and not done."""
    for _ in range(50):
        if decode.remote[0]:
            return
        decode.step(), wire.carry(9), prefill.step(), prefill.copy()
    raise AssertionError("no read was ordered")


def test_a_request_goes_to_the_group_whose_host_tier_has_its_prefix():
    job = CopyingCluster(random.Random(0), {}, groups=3, settings=TIER, pages=25, host_pages=100)
    for seed in range(3):  # the later ones push the first out of the device
        job.submit(tokens(80, seed), max_tokens=2, dp_rank=1)
        settle([job], None)
    again = job.submit(tokens(80, 0), max_tokens=2)
    settle([job], None)
    assert job.cached(again) == job.scheduler.counters["host_cache_hit_tokens"] == 76


@pytest.mark.parametrize(
    ("new", "buckets", "overlaps"), [(16, (), True), (4, (), False), (16, (8,), True), (16, (32,), False)]
)
def test_a_load_runs_within_a_step_that_is_long_enough_and_has_no_graph(new, buckets, overlaps):
    graphs = dict(graph_buckets=buckets, graph_context_tokens=1 << 20)
    job = CopyingCluster(random.Random(0), {}, settings=TIER, pages=25, host_pages=100, **graphs)
    for seed in range(3):
        job.submit(tokens(81, seed), max_tokens=2)
        settle([job], None)
    job.steps.clear()
    again = job.submit(tokens(80) + tokens(new, 9), max_tokens=2)
    job.plan()
    assert [(len(plan.group.loads), unpack(plan.group.starts)[0]) for (plan,) in job.steps[:1]] == [(1, 80)] * overlaps
    settle([job], None)
    assert job.cached(again) == 80 and job.scheduler.counters["host_cache_overlapped_tokens"] == 80 * overlaps
    assert_right(job, again)


def test_a_preempted_request_comes_back_from_the_host_tier():
    job = CopyingCluster(random.Random(0), {}, settings=TIER, pages=25, host_pages=100)
    requests = [job.submit(tokens(30, seed), max_tokens=68) for seed in range(2)]
    settle([job], None)
    assert job.scheduler.counters["preemptions"] == 1
    assert computed(job) <= 2 * 97 + job.capacity.page_size
    for request in requests:
        assert_right(job, request)


def test_short_prompts_stay_and_a_long_one_leaves_one_token_to_run():
    decode, prefill, wire = pair(least=20)
    decode.submit(tokens(19), max_tokens=1), decode.submit(tokens(20, 1), max_tokens=1)
    settle([decode, prefill], wire)
    assert (computed(decode), computed(prefill)) == (19 + 1, 20)


def test_pages_are_read_before_the_last_chunk_runs():
    decode, prefill, wire = pair(step_tokens=8)
    request = decode.submit(tokens(90), max_tokens=2)
    run_until_read(decode, prefill, wire)
    assert computed(prefill) < 90
    settle([decode, prefill], wire)
    assert_right(decode, request)


def test_choices_of_one_prompt_share_one_transfer():
    decode, prefill, wire = pair()
    requests = [decode.submit(tokens(81), max_tokens=3) for _ in range(4)]
    settle([decode, prefill], wire)
    assert decode.scheduler.counters["remote_prefill_tokens"] == 80
    for request in requests:
        assert_right(decode, request)


def test_pages_that_were_read_after_their_lease_are_not_used():
    decode, prefill, wire = pair(pages=25)
    request = decode.submit(tokens(20), max_tokens=4)
    run_until_read(decode, prefill, wire)
    prefill.now += 6
    prefill.exports.tick()
    prefill.exports.outbox.clear()  # the decode job does not hear of it
    prefill.submit(tokens(98, 1), max_tokens=1)
    prefill.finish()
    while decode.remote[0]:
        decode.copy()
    settle([decode, prefill], wire)
    assert_right(decode, request)
    assert decode.scheduler.counters["remote_prefill_fallbacks"] == 1


def test_an_aborted_requests_pages_wait_for_its_read():
    decode, prefill, wire = pair()
    request = decode.submit(tokens(20), max_tokens=4)
    run_until_read(decode, prefill, wire)
    assert isinstance(decode.remote[0][0].copy, RemoteRead)
    decode.abort(request)
    wire.carry(9)
    assert decode.scheduler.loads()[0].used_pages == 5 and not prefill.exports.held_pages
    settle([decode, prefill], wire)


def test_a_prefill_job_that_answers_but_never_computes_is_given_up():
    decode, _, wire = pair()
    request = decode.submit(tokens(20), max_tokens=4)
    for _ in range(29):
        decode.step(), wire.tick(1, 1), wire.carry(9), wire.carry(9)
    assert not decode.tokens(request)
    wire.tick(2, 2), decode.finish()
    assert_right(decode, request)


def test_a_prefill_job_is_chosen_by_its_cache_and_its_load():
    decode, _, _ = pair()
    settings = Settings(model="m", disaggregation_mode="decode", prefill_url=("http://a", "http://b"))
    imports = Imports(settings, decode.transfers.copies, decode.scheduler.counters)
    imports.facts = {"The weights": "0"}

    def choose(prompt, **backlogs):
        for name in "ab":
            imports.hear(f"http://{name}", Pong(imports.facts, backlogs.get(name, 0), 1, 1000))
        request = decode.submit(prompt)
        sequence = decode.scheduler.open[request.id % 2, request.id]
        return imports.choose(sequence, sequence.reusable_keys(4)).name[-1]

    assert [choose(tokens(80), a=10), choose(tokens(80, 1), b=10)] == ["b", "a"]
    assert [choose(tokens(90), b=50), choose(tokens(90, 1), a=50), choose(tokens(90), b=200)] == ["b", "a", "a"]


def test_a_snapshot_that_a_copy_will_fill_loses_the_save_of_its_last_owner():
    decode, _, _ = pair()
    cache = PrefixCache(8, snapshots=1)
    copies = SnapshotCopies(cache, Capacity(page_size=4, pages=8, rows=2, step_tokens=8, context_length=32))
    request = decode.submit(tokens(9))
    sequence = decode.scheduler.open[0, request.id]
    sequence.lease, sequence.admitted_length = cache.lease([], 3, 0), 9
    assert copies.end_chunk(sequence, 0, 9) == (8, True)
    cache.release(sequence.lease)
    assert copies.reserve(cache.lease([], 3, 0), 2) == 0
    assert [copies.take(), copies.take()] == [(b"", b"")] * 2

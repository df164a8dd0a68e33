"""Workers die, freeze and lose their link. Streams must end with the tokens of an undisturbed run.

The jobs rebalance their experts all the time.
"""

import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from moesaic.eplb.placement import KEY
from tests.launch.faults import FAULTY_SERVE, MOMENTS, RESTLESS, Faults
from tests.launch.jobs import SERVE, SMALL, Jobs, wait_for

LAYOUT = ["--tp-size", 2, "--attn-dp-size", 2, "--ep-size", 2, "--chunked-prefill-size", 64, *SMALL]
HOST = re.escape(socket.gethostname())
PROMPTS = ([1, 2, 3], [token % 251 for token in range(200)])
TOKENS = 20


@pytest.fixture(scope="module")
def shared_job(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("job")
    with Jobs(folder) as job:
        job.start(*FAULTY_SERVE, model, *LAYOUT, *RESTLESS, "--watchdog-timeout", 2, "--max-restarts", 99, TRAPS=folder)
        job.faults = Faults(job, folder)
        job.wait_until_ready()
        job.undisturbed = [stream.read() for stream in open_streams(job)]
        yield job


@pytest.fixture
def job(shared_job):
    shared_job.wait_until_ready()
    assert shared_job.status("/flush_cache", {}) == 200
    shared_job.log_start = len(shared_job.log)
    return shared_job


def open_streams(job):
    # The second samples, to show that its randomness resumes too.
    return [job.stream(PROMPTS[0], TOKENS), job.stream(PROMPTS[1], TOKENS, temperature=1, seed=5)]


def news(job):
    return job.log[job.log_start :]


def counter(job, name):
    return job.ask("/server_info")["counters"][name]


def survive(job, faults, fault, moment, rank):
    """Streams run from before the fault, unless it is to come when idle, until after the recovery."""
    over, before = threading.Event(), len(job.log)

    def client():
        outcomes = []
        while not (outcomes and over.is_set()):
            outcomes.append([stream.read() for stream in open_streams(job)])
        return outcomes

    with ThreadPoolExecutor() as threads:
        try:
            streaming = None if moment == "idle" else threads.submit(client)
            worker = faults.catch(moment, rank)
            placement = job.ask("/expert_placement")[KEY] if moment == "rebalance" else None
            faults.strike(fault, worker)
        finally:
            over.set()
        assert all(outcome == job.undisturbed for outcome in (streaming.result() if streaming else client()))
    log = job.log[before:]
    if placement:  # the layers that were on the move are loaded as they were, and earlier moves are kept
        assert placement != [[*range(16), 0, 1]] * 3
        assert all(f"Rank {each} loaded {placement}" in log for each in range(2))
    return log


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("moment", MOMENTS)
def test_a_killed_worker(job, rank, moment):
    restarts = counter(job, "worker_restarts")
    assert re.search(f"Rank {rank} on {HOST} was killed by SIGKILL", survive(job, job.faults, "kill", moment, rank))
    assert counter(job, "worker_restarts") == restarts + 1 + (moment == "recovery")


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_frozen_worker(job, moment):
    log = survive(job, job.faults, "freeze", moment, 1)
    assert re.search(f"Rank 1 on {HOST} was frozen in ", log)
    assert moment != "decode" or re.search(r"peers were in \w+ \(parallel/", log)


def test_a_worker_that_hangs_by_itself(job):
    assert job.stream([14, 14], 5).read() == job.stream([14, 14], 5).read()
    assert re.search(rf"rank \d on {HOST}: in \w+ \(parallel/", news(job))
    assert re.search(rf"rank \d on {HOST}: in \w+ \(worker/", news(job))


def test_a_request_that_keeps_crashing_the_workers_fails_alone(job):
    streams = open_streams(job)
    assert job.status("/v1/completions", dict(prompt=[13, 13])) == 500
    assert [stream.read() for stream in streams] == job.undisturbed
    assert news(job).count("raised ArithmeticError: unlucky prompt") == 3


def test_a_request_is_not_blamed_for_signals_from_outside(job):
    (job.faults.traps / "prefill-0").touch()
    stream = job.stream(PROMPTS[0], TOKENS, data_parallel_rank=0)
    for strike in range(3):
        worker = job.faults.caught()
        if strike < 2:
            (job.faults.traps / "prefill-0").touch()
        worker.terminate()
        (job.faults.traps / f"caught-{worker.pid}").unlink()
    assert stream.read() == job.undisturbed[0]


def test_the_job_ends_after_max_restarts(jobs, model):
    jobs.start(*SERVE, model, *LAYOUT, "--max-restarts", 1)
    jobs.wait_until_ready()
    stream = jobs.stream([1], 2000)
    stream.read(1)
    jobs.worker(0).kill()
    jobs.wait_for_log("Recovered")
    wait_for(lambda: jobs.status("/ready") == 200)
    jobs.worker(1).kill()
    stream.read()
    assert re.match(f"Rank 1 on {HOST} was killed by SIGKILL.*--max-restarts", stream.error["message"])
    assert jobs.wait_for_exit() == [1]


def test_the_job_ends_if_the_scheduler_freezes(jobs, model):
    serve = jobs.start(*SERVE, model, *SMALL, "--watchdog-timeout", 1, "--dist-timeout", 3)
    jobs.wait_until_ready()
    _api, scheduler, *_ = sorted(psutil.Process(serve.pid).children(), key=lambda child: child.create_time())
    scheduler.suspend()
    assert jobs.wait_for_exit() == [1]
    assert "The scheduler has stopped answering" in jobs.log


def test_a_cut_link_is_survived_until_the_node_is_given_up(nodes, jobs, model, tmp_path):
    for node in range(2):
        meeting = ["--nnodes", 2, "--node-rank", node, "--dist-init-addr", f"{nodes.ADDRESSES[0]}:5000"]
        timeouts = ["--watchdog-timeout", 2, "--dist-timeout", 10]
        command = [*nodes.on(node), *FAULTY_SERVE, model, *LAYOUT, *RESTLESS, *meeting, *timeouts]
        jobs.start(*command, MOESAIC_JOB_SECRET="shared", TRAPS=tmp_path)
    jobs.wait_until_ready()
    jobs.undisturbed = [stream.read() for stream in open_streams(jobs)]

    for moment in MOMENTS:
        log = survive(jobs, Faults(jobs, tmp_path, nodes), "cut", moment, 1)
        assert re.search(f"Nothing has been heard from rank 1 on {HOST}", log)

    stream = jobs.stream([1], 2000)
    nodes.set_link("down")
    stream.read()
    assert re.search(f"rank 1 on {HOST}", stream.error["message"])
    assert jobs.wait_for_exit() == [1, 1]

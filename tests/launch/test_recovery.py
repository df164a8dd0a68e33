"""Workers die, freeze and lose their link. Streams must end with the tokens of an undisturbed run."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.launch.jobs import PYTHON, SERVE, SMALL, Jobs, wait_for

LAYOUT = ["--tp-size", 2, "--attn-dp-size", 2, "--ep-size", 2, "--chunked-prefill-size", 16, *SMALL]
FAULTY_SERVE = [PYTHON, Path(__file__).with_name("faulty_serve.py")]
HOST = re.escape(socket.gethostname())
PROMPTS = ([1, 2, 3], [token % 251 for token in range(200)])
TOKENS = 40


@pytest.fixture(scope="module")
def shared_job(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("job")
    with Jobs(folder) as job:
        job.start(
            *FAULTY_SERVE, model, *LAYOUT, "--watchdog-timeout", 3, "--max-restarts", 99, HUNG_ONCE=folder / "hung"
        )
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


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("moment", ["idle", "decode"])
def test_a_killed_worker(job, rank, moment):
    worker, restarts = job.worker(rank), counter(job, "worker_restarts")
    if moment == "idle":
        worker.kill()
        wait_for(lambda: "Recovered" in news(job))
    streams = open_streams(job)
    if moment == "decode":
        streams[1].read(3)
        worker.kill()
    assert [stream.read() for stream in streams] == job.undisturbed
    assert re.search(f"Rank {rank} on {HOST} was killed by SIGKILL", news(job))
    assert counter(job, "worker_restarts") == restarts + 1


def test_a_worker_killed_in_prefill_and_another_during_the_recovery(job):
    workers = [job.worker(rank) for rank in range(2)]
    supervisor = workers[0].parent()
    others = set(supervisor.children())
    # The short prompt's tokens count the steps, and the long prompt takes 25.
    with ThreadPoolExecutor() as threads:
        long = threads.submit(job.stream, PROMPTS[1], TOKENS, temperature=1, seed=5)
        short = job.stream(PROMPTS[0], TOKENS)
        short.read(2)
        workers[1].kill()
        wait_for(lambda: set(supervisor.children()) - others, interval=0.001).pop().kill()
        assert [short.read(), long.result().read()] == job.undisturbed
    assert news(job).count("Restarting the workers") == 2


@pytest.mark.parametrize("moment", ["idle", "decode"])
def test_a_frozen_worker(job, moment):
    worker = job.worker(1)
    if moment == "idle":
        worker.suspend()
        wait_for(lambda: "Recovered" in news(job))
    streams = open_streams(job)
    if moment == "decode":
        streams[1].read(3)
        worker.suspend()
    assert [stream.read() for stream in streams] == job.undisturbed
    assert re.search(f"Rank 1 on {HOST} was frozen in ", news(job))
    assert moment == "idle" or re.search(r"peers were in \w+ \(parallel/", news(job))


def test_a_worker_that_hangs_by_itself(job):
    assert job.stream([14, 14], 5).read() == job.stream([14, 14], 5).read()
    assert re.search(rf"rank \d on {HOST}: in \w+ \(parallel/", news(job))
    assert re.search(rf"rank \d on {HOST}: in \w+ \(worker/main", news(job))


def test_a_request_that_keeps_crashing_the_workers_fails_alone(job):
    streams = open_streams(job)
    assert job.status("/v1/completions", dict(prompt=[13, 13])) == 500
    assert [stream.read() for stream in streams] == job.undisturbed
    assert news(job).count("raised ArithmeticError: unlucky prompt") == 3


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


def test_a_cut_link_is_survived_until_the_node_is_given_up(nodes, jobs, model):
    for node in range(2):
        meeting = ["--nnodes", 2, "--node-rank", node, "--dist-init-addr", f"{nodes.ADDRESSES[0]}:5000"]
        timeouts = ["--watchdog-timeout", 2, "--dist-timeout", 10]
        jobs.start(*nodes.on(node), *SERVE, model, *LAYOUT, *meeting, *timeouts, MOESAIC_JOB_SECRET="shared")
    jobs.wait_until_ready()
    undisturbed = [stream.read() for stream in open_streams(jobs)]

    for recoveries, busy in enumerate((False, True), 1):
        streams = open_streams(jobs) if busy else []
        nodes.set_link("down")
        wait_for(lambda: jobs.status("/ready") == 503)
        nodes.set_link("up")
        assert [stream.read() for stream in streams or open_streams(jobs)] == undisturbed
        wait_for(lambda wanted=recoveries: jobs.log.count("Recovered") == wanted, lambda: jobs.log)

    stream = jobs.stream([1], 2000)
    nodes.set_link("down")
    stream.read()
    assert re.search(f"rank 1 on {HOST}", stream.error["message"])
    assert jobs.wait_for_exit() == [1, 1]

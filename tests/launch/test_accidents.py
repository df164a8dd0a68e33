"""Accidents around a recovery. The job serves the weights that it had, or it ends with the cause."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from moesaic.launch.director import back_off
from tests.launch.jobs import PYTHON, SERVE, SMALL, Jobs, free_port, wait_for

QUICK = [*SMALL, "--skip-tokenizer-init"]
IMPATIENT = ["--watchdog-timeout", 1, "--dist-timeout", 1.5]
# `moesaic serve`, whose log goes to a pipe that nobody holds open.
UNHEARD_SERVE = """
import os, sys
from moesaic.cli.main import main
reader, writer = os.pipe()
os.close(reader)
os.dup2(writer, 2)
sys.exit(main(["serve", *sys.argv[1:]]))
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory, model):
    """Its tests run in order, and the last ends it."""
    folder = tmp_path_factory.mktemp("accidents")
    with Jobs(folder) as job:
        job.model = shutil.copytree(model, folder / "model")
        job.start(*SERVE, job.model, "--tp-size", 2, *SMALL, "--max-restarts", 99, "--weights-on-restart", "reload")
        job.wait_until_ready()
        job.undisturbed = job.stream([1, 2, 3], 20).read()
        yield job


def recover(job, strike):
    before, recoveries = len(job.log), job.log.count("Recovered")
    stream = job.stream([1, 2, 3], 20)
    strike()
    wait_for(lambda: job.log.count("Recovered") > recoveries, lambda: job.log)
    assert stream.read() == job.undisturbed
    job.wait_until_ready()
    return job.log[before:]


def helpers(serve):
    """In the order of their start."""
    api, scheduler, balancer, *_ = sorted(psutil.Process(serve.pid).children(), key=lambda one: one.create_time())
    return dict(API=api, scheduler=scheduler, balancer=balancer, supervisor=psutil.Process(serve.pid))


def test_a_real_time_signal_is_named(job):
    number = signal.SIGRTMIN + 3
    assert f"was killed by signal {number}" in recover(job, lambda: job.worker(1).send_signal(number))


def test_updates_are_shut_without_their_flag(job):
    assert job.status("/update_weights_from_disk", dict(model_path=str(job.model))) == 403
    assert job.status("/init_weights_update_group", {}) == 403


def test_an_abort_is_no_sign_of_health(job):
    worker = job.worker(0)
    worker.suspend()
    with ThreadPoolExecutor() as threads:

        def probe():  # for a second, earlier tokens vouch for the job
            while (status := job.status("/health_generate")) == 200:
                pass
            return status

        probing = threads.submit(probe)
        wait_for(lambda: job.ask("/abort_request", dict(abort_all=True))["aborted"])
        assert probing.result(20) == 503
    worker.resume()
    assert job.status("/health_generate") == 200


def test_restarts_back_off_while_the_checkpoint_is_away(job):
    away = job.model.rename(job.model.with_name("away"))
    text = job.ask("/v1/completions", dict(prompt="Hi", regex="yes|no"))["choices"][0]["text"]
    assert text in ("yes", "no")

    def strike():
        job.worker(0).kill()
        job.wait_for_log(r"Restarting the workers \(\d+ of 99\) in 1 s")
        away.rename(job.model)

    assert recover(job, strike).count("Restarting") <= 3
    assert [back_off(failures) for failures in range(9)] == [0, 1, 2, 4, 8, 16, 32, 60, 60]


def test_a_cleaned_temporary_folder_is_done_without(job):
    worker = job.worker(1)
    shutil.rmtree(worker.environ()["TMPDIR"])
    assert "has been cleaned" in recover(job, worker.kill)
    assert "temporary" not in recover(job, job.worker(0).kill)


def test_a_changed_checkpoint_ends_the_job(job):
    with Path(job.model, "model.safetensors").open("r+b") as shard:
        shard.seek(-4, os.SEEK_END)  # no sample reaches this far
        shard.write(bytes(4))
    stream = job.stream([1], 2000)
    job.worker(1).kill()
    stream.read()
    assert f"The checkpoint in {job.model} has changed since it was loaded" in stream.error["message"]
    assert job.wait_for_exit() == [2]


def test_with_a_closed_log_a_job_recovers_and_a_frozen_balancer_ends_it(jobs, model):
    port = free_port()
    serve = jobs.start(PYTHON, "-c", UNHEARD_SERVE, model, *QUICK, *IMPATIENT, "--port", port)
    jobs.url = f"http://127.0.0.1:{port}"

    def restarts():
        try:
            info = httpx.get(jobs.url + "/server_info", trust_env=False).json()
        except httpx.TransportError:
            return None
        return info["counters"]["worker_restarts"] if info["ready"] else None

    wait_for(lambda: restarts() == 0)
    jobs.worker(0).kill()
    wait_for(lambda: restarts() == 1)
    helpers(serve)["balancer"].suspend()
    assert jobs.wait_for_exit() == [1]


@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [
        ("API", 1, "The API has stopped answering"),
        ("supervisor", -signal.SIGKILL, "supervisor has been frozen"),
    ],
)
def test_a_frozen_process_ends_the_job(jobs, model, name, status, cause):
    serve = jobs.start(*SERVE, model, *QUICK, *IMPATIENT)
    jobs.wait_until_ready()
    helpers(serve)[name].suspend()
    assert jobs.wait_for_exit() == [status]
    assert cause in jobs.log

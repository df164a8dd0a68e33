"""What a cluster's manager relies on: the manifest's command, probes on every node, the drain, and slow loads."""

import re
import signal
import socket
import time
from pathlib import Path

import httpx
import yaml

from moesaic.launch.launchers import detect_launch
from moesaic.launch.probes import Probes
from tests.launch.jobs import PYTHON, SERVE, SMALL, free_port, wait_for
from tests.launch.test_flags import parse

# Loading takes over 8 s in all, in small steps. With HANG set, it stops after the first.
SLOW_SERVE = """
import os, sys, time
from moesaic.cli.main import main
from moesaic.weights.store import WeightStore
usual = WeightStore.load
def slow(store, source, held, progress, *others):
    for done in range(40):
        progress(done, 40)
        time.sleep(3600 if "HANG" in os.environ else 0.2)
    print("The slow part is over.", flush=True)
    return usual(store, source, held, progress, *others)
WeightStore.load = slow
sys.exit(main(["serve", *sys.argv[1:]]))
"""


def test_the_manifest_starts_each_pods_ranks():
    group, service = yaml.safe_load_all((Path(__file__).parents[2] / "deploy/leaderworkerset.yaml").read_text())
    template = group["spec"]["leaderWorkerTemplate"]
    pod = template["workerTemplate"]["spec"]
    [container], ranks = pod["containers"], []
    for index in range(template["size"]):
        variables = dict(LWS_GROUP_SIZE=template["size"], LWS_WORKER_INDEX=index, LWS_LEADER_ADDRESS="leader")
        settings = parse(re.sub(r"\$\((\w+)\)", r"{\1}", " ".join(container["args"][1:])).format(**variables))
        launch = detect_launch(settings)
        assert len(launch.local_ranks) == container["resources"]["limits"]["nvidia.com/gpu"]
        ranks += [this_rank.rank for this_rank in launch.local_ranks]
    assert ranks == list(range(16)) and launch.master[0] == "leader"
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert ports[service["spec"]["ports"][0]["targetPort"]] == settings.port
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert ports[container[probe]["httpGet"]["port"]] == settings.health_port
    assert settings.drain_timeout < pod["terminationGracePeriodSeconds"]


def test_a_silent_supervisor_fails_both_probes():
    probes = Probes()
    assert [probes.status(path) for path in ("/health", "/ready", "/metrics")] == [200, 503, 404]
    probes.report(alive_for=60, ready=True)
    assert [probes.status(path) for path in ("/health", "/ready")] == [200, 200]
    probes.report(alive_for=0, ready=True)
    assert [probes.status(path) for path in ("/health", "/ready")] == [503, 503]


def test_probes_follow_a_job_of_two_nodes_from_its_start_to_a_drain(jobs, model):
    meeting, ports = free_port(), [free_port(), free_port()]

    def start(node):
        flags = ["--tp-size", 2, "--nnodes", 2, "--node-rank", node, "--dist-init-addr", f"127.0.0.1:{meeting}"]
        flags += ["--health-port", ports[node], "--drain-timeout", 2]
        return jobs.start(*SERVE, model, *SMALL, *flags, MOESAIC_JOB_SECRET="s")

    def probe(node, path):
        try:
            return httpx.get(f"http://127.0.0.1:{ports[node]}{path}", trust_env=False).status_code
        except httpx.TransportError:
            return None

    follower = start(1)
    wait_for(lambda: probe(1, "/health") == 200, lambda: jobs.log)
    assert probe(1, "/ready") == 503
    start(0)
    jobs.wait_until_ready()
    wait_for(lambda: probe(0, "/ready") == probe(1, "/ready") == 200)

    stream = jobs.stream("Hi", 2000)
    stream.read(1)
    jobs.worker(0).suspend()  # so that only the deadline can end the stream
    follower.send_signal(signal.SIGTERM)
    wait_for(lambda: probe(1, "/ready") != 200)
    assert probe(1, "/health") == 200
    started = time.monotonic()
    stream.read()
    assert "shutting down" in stream.error["message"] and time.monotonic() - started < 25  # the default is 30
    assert jobs.wait_for_exit() == [0, 0]


def test_a_health_port_in_use_is_named(jobs, model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        jobs.start(*SERVE, model, *SMALL, "--health-port", taken.getsockname()[1])
        assert jobs.wait_for_exit() == [2]
    assert "choose another --health-port" in jobs.log


def test_the_load_timeout_counts_from_the_last_progress(jobs, model):
    jobs.start(PYTHON, "-c", SLOW_SERVE, model, *SMALL, "--load-timeout", 7)
    jobs.wait_until_ready()
    assert "The slow part is over." in jobs.log


def test_a_load_that_stops_times_out(jobs, model):
    jobs.start(PYTHON, "-c", SLOW_SERVE, model, *SMALL, "--load-timeout", 1, HANG=1)
    assert jobs.wait_for_exit() == [1]
    assert "Loading has made no progress for 1 s (--load-timeout)" in jobs.log

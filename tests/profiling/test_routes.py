"""A served model on two nodes, which are two commands with folders of their own."""

import collections
import gzip
import itertools
import json
import urllib.error
from pathlib import Path

import pytest

from moesaic.profiling.analysis import analyse
from moesaic.profiling.folder import read_profile
from tests.checkpoints import tiny_checkpoint
from tests.launch.jobs import SERVE, SMALL, Jobs, free_port, wait_for

PROMPT, TOKENS = list(range(20)), 4
LAYERS, ROW_BYTES = 3, 64 * 4


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    model, folder = tiny_checkpoint("deepseek_v3", tmp_path_factory.mktemp("model")), tmp_path_factory.mktemp("job")
    flags = ["--tp-size", 2, "--ep-size", 2, "--enable-two-batch-overlap", "--tbo-min-tokens", 8, *SMALL]
    flags += ["--disable-radix-cache", "--nnodes", 2, "--dist-init-addr", f"127.0.0.1:{free_port()}"]
    with Jobs(folder) as job:
        job.folders = [folder / f"node {node}" for node in range(2)]
        for node, traces in enumerate(job.folders):
            job.start(*SERVE, model, *flags, "--node-rank", node, "--profile-dir", traces)
        job.wait_until_ready()
        yield job


def refusal(job, path, body):
    with pytest.raises(urllib.error.HTTPError) as raised:
        job.ask(path, body)
    return f"{raised.value.code} {json.load(raised.value)['error']['message']}"


def test_a_folder_that_cannot_be_written_is_found_at_the_start(job):
    job.folders[0].touch()
    assert refusal(job, "/start_profile", {}).startswith(f"409 Cannot write traces to {job.folders[0]} (--profile-dir)")
    job.folders[0].unlink()


def test_calls_out_of_order_and_an_idle_profile(job):
    assert refusal(job, "/stop_profile", {}).startswith("409 No profile is being recorded")
    assert refusal(job, "/start_profile", {"num_steps": 0}).startswith("400 num_steps")
    assert refusal(job, "/start_profile", {"output_dir": "/tmp"}).startswith("400 output_dir is not supported")
    assert job.ask("/start_profile")["status"] == "ok"
    assert refusal(job, "/start_profile", {}).startswith("409 A profile is already")
    report = analyse(read_profile(Path(job.ask("/stop_profile")["path"])))
    assert report["collectives"] == [] and report["notes"][0].startswith("No step ran")
    assert job.status("/stop_profile", {}) == 409


def test_a_profile_names_the_stages_and_changes_no_token(job):
    undisturbed = job.stream(PROMPT, TOKENS).read()
    job.ask("/start_profile", {"num_steps": 3, "record_shapes": True})
    assert job.stream(PROMPT, TOKENS).read() == undisturbed
    answer = job.ask("/stop_profile", {})
    assert answer["steps"] == 3 and Path(answer["path"]).parent == job.folders[0] and not job.folders[1].exists()

    report = analyse(read_profile(Path(answer["path"])))
    rows = {row["name"]: row for row in report["collectives"]}
    # Two micro-batches of 10 tokens, then two decodes padded to 2. Each rank sends half, in each layer and at the end.
    half = (20 + 2 + 2) // 2 * ROW_BYTES * (LAYERS + 1)
    for name in ("attention all-gather", "attention reduce-scatter"):
        assert (rows[name]["calls"], rows[name]["traffic_bytes"]) == (4 * (LAYERS + 1), [[0, half], [half, 0]])
    assert rows["dispatch all-to-all"]["calls"] == rows["combine all-to-all"]["calls"] == 4 * (LAYERS - 1)
    assert report["notes"] == []

    events = json.loads(gzip.decompress(Path(answer["trace"]).read_bytes()))["traceEvents"]
    experts = [event for event in events if event["name"].startswith("routed experts")]
    places = collections.Counter((event["args"]["layer"], event["args"].get("micro-batch")) for event in experts)
    assert places == {(layer, part): 4 if part is None else 2 for layer in (1, 2) for part in (0, 1, None)}
    stages = sorted((e["ts"], e["ts"] + e["dur"]) for e in events if "(micro-batch" in e["name"] and e["pid"] == 1)
    assert stages and all(first[1] <= second[0] for first, second in itertools.pairwise(stages))


def test_a_restart_discards_the_profile(job):
    job.ask("/start_profile", {})
    job.worker(1).kill()
    wait_for(lambda: "Recovered" in job.log, lambda: job.log)
    job.wait_until_ready()
    assert "A restart of the workers discards it" in refusal(job, "/stop_profile", {})
    job.ask("/start_profile", {})
    job.stream(PROMPT, 1).read()
    assert job.ask("/stop_profile", {})["steps"] == 1

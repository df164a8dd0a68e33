"""A job that cannot start says why, once, and leaves nothing running."""

import itertools
import json
import os
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from moesaic.cli.main import main
from moesaic.config.errors import ConfigError
from moesaic.config.job import RankPlacement
from moesaic.config.settings import Settings
from moesaic.launch.job_secret import standing_secret
from moesaic.launch.launchers import Launch
from moesaic.launch.prepare import checkpoint_digest, prepare_job
from moesaic.launch.rendezvous import choose_meeting, find_meeting
from moesaic.launch.supervisor import Supervisor
from moesaic.protocol.control import End, Heartbeat
from moesaic.protocol.transport import Hub, Link
from tests.checkpoints import copy_with_tensors, read_tensors
from tests.launch.jobs import PYTHON, SERVE, SMALL, TORCHRUN, free_port


def refusal(capsys, *arguments):
    assert main(["serve", *SMALL, *map(str, arguments)]) == 2
    return capsys.readouterr().err


def copy_of(model, tmp_path):
    return shutil.copytree(model, tmp_path / "copy")


def test_refusals_that_need_no_worker(model, tmp_path, capsys):
    assert "is not a folder" in refusal(capsys, tmp_path / "absent")
    assert "Use one of: 1, 2, 4" in refusal(capsys, model, "--tp-size", 4, "--ep-size", 3)
    assert "more than the model's 2048" in refusal(capsys, model, "--context-length", 4096)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in refusal(capsys, model, "--port", taken.getsockname()[1])
    copy = copy_of(model, tmp_path)
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    assert "no .safetensors files" in refusal(capsys, copy)
    (copy / "config.json").write_text(json.dumps({"model_type": "llama"}))
    assert "'llama', which is not supported" in refusal(capsys, copy)


def test_a_launcher_shows_a_refusal_once(jobs, model):
    jobs.start(*TORCHRUN, "--standalone", "--nproc-per-node", 3, "-m", "moesaic.launch", model, "--tp", 2, *SMALL)
    assert jobs.wait_for_exit() == [1]
    assert jobs.log.count("but the launcher started 3 ranks") == 1


def test_a_port_in_use_ends_the_ranks_that_wait_for_rank_0(jobs, model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        program = ["-m", "moesaic.launch", model, "--port", taken.getsockname()[1]]
        jobs.start(*TORCHRUN, "--standalone", "--nproc-per-node", 2, *program)
        assert jobs.wait_for_exit() == [1]
    assert jobs.log.count("is in use") == 1 and "SIGKILL" not in jobs.log


def test_the_workers_refusal_is_shown_once(jobs, model, tmp_path):
    shard = copy_of(model, tmp_path) / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    jobs.start(*SERVE, shard.parent, "--tp-size", 4, *SMALL)
    assert jobs.wait_for_exit() == [2]
    assert jobs.log.count("model.safetensors") == 1 and "Traceback" not in jobs.log


def test_a_template_that_is_not_jinja_stops_serve_and_plan(jobs, model, tmp_path, capsys):
    (template := tmp_path / "mine.jinja").write_text("{{ bos_token }}\n{% for message in messages %}{% endif %}")
    cause = f"The chat template in {template} is not valid Jinja, at its line 2"
    jobs.start(*SERVE, model, "--chat-template", template, *SMALL)
    assert main(["plan", str(model), "--chat-template", str(template)]) == 2 and cause in capsys.readouterr().err
    assert jobs.wait_for_exit() == [2]
    assert jobs.log.count(cause) == 1 and "Traceback" not in jobs.log


def start_node(jobs, node, port, *arguments, **environment):
    meeting = ["--nnodes", 2, "--node-rank", node, "--dist-init-addr", f"127.0.0.1:{port}"]
    jobs.start(*SERVE, *arguments, "--tp-size", 4, *meeting, *SMALL, **environment)


@pytest.mark.parametrize("difference", ["setting", "weights"])
def test_nodes_must_agree(jobs, model, tmp_path, difference):
    other, flags, cause = copy_of(model, tmp_path), ["--ep-size", 2], "--ep-size is 1 for rank 0, but 2 for ranks 2-3"
    if difference == "weights":
        data = (other / "model.safetensors").read_bytes()
        (other / "model.safetensors").write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
        flags, cause = [], "The checkpoint of ranks 2-3"
    port = free_port()
    start_node(jobs, 0, port, model, "--api-key", "hunter2", HOME=tmp_path)
    start_node(jobs, 1, port, other, *flags, HOME=tmp_path)
    assert jobs.wait_for_exit() == [2, 2]
    assert jobs.log.count(cause) == 2 and "hunter2" not in jobs.log


@pytest.mark.parametrize("shards, stray", [(1, "._model.safetensors"), (2, "consolidated.safetensors")])
def test_files_that_are_never_loaded_do_not_make_checkpoints_differ(model, tmp_path, shards, stray):
    job = prepare_job(Settings(model=str(copy_with_tensors(model, tmp_path, read_tensors(model), shards))))
    clean = checkpoint_digest(job)
    (tmp_path / stray).write_bytes(b"other bytes")
    assert checkpoint_digest(job) == clean


def test_nodes_with_homes_of_their_own_never_meet_and_are_told_what_to_set(jobs, model, tmp_path):
    port = free_port()
    for node in range(2):
        (home := tmp_path / f"home{node}").mkdir()
        start_node(jobs, node, port, model, "--dist-timeout", 4, HOME=home)
    assert jobs.wait_for_exit() == [1, 2]
    for start in ("Turned away a peer", r"error: No word from ranks 2-3 \(node 1\)", "error: Rank 0 turns this node"):
        assert re.search(f"{start}.* set MOESAIC_JOB_SECRET to one value on every node", jobs.log), jobs.log
    assert not any(path.read_text().strip() in jobs.log for path in tmp_path.glob("home?/.moesaic/*"))


def test_ranks_that_start_together_share_one_private_secret(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    with ThreadPoolExecutor(16) as threads:
        [secret] = set(threads.map(lambda _: standing_secret(), range(16)))
    [path] = (tmp_path / ".moesaic").iterdir()
    assert (len(secret), path.read_text(), path.stat().st_mode & 0o777) == (32, secret + "\n", 0o600)
    for spoil, cause in (
        (lambda: path.chmod(0o644), "chmod 600"),
        (lambda: path.write_text("\n"), "is empty"),
        (lambda: os.environ.update(HOME=str(path)), "cannot hold one"),
    ):
        spoil()
        with pytest.raises(ConfigError, match=f"{cause}.* MOESAIC_JOB_SECRET"):
            standing_secret()
    os.environ["MOESAIC_JOB_SECRET"] = "given\n"
    assert standing_secret() == "given"


@pytest.mark.parametrize("local_size", [1, 2])
@pytest.mark.parametrize("launcher", ["none", "torchrun", "mpi", "slurm"])
def test_no_launch_listens_on_tcp_without_a_secret(tmp_path, monkeypatch, launcher, local_size):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    launch = Launch(launcher, 2, (RankPlacement(local_size=local_size),), ("127.0.0.1", 5000))
    address, secret = choose_meeting(launch, str(tmp_path), 1)
    assert address.startswith("ipc://") or (secret and find_meeting(launch, 1) == (address, secret))


def test_a_hub_hears_only_links_with_its_secret():
    hub = Hub("tcp://127.0.0.1:*", Heartbeat, "right")
    links = [Link(hub.address, f"<{secret}>".encode(), Heartbeat, secret) for secret in ("", "wrong", "right")]
    for link in links:
        link.send(Heartbeat())
    assert hub.poll(30) and hub.receive()[0] == b"<right>"
    assert not hub.poll(0.3)
    for end in (*links, hub):
        end.socket.close(linger=0)


def test_a_local_job_dies_with_its_program(jobs, model):
    script = "import os, sys, moesaic; llm = moesaic.LLM(sys.argv[1], tp_size=2, device='cpu'); os.kill(os.getpid(), 9)"
    jobs.start(PYTHON, "-c", script, model)
    assert jobs.wait_for_exit() == [-9]
    assert "Ready." in jobs.log


def test_a_task_that_ends_between_two_looks_is_not_taken_for_a_death():
    class EndingWorker:
        codes = itertools.chain([None], itertools.repeat(0))
        exit_code = property(lambda self: next(self.codes))

    supervisor, sent = Supervisor(None, None, "", None, None, task=print), []
    supervisor._workers, supervisor._link = {0: EndingWorker()}, SimpleNamespace(send=sent.append)
    for _ in range(2):
        supervisor._check_children()
    assert sent == [End()]

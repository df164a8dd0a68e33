"""Under every launcher, a job gives transformers' log-probabilities and ends cleanly."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from tests.checkpoints import reference_logprobs
from tests.launch.jobs import PYTHON, SERVE, SMALL, TORCHRUN, free_port

LAYOUT = ["--attn-dp-size", 2, "--ep-size", 2, "--chunked-prefill-size", 32, *SMALL]


def check_answers(jobs, model):
    jobs.wait_until_ready()
    prompts = [list(range(40, 85)), [7, 8, 9]]
    body = dict(prompt=prompts, max_tokens=6, temperature=0, ignore_eos=True, logprobs=1, return_token_ids=True)
    for prompt, choice in zip(prompts, jobs.ask("/v1/completions", body)["choices"], strict=True):
        wanted = reference_logprobs(model, prompt + choice["token_ids"])[len(prompt) - 1 : -1].max(-1)
        assert choice["token_ids"] == wanted.indices.tolist()
        torch.testing.assert_close(torch.tensor(choice["logprobs"]["token_logprobs"]), wanted.values, atol=1e-3, rtol=0)


def listening_addresses(processes):
    return {c.laddr.ip for process in processes for c in process.net_connections() if c.status == "LISTEN"}


def test_serve_listens_on_loopback_alone_and_ends_on_ctrl_c(jobs, model):
    serve = jobs.start(*SERVE, model, "--tp-size", 2, *LAYOUT)
    check_answers(jobs, model)
    assert listening_addresses(jobs.processes()) == {"127.0.0.1"}
    stream = jobs.stream([1, 2], 2000)
    stream.read(1)
    os.killpg(serve.pid, signal.SIGINT)
    assert len(stream.read()) < 2000 and "shutting down" in stream.error["message"]
    assert jobs.wait_for_exit() == [0]
    assert "Traceback" not in jobs.log


def test_torchrun_drains_on_sigterm(jobs, model):
    torchrun = jobs.start(*TORCHRUN, "--standalone", "--nproc-per-node", 2, "-m", "moesaic.launch", model, *LAYOUT)
    check_answers(jobs, model)
    stream = jobs.stream([1, 2], 60)
    stream.read(1)
    torchrun.terminate()
    assert len(stream.read()) == 60
    jobs.wait_for_exit()


def test_torchrun_on_two_nodes(nodes, jobs, model):
    for node in range(2):
        meeting = ["--nnodes", 2, "--node-rank", node, "--master-addr", nodes.ADDRESSES[0], "--master-port", 29500]
        program = ["--nproc-per-node", 2, "-m", "moesaic.launch", model, *LAYOUT, "--ep-size", 4]
        jobs.start(*nodes.on(node), *TORCHRUN, *meeting, *program)
    check_answers(jobs, model)
    launchers = {command.pid for command in jobs.commands}
    ours = [process for process in jobs.processes() if process.pid not in launchers]
    assert listening_addresses(ours) == {"127.0.0.1", nodes.ADDRESSES[0]}

    stream = jobs.stream([1, 2], 30)
    stream.read(1)
    jobs.worker(3).kill()
    assert stream.read() == jobs.stream([1, 2], 30).read()
    jobs.wait_for_log("Recovered")

    jobs.worker(2).parent().kill()
    assert all(jobs.wait_for_exit())


@pytest.mark.parametrize(
    ("mpirun", "options", "library"),
    [
        ("mpirun.openmpi", ["--allow-run-as-root", "--oversubscribe"], "libmpi.so.40"),
        ("mpirun.mpich", [], "libmpich.so.12"),
    ],
)
def test_mpirun(jobs, model, tmp_path, mpirun, options, library):
    if not shutil.which(mpirun):
        pytest.skip(f"needs {mpirun}")
    pytest.importorskip("mpi4py")
    # mpi4py's wheel asks for MPICH by a name that Debian does not give it.
    for path in Path("/usr/lib").glob("*/libmpich.so.12"):
        (tmp_path / "libmpi.so.12").symlink_to(path)
    choice = dict(MPI4PY_LIBMPI=library, LD_LIBRARY_PATH=tmp_path)
    launcher = jobs.start(mpirun, *options, "-n", 2, *SERVE, model, *LAYOUT, **choice)
    check_answers(jobs, model)
    jobs.worker(1).kill()
    jobs.wait_for_log("Recovered")
    check_answers(jobs, model)
    launcher.send_signal(signal.SIGINT)
    jobs.wait_for_exit()


def test_slurm_variables(jobs, model, tmp_path):
    step = dict(SLURM_NTASKS=2, SLURM_STEP_ID=0, SLURM_STEP_NODELIST="localhost", SLURM_STEP_TASKS_PER_NODE=2)
    port = free_port()
    for rank in range(2):
        task = dict(SLURM_PROCID=rank, SLURM_LOCALID=rank, MASTER_PORT=port, HOME=tmp_path)
        jobs.start(PYTHON, "-m", "moesaic.launch", model, *LAYOUT, **step, **task)
    check_answers(jobs, model)
    assert listening_addresses(jobs.processes()) == {"127.0.0.1"}
    jobs.commands[0].kill()
    assert jobs.wait_for_exit()[1] == 1

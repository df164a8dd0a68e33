"""Weights that outlive a worker, and memory that is lent out, in a job that rebalances its experts all the time."""

import contextlib
import os
import random
import re
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from moesaic import LLM, SamplingParams
from moesaic.eplb.placement import KEY
from moesaic.protocol.commands import MoveExperts
from moesaic.worker.memory.host import NAME
from tests.launch.jobs import wait_for
from tests.rl.test_llm import PROMPT, SCORED, assert_serves, changed, errors


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("memory")


@pytest.fixture(scope="module")
def llm(model, root):
    """Its tests run in order."""
    (root / "updates").mkdir()
    settings = dict(tp_size=2, attn_dp_size=2, ep_size=2, device="cpu", max_total_tokens=512, page_size=4)
    settings |= dict(enable_eplb=True, ep_num_redundant_experts=2, eplb_rebalance_num_iterations=4, eplb_min_gain=0)
    settings |= dict(eplb_rebalance_layers_per_chunk=3, expert_distribution_dir=str(root))
    settings |= dict(enable_memory_saver=True, enable_weight_updates_from=str(root / "updates"))
    with LLM(shutil.copytree(model, root / "model"), skip_tokenizer_init=True, **settings) as llm:
        yield llm


@contextlib.contextmanager
def hidden(folder):
    away = folder.rename(folder.with_name("away"))
    try:
        yield
    finally:
        away.rename(folder)


def counter(llm, name):
    return llm._call("status", llm._rollout_link).status.counters[name]


def restart(llm):
    restarts = counter(llm, "worker_restarts")
    os.kill(llm.server_info()["ranks"][1]["pid"], signal.SIGKILL)
    wait_for(lambda: counter(llm, "worker_restarts") > restarts and llm.server_info()["ready"])
    assert counter(llm, "worker_restarts") == restarts + 1


def pools(llm):
    """The address ranges through which the job's processes hold pages, and the sockets in which a descriptor waits."""
    supervisor, found = psutil.Process(llm._job._process.pid), set()
    for process in (supervisor, *supervisor.children()):
        proc = Path(f"/proc/{process.pid}")
        found |= {(process.pid, line.split()[0]) for line in (proc / "maps").read_text().splitlines() if NAME in line}
        for link in (proc / "fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                target = os.readlink(link)
                if NAME in target or re.search(r"scm_fds: [1-9]", (proc / "fdinfo" / link.name).read_text()):
                    found.add(target)
    return found


def rebalance(llm):
    """Returns once no expert is on its way. Commands keep their order, and so do the balancer's answers."""
    before = counter(llm, "eplb_rebalances")
    llm.start_expert_distribution_record()
    llm.generate(PROMPT, SamplingParams(max_tokens=1))
    while counter(llm, "eplb_rebalances") == before:
        llm.generate([random.randrange(200)], SamplingParams(max_tokens=4, ignore_eos=True))
    os.unlink(llm.dump_expert_distribution_record("json"))
    llm.stop_expert_distribution_record()


def test_a_recovery_needs_no_file_for_moved_experts_or_for_an_update(llm, model, root):
    first = llm.expert_placement()[KEY]
    rebalance(llm)
    with hidden(root / "model"):
        restart(llm)
        assert llm.expert_placement()[KEY] != first
        assert_serves(llm, model, "default")
        llm.update_weights_from_disk(shutil.copytree(changed(model, root / "1", 1), root / "updates/1"), "1")
    rebalance(llm)
    with hidden(root / "updates"):
        restart(llm)
        assert_serves(llm, root / "1", "1")


def test_a_request_outlasts_a_release_and_memory_comes_back_where_it_was(llm, root):
    before, generated = pools(llm), counter(llm, "generated_tokens")
    assert len(before) == 6  # on each rank the weights, their descriptor and the KV cache
    with ThreadPoolExecutor() as threads:
        running = threads.submit(llm.generate, PROMPT, SamplingParams(max_tokens=60, **SCORED))
        wait_for(lambda: counter(llm, "generated_tokens") > generated + 2, interval=0.002)
        llm.release_memory_occupation()
        assert not pools(llm) and not running.done()
        with pytest.raises(RuntimeError, match="resume all memory"):
            llm.generate(PROMPT)
        with pytest.raises(RuntimeError, match="Experts cannot move"):
            llm._call(MoveExperts([1], [[0, 1, *range(16)]]), llm._rollout_link)
        llm.continue_generation()
        llm.resume_memory_occupation(["kv_cache", "cuda_graph"])
        assert len(pools(llm)) == 2 and not running.done()
        llm.resume_memory_occupation(("weights",))
        assert errors(running.result()[0], root / "1").max() < 1e-3
    assert pools(llm) == before


def test_released_kv_is_not_found_in_the_prefix_cache(llm, root):
    def cached():
        return llm.generate(PROMPT, SamplingParams(max_tokens=1), dp_rank=0)[0].cached_tokens

    cached()
    for tag, kept in (("weights", 28), ("kv_cache", 0)):
        llm.release_memory_occupation([tag])
        llm.resume_memory_occupation([tag])
        assert cached() == kept
    assert_serves(llm, root / "1", "1")


def test_a_recovery_leaves_released_memory_released(llm, root):
    llm.release_memory_occupation()
    restart(llm)
    wait_for(lambda: not pools(llm))
    assert llm.server_info()["paused"]
    llm.resume_memory_occupation()
    assert_serves(llm, root / "1", "1")


def test_if_one_rank_finds_no_room_none_takes_any(llm, root):
    llm.release_memory_occupation()
    pid = llm.server_info()["ranks"][1]["pid"]
    limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    with pytest.raises(RuntimeError, match="Rank 1: Cannot take back"):
        llm.resume_memory_occupation()
    assert not pools(llm)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)
    llm.resume_memory_occupation()
    assert_serves(llm, root / "1", "1")


def test_memory_that_copies_may_touch_cannot_be_lent(model):
    with pytest.raises(ValueError, match="--enable-memory-saver cannot be used with --enable-hierarchical-cache"):
        LLM(model, enable_memory_saver=True, enable_hierarchical_cache=True)


def test_a_job_without_weights_waits_for_them(llm, model, root):
    llm.release_memory_occupation()
    new = shutil.copytree(model, root / "updates/2")
    with pytest.raises(RuntimeError, match='Resume the tag "weights" first'):
        llm.update_weights_from_disk(new, "2")
    with pytest.raises(ValueError, match=r"tags must be .* one of cuda_graph, kv_cache, weights"):
        llm.resume_memory_occupation("weights")
    with hidden(root / "updates"), pytest.raises(RuntimeError, match=r"Cannot read .* The job has no weights"):
        llm.resume_memory_occupation()
    assert llm.server_info()["paused"]
    llm.update_weights_from_disk(new, "2")
    assert_serves(llm, model, "2")

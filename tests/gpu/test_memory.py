"""The memory that a rank sets aside to work in is enough for torch's real allocator."""

import gc

import numpy as np
import pytest
import torch

from moesaic.attention.metadata import PAGED_RUN_TOKENS
from moesaic.cli.bench.models import write_config
from moesaic.config.job import RankPlacement
from moesaic.config.settings import Settings
from moesaic.launch.prepare import prepare_job
from moesaic.models.memory import MemoryNeeds
from moesaic.worker.main import load_runner
from moesaic.worker.startup.capacity import GIB, working_bytes
from moesaic.worker.startup.warm_up import _plan, warm_up
from tests.checkpoints import edit_config

pytestmark = pytest.mark.gpu

CASES = {
    "v3-rank": ("v3-rank", {}),
    "v2-lite": ("v2-lite", {}),
    "steps no larger than a graph": ("v3-rank", dict(chunked_prefill_size=3072, max_running_requests=128)),
}


@pytest.fixture
def hold_torch_to():
    gc.collect()
    torch.cuda.empty_cache()
    yield lambda size: torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])
    torch.cuda.set_per_process_memory_fraction(1.0)
    gc.collect()
    torch.cuda.empty_cache()


@pytest.mark.parametrize("case", CASES)
@torch.inference_mode()
def test_the_warm_up_and_large_steps_fit(tmp_path, hold_torch_to, case):
    """A limit on torch stands for a KV cache that takes the rest of the card, which other tests may be using."""
    model, settings = CASES[case]
    edit_config(write_config(model, tmp_path), num_hidden_layers=3)
    settings = Settings(
        model=str(tmp_path), load_format="dummy", skip_tokenizer_init=True, max_total_tokens=1 << 17, **settings
    )
    runner, capacity = load_runner(prepare_job(settings), RankPlacement(), torch.distributed.HashStore())
    limits, loaded = runner.limits, torch.cuda.memory_reserved()
    room = working_bytes(runner.job, limits, MemoryNeeds.of(runner.decoder), on_gpu=False)
    hold_torch_to(loaded + room)
    warm_up(runner, capacity.context_length)
    warm, retries = torch.cuda.memory_reserved() - loaded, torch.cuda.memory_stats()["num_alloc_retries"]

    random = np.random.default_rng(0)
    for shorts in (limits.rows - 1, *random.integers(limits.rows, size=12).tolist(), 0):
        runs = [(300, PAGED_RUN_TOKENS)] * shorts
        runs.append((int(random.integers(100_000)), limits.step_tokens - PAGED_RUN_TOKENS * shorts))
        runner.run(_plan(runner, runs))
    torch.cuda.synchronize()
    retries = torch.cuda.memory_stats()["num_alloc_retries"] - retries
    print(f"{warm / GIB:.1f} of {room / GIB:.1f} GiB are held once warm; large steps freed them {retries} times.")
    assert warm < 0.9 * room  # left to itself, torch would keep all that it may

"""The dispatcher suite on NCCL and DeepEP. The ranks share the GPUs that there are."""

import importlib.util
import time

import pytest

from moesaic.cli.bench.models import write_config
from moesaic.config.settings import Settings
from moesaic.launch.prepare import prepare_job
from moesaic.parallel.groups import Groups
from moesaic.worker.limits import choose_limits
from moesaic.worker.startup.device import choose_kernels, claim_device
from moesaic.worker.startup.dispatch_suite import Suite
from moesaic.worker.startup.dispatchers import connect_dispatchers
from tests.checkpoints import edit_config
from tests.launch.jobs import PATIENCE
from tests.models.ranks import on_ranks

pytestmark = pytest.mark.gpu

BACKENDS = {
    "torch": {"torch all-to-all", "torch fixed, padded"},
    "normal": {"deepep normal", "deepep normal fixed, padded"},
    "auto": {"deepep normal", "deepep low_latency", "deepep low_latency, padded"},
}


def run_suites(this_rank, store, folder, backends):
    ranks, groups, faults = this_rank.local_size, None, []
    for backend in backends:
        flags = {} if backend == "torch" else dict(moe_a2a_backend="deepep", deepep_mode=backend)
        flags |= dict(tp_size=ranks, attn_dp_size=ranks, ep_size=ranks, chunked_prefill_size=512 * ranks)
        jobs = [
            prepare_job(Settings(model=str(folder / form), cuda_graph_max_bs=64, **flags), weights=False)
            for form in ("fp8", "bf16")
        ]
        device, limits = claim_device(jobs[0], this_rank), choose_limits(jobs[0], on_gpu=True)
        groups = groups or Groups.connect(jobs[0].layout, this_rank.rank, store, device)
        dispatchers = connect_dispatchers(jobs[0], this_rank, groups, choose_kernels(jobs[0], device), limits)
        if backend != "torch":
            assert 0.9 < dispatchers.buffer.num_nvl_bytes / dispatchers.shape.nvlink_bytes <= 1
            assert dispatchers.buffer.num_rdma_bytes <= dispatchers.shape.rdma_bytes
        for job in jobs:
            names, start = set(), time.monotonic()
            for outcome in Suite(job, dispatchers).run(limits):
                names.add(outcome.dispatcher)
                faults += [outcome] * bool(outcome.fault)
                if this_rank.rank == 0:
                    print(f"{time.monotonic() - start:5.1f} s", ranks, job.model.fp8 is not None, *outcome, flush=True)
            assert names == (BACKENDS[backend] if ranks > 1 else {"local", "local, padded"})
        dispatchers.close()
    assert not faults


@pytest.mark.parametrize(("ranks", "backends"), [(1, "torch"), *((n, b) for n in (2, 4) for b in ("deepep", "torch"))])
def test_the_suite_passes(tmp_path, ranks, backends):
    if backends == "deepep" and not importlib.util.find_spec("deep_ep"):
        pytest.skip("needs DeepEP")
    write_config("v3-rank", tmp_path / "fp8")
    edit_config(write_config("v3-rank", tmp_path / "bf16"), quantization_config=None)
    modes = ["auto", "normal"] if backends == "deepep" else [backends]
    on_ranks(ranks, run_suites, tmp_path, modes, seconds=PATIENCE, method="spawn")

"""Checks of DeepSeek-V4 that need no GPU, but take too long for every run of the tests.

python -m tests.deepseek_v4.offline layouts       every layout of 1, 2 and 4 ranks, and the drafters on several
python -m tests.deepseek_v4.offline snapshots     the scheduler's property test, with 300 scenarios
python -m tests.deepseek_v4.offline deepep        padded steps through a stand-in for DeepEP
python -m tests.deepseek_v4.offline compiles      compiles Flash's kernels for sm_90
python -m tests.deepseek_v4.offline fits          counts the tensors of a step at a million tokens of context
python -m tests.deepseek_v4.offline warm_up       looks for kernels that the warm-up does not compile
TRITON_INTERPRET=1 python -m tests.deepseek_v4.offline interprets    holds the whole engine against transformers
TRITON_INTERPRET=1 python -m tests.deepseek_v4.offline drafts        and both drafters against their reference
"""

import json
import random
import re
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import triton

from moesaic.models.memory import MemoryNeeds
from moesaic.worker import main as worker
from moesaic.worker.startup.capacity import working_bytes
from moesaic.worker.startup.warm_up import dummy_run
from tests.deepseek_v4 import test_drafts, test_layouts
from tests.deepseek_v4.checkpoints import FLASH, SMALL, random_model, save
from tests.deepseek_v4.drafters import DSPARK, WithDrafters
from tests.deepseek_v4.engine import PoisonedEngine
from tests.forked_jobs import fork_supervisors
from tests.kernels import offline
from tests.kernels.rig import Rig
from tests.models import test_fixed_shapes
from tests.models.agreement import assert_agrees, greedy, random_tokens
from tests.models.test_layouts import LAYOUTS
from tests.scheduler import test_properties
from tests.speculation.mtp import pattern
from tests.speculation.test_outputs import OVERLAP


def _flash(config=FLASH, **settings):
    """Three layers, one of each kind, with as many experts as one rank of four holds."""

    def write_config(_, folder):
        changes = dict(compress_ratios=[0, 4, 128], num_hash_layers=1, n_routed_experts=64)
        (folder / "config.json").write_text(json.dumps(config | changes))
        return folder

    with mock.patch.object(offline, "write_config", write_config):
        return offline._runner("", chunked_prefill_size=4096, max_running_requests=128, **settings)


def layouts():
    fork_supervisors(True)
    with tempfile.TemporaryDirectory() as folder:
        small, model = save(random_model(**SMALL), Path(folder, "small")), WithDrafters()
        for layout in LAYOUTS:
            test_layouts.test_layout(small, *layout)
        model.learn_pattern(test_drafts.TRAINING_STEPS)
        folders = model.save(Path(folder))
        for algorithm, (layout, overlap) in product(("NEXTN", "DSPARK"), (((2, 1, 2), {}), ((4, 2, 2), OVERLAP))):
            with test_layouts.cramped(folders[algorithm], *layout, **test_drafts.drafting(algorithm), **overlap) as llm:
                completions = llm.generate([pattern(n, 1, 12) for n in range(3)], greedy(12), dp_rank=0)
                counters = llm.server_info()["counters"]
            assert counters["preemptions"] and counters["speculative_accepted_tokens"] > 10
            for completion in completions:
                assert_agrees(completion, test_drafts.reference(model))


def snapshots():
    for algorithm in None, "NEXTN", "NGRAM":
        test_properties.test_no_snapshot_leaks_or_serves_another_prefix(algorithm, scenarios=100)


def deepep():
    flags = f"--tp-size=4 --attn-dp-size=2 --ep-size=4 --moe-a2a-backend=deepep {test_fixed_shapes.OVERLAP}"
    with tempfile.TemporaryDirectory() as folder:
        small = save(random_model(**SMALL), Path(folder, "small"))
        test_fixed_shapes.test_padded_steps_match_transformers(lambda _: small, Path(folder), flags, "deepep")


def _spills(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def compiles():
    runner, _ = _flash()
    for runs in [(8000, 1)], [(8000, 1)] * 128, [(8000, 1), (8000, 4000)]:
        runner.run(offline._plan(runner, runs))
    launcher = runner.decoder.kernels.launch
    names = {kernel.name for kernel in launcher.kernels.values()}
    assert names >= {"latent_and_key", "select_numbers", "compress"}
    in_cuda = {"compressed_attention", "score_entries", "write_streams", "read_streams"}
    assert in_cuda <= {source.name for source in launcher.sources}
    clamping = {"gemm", "four_bit_gemm"}
    assert {each.name for each in launcher.sources if "SWIGLU_LIMIT" in dict(each.macros)} == clamping
    assert max(kernel.metadata.shared for kernel in launcher.kernels.values()) <= offline.HOPPER.shared_memory
    assert not [kernel.name for kernel in launcher.kernels.values() if _spills(kernel)]
    print(len(launcher.kernels), "Triton kernels and", len(launcher.sources), "in CUDA C++")


def fits():
    triton.knobs.runtime.jit_cache_hook = lambda **_: True  # skips compiling
    runner, context = _flash()
    steps = [(context - 5000, 4096)], [(context - 5000, 1)] * 128, [(5000, 32)] * 128
    needed = offline._peak_bytes(runner, (offline._plan(runner, runs) for runs in steps))
    allowed = working_bytes(runner.job, runner.limits, MemoryNeeds.of(runner.decoder), on_gpu=False)
    print(f"{needed / 2**30:.2f} GiB at the peak, of {allowed / 2**30:.2f} GiB kept")
    assert needed < allowed / 1.25


def _assert_warm_up_covers(random_runs, config=FLASH, **settings):
    wanted, rng = set(), random.Random(0)
    triton.knobs.runtime.jit_cache_hook = lambda key, fn, **_: wanted.add((fn.name, key)) or True  # skips compiling
    runner, context = _flash(config, **settings)
    runner.decoder.kernels.launch.cuda = lambda source, *_: wanted.add((source.name, source))
    dummy_run(runner, context)
    warmed = set(wanted)
    for _ in range(100):
        runner.run(offline._plan(runner, random_runs(rng)))
    assert wanted == warmed, [name for name, _ in wanted - warmed]


def warm_up():
    def chunks(rng):
        return [(int(2 ** rng.uniform(0, 16)) - 1, int(2 ** rng.uniform(0, 9))) for _ in range(rng.randint(1, 8))]

    def decodes(rng):
        return [(int(2 ** rng.uniform(0, 16)), 1) for _ in range(int(2 ** rng.uniform(0, 6)))]

    _assert_warm_up_covers(chunks)
    _assert_warm_up_covers(decodes, FLASH | dict(num_nextn_predict_layers=1), **test_drafts.drafting("NEXTN"))
    dspark = DSPARK | dict(dspark_block_size=5, dspark_markov_rank=256)
    _assert_warm_up_covers(decodes, FLASH | dspark, **test_drafts.drafting("DSPARK"))


def interprets():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        save(random_model(**SMALL), Path(folder))
        kernels = Rig.interpreted(patch).kernels
        patch.setattr(worker, "choose_kernels", lambda *_: kernels)
        engine, prompt = PoisonedEngine(folder, chunked_prefill_size=21), random_tokens(31, seed=0)
        (first,) = engine.complete([prompt], greedy(3))
        (next_turn,) = engine.complete([prompt + first.token_ids], greedy(1, score_prompt=False))
        assert next_turn.cached_tokens == 32
        for completion in first, next_turn:
            assert_agrees(completion, folder)


def drafts():
    model = WithDrafters()
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        kernels = Rig.interpreted(patch).kernels
        patch.setattr(worker, "choose_kernels", lambda *_: kernels)
        trained = model, model.save(Path(folder))
        for algorithm in "NEXTN", "DSPARK":
            test_drafts.test_every_draft_has_the_references_logits_also_after_a_prefix_hit(trained, algorithm)


if __name__ == "__main__":
    globals()[sys.argv[1]]()

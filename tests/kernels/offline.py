"""Running the GPU path on a machine with no GPU, as far as compiling it for Hopper.

Triton must not be interpreting, so tests run this in a process of its own: python -m tests.kernels.offline CHECK
"""

import random
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path
from unittest import mock

import torch
import triton
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from moesaic.attention.metadata import PAGED_RUN_TOKENS
from moesaic.cli.bench.models import BUILT_IN, DEFAULT_MODELS, write_config
from moesaic.config.settings import Settings
from moesaic.kernels.gpu import launcher
from moesaic.kernels.gpu.invariant import InvariantGpuKernels
from moesaic.kernels.gpu.kernels import GpuKernels
from moesaic.kernels.gpu.launcher import DeviceProperties, Launcher
from moesaic.kernels.gpu.nvrtc import compile_source
from moesaic.kernels.gpu.tuner import random_weight
from moesaic.kernels.gpu.tuning import HOPPER_TUNING, read_tuning
from moesaic.kernels.operands import Buckets
from moesaic.launch.prepare import prepare_job
from moesaic.models.build import DecoderBuilder
from moesaic.models.memory import MemoryNeeds
from moesaic.moe.dispatch import Dispatchers
from moesaic.parallel.groups import Groups
from moesaic.protocol.graphs import Chunk, choose_graph
from moesaic.protocol.steps import GroupPlan, StepHeader, StepPlan, pack
from moesaic.worker.limits import choose_limits
from moesaic.worker.runner import ModelRunner
from moesaic.worker.sampling import sampler, verifier
from moesaic.worker.startup.abridging import distinct_layers, running_only
from moesaic.worker.startup.capacity import make_capacity, working_bytes
from moesaic.worker.startup.loading import open_source
from moesaic.worker.startup.warm_up import _graph_plans, _sample_plans, dummy_run
from moesaic.worker.state import DeviceState
from tests.checkpoints import edit_config

HOPPER = DeviceProperties((9, 0), 132, 232_448)


class _AbsentCard:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class Compiler(Launcher):
    def __init__(self):
        super().__init__(HOPPER)
        self.kernels, self.sources = {}, {}

    def __call__(self, kernel, grid, *arguments, leaves_room=False, **options):
        if 0 not in grid:
            hash(tuple(launcher.lowered(arguments)[1]))
            assert all(each.is_constexpr == (at >= len(arguments)) for at, each in enumerate(kernel.params)), kernel
            assert {*options, "PDL"} >= set(kernel.arg_names[len(arguments) :]), kernel
            compiled = kernel.run(*arguments, grid=grid, warmup=True, PDL=True, launch_pdl=True, **options)
            if compiled is not None:
                self.kernels[compiled.hash] = compiled

    def cuda(self, source, shape, arguments):
        if source not in self.sources:
            self.sources[source] = compile_source(source)


def offline_kernels(dtype=torch.bfloat16, device="meta", invariant=False):
    triton.runtime.driver.set_active(_AbsentCard())
    kernels = (InvariantGpuKernels if invariant else GpuKernels)(
        dtype, torch.device(device), HOPPER, read_tuning(HOPPER_TUNING)
    )
    kernels.launch = Compiler()
    return kernels


def _runner(model, sparse=False, mla_library=None, always_mla_library=False, layers=3, heads=None, **settings):
    sampler.download = verifier.download = lambda tensor: tensor  # a meta tensor has nothing to copy
    with tempfile.TemporaryDirectory() as folder:
        edit_config(write_config(model, Path(folder)), num_hidden_layers=layers)
        if heads:
            edit_config(folder, num_attention_heads=heads)
        if sparse:
            edit_config(folder, model_type="deepseek_v32")
        job = prepare_job(Settings(model=folder, load_format="dummy", skip_tokenizer_init=True, **settings))
    kernels, limits = (
        offline_kernels(invariant=job.settings.enable_deterministic_inference),
        choose_limits(job, on_gpu=True),
    )
    kernels.mla_library, kernels.always_mla_library = mla_library, always_mla_library
    groups = Groups.unconnected(job.layout, 0)
    decoder = DecoderBuilder(job, groups, kernels, open_source(job, kernels.device), kernels.device).decoder()
    state = DeviceState(make_capacity(job, limits, 4096), decoder.all_layers, kernels.device)
    dispatchers = Dispatchers(kernels, decoder.groups, decoder.expert_slots, most_pairs=0)
    return ModelRunner(job, decoder, state, limits, dispatchers), job.context_length


def _plan(runner, runs):
    starts, counts = zip(*runs, strict=True)
    chunks = [Chunk(0, *run) for run in runs if run[1] > 1]
    bucket, mixed = choose_graph(make_capacity(runner.job, runner.limits, 4096), [sum(counts)], chunks)
    if runner.decoder.kernels.invariant:  # a run of one token is output, and the others are of prompts
        runner.state.prompt_lengths[: len(runs)] = [start + count * (count > 1) for start, count in runs]
    header = StepHeader(step=0, group_tokens=pack([sum(counts)]), graph_bucket=bucket, mixed=mixed)
    group = GroupPlan(rows=pack(range(len(runs))), starts=pack(starts), counts=pack(counts))
    if runner.speculation and set(counts) == {1} and len(runs) <= 64:
        header = _plan(runner, [(start, 4) for start in starts]).header
        drafted = replace(header, group_tokens=pack([len(runs)]), graph_bucket=0)
        if block := runner.decoder.spec.draft_block:
            drafted = _plan(runner, [(start, block) for start in starts]).header
        header = replace(header, drafts=3, draft_pass=drafted)
        group = replace(
            group, starts=pack([start + 1 for start in starts]), counts=pack([4] * len(runs)), decodes=len(runs)
        )
    return StepPlan(header, group)


def _machine_code(binary):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(binary)
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)


def _check_products_overlap(sources):
    """Short of registers, the assembler waits for every product before it starts the next, and only mentions it."""
    for source, binary in sources.items():
        code = _machine_code(binary)
        assert code.count("WARPGROUP.DEPBAR") < max(code.count("GMMA."), 1), source


def compiles():
    """Steps that between them use every Hopper kernel for FP8 and BF16 weights."""
    runner, _ = _runner("v3-rank")
    runner.run(_plan(runner, [(5000, 1)]))
    runner.run(_plan(runner, [(5000, 1), (100, 8000)]))
    runner.run(_plan(runner, [(5000, 1)] * 128))
    fp8_cache = (_runner(model, kv_cache_dtype="fp8_e4m3") for model in ("v3-tp8", "v3-rank", "qwen3-30b"))
    for other, _ in _runner("v3-rank", sparse=True), _runner("v2-lite"), _runner("v3-rank", heads=64), *fp8_cache:
        other.decoder.kernels.launch = runner.decoder.kernels.launch
        other.run(_plan(other, [(5000, 1)] * 32))
    other.run(_plan(other, [(5000, 1)] * 512))  # narrow experts, with more rows than the skinny GEMM takes
    other.run(_plan(other, [(0, 3000)]))  # and with enough to write INT8
    ops = runner.decoder.kernels
    ops.linear(ops.empty_activations(128, 4096), random_weight((24576, 4096), (128, 128), ops))  # in narrow tiles
    kernels, sources = runner.decoder.kernels.launch.kernels.values(), runner.decoder.kernels.launch.sources
    in_triton = {"stream_gemm", "narrow_down", "_score_pages", "_attend_slots", "_count_load"}
    assert in_triton <= {kernel.name for kernel in kernels}
    in_cuda = {"gemm", "skinny_gemm", "medium_gemm", "absorb", "project", "project_few", "prefill"}
    in_cuda |= {"mla_wide", "mla_narrow", "mla_fp8", "mla_wide_fp8", "gqa_decode"}
    in_cuda |= {"sort_pairs", "narrow_down", "sum_int8"}
    assert in_cuda == {source.name for source in sources}
    switches = {name for source in sources for name, value in source.macros if value == 1}
    assert not {"GATED", "QUANTIZES", "X_BY_MAP", "NARROW", "ADDS"} - switches, switches
    assert max(kernel.metadata.shared for kernel in kernels) <= HOPPER.shared_memory
    _check_products_overlap(sources)


def narrow_experts_fit_shared_memory():
    """At the widest rows that get each number of stages, and with the most rows."""
    for dtype, width, block in (
        (torch.bfloat16, 384, None),
        (torch.bfloat16, 1024, (128, 128)),
        (torch.float32, 256, None),
    ):
        kernels = offline_kernels(dtype)
        down, counts = random_weight((4, 128, width), block, kernels), torch.empty(4, dtype=torch.int32, device="meta")
        assert kernels.is_narrow(down)
        buckets = Buckets(counts, counts.new_empty(4, 64), counts.new_empty(64, 1))
        gemm = kernels.gemm_shape("experts_down", down, 64)
        kernels._narrow_down(kernels.empty_activations(64, width), down, gemm, buckets)
        (compiled,) = kernels.launch.kernels.values()
        assert compiled.metadata.shared <= HOPPER.shared_memory, (dtype, width, compiled.metadata.shared)


def _not_asked_for(*_):
    raise AssertionError("dense decoding went to a library that is slower at it")


def warm_up_covers_every_step():
    wanted = set()
    triton.knobs.runtime.jit_cache_hook = lambda key, fn, **_: wanted.add((fn.name, key)) or True  # skips compiling
    small = dict(chunked_prefill_size=3000, max_running_requests=100)
    cases = [*zip(DEFAULT_MODELS, ({}, small | dict(mla_library=_not_asked_for)), strict=True)]
    cases += [(model, small) for model in ("v3-tp8", "qwen3-30b", "k2-tp8")]
    cases.append(("glm-flash", small | dict(layers=7)))
    cases.append(("v3-rank", small | dict(enable_deterministic_inference=True)))
    cases.append(("v3-rank", small | dict(speculative_algorithm="NEXTN", speculative_num_steps=3)))
    library = dict(mla_library=lambda queries, *_: queries.new_empty(*queries.shape[:2], 512), cuda_graph_max_bs=8)
    cases.append(("v3-rank", small | library | dict(always_mla_library=True)))
    for model, settings in [*cases, ("v3-rank", small | dict(sparse=True))]:
        wanted.clear()
        runner, context = _runner(model, **settings)
        with running_only(runner.decoder, distinct_layers(runner.decoder, runner.state.kv_cache)):
            dummy_run(runner, context)
        sources = runner.decoder.kernels.launch.sources
        warmed_sources = set(sources)
        warmed, rng = set(wanted), random.Random(0)
        assert len(warmed) > 20
        for _ in range(150):
            runs, room, longest = [], runner.limits.step_tokens, rng.choice([0, 4, 7, 14])
            for _ in range(min(int(2 ** rng.uniform(0, 9.5)), runner.limits.rows)):
                if count := min(int(2 ** rng.uniform(0, longest)), room):
                    runs.append((int(2 ** rng.uniform(0, 15 if len(runs) < 2 else 8)) - 1, count))
                    room -= count
            runner.run(_plan(runner, runs))
            assert wanted == warmed, (model, runs, wanted - warmed)
        assert set(sources) == warmed_sources
        _check_products_overlap({source: sources[source] for source in sources if source.name == "four_bit_gemm"})


def asks_triton_once_for_a_kernel():
    """A warm-up launches tens of thousands of times, and a look-up for each would take longer than the rest of it."""
    asked = []
    triton.knobs.runtime.jit_cache_hook = lambda key, fn, **_: asked.append((fn.name, key)) or True  # skips compiling
    runner, _ = _runner("v2-lite")
    kernels, plans = runner.decoder.kernels, [_plan(runner, runs) for runs in ([(5000, 1)], [(100, 8000)])]
    for plan in plans:
        runner.run(plan)
    every_launch, kernels.launch = list(asked), Launcher(HOPPER)
    asked.clear()
    with mock.patch.object(Launcher, "cuda"), mock.patch.object(launcher, "_build_stub"), kernels.compiling():
        for plan in plans * 3:
            runner.run(plan)
    assert set(asked) == set(every_launch) and len(asked) < len(every_launch)


class _Memory(TorchDispatchMode):
    """The most bytes that new tensors on the device hold at once."""

    def __init__(self):
        super().__init__()
        self.held, self.peak = {}, 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        def storages(tree):
            return {each.untyped_storage() for each in tree_leaves(tree) if getattr(each, "is_meta", False)}

        result = operation(*arguments, **options or {})
        for storage in storages(result) - storages((arguments, options)):
            self.held[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self.held.pop, id(storage))
        self.peak = max(self.peak, sum(self.held.values()))
        return result


def _peak_bytes(runner, plans):
    with _Memory() as memory:
        for plan in plans:
            runner.run(plan)
    return memory.peak


def steps_fit_their_memory():
    """This counts tensors, so it leaves a quarter as much again for what the allocator wastes."""
    triton.knobs.runtime.jit_cache_hook = lambda **_: True  # skips compiling
    cases = [(model, {}) for model in BUILT_IN] + [
        ("v3-rank", dict(max_running_requests=130, chunked_prefill_size=4096)),
        ("v3-rank", dict(max_running_requests=1024, enable_deterministic_inference=True)),
        ("v3-rank", dict(sparse=True, speculative_algorithm="NEXTN")),
    ]
    for model, settings in cases:
        runner, context = _runner(model, **settings)
        limits, short = runner.limits, (300, PAGED_RUN_TOKENS)
        shorts = min(limits.rows, limits.step_tokens // PAGED_RUN_TOKENS)
        rest = limits.step_tokens - (shorts - 2) * PAGED_RUN_TOKENS
        steps = [(100_000, limits.step_tokens)], [short] * shorts, [short] * (shorts - 2) + [(100_000, rest)]
        served = _peak_bytes(runner, (_plan(runner, runs) for runs in steps))
        warm_up = _peak_bytes(runner, _sample_plans(runner, context))
        # Each graph keeps its result, and they share the rest.
        graphs = list(_graph_plans(runner))
        kept = sum(plan.header.graph_bucket for plan in graphs) * runner.decoder.embedding[0].nbytes
        needed = max(served, warm_up) + _peak_bytes(runner, graphs) + kept + runner.state.token_table.nbytes
        allowed = working_bytes(runner.job, limits, MemoryNeeds.of(runner.decoder), on_gpu=False)
        assert allowed / 4 < needed < allowed / 1.25, (model, settings, needed, allowed)
        if not (runner.job.model.indexer or runner.decoder.kernels.invariant):  # whose runs attend in further ways
            assert warm_up < 1.01 * served, (model, settings, warm_up, served)


if __name__ == "__main__":
    globals()[sys.argv[1]]()

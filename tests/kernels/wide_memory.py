"""Counting the tensors of rank 0 of a wide DeepSeek-V3 job, with the real runner and the GPU's own allocations.

No kernel runs, and large tensors are never touched. Every peer is taken to route as this rank does.
Run it as: python -m tests.kernels.wide_memory [RECIPE...]
"""

import json
import sys
import tempfile
import weakref
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moesaic.cli.bench.models import write_config
from moesaic.config.job import RankPlacement
from moesaic.config.settings import Settings
from moesaic.kernels.gpu.launcher import Launcher
from moesaic.kernels.operands import Routing
from moesaic.launch.prepare import prepare_job
from moesaic.models.build import DecoderBuilder
from moesaic.models.memory import MemoryNeeds
from moesaic.parallel import groups
from moesaic.weights.dummy import RandomWeights
from moesaic.weights.store import WeightStore
from moesaic.worker.limits import choose_limits
from moesaic.worker.runner import ModelRunner
from moesaic.worker.startup import dispatchers
from moesaic.worker.startup.capacity import GIB, exchange_bytes, make_capacity, working_bytes
from moesaic.worker.startup.warm_up import _graph_plans, _plan
from moesaic.worker.state import DeviceState
from tests.checkpoints import edit_config
from tests.kernels.offline import offline_kernels
from tests.models import deepep_stand_in

DEEPEP = dict(moe_a2a_backend="deepep", enable_two_batch_overlap=True)
RECIPES = {
    **{f"torch-{ranks}": (ranks, {}) for ranks in (8, 16, 32, 144)},
    **{f"deepep-{ranks}": (ranks, DEEPEP) for ranks in (8, 16, 144)},
    "deepep-32": (32, DEEPEP | dict(chunked_prefill_size=262144)),
    "overlap-144": (144, dict(enable_two_batch_overlap=True)),
    "deterministic-32": (32, dict(enable_deterministic_inference=True)),
}
SMALL = 1 << 23  # bytes; operations on larger tensors only allocate their results


class Counted(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.held, self.peak = {}, 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        given = [each for each in tree_leaves((arguments, options)) if isinstance(each, torch.Tensor)]
        name = operation.overloadpacket.__name__
        if name == "mm":
            result = torch.empty(len(given[0]), given[1].shape[1], dtype=(*arguments, given[0].dtype)[2])
        elif name == "copy_" and given[0].nbytes > SMALL:
            result = given[0]
        elif name == "clone" and given[0].nbytes > SMALL // 16:
            result = torch.empty(given[0].shape, dtype=given[0].dtype)
        elif name == "cat" and given[0].dtype == torch.bfloat16:
            result = given[0].new_empty(sum(map(len, given)), *given[0].shape[1:])
        else:
            result = operation(*arguments, **options or {})
        made = {each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor)}
        for storage in made - {each.untyped_storage() for each in given}:
            self.held[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self.held.pop, id(storage))
        self.peak = max(self.peak, sum(self.held.values()))
        return result


class _Idle(Launcher):
    def __call__(self, *arguments, **options):
        pass

    cuda = __call__


class Buffer(deepep_stand_in.Buffer):
    """Allocates what DeepEP's normal mode does."""

    def __init__(self, *_, comm, **options):
        self.size = comm.Get_size()

    def dispatch(self, x, *, num_tokens_per_expert, topk_idx, topk_weights, **layout):
        held = len(num_tokens_per_expert) // self.size
        rows = int(((topk_idx >= 0) & (topk_idx < held)).any(1).sum()) * self.size
        data, scale, slots, weights = (each.new_empty(rows, each.shape[1]) for each in (*x, topk_idx, topk_weights))
        return (data, scale), slots, weights, (num_tokens_per_expert[:held] * self.size).tolist(), len(topk_idx), None

    def combine(self, x, tokens):
        return x.new_empty(tokens, x.shape[1]), None, None

    def clean_low_latency_buffer(self, *sizes):
        pass


def _all_gather(whole, part, **_):
    whole.copy_(part.expand_as(whole))


def _all_reduce(ranks, terms, **_):
    terms.mul_(ranks)


def _all_to_all(result, rows, *_, **options):
    if result.dtype == torch.int64:  # counts
        result.copy_(rows[0].expand_as(result))


def _runner(ranks, settings):
    with tempfile.TemporaryDirectory() as folder:
        sizes = dict(num_hidden_layers=2, first_k_dense_replace=0, n_routed_experts=256, vocab_size=129280)
        edit_config(write_config("v3-rank", Path(folder)), **sizes)
        layout = dict(tp_size=ranks, attn_dp_size=ranks, ep_size=ranks, context_length=16384)
        job = prepare_job(Settings(model=folder, load_format="dummy", skip_tokenizer_init=True, **layout | settings))
    kernels = offline_kernels(device="cpu", invariant=job.settings.enable_deterministic_inference)
    kernels.launch = _Idle(kernels.launch.gpu)
    own, limits = groups.Groups.unconnected(job.layout, 0), choose_limits(job, on_gpu=True)
    with mock.patch.object(WeightStore, "buffer", lambda _, shape, dtype: torch.empty(shape, dtype=dtype)):
        decoder = DecoderBuilder(job, own, kernels, RandomWeights(job.model, kernels.device), kernels.device).decoder()
    state = DeviceState(make_capacity(job, limits, 256), decoder.all_layers, kernels.device)
    connected = dispatchers.connect_dispatchers(job, RankPlacement(local_size=ranks), own, kernels, limits)
    return ModelRunner(job, decoder, state, limits, connected)


def _routings(runner):
    """Each gives the slots of so many tokens."""
    ranks, top_k, dispatchers = runner.job.layout.ep_size, runner.job.model.moe.top_k, runner.batches.dispatchers

    def same_experts(tokens):
        return torch.arange(top_k).expand(tokens, -1)

    def as_many_rows_as_fit(tokens):
        """Tokens go to as many ranks as they can, and bring this one a pair each until it is full."""
        others = torch.arange(tokens * top_k).view(tokens, top_k) % (ranks - 1) + 1
        others[: dispatchers.most_pairs // ranks, 0] = 0
        return others * dispatchers.slots

    def as_many_pairs_as_fit(tokens):
        chosen = as_many_rows_as_fit(tokens)
        chosen[chosen == 0] = -1
        lanes = min(top_k, dispatchers.slots)
        chosen[: dispatchers.most_pairs // ranks // lanes, :lanes] = torch.arange(lanes)
        return chosen

    return same_experts, as_many_rows_as_fit, as_many_pairs_as_fit


def _peak(runner, routing):
    def route(logits, *_):
        slots = routing(logits.shape[1]).int().contiguous()
        return Routing(slots, torch.ones(slots.shape))

    runner.decoder.kernels.route = route
    tokens, split = runner.limits.step_tokens, runner.job.settings.enable_two_batch_overlap
    with Counted() as memory:
        runner.run(_plan(runner, [(16384 - tokens, tokens)], split=split))
    return memory.peak


def _graph_bytes(runner):
    """The mixed graphs' pool: what the largest holds outside its routed experts, and every one's result."""
    if not (graphs := runner.limits.mixed_graphs):
        return 0
    runner._graphs.capture, runner._graphs.leave = lambda part, header, work: work(), lambda *_: None
    with Counted() as memory:
        runner.capture(next(_graph_plans(runner)))
    return memory.peak + sum(graph.tokens for graph in graphs) * runner.decoder.embedding[0].nbytes


@torch.inference_mode()
def main():
    sys.modules["deep_ep"] = SimpleNamespace(Buffer=Buffer, topk_idx_t=torch.int64)
    dispatchers.check_nodes = lambda *_: None
    groups._all_gather = _all_gather
    for name in sys.argv[1:] or RECIPES:
        ranks, settings = RECIPES[name]
        with mock.patch.multiple(
            groups.distributed, all_reduce=partial(_all_reduce, ranks), all_to_all_single=_all_to_all
        ):
            runner = _runner(ranks, settings)
            peak = max(_peak(runner, routing) for routing in _routings(runner)) + _graph_bytes(runner)
        job, limits, needs = runner.job, runner.limits, MemoryNeeds.of(runner.decoder)
        room = working_bytes(job, limits, needs, on_gpu=False) - exchange_bytes(job, limits, needs.dtype)
        print(json.dumps(dict(recipe=name, peak_gib=round(peak / GIB, 2), room_gib=round(room / GIB, 2))))


if __name__ == "__main__":
    main()

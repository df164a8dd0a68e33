"""A model of `deep_ep` on gloo, for the engine's side of the contract. It asserts where the library would assert or
hang, and fills with NaN what the library leaves unwritten. tests/gpu runs the library itself."""

from types import SimpleNamespace

import torch
from torch import distributed

topk_idx_t = torch.int64


def _everyone(value):
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


class Buffer:
    def __init__(
        self, group, nvlink_bytes, rdma_bytes, *, low_latency_mode, num_qps_per_rank, explicitly_destroy, comm
    ):
        self.rank, self.size, self.queue_pairs = comm.Get_rank(), comm.Get_size(), num_qps_per_rank
        self.normal, self.low_latency, self.dirty, self.open = nvlink_bytes > 0, low_latency_mode, False, False
        handles = comm.allgather(bytearray([self.rank] * 128) if self.rank else None)
        assert handles == [None] + [bytearray([rank] * 128) for rank in range(1, self.size)]
        assert all(type(handle) is bytearray for handle in handles[1:])

    @staticmethod
    def set_num_sms(count):
        assert count % 2 == 0

    @staticmethod
    def get_dispatch_config(ranks):
        return SimpleNamespace(get_nvl_buffer_size_hint=lambda *_: 128, get_rdma_buffer_size_hint=lambda *_: 0)

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(*sizes):
        return 128

    def get_dispatch_layout(self, indices, experts):
        return None, None, indices[indices >= 0].bincount(minlength=experts), None, None

    def dispatch(self, x, *, num_tokens_per_expert, topk_idx, topk_weights, num_worst_tokens, **layout):
        assert self.normal and topk_idx.dtype == topk_idx_t
        self.dirty, held = True, len(num_tokens_per_expert) // self.size
        sent = _everyone((x, topk_idx, topk_weights))
        rows, slots, weights = (torch.cat(parts) for parts in zip(*sent, strict=True))
        slots -= self.rank * held
        here = (slots >= 0) & (slots < held)
        taken = here.any(1).nonzero()[:, 0]
        spare = (0, 0, 0, num_worst_tokens - len(taken) if num_worst_tokens else 0)
        assert spare[3] >= 0
        parts = zip((rows, slots.where(here, -1), weights * here), (torch.nan, -1, torch.nan), strict=True)
        received = [torch.nn.functional.pad(part[taken], spare, value=filler) for part, filler in parts]
        counts = [] if num_worst_tokens else slots[here].bincount(minlength=held).tolist()
        return *received, counts, (taken, [len(each[0]) for each in sent]), None

    def combine(self, x, handle):
        taken, sizes = handle
        totals = x.new_zeros(sum(sizes), x.shape[1]).index_copy_(0, taken, x[: len(taken)])
        return sum(_everyone(totals)).split(sizes)[self.rank], None, None

    def clean_low_latency_buffer(self, tokens, hidden, experts):
        assert self.low_latency and len(set(_everyone((tokens, hidden, experts)))) == 1
        self.dirty = False

    def _hook(self, target, value):
        assert self.low_latency and not self.dirty and not self.open
        self.open = True

        def receive():
            self.open = False
            target.copy_(value)

        return receive

    def low_latency_dispatch(self, x, indices, room, experts, *, use_fp8, round_scale, return_recv_hook):
        held = experts // self.size
        assert len(x) <= room and self.queue_pairs >= held and indices.dtype == topk_idx_t and not use_fp8
        rows, slots = (torch.cat(parts) for parts in zip(*_everyone((x, indices)), strict=True))
        places = [(slots == self.rank * held + slot).nonzero() for slot in range(held)]
        packed = x.new_full((held, room * self.size, x.shape[1]), torch.nan)
        received = packed.clone()
        for slot, pairs in enumerate(places):
            packed[slot, : len(pairs)] = rows[pairs[:, 0]]
        counts = torch.tensor([len(pairs) for pairs in places], dtype=torch.int32)
        return received, counts, places, None, self._hook(received, packed)

    def low_latency_combine(self, x, indices, weights, places, *, return_recv_hook):
        sizes = _everyone(len(indices))
        results = x.new_zeros(sum(sizes), indices.shape[1], x.shape[2])
        for slot, pairs in enumerate(places):
            results[pairs[:, 0], pairs[:, 1]] = x[slot, : len(pairs)]
        totals = (sum(_everyone(results)).split(sizes)[self.rank] * weights[..., None]).sum(1)
        returned = torch.full_like(totals, torch.nan)
        return returned, None, self._hook(returned, totals)

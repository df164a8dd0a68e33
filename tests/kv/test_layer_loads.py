"""Loading from the host tier layer by layer, with the real copying thread."""

import queue
import threading
from types import SimpleNamespace

import pytest
import torch

from moesaic.attention.kv_cache import KV, CacheSpec, KvCache, RingRoom, Rings
from moesaic.config.settings import Settings
from moesaic.protocol.copies import CopyOrder, HostCopy
from moesaic.protocol.steps import pack
from moesaic.worker.copies import host
from moesaic.worker.copies.copier import Copier
from moesaic.worker.copies.stream import LayerMarks

MAIN, KEYS = CacheSpec(KV, 576, torch.bfloat16), CacheSpec("index keys", 132, torch.uint8)
LAYERS = [[MAIN], [MAIN, KEYS], [MAIN], [MAIN], [MAIN, KEYS]]
ORDERS = [(3, 6), (1, 7), (2, 8), (7, 1)], [(5, 4)]  # pages on the device, and on the host


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("most_copies", "together"), [(15, 1), (8, 2), (1, 5)])
def test_a_layer_waits_for_its_own_pages_and_for_no_later_ones(monkeypatch, device, most_copies, together):
    device, reports, turns, add = torch.device(device), queue.SimpleQueue(), threading.Semaphore(0), LayerMarks.add
    monkeypatch.setattr(host, "MOST_COPIES", most_copies)
    monkeypatch.setattr(LayerMarks, "add", lambda marks, layers: (add(marks, layers), turns.acquire()))
    kv_cache = KvCache(LAYERS, 9, 4, device, Rings([[]] * len(LAYERS), RingRoom(), device))
    stacks = kv_cache.stacks()
    stored = [torch.randint(1, 99, (9, *stack.words[:, 0].shape), dtype=stack.words.dtype) for stack in stacks]
    stored = [each.pin_memory() for each in stored] if device.type == "cuda" else stored
    for stack in stacks:
        stack.words.zero_()
    memory = SimpleNamespace(map=lambda _: stored, share=0, sharers=1, name="")
    job, link = SimpleNamespace(settings=Settings(model="m")), SimpleNamespace(send=reports.put)

    def has_arrived(layer):
        parts = [(s.words[n], t[:, n]) for s, t in zip(stacks, stored, strict=True) for n in _places(s, layer)]
        return all(torch.equal(own[a].cpu(), theirs[b]) for own, theirs in parts for a, b in ORDERS[0] + ORDERS[1])

    orders = [CopyOrder(number, HostCopy(False, pack(pages), b"")) for number, pages in enumerate(ORDERS)]
    kv_cache.await_load = Copier(job, 0, kv_cache, memory, link).load_by_layer(orders)
    for layer in range(len(LAYERS)):
        if layer and layer % together == 0:
            assert not has_arrived(layer)
            turns.release()
        kv_cache.layer(layer)
        assert has_arrived(layer) and reports.empty()
    turns.release()
    kv_cache.finish_load()
    assert [reports.get().id for _ in orders] == [0, 1] and kv_cache.await_load is None
    assert not any(stack.words[:, [0, 4, 6, 8]].any() for stack in stacks)


def _places(stack, layer):
    return [place for place, own in enumerate(stack.layers) if own == layer]

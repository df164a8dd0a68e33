"""A trainer's end of a weight update, with the calls to torch that slime makes."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
from torch import distributed
from torch.distributed.distributed_c10d import _new_process_group_helper, _world

from tests.launch.jobs import free_port


class Broadcaster:
    """`call(route, **body)` reaches the job."""

    def __init__(self, call, ranks, name="trainer", backend="gloo"):
        self._call, self._name, port, timeout = call, name, free_port(), timedelta(seconds=60)
        self._device = "cuda" if backend == "nccl" else "cpu"
        meeting = dict(master_address="127.0.0.1", master_port=port, rank_offset=1, world_size=ranks + 1)
        with ThreadPoolExecutor() as threads:
            joining = threads.submit(call, "init_weights_update_group", **meeting, group_name=name, backend=backend)
            store, _, _ = next(distributed.rendezvous(f"tcp://127.0.0.1:{port}", 0, ranks + 1, timeout=timeout))
            store = distributed.PrefixStore(name, store)
            self._group, _ = _new_process_group_helper(ranks + 1, 0, [], backend, store, name, timeout=timeout)
            _world.pg_group_ranks[self._group] = {rank: rank for rank in range(ranks + 1)}
            joining.result()

    def send(self, tensors, version, dies_after=None):
        """One bucket."""
        with ThreadPoolExecutor() as threads:
            receiving = threads.submit(
                self._call,
                "update_weights_from_distributed",
                names=list(tensors),
                dtypes=[str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
                shapes=[tensor.shape for tensor in tensors.values()],
                group_name=self._name,
                weight_version=version,
            )
            for tensor in list(tensors.values())[:dies_after]:
                sendable = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor.detach()
                distributed.broadcast(sendable.contiguous().to(self._device), 0, group=self._group)
            if dies_after is not None:
                self.close()
            return receiving.result()

    def close(self):
        distributed.destroy_process_group(self._group)
        del self._group


def buckets(tensors, count):
    names = list(tensors)
    return [{name: tensors[name] for name in names[first::count]} for first in range(count)]

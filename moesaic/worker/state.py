"""What a worker keeps on its device from step to step."""

import numpy as np
import torch

from moesaic.arithmetic import ceil_div, round_up
from moesaic.kernels.operands import Activations
from moesaic.protocol.steps import STEPS_IN_FLIGHT, Capacity, GroupPlan, unpack
from moesaic.worker.staging import upload


class DeviceState:
    def __init__(self, capacity: Capacity, layers: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.page_size = capacity.page_size
        self.padding_row = capacity.rows  # its tokens mean nothing, and its pages are all page 0
        # Rounded up so that Triton sees the same alignment whatever the context length.
        positions = round_up(capacity.context_length + STEPS_IN_FLIGHT, 16)
        pages = ceil_div(positions, 16 * self.page_size) * 16
        self.token_table = torch.zeros(capacity.rows + 1, positions, dtype=torch.int32, device=device)
        self.prompt_lengths = np.zeros(capacity.rows + 1, np.int32)  # on the host
        self.page_table = torch.zeros(capacity.rows + 1, pages, dtype=torch.int32, device=device)
        self.kv_cache = torch.empty(layers, (capacity.pages + 1) * self.page_size, width, dtype=dtype, device=device)
        self.index_keys: dict[int, Activations] = {}  # sparse attention's second cache, by layer; it has the same slots

    @property
    def cache_bytes(self) -> int:
        return self.kv_cache.nbytes + sum(keys.nbytes for keys in self.index_keys.values())

    def apply(self, plan: GroupPlan) -> None:
        device = self.kv_cache.device
        if plan.admitted:
            prompts = upload([unpack(admission.token_ids) for admission in plan.admitted], device)
            for admission, prompt in zip(plan.admitted, prompts, strict=True):
                self.token_table[admission.row, : len(prompt)] = prompt
                self.prompt_lengths[admission.row] = admission.prompt_length
        if plan.page_grants:
            rows, indices, pages = unpack(plan.page_grants).reshape(-1, 3).T
            places, granted = upload([rows * np.int64(self.page_table.shape[1]) + indices, pages], device)
            self.page_table.view(-1).scatter_(0, places.long(), granted)

"""What a worker keeps on its device from step to step."""

from collections.abc import Sequence

import numpy as np
import torch

from moesaic.arithmetic import ceil_div, round_up
from moesaic.attention.kv_cache import KvCache, RingRoom, Rings
from moesaic.models.layer import Layer
from moesaic.protocol.steps import STEPS_IN_FLIGHT, Capacity, GroupPlan, unpack
from moesaic.weights.formats import Allocate
from moesaic.worker.staging import upload


class DeviceState:
    def __init__(
        self, capacity: Capacity, layers: Sequence[Layer], device: torch.device, kv_pool: Allocate | None = None
    ) -> None:
        self.page_size = capacity.page_size
        self.padding_row = capacity.rows  # its tokens mean nothing, and its pages are all page 0
        # Rounded up so that Triton sees the same alignment whatever the context length.
        positions = round_up(capacity.context_length + STEPS_IN_FLIGHT, 16)
        pages = ceil_div(positions, 16 * self.page_size) * 16
        self.token_table = torch.zeros(capacity.rows + 1, positions, dtype=torch.int32, device=device)
        self.prompt_lengths = np.zeros(capacity.rows + 1, np.int32)  # on the host
        self.shared_lengths = np.zeros_like(self.prompt_lengths)
        self.page_table = torch.zeros(capacity.rows + 1, pages, dtype=torch.int32, device=device)
        specs = [layer.attention.cache_specs() for layer in layers]
        room = RingRoom(capacity.rows + 1, capacity.ring_slack, capacity.snapshots)
        rings = Rings([layer.attention.ring_specs() for layer in layers], room, device)
        self.kv_cache = KvCache(specs, capacity.pages + 1, self.page_size, device, rings, kv_pool)

    def apply(self, plan: GroupPlan) -> None:
        device = self.token_table.device
        if plan.admitted:
            prompts = upload([unpack(admission.token_ids) for admission in plan.admitted], device)
            for admission, prompt in zip(plan.admitted, prompts, strict=True):
                self.token_table[admission.row, : len(prompt)] = prompt
                self.prompt_lengths[admission.row] = admission.prompt_length
                self.shared_lengths[admission.row] = admission.shared_tokens
        if plan.page_grants:
            rows, indices, pages = unpack(plan.page_grants).reshape(-1, 3).T
            places, granted = upload([rows * np.int64(self.page_table.shape[1]) + indices, pages], device)
            self.page_table.view(-1).scatter_(0, places.long(), granted)
        for copies, save in ((plan.saves, True), (plan.restores, False)):
            if copies:
                self.kv_cache.rings.copy(*upload([unpack(copies).reshape(-1, 3)], device), save=save)

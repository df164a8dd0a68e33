"""Telling whether memory holds the weights that it should, without the files that they came from.

A seal is the sum of a slot's bytes and of a key for what it should hold. Seals lie beside the weights and are written
in stream order, so they are true whenever a worker dies. An expert takes its seal along when it moves. They catch
accidents, such as a stray write or half of a move, and are no defence against intent.
"""

import hashlib
import math
from collections.abc import Sequence
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

WORDS = MappingProxyType({8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8})  # wider ones are faster
KEY_STRIDE = 0x1E3779B97F4A7C15  # odd, so that no two experts have one key


class Seals(NamedTuple):
    values: Tensor  # [slots] int64; 0 while a slot is being written
    tensors: Sequence[Tensor]  # each begins with the slots' axis, unless there is one slot

    def broken(self, version: str, contents: Sequence[int]) -> list[int]:
        """The slots that do not hold these experts, of this version."""
        if not self.values.any():
            return list(range(len(self.values)))
        return (self.values != self._wanted(version, contents)).nonzero().flatten().tolist()

    def renew(self, version: str, contents: Sequence[int]) -> None:
        self.values.copy_(self._wanted(version, contents))

    def _wanted(self, version: str, contents: Sequence[int]) -> Tensor:
        key = int.from_bytes(hashlib.sha256(version.encode()).digest()[:8], "little", signed=True)
        wanted = (torch.tensor(contents, dtype=torch.int64) * KEY_STRIDE + key).to(self.values.device)
        for tensor in self.tensors:
            if tensor.numel():
                rows = tensor.view(len(wanted), -1).view(torch.uint8)
                wanted += rows.view(WORDS[math.gcd(8, rows.shape[1], rows.storage_offset())]).sum(1)
        return wanted

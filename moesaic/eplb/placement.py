"""Which expert each slot holds, and how evenly that spreads a load."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from moesaic.config.errors import ConfigError
from moesaic.eplb.files import as_counts, read_fields, write_atomically

KEY = "physical_to_logical_map"


def sum_by_expert(table: np.ndarray, experts: int, by_slot: np.ndarray | None) -> np.ndarray:
    cells = table + experts * np.arange(len(table))[:, None]
    weights = None if by_slot is None else by_slot.ravel()
    return np.bincount(cells.ravel(), weights, len(table) * experts).reshape(-1, experts)


def replica_counts(table: np.ndarray, experts: int) -> np.ndarray:
    return sum_by_expert(table, experts, None)


def copy_numbers(table: np.ndarray) -> np.ndarray:
    """For each entry, how many equal ones come before it in its row. Entries are -1 or more."""
    order = np.argsort(table, axis=1, kind="stable")
    positions = np.arange(table.shape[1])
    starts_run = np.diff(np.take_along_axis(table, order, 1), axis=1, prepend=-2) != 0
    numbers = np.empty_like(table)
    np.put_along_axis(numbers, order, positions - np.maximum.accumulate(positions * starts_run, axis=1), 1)
    return numbers


@dataclass(frozen=True)
class Cluster:
    """Where experts live. Neighbouring ranks share a node; with `groups`, no routing group spans nodes."""

    ranks: int
    nodes: int = 1
    groups: int | None = None

    def __post_init__(self) -> None:
        if min(self.ranks, self.nodes, 1 if self.groups is None else self.groups) < 1:
            raise ConfigError("The numbers of ranks, nodes and groups must be positive.")
        if self.ranks % self.nodes:
            raise ConfigError(f"{self.ranks} ranks cannot be shared equally by {self.nodes} nodes.")
        if self.groups and self.groups % self.nodes:
            raise ConfigError(
                f"{self.groups} groups cannot be shared equally by {self.nodes} nodes. "
                "Leave out --groups to balance over all ranks."
            )

    @property
    def ranks_per_node(self) -> int:
        return self.ranks // self.nodes

    def check(self, experts: int, slots: int) -> None:
        if slots < experts or slots % self.ranks:
            fewest = -experts % self.ranks
            raise ConfigError(
                f"{experts} experts and {slots - experts} redundant ones do not fill {self.ranks} ranks equally. "
                f"Use {fewest}, {fewest + self.ranks}, {fewest + 2 * self.ranks}, ... redundant experts."
            )
        if self.groups and experts % self.groups:
            raise ConfigError(f"{experts} experts do not form {self.groups} equal groups. Use the model's n_group.")


@dataclass(frozen=True, eq=False)
class Placement:
    """`table[layer, slot]` is an expert, for dense layers too. Rank r holds the r-th equal slice of each row."""

    table: np.ndarray
    experts: int
    version: int = 0

    def __post_init__(self) -> None:
        table = np.array(self.table, dtype=np.int64)
        table.flags.writeable = False
        object.__setattr__(self, "table", table)
        for layer, slot in np.argwhere((table < 0) | (table >= self.experts))[:1]:
            raise ConfigError(
                f"Layer {layer}, slot {slot} holds expert {table[layer, slot]}, "
                f"but the experts are 0 to {self.experts - 1}."
            )
        for layer, expert in np.argwhere(self.replicas() == 0)[:1]:
            raise ConfigError(f"Layer {layer} has no slot for expert {expert}. Every expert needs at least one.")

    @classmethod
    def in_order(cls, layers: int, experts: int, slots: int) -> Self:
        """The placement of an engine that knows no loads: spare slots repeat the first experts."""
        return cls(np.tile(np.arange(slots) % experts, (layers, 1)), experts)

    @classmethod
    def read(cls, path: str | Path, layers: int, experts: int) -> Self:
        fields = read_fields(path)
        if KEY not in fields:
            raise ConfigError(f"{path} is not a placement: it has no {KEY!r}. `moesaic eplb plan` writes one.")
        return cls.parse(fields[KEY], f"{KEY} in {path}", layers, experts)

    @classmethod
    def parse(cls, rows: object, what: str, layers: int, experts: int) -> Self:
        table = as_counts(rows, what, ("layer", "slot"))
        if len(table) != layers:
            raise ConfigError(f"{what} has {len(table)} layers, but {layers} are needed, dense layers included.")
        for layer, slot in np.argwhere(table % 1 != 0)[:1]:
            raise ConfigError(
                f"{what} has {table[layer, slot]:g} at layer {layer}, slot {slot}, which is not an index."
            )
        try:
            return cls(table, experts)
        except ConfigError as error:
            raise ConfigError(f"{what}: {error}") from None

    def write(self, path: str | Path) -> None:
        """SGLang allows no other key, so this file carries no format version."""
        rows = ",\n".join(json.dumps(row) for row in self.table.tolist())
        write_atomically(path, f'{{"{KEY}": [\n{rows}\n]}}\n'.encode())

    @property
    def slots(self) -> int:
        return self.table.shape[1]

    def replicas(self) -> np.ndarray:
        """[layers, experts]: how many slots hold each expert."""
        return replica_counts(self.table, self.experts)

    def rank_loads(self, loads: np.ndarray, ranks: int) -> np.ndarray:
        """[layers, ranks], when an expert's replicas share its load equally."""
        by_slot = np.take_along_axis(loads / self.replicas(), self.table, axis=1)
        return by_slot.reshape(len(by_slot), ranks, -1).sum(2)

    def layer_balance(self, loads: np.ndarray, ranks: int) -> np.ndarray:
        """Mean rank load over largest rank load, for each layer that has any load."""
        rank_loads = self.rank_loads(loads, ranks)[loads.any(1)]
        return rank_loads.mean(1) / rank_loads.max(1)

    def balance(self, loads: np.ndarray, ranks: int) -> float:
        """Layers count by their load, since the last one skips most of a prompt."""
        weights = loads.sum(1)[loads.any(1)]
        return float(np.average(self.layer_balance(loads, ranks), weights=weights)) if loads.any() else 1.0

    def held(self, parts: int) -> np.ndarray:
        """[layers, parts, experts]: how many replicas each rank (or node) has."""
        by_part = self.table.reshape(len(self.table) * parts, -1)
        return replica_counts(by_part, self.experts).reshape(-1, parts, self.experts)

    def moved_from(self, old: "Placement", parts: int) -> np.ndarray:
        """[layers]: the share of slots whose expert was not on their rank (or node) in `old`."""
        return (self.held(parts) * (old.held(parts) == 0)).sum((1, 2)) / self.slots

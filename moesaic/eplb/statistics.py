"""The statistics file: tokens for each layer and expert, as we and SGLang dump them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from moesaic.config.errors import ConfigError
from moesaic.eplb.files import as_counts, read_fields, tensor_bytes, write_atomically
from moesaic.eplb.placement import Placement

KEY = "logical_count"
FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Statistics:
    loads: np.ndarray  # [layers, experts]; dense layers are zero
    # What served while the tokens were counted. SGLang's dumps do not say.
    ranks: int | None = None
    placement: Placement | None = None

    @classmethod
    def read(cls, path: str | Path) -> Self:
        return cls.parse(read_fields(path), path)

    @classmethod
    def parse(cls, fields: dict[str, Any], path: str | Path) -> Self:
        if (version := fields.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise ConfigError(f"{path} has format version {version!r}, but it must be the number {FORMAT_VERSION}.")
        if KEY not in fields:
            found = ", ".join(map(repr, list(fields)[:5])) or "nothing"
            raise ConfigError(
                f"{path} has no {KEY!r}, only {found}. Use a dump of expert loads (SGLang's mode 'stat')."
            )
        counts = as_counts(fields[KEY], f"{KEY} in {path}", ("step", "layer", "expert"))
        loads = counts.reshape(-1, *counts.shape[-2:]).sum(0)
        if not loads.any():
            raise ConfigError(f"Every count in {path} is zero. Record while the server is answering requests.")
        ranks, table = fields.get("ranks"), fields.get("placement")
        if ranks is not None and (type(ranks) not in (int, float) or ranks % 1 or ranks < 1):
            raise ConfigError(f"{path} has ranks = {ranks!r}, which must be a positive integer.")
        placement = None if table is None else Placement.parse(table, f"placement in {path}", *loads.shape)
        return cls(loads, ranks and int(ranks), placement)

    def write(self, path: str | Path) -> None:
        """Write JSON if the name ends in `.json`, and otherwise a `.pt` file."""
        # SGLang takes a file with the key "physical_to_logical_map" for a placement, so ours has another name.
        fields: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            KEY: self.loads[None],
            "ranks": self.ranks,
            "placement": self.placement.table.tolist() if self.placement else None,
        }
        as_json = Path(path).suffix == ".json"
        write_atomically(
            path, json.dumps(fields, default=np.ndarray.tolist).encode() if as_json else tensor_bytes(fields)
        )

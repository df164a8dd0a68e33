"""Which kernel and tile a GEMM gets: a measured choice where there is one, and otherwise a rule."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from moesaic.kernels.gpu.launcher import Card, ceil_div, power_of_two

FORMAT_VERSION = 1
HOPPER_TUNING = Path(__file__).with_name("hopper_tuning.json")
MOST_TUNED_TOKENS = 4096  # from here up a GEMM is bound by arithmetic, and one choice serves


class Product(NamedTuple):
    """A class of GEMMs that share one choice."""

    kind: Literal["dense", "parts", "gated", "experts_up", "experts_down"]  # "parts" is dense, and may split K
    weight_bytes: int  # of one element
    outputs: int
    depth: int
    tokens: int  # rounded up to a power of two
    rows: int  # of one matrix: `tokens`, or what one expert can expect, rounded up likewise

    @property
    def name(self) -> str:
        return f"{self.kind} {8 * self.weight_bytes}-bit N={self.outputs} K={self.depth} T={self.tokens} M={self.rows}"

    @property
    def gated(self) -> bool:
        return self.kind in ("gated", "experts_up")

    @property
    def grouped(self) -> bool:
        return self.kind in ("experts_up", "experts_down")


class Tile(msgspec.Struct, frozen=True, array_like=True):
    """Settings of `stream_gemm`. With no rows, it stands for the kernels made for large products."""

    rows: int = 0
    outputs: int = 0
    lines: int = 0  # 128-byte lines of each weight row in one turn of the loop
    stages: int = 0
    warps: int = 0
    splits: int = 1
    prefetch: int = 8
    staged_scales: bool = True

    def shared_memory(self, gated: bool) -> int:
        return (self.rows + self.outputs * (1 + gated)) * self.lines * 128 * self.stages


LARGE = Tile()


class TuningFile(msgspec.Struct, frozen=True):
    format_version: int
    card: str
    tiles: dict[str, Tile]


def read_tuning(path: Path) -> dict[str, Tile]:
    """Raises ValueError, or OSError, with the cause."""
    tuning = msgspec.json.decode(path.read_bytes().removeprefix(b"\xef\xbb\xbf"), type=TuningFile)
    if tuning.format_version > FORMAT_VERSION:
        raise ValueError(f"its format_version is {tuning.format_version}, and this release reads {FORMAT_VERSION}")
    return tuning.tiles


def write_tuning(path: Path, card: str, tiles: Mapping[str, Tile]) -> None:
    entries = ",\n".join(f'  "{name}": {msgspec.json.encode(tile).decode()}' for name, tile in tiles.items())
    head = f'"format_version": {FORMAT_VERSION}, "card": {msgspec.json.encode(card).decode()}'
    scratch = path.with_name(path.name + ".partial")
    scratch.write_text(f'{{{head}, "tiles": {{\n{entries}\n}}}}\n')
    scratch.replace(path)


def is_large(product: Product, card: Card) -> bool:
    """Whether tiles of 128 by 256 are mostly full, and fill the card."""
    if product.grouped:
        return product.rows >= 256
    tiles = ceil_div(product.rows, 128) * ceil_div(product.outputs * (1 + product.gated), 256)
    return product.rows > 128 and (tiles >= card.cores * 2 // 3 or product.rows > 512 and product.weight_bytes > 1)


def stream_tile(product: Product, card: Card) -> Tile:
    """Keep about 100 KB of weights in flight on every core, splitting K if the outputs are too few for that."""
    rows = min(max(product.rows, 16), 64 if product.gated or product.weight_bytes == 4 else 128)
    outputs = min(power_of_two(product.outputs, 16), 32 if product.weight_bytes == 4 else 64)
    lines = 2 if rows <= 32 and not product.gated and product.weight_bytes < 4 else 1
    splits = 1
    if product.kind == "parts":
        programs = ceil_div(product.outputs, outputs) * ceil_div(product.rows, rows)
        turns = product.depth * product.weight_bytes // (128 * lines)
        while programs * splits < card.cores and turns >= 4 * splits and splits < 8:
            splits *= 2
    tile = Tile(rows, outputs, lines, 1, 4, splits)
    return msgspec.structs.replace(tile, stages=min(min(card.shared_memory, 112_000) // tile.shared_memory(product.gated), 5))

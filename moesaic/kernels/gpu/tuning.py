"""Which kernel and tile sizes a GEMM gets: a measured choice where there is one, and otherwise a rule."""

import codecs
import functools
import logging
import re
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias, get_args

import msgspec

from moesaic.arithmetic import ceil_div, power_of_two
from moesaic.kernels.gpu.launcher import DeviceProperties

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
HOPPER_TUNING = Path(__file__).with_name("hopper_tuning.json")
MOST_TUNED_TOKENS = 4096  # from here up a GEMM is bound by arithmetic, and one choice serves
NARROW_BYTES = 1024  # in a row of an expert's down projection
SKINNY_STEP_BYTES = 256  # of depth
SKINNY_BYTES = 384 << 20  # a longer stream is as fast on many short programs, which the GPU shares out
RING_BYTES = 32 << 20  # of a dense weight, beyond which its time goes to streaming rather than to latency
MEDIUM_TOKENS, MEDIUM_BYTES = 128, 48 << 20
MEDIUM_STEPS = 64  # of 128 bytes in one part of the depth, so that their scales leave room for the operands


Kind: TypeAlias = Literal["dense", "parts", "gated", "experts_up", "experts_down"]  # "parts" is dense, with split-K
GATED_KINDS = ("gated", "experts_up")
GEMM_NAME = re.compile(rf"({'|'.join(get_args(Kind))}) \d+-bit N=\d+ K=\d+ T=\d+ M=\d+")


class GemmShape(NamedTuple):
    """A class of GEMMs that share one choice."""

    kind: Kind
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
        return self.kind in GATED_KINDS

    @property
    def grouped(self) -> bool:
        return self.kind in ("experts_up", "experts_down")


class GemmConfig(msgspec.Struct, frozen=True, array_like=True):
    """Settings of `stream_gemm`. With no rows, it stands for the kernels made for large GEMMs."""

    rows: int = 0
    outputs: int = 0
    lines: int = 0  # 128-byte lines of each weight row in one turn of the loop
    stages: int = 0
    warps: int = 4
    splits: int = 1
    library: bool = False  # DeepGEMM was the faster for this large GEMM

    def __post_init__(self) -> None:
        sizes = (
            (self.splits,) if self.large else (self.rows / 16, self.outputs / 16, self.lines, self.warps, self.splits)
        )
        if not all(size >= 1 and size == power_of_two(int(size)) for size in sizes):
            raise ValueError("a tile's sizes must be powers of two, and its rows and outputs at least 16")
        if self.library and not self.large:
            raise ValueError("only a large product can go to the library")
        if not self.large and self.stages < 1:
            raise ValueError("a tile needs one or more stages")

    @property
    def large(self) -> bool:
        return not self.rows

    def shared_memory(self, gated: bool) -> int:
        return (self.rows + self.outputs * (1 + gated)) * self.lines * 128 * self.stages


class SkinnyConfig(NamedTuple):
    """Settings of `skinny_gemm.cu`."""

    rows: int
    most_stages: int
    splits: int = 1
    keeps_rows: bool = False  # if they fit
    alone: bool = False  # asks for over half of an SM, so that none gets two blocks while another stands idle


class MediumConfig(NamedTuple):
    """Settings of `medium_gemm.cu`."""

    rows: int
    row_tiles: int
    outputs: int
    splits: int

    def workers(self, sms: int, matrices: int) -> int:
        """The blocks that share the tiles of one part."""
        return max(sms // (self.splits * self.row_tiles * matrices), 1)


class _Versioned(msgspec.Struct, frozen=True):
    format_version: int


class _TuningFile(_Versioned, frozen=True):
    card: str
    tiles: dict[str, GemmConfig]


def read_tuning(path: Path, gpu: DeviceProperties | None = None) -> dict[str, GemmConfig]:
    """Raises ValueError or OSError, with the cause."""
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    if (version := msgspec.json.decode(content, type=_Versioned).format_version) != FORMAT_VERSION:
        raise ValueError(f"its format_version is {version}, and this release reads {FORMAT_VERSION}")
    gemm_configs = msgspec.json.decode(content, type=_TuningFile).tiles
    for name, config in gemm_configs.items():
        if not GEMM_NAME.fullmatch(name):  # not an error, since such files have always opened
            logger.warning("%s: %r is not a GEMM's name, so its tile is never used.", path, name)
        kind = name.partition(" ")[0]
        if config.splits > 1 and kind != "parts":
            raise ValueError(f"{name!r} cannot be split")
        if gpu is not None and config.shared_memory(kind in GATED_KINDS) > gpu.shared_memory:
            raise ValueError(f"the tile for {name!r} needs more shared memory than this GPU has")
    return gemm_configs


def write_tuning(path: Path, device_name: str, gemm_configs: Mapping[str, GemmConfig]) -> None:
    entries = ",\n".join(f'  "{name}": {msgspec.json.encode(config).decode()}' for name, config in gemm_configs.items())
    entries = entries.replace(",false]", "]")  # the default
    head = f'"format_version": {FORMAT_VERSION}, "card": {msgspec.json.encode(device_name).decode()}'
    scratch = path.with_name(path.name + ".partial")
    scratch.write_text(f'{{{head}, "tiles": {{\n{entries}\n}}}}\n')
    scratch.replace(path)


def large_config(gemm: GemmShape, gpu: DeviceProperties) -> GemmConfig | None:
    """A large kernel pays once tiles of 128 by 256 are mostly full, and there are enough of them to fill the GPU."""
    if gemm.grouped:
        # Wide BF16 experts leave its tensor cores time to spare, and it reads a busy expert's weights only once.
        return GemmConfig() if gemm.rows >= (8 if gemm.weight_bytes == 2 and gemm.outputs >= 1024 else 64) else None
    if gemm.rows < 128:
        return None
    if gemm.weight_bytes > 1 and not gemm.gated:
        return GemmConfig()
    tile_count = ceil_div(gemm.rows, 128) * ceil_div(gemm.outputs * (1 + gemm.gated), 256)
    splits = min(gpu.sm_count // tile_count, gemm.depth // 1024, 8) if gemm.kind == "parts" else 1
    splits = power_of_two(splits + 1, 2) // 2
    return GemmConfig(splits=splits) if tile_count * splits >= gpu.sm_count // 2 else None


def stream_config(gemm: GemmShape, gpu: DeviceProperties) -> GemmConfig:
    """Keep about 100 KB of weights in flight on every SM, splitting the depth if the outputs are too few for that."""
    fp32 = gemm.weight_bytes == 4
    wanted = 2 * gemm.rows if gemm.grouped else gemm.rows  # room for an expert's luck
    rows = min(max(min(wanted, gemm.tokens), 16), 64 if gemm.gated or fp32 else 128)
    outputs = min(power_of_two(gemm.outputs, 16), 32 if fp32 else 64)
    lines = 2 if rows <= 32 and not gemm.gated and not fp32 else 1
    splits = 1
    if gemm.kind == "parts":
        programs = ceil_div(gemm.outputs, outputs) * ceil_div(gemm.rows, rows)
        turns = gemm.depth * gemm.weight_bytes // (128 * lines)
        while programs * splits < gpu.sm_count * 3 // 4 and turns >= 4 * splits and splits < 16:
            splits *= 2
    stage = GemmConfig(rows, outputs, lines, stages=1).shared_memory(gemm.gated)
    return GemmConfig(rows, outputs, lines, min(min(gpu.shared_memory, 112_000) // stage, 5), 4, splits)


def narrow_down_stages(row_bytes: int, gpu: DeviceProperties) -> int:
    """How many tiles of weights fit beside `narrow_down`'s largest tile of rows and its result, or 0 if too few."""
    stages = min((gpu.shared_memory - 64 * 64 * 4 - 1024) // (64 * max(row_bytes, 1)) - 1, 3)
    return stages if stages >= 2 and row_bytes <= NARROW_BYTES else 0


def narrow_down_config(gemm: GemmShape, gpu: DeviceProperties) -> GemmConfig:
    """Its tiles hold whole rows of the weight."""
    rows, row_bytes = min(max(min(2 * gemm.rows, gemm.tokens), 16), 64), gemm.depth * gemm.weight_bytes
    if rows == 16 and row_bytes <= 256:
        return GemmConfig(rows, 128, 1, 2)
    return GemmConfig(rows, 64, 1, narrow_down_stages(row_bytes, gpu))


def split_gate_config(gemm: GemmShape, gpu: DeviceProperties, busy_slots: float) -> GemmConfig | None:
    """Where a few narrow experts would leave most SMs idle, their gate and up projection is split by depth."""
    programs, lines = max(busy_slots, 1) * ceil_div(gemm.outputs, 64), gemm.depth * gemm.weight_bytes // 128
    return GemmConfig(16, 64, 1, 5, 4, 4) if 3 * programs <= gpu.sm_count and lines >= 16 and gemm.rows <= 16 else None


def _grouped_skinny_config(gemm: GemmShape) -> SkinnyConfig | None:
    """An expert with more rows than a tile is read again. A shared expert has every token."""
    if gemm.weight_bytes > 1:
        takes = gemm.tokens <= 64 and gemm.rows <= 8
        return SkinnyConfig(min(max(gemm.tokens, 8), 32), 8, alone=True) if takes else None
    if gemm.rows == 16 and gemm.outputs >= 768 and gemm.depth <= 4096:  # narrower or deeper experts measured slower
        return SkinnyConfig(min(gemm.tokens, 32), 6, keeps_rows=True, alone=True)
    if gemm.rows > 8 or gemm.tokens > (128 if gemm.rows == 8 else 64):
        return None
    few = gemm.tokens <= 8 or (gemm.rows <= 2 and gemm.tokens < 64)
    return SkinnyConfig(8 if few else 16, 6, keeps_rows=gemm.tokens > 2, alone=True)


@functools.lru_cache(4096)  # choosing the splits takes longer than a launch
def skinny_config(gemm: GemmShape, gpu: DeviceProperties) -> SkinnyConfig | None:
    if gemm.grouped:
        return _grouped_skinny_config(gemm)
    height, row_bytes = gemm.outputs * (1 + gemm.gated), gemm.depth * gemm.weight_bytes
    if gemm.tokens > 16 or height * row_bytes > SKINNY_BYTES:
        return None
    rows, tiles = max(gemm.tokens, 8), ceil_div(height, 64)

    def steps(splits: int) -> int:
        """Of one block."""
        return ceil_div(tiles * splits, gpu.sm_count) * ceil_div(row_bytes, SKINNY_STEP_BYTES * splits)

    # In steps, what each part costs to write, and the next kernel to add. It is fitted to measurements.
    part_cost = 0.25 + min(height * max(gemm.tokens, 4) / 16384, 1.5)
    splits = min(range(1, 17), key=lambda each: steps(each) + part_cost * each) if gemm.kind == "parts" else 1
    if height * row_bytes > RING_BYTES:
        return SkinnyConfig(rows, 6, splits, keeps_rows=splits == 1 and tiles > gpu.sm_count, alone=True)
    # Alone on its SM, it starts only when the long kernel before it ends. So it reads while the memory would be idle.
    stages = min(steps(splits), 8 if 3 * tiles * splits <= 2 * gpu.sm_count else 5)
    return SkinnyConfig(rows, stages, splits, alone=height > 1024)


def _medium_configs(gemm: GemmShape, sms: int, matrices: int) -> Iterator[MediumConfig]:
    steps = ceil_div(gemm.depth * gemm.weight_bytes, 128)
    every_split = range(1, 17) if gemm.kind == "parts" else (1,)
    for rows, outputs, splits in product((128, 64), (128, 64, 32, 16), every_split):
        row_tiles, share = ceil_div(gemm.tokens, rows), ceil_div(steps, splits)
        no_empty_part = (splits - 1) * share < steps
        fits = share <= MEDIUM_STEPS and splits * row_tiles * matrices <= sms
        if rows <= max(gemm.tokens, 64) and no_empty_part and fits:
            yield MediumConfig(rows, row_tiles, outputs, splits)


@functools.lru_cache(4096)
def medium_config(gemm: GemmShape, gpu: DeviceProperties, out_bytes: int, matrices: int = 1) -> MediumConfig | None:
    if gemm.tokens > MEDIUM_TOKENS or matrices * gemm.outputs * gemm.depth * gemm.weight_bytes > MEDIUM_BYTES:
        return None

    def cost(config: MediumConfig) -> float:
        """As lines of 128 bytes that one SM reads. The weights of the other terms are fitted to measurements."""
        rounds = ceil_div(ceil_div(gemm.outputs, config.outputs), config.workers(gpu.sm_count, matrices))
        rows, share = min(config.rows, gemm.tokens), ceil_div(gemm.depth * gemm.weight_bytes, 128 * config.splits)
        tile = share * (rows + config.outputs + 32) + rows * config.outputs * out_bytes / 16
        return rounds * tile + 40 * config.splits

    return min(_medium_configs(gemm, gpu.sm_count, matrices), key=cost, default=None)

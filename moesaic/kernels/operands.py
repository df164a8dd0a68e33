"""What kernels take and return. Index tensors are int32."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.kernels.four_bit import Packing

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SMALLEST_AMAX = 1e-10  # keeps the scale of an all-zero group above zero

INT8_GROUP = 32  # columns that share a scale in `PartialSum.row_scales`

PREFILL_TILE = 128  # queries in a tile of prefill attention; also the alignment of gathered contexts
KV_SPLIT_UNIT = 64  # paged attention cuts contexts at multiples of this
MAX_FIXED_KV_SPLITS = 16  # in deterministic inference, `coarseness` * 4**n units or more have 2**n splits, up to this


class Quant(NamedTuple):
    """Activations go to FP8 with one scale for each `group` columns of a row."""

    group: int
    power_of_two: bool = False


class Activations(NamedTuple):
    """A row for each token, plain or in FP8."""

    data: Tensor  # [rows, width]
    scale: Tensor | None = None  # [rows, groups] fp32
    quant: Quant | None = None

    def part(self, rows: slice) -> "Activations":
        return Activations(self.data[rows], None if self.scale is None else self.scale[rows], self.quant)

    @staticmethod
    def empty(rows: int, width: int, quant: Quant | None, dtype: torch.dtype, device: torch.device) -> "Activations":
        if quant is None:
            return Activations(torch.empty(rows, width, dtype=dtype, device=device))
        scale = torch.empty(rows, ceil_div(width, quant.group), dtype=torch.float32, device=device)
        return Activations(torch.empty(rows, width, dtype=FP8, device=device), scale, quant)


class Settled(Activations):
    """Rows that were complete before an earlier GEMM ran. A GPU may multiply them beside the previous kernel."""


class WeightFormat(NamedTuple):
    """How a GEMM reads a weight in memory, whatever form the checkpoint had it in."""

    block: tuple[int, int] = (1, 1)  # the outputs and inputs that share a scale
    input_quant: Quant | None = None  # the form in which the GEMM wants its activations
    packing: Packing | None = None  # of a 4-bit weight, whose scales are within its data
    swiglu_limit: float | None = None  # of a gate-and-up weight: caps the gate, and the up on both sides


class Weight(NamedTuple):
    data: Tensor  # [outputs, inputs] or tiles of bytes, and for experts [slots, ...] of those
    scale: Tensor | None = None  # fp32, one for each block of an FP8 weight; it multiplies
    format: WeightFormat = WeightFormat()

    @property
    def shape(self) -> torch.Size:
        if (packing := self.format.packing) is None:
            return self.data.shape
        return torch.Size((*self.data.shape[:-3], packing.rows, packing.columns))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """All that the weight consists of. For experts, each one's first axis is the slot."""
        return (self.data,) if self.scale is None else (self.data, self.scale)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def of_slot(self, slot: int) -> "Weight":
        return Weight(self.data[slot], None if self.scale is None else self.scale[slot], self.format)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        """Of one matrix."""
        if (packing := self.format.packing) is not None:
            return (packing.dequantized(self.data) if self.data.numel() else self.data.new_empty(self.shape)).to(dtype)
        if self.scale is None:
            return self.data.to(dtype)
        (outputs, inputs), (height, width) = self.shape, self.format.block
        scale = self.scale.repeat_interleave(height, 0).repeat_interleave(width, 1)
        return (self.data.float() * scale[:outputs, :inputs]).to(dtype)


class PartialSum(NamedTuple):
    """A [tokens, width] result whose terms have yet to be added, so that the kernel which reads it can add them.

    Without weights, `rows` is [terms, tokens, width]. With them, token t is the sum over j of
    `weights[t, j] * rows[places[t, j]]`, where a zero weight's row is never read.
    """

    rows: Tensor
    weights: Tensor | None = None  # [tokens, terms] fp32
    places: Tensor | None = None  # [tokens, terms]; by default t * terms + j
    plus: Tensor | None = None  # [tokens, width], one more term
    # [rows, groups] BF16, where weighted rows are in INT8. Each 16 groups are in the order 0, 4, 8, 12, 1, 5, ...
    row_scales: Tensor | None = None

    @property
    def tokens(self) -> int:
        return self.rows.shape[1] if self.weights is None else self.weights.shape[0]

    @property
    def terms(self) -> int:
        return self.rows.shape[0] if self.weights is None else self.weights.shape[1]


class Norm(NamedTuple):
    """An RMSNorm, unless its user says otherwise."""

    weight: Tensor
    eps: float


class Rotary(NamedTuple):
    table: Tensor  # [positions, dim] fp32: the cosines, then the sines
    interleaved: bool


class QueryRotation(NamedTuple):
    heads: int
    size: int
    norm: Norm | None  # of each head, before rope
    rotary: Rotary
    positions: Tensor


class RouterRule(NamedTuple):
    top_k: int
    sigmoid: bool
    groups: int
    top_groups: int
    normalize: bool
    scale: float
    always: int  # slots after the routed ones that take every token with weight 1


class Replicas(NamedTuple):
    """Token t of expert e goes to `slots[near, starts[e] + t % (starts[e + 1] - starts[e])]`."""

    starts: Tensor  # [experts + 1]
    slots: Tensor  # [2, routed slots of all ranks]
    near: Tensor  # [1] 0 or 1


class Buckets(NamedTuple):
    """A routing's pairs, sorted by slot. Their order within a slot is arbitrary, and changes no result."""

    counts: Tensor  # [slots]
    pairs: Tensor  # [slots, tokens]
    places: Tensor  # [tokens, choices] where each pair stands in its slot


class Routing(NamedTuple):
    """A pair is one choice of one token, numbered token * choices + choice."""

    topk_ids: Tensor  # [tokens, choices] expert slots; -1 is padding
    topk_weights: Tensor  # [tokens, choices] fp32; 0 for padding
    buckets: Buckets | None = None


class RoutingEstimate(NamedTuple):
    """What the host knows of a routing without reading it."""

    pairs: int  # an upper bound
    tokens: int  # tokens of all ranks in the step
    share: float  # the part of those tokens that one expert can expect


class Tokens(NamedTuple):
    """Where a step's tokens stand."""

    rows: Tensor  # [tokens] the request's row in the page table and the token table
    positions: Tensor  # [tokens]
    page_table: Tensor  # [rows, pages]
    page_size: int


SPAN_TOKEN, SPAN_ROW, SPAN_BEGIN, SPAN_END = range(4)  # the columns of `KvSplits.spans`; the last two are positions


class KvSplits(NamedTuple):
    """Split-KV decoding: the contexts of paged attention, cut so that each GPU worker gets an equal share, whatever
    their lengths."""

    spans: Tensor  # [splits, 4]
    of_worker: Tensor  # [workers + 1] each worker's first split
    of_token: Tensor  # [tokens + 1] each token's first split; padding has none
    memo: dict[str, Any]  # starts empty; what a library derives from these in the first layer, kept for the others
    coarseness: int = 1  # see MOST_FIXED_SEGMENTS
    roomy: bool = False  # most tokens may have no split, so kernels pass over those and leave their results unset


class ContextBlock(NamedTuple):
    """A row of `ContextChunk.blocks`: up to PREFILL_TILE tokens of one request's context."""

    row: int
    position: int  # of the first
    tokens: int
    unused: int = 0


class QueryTile(NamedTuple):
    """A row of `ContextChunk.tiles`: up to PREFILL_TILE queries of one run, and their keys in the chunk."""

    first_query: int
    queries: int
    lead: int  # the first query's position less the first key's
    first_key: int
    keys: int
    resumes: int  # whether an earlier chunk began these queries
    ends: int  # whether this chunk ends them
    key_position: int  # of the first key


class ContextChunk(NamedTuple):
    """As much context as prefill attention holds at once. A longer context spans several chunks."""

    blocks: Tensor  # rows of `ContextBlock`
    tiles: Tensor  # rows of `QueryTile`
    # [1] Given where a graph keeps room for more: the rows of context in use. Unused blocks and tiles are zeros.
    used: Tensor | None = None


class SoftmaxState(NamedTuple):
    """Attention's state between chunks."""

    values: Tensor  # [tokens, heads, value size], normalised
    lse: Tensor  # [tokens, heads] fp32, base 2


class PrefillHeads(NamedTuple):
    """Each is [tokens, heads, size]. MLA's rotary part is apart, since all heads share one rotary key."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    rotary_queries: Tensor | None = None
    rotary_keys: Tensor | None = None  # [tokens, size]
    mask: Tensor | None = None  # [tokens, words] for sparse attention: the positions that each query sees, none later


def mask_place(positions: Tensor) -> tuple[Tensor, Tensor]:
    """The word and bit of `PrefillHeads.mask`. A word has the 32 of each 128 scores that one GPU thread holds."""
    return positions // 128 * 4 + positions % 8 // 2, positions % 128 // 8 * 2 + positions % 2


DRAW_ROW, DRAW_POSITION = 0, 1  # the first columns of `SamplingMetadata.integers`


class SamplingMetadata(NamedTuple):
    """How to sample from each row of logits, and where the token goes."""

    integers: Tensor  # [draws, 5] row, position of the new token, top-k, the seed's low and high halves
    floats: Tensor  # [draws, 3] temperature, top-p, min-p

    @property
    def rows(self) -> Tensor:
        return self.integers[:, DRAW_ROW]

    @property
    def positions(self) -> Tensor:
        return self.integers[:, DRAW_POSITION]

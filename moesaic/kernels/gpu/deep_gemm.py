"""DeepGEMM as a `LargeGemm`. It does not apply the gate, so a further kernel does."""

import importlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from moesaic.kernels.gpu.activation import activate
from moesaic.kernels.gpu.deep_gemm_builds import Build, Kind, build_in_parallel, dummy_run
from moesaic.kernels.gpu.hopper.gemm import HopperGemm, Layout
from moesaic.kernels.gpu.permute import permute
from moesaic.kernels.operands import Activations, PartialSum, Quant, Routing, RoutingEstimate, Weight

TILE = 128
# DeepGEMM picks and compiles a kernel by the number of rows, so it is only ever given these numbers.
PIECE_SIZES = tuple(TILE << power for power in range(8))
LEAST_OF_MANY = 2048  # a dense GEMM of many rows has no smaller piece, which spares compiling those
EXPECTED_ROWS = 64, 128


def pieces(rows: int, sizes: Sequence[int]) -> Iterator[slice]:
    """As many of the rows as the sizes can cover, the largest first."""
    done = 0
    while size := max((size for size in sizes if size <= rows - done), default=0):
        done += size
        yield slice(done - size, done)


class DeepGemm:
    def __init__(self, own: HopperGemm | None) -> None:
        assert own is not None, "DeepGEMM is for Hopper"
        self._ops, self._own = own.ops, own
        self._library = importlib.import_module("deep_gemm")
        self._wanted, self._built = set[Build](), set[Build]()

    def takes(self, weight: Weight) -> bool:
        return (
            weight.format.block == (128, 128) and weight.data.shape[-1] % 128 == 0 and weight.data.shape[-2] % 64 == 0
        )

    def dense(self, x: Activations, weight: Weight, gated: bool, quant: Quant | None, splits: int = 1) -> Activations:
        """Rows that the pieces leave over go to our own kernel."""
        rows = len(x.data)
        # With half of the largest, since a warm-up meets only the top of each range of sizes.
        sizes = [size for size in PIECE_SIZES if min(rows // 2, LEAST_OF_MANY) <= size <= rows]
        out, done = self._gemm(x, weight, None, sizes)
        if done < rows:
            rest = Activations(x.data[done:], None if x.scale is None else x.scale[done:])
            self._own.run(rest, weight, False, None, Layout((1, rows - done), rows), out[done:])
        return activate(self._ops, out, quant, limit=weight.format.swiglu_limit) if gated else Activations(out)

    def experts(
        self, x: Activations, routing: Routing, gate_up: Weight, down: Weight, estimate: RoutingEstimate
    ) -> PartialSum:
        row_slots = routing.topk_ids.new_empty(min(estimate.pairs, len(down.data) + estimate.pairs // TILE) * TILE)
        rows, index = permute(self._ops, x, routing, len(row_slots), TILE, row_slots)
        hidden = activate(
            self._ops, self._gemm(rows, gate_up, row_slots, PIECE_SIZES)[0], down.format.input_quant,
            limit=gate_up.format.swiglu_limit,
        )
        del rows
        return PartialSum(self._gemm(hidden, down, row_slots, PIECE_SIZES)[0], routing.topk_weights, index)

    def masked(
        self, x: Activations, counts: Tensor, gate_up: Weight, down: Weight, estimate: RoutingEstimate
    ) -> Tensor:
        expected = EXPECTED_ROWS[estimate.tokens * estimate.share > EXPECTED_ROWS[0]]
        hidden = activate(
            self._ops, self._masked(x, counts, gate_up, expected).flatten(0, 1), down.format.input_quant, counts,
            gate_up.format.swiglu_limit,
        )
        assert hidden.scale is not None
        stacked = Activations(hidden.data.unflatten(0, x.data.shape[:2]), hidden.scale.unflatten(0, x.data.shape[:2]))
        return self._masked(stacked, counts, down, expected)

    def build_wanted(self) -> None:
        """Compile what was asked for while launches only compiled."""
        build_in_parallel(self._library, self._wanted - self._built, self._ops.device)

    def _masked(self, x: Activations, counts: Tensor, weight: Weight, expected: int) -> Tensor:
        out = torch.empty(*x.data.shape[:2], weight.data.shape[1], dtype=self._ops.dtype, device=self._ops.device)
        if self._prepare("masked", weight, EXPECTED_ROWS):
            self._library.fp8_m_grouped_gemm_nt_masked(x[:2], weight.tensors, out, counts, expected)
        return out

    def _gemm(
        self, x: Activations, weight: Weight, row_slots: Tensor | None, sizes: Sequence[int]
    ) -> tuple[Tensor, int]:
        """Also returns how many rows are done."""
        out, done = self._ops.empty_activations(len(x.data), weight.data.shape[-2]).data, 0
        if self._prepare("dense" if row_slots is None else "contiguous", weight, sizes):
            assert x.scale is not None
            for piece in pieces(len(out), sizes):
                operands, done = ((x.data[piece], x.scale[piece]), weight.tensors, out[piece]), piece.stop
                if row_slots is None:
                    self._library.fp8_gemm_nt(*operands, compiled_dims="nk")
                else:
                    self._library.m_grouped_fp8_gemm_nt_contiguous(*operands, row_slots[piece])
        return out, done

    def _prepare(self, kind: Kind, weight: Weight, sizes: Sequence[int]) -> bool:
        """Readies the kernels for all of these sizes, on the SMs that are free. Returns whether to launch."""
        launch = self._ops.launch
        builds = {Build(kind, tuple(weight.data.shape), size, launch.free_sms) for size in sizes}
        if launch.only_compiles:
            self._wanted |= builds
            return False
        for build in builds - self._built:
            dummy_run(self._library, build, self._ops.device, weight.tensors)
            self._built.add(build)
        self._library.set_num_sms(launch.free_sms)
        return True

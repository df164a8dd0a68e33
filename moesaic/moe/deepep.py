"""Dispatchers on DeepEP's `Buffer`. `deepep_limits` keeps what reaches them within the library's assertions."""

import importlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.config.errors import ConfigError
from moesaic.kernels.operands import Activations, PartialSum, Quant, Routing
from moesaic.kernels.reference import Kernels
from moesaic.moe.deepep_limits import NORMAL_SMS, Shape
from moesaic.moe.dispatch import Dispatcher, Dispatchers, DispatchOutput, MaskedDispatchOutput, Overflow
from moesaic.parallel.groups import Group, Groups
from moesaic.parallel.overlap import PREFILL_SCHEDULE, Pausing, Result
from moesaic.parallel.side_stream import Launch
from moesaic.parallel.tracing import Exchange
from moesaic.profiling.records import DEEPEP_NORMAL, LOW_LATENCY

HANDSHAKE_BYTES = 1024


@dataclass(frozen=True)
class _Communicator:
    """What `Buffer` asks of an MPI communicator. Given a process group instead, it would unpickle its peers' data."""

    world: Group
    device: torch.device

    def Get_rank(self) -> int:
        return self.world.rank

    def Get_size(self) -> int:
        return self.world.size

    def allgather(self, value: int | bytearray | None) -> list[int | bytearray | None]:
        encoded = msgspec.msgpack.encode(value)
        message = torch.tensor([[len(encoded), *encoded.ljust(HANDSHAKE_BYTES)]], device=self.device)
        kind: Any = int | bytearray | None
        everyone = self.world.all_gather(message).wait().tolist()
        return [msgspec.msgpack.decode(bytes(content[:size]), type=kind) for size, *content in everyone]


class DeepEpDispatchers(Dispatchers):
    """All ranks make this together."""

    def __init__(self, kernels: Kernels, groups: Groups, shape: Shape, most_pairs: int) -> None:
        super().__init__(kernels, groups, shape.slots, most_pairs)
        try:
            library = importlib.import_module("deep_ep")
        except ImportError as error:
            raise ConfigError(
                f"--moe-a2a-backend deepep cannot load its library ({error}). "
                "Install it with: pip install 'moesaic[deepep]'"
            ) from None
        self.shape, self.reserved_sms = shape, NORMAL_SMS * shape.normal
        self.slot_capacity = shape.ranks * shape.low_latency_tokens
        self.experts = shape.ranks * shape.slots
        self._index_dtype = library.topk_idx_t
        self.buffer = self._connect(library.Buffer)

    def _connect(self, buffer_class: Any) -> Any:
        ranks, slots, hidden, normal, tokens = self.shape
        nvlink_bytes, rdma_bytes = 0, 0
        if normal:
            buffer_class.set_num_sms(NORMAL_SMS)
            for config in (buffer_class.get_dispatch_config(ranks), buffer_class.get_combine_config(ranks)):
                nvlink_bytes = max(nvlink_bytes, config.get_nvl_buffer_size_hint(2 * hidden, ranks))
                rdma_bytes = max(rdma_bytes, config.get_rdma_buffer_size_hint(2 * hidden, ranks))
        if tokens:
            needed = buffer_class.get_low_latency_rdma_size_hint(tokens, hidden, ranks, self.experts)
            rdma_bytes = max(rdma_bytes, needed)
            # Its kernels never check a queue pair for room, so one must hold two exchanges.
            depth = max(int(os.environ.get("NVSHMEM_QP_DEPTH", 1024)), 1 << (2 * tokens + 1).bit_length())
            os.environ["NVSHMEM_QP_DEPTH"] = str(depth)
        return buffer_class(
            None,
            nvlink_bytes,
            rdma_bytes,
            low_latency_mode=tokens > 0,
            # Normal mode wants one for each SM, and low-latency mode one for each slot.
            num_qps_per_rank=max(NORMAL_SMS if normal else 0, slots if tokens else 0),
            explicitly_destroy=True,  # its destructor would wait for ranks that may be dead
            comm=_Communicator(self.groups.world, self.kernels.device),
        )

    @property
    def name(self) -> str:
        if self.shape.normal and self.shape.low_latency_tokens:
            return "deepep"
        return (NormalDispatcher if self.shape.normal else LowLatencyDispatcher).name

    def close(self) -> None:
        self.buffer.destroy()

    def choose(self, most_tokens: int, *, fixed_shapes: bool) -> Dispatcher:
        room = self.shape.low_latency_tokens
        if room and most_tokens <= room:
            return LowLatencyDispatcher(self)
        if not self.shape.normal:
            raise ValueError(f"A rank has {most_tokens} tokens to dispatch, and the buffer was made for {room}.")
        return (FixedNormalDispatcher if fixed_shapes else NormalDispatcher)(self, most_tokens * self.shape.ranks)

    def exchange(self, indices: Tensor, quant: Quant | None, *, low_latency: bool, homeward: bool) -> Exchange:
        """Names a dispatch or a combine in a profile."""
        name, hidden = "combine" if homeward else "dispatch", self.shape.hidden
        row_bytes = 2 * hidden if quant is None else hidden + 4 * hidden // quant.group
        operation = LOW_LATENCY if low_latency else DEEPEP_NORMAL
        return self.groups.world.routed_exchange(name, operation, indices, self.slots, row_bytes, homeward)

    def indices(self, routing: Routing) -> Tensor:
        slots = routing.topk_ids.to(self._index_dtype)
        # While kernels only compile, the slots are garbage, and DeepEP would write wherever they point.
        return torch.full_like(slots, -1) if self.kernels.only_compiles else slots


@dataclass(frozen=True)
class NormalDispatcher(Dispatcher):
    """Sends a token once to each node and, within it, once to each rank. The host waits for the counts."""

    deepep: DeepEpDispatchers
    most_rows: int  # of all ranks
    name = "deepep normal"
    fixed_shapes = False
    schedule = PREFILL_SCHEDULE

    def dispatch(self, plain: Tensor, rows: Activations, routing: Routing) -> Callable[[], DispatchOutput | Overflow]:
        return self._aside(lambda: self._launch(plain, rows, routing))

    def _aside(self, launch: Launch[Result]) -> Callable[[], Result]:
        return self.deepep.side.later(launch)

    def _slabs(self, to_expert: Tensor, choices: int) -> int:
        """DeepEP allocates whatever arrives, so ranks add up their counts first if that could be too much."""
        deepep = self.deepep
        if self.fixed_shapes or self.most_rows * min(choices, deepep.slots) <= deepep.most_pairs:
            return 1
        loads = deepep.groups.world.all_reduce(to_expert.view(-1, deepep.slots).sum(1), "dispatch counts").wait()
        return ceil_div(max(loads.tolist()), deepep.most_pairs)

    def _launch(self, plain: Tensor, rows: Activations, routing: Routing) -> Callable[[], DispatchOutput | Overflow]:
        deepep, buffer, indices = self.deepep, self.deepep.buffer, self.deepep.indices(routing)
        to_rank, to_node, to_expert, wanted, _ = buffer.get_dispatch_layout(indices, deepep.experts)
        if (slabs := self._slabs(to_expert, indices.shape[1])) > 1:
            return lambda: Overflow(deepep.kernels, self, plain, rows, routing, slabs)
        worst_rows = self.most_rows * self.fixed_shapes
        with (outward := deepep.exchange(indices, rows.quant, low_latency=False, homeward=False)):
            received, slots, weights, counts, handle, _ = buffer.dispatch(
                rows.data if rows.scale is None else (rows.data, rows.scale),
                num_tokens_per_rank=to_rank,
                num_tokens_per_rdma_rank=to_node,
                is_token_in_rank=wanted,
                num_tokens_per_expert=to_expert,
                topk_idx=indices,
                topk_weights=routing.topk_weights,
                num_worst_tokens=worst_rows,
            )
        if worst_rows:
            weights = weights.masked_fill(slots < 0, 0)  # it leaves those of unused rows unwritten

        def send_home(totals: Tensor) -> Callable[[], PartialSum]:
            with (homeward := deepep.exchange(indices, None, low_latency=False, homeward=True)):
                returned, _, _ = buffer.combine(totals, handle)
            return _finishing(homeward, PartialSum(returned[None]))

        def combine(results: PartialSum) -> Callable[[], PartialSum]:
            totals = deepep.kernels.reduce(results)
            return self._aside(lambda: send_home(totals))

        pairs = worst_rows * min(slots.shape[1], deepep.slots) or sum(counts)
        return _finishing(
            outward, DispatchOutput(_rows(received, rows.quant), Routing(slots.int(), weights), pairs, combine)
        )

    def drive(self, passes: Sequence[Pausing[Result]]) -> list[Result]:
        deepep, shape = self.deepep, self.deepep.shape
        with deepep.kernels.reserving_sms(NORMAL_SMS if len(passes) > 1 else 0):
            results = super().drive(passes)
        if shape.low_latency_tokens:
            # Between nodes this mode writes over the other's flags. Cleaning now leaves no step anything to remember.
            deepep.buffer.clean_low_latency_buffer(shape.low_latency_tokens, shape.hidden, deepep.experts)
        return results


class FixedNormalDispatcher(NormalDispatcher):
    """Normal mode in a CUDA graph: it keeps room for `most_rows` rows, so the host waits for nothing."""

    name = "deepep normal fixed"
    fixed_shapes = True

    def _aside(self, launch: Launch[Result]) -> Callable[[], Result]:
        return self.deepep.side.now(launch)


@dataclass(frozen=True)
class LowLatencyDispatcher(Dispatcher):
    """Sends each pair straight to its slot. Between a send and its receive hook, the exchange takes no SMs.

    A send clears the flags of the exchange before it, so only one may be open. The decode schedule sees to that.
    """

    deepep: DeepEpDispatchers
    name = "deepep low_latency"

    def dispatch(self, plain: Tensor, rows: Activations, routing: Routing) -> Callable[[], MaskedDispatchOutput]:
        deepep, buffer, indices, quant = self.deepep, self.deepep.buffer, self.deepep.indices(routing), rows.quant
        with (outward := deepep.exchange(indices, quant, low_latency=True, homeward=False)):
            received, counts, handle, _, hook = buffer.low_latency_dispatch(
                plain,  # it quantises as it sends
                indices,
                deepep.shape.low_latency_tokens,
                deepep.experts,
                use_fp8=quant is not None,
                round_scale=quant is not None and quant.power_of_two,
                return_recv_hook=True,
            )

        def combine(results: Tensor) -> Callable[[], PartialSum]:
            with (homeward := deepep.exchange(indices, None, low_latency=True, homeward=True)):
                returned, _, hook = buffer.low_latency_combine(
                    results, indices, routing.topk_weights, handle, return_recv_hook=True
                )
            return _finishing(homeward, PartialSum(returned[None]), hook)

        pairs = deepep.slot_capacity * min(indices.shape[1], deepep.slots)
        return _finishing(outward, MaskedDispatchOutput(_rows(received, quant), counts, pairs, combine), hook)


def _rows(received: Any, quant: Quant | None) -> Activations:
    return Activations(received) if quant is None else Activations(received[0], received[1], quant)


def _finishing(exchange: Exchange, result: Result, hook: Callable[[], None] = lambda: None) -> Callable[[], Result]:
    def finish() -> Result:
        with exchange:
            hook()
        return result

    return finish

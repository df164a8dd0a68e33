"""Stresses and times the symmetric-memory kernels on one GPU, with a CUDA stream standing for each rank.

    python benchmarks/peer_collectives.py --ranks 8 --rounds 1000000

The ranks run side by side, but share the GPU's SMs and L2 cache. No NVLink is in the times, or in the test.
"""

import argparse
import os
import sys
import time

import torch
import triton
import triton.language as tl

from moesaic.kernels.gpu.kernels import GpuKernels
from moesaic.kernels.gpu.launcher import DeviceProperties, await_inputs
from moesaic.kernels.gpu.peer_all_reduce import PeerAllReduce
from moesaic.kernels.gpu.peer_dispatch import PeerDispatch
from moesaic.kernels.gpu.peers import Peers, memory_bytes
from moesaic.kernels.operands import Activations, Norm, PartialSum, Quant, Routing

WIDTH, TOKENS, PROGRAMS = 7168, 6, 4  # all ranks' waiting kernels must fit on the GPU together
CYCLES, EXCHANGES = 25, 4  # in a graph; in a cycle: one-shot, two-shot, dispatch and combine
NOTHING, SUMMED, RETURNED = range(3)


@triton.jit
def _value(turn, rank, token, columns):
    return (turn * 7 + rank * 3 + token * 5 + columns * (rank + 1)) % 13 - 6


@triton.jit(do_not_specialize=["rank"])
def _next_turn(result, stream, values, slots, turns, wrong, rank, CHECK: tl.constexpr, RANKS: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr):  # fmt: skip # noqa: E501
    """Counts the last result's wrong values, writes new inputs, and sleeps: mostly briefly, now and then for long."""
    token, columns = tl.program_id(0), tl.arange(0, triton.next_power_of_2(WIDTH))
    places, inside = token * WIDTH + columns, columns < WIDTH
    await_inputs(PDL)
    turn = tl.load(turns + token)
    expected = 2 * _value(turn, rank, token, columns)
    if CHECK == 1:
        expected = tl.zeros_like(columns)
        for peer in tl.static_range(RANKS):
            expected += _value(turn, peer, token, columns)
    errors = tl.sum((inside & (tl.load(result + places, inside).to(tl.float32) != expected)).to(tl.int32))
    tl.debug_barrier()
    if CHECK > 0:
        tl.store(wrong + token, tl.load(wrong + token) + errors)
    tl.store(turns + token, turn + 1)
    tl.store(stream + places, 0.0, inside)
    tl.store(values + places, _value(turn + 1, rank, token, columns).to(tl.float32), inside)
    luck, choices = tl.randint(rank, turn * 8 + token).to(tl.int32) & 0x7FFFFFFF, tl.arange(0, 2)
    tl.store(slots + 2 * token + choices, (luck >> (8 + 4 * choices)) % RANKS * 2 + choices)
    nanoseconds = tl.where(luck % 1024 == 0, 50_000, luck % 1024)
    tl.inline_asm_elementwise("nanosleep.u32 $1; mov.b32 $0, 0;", "=r,r", [nanoseconds], tl.int32, False, 1)


class Rank:
    def __init__(self, kernels, memories, rank):
        self.kernels, self.rank, self.ranks, self.stream = kernels, rank, len(memories), torch.cuda.Stream()
        addresses = [memory.data_ptr() for memory in memories]
        self.peers = Peers(kernels, memories[rank], addresses, rank, 2 * self.ranks, PROGRAMS)
        self.residual, self.values = torch.zeros(2, TOKENS, WIDTH, dtype=kernels.dtype, device=kernels.device)
        self.turns, self.wrong = torch.zeros(2, 8, dtype=torch.int32, device=kernels.device)
        self.routing = Routing(self.turns.new_zeros(TOKENS, 2), torch.ones(TOKENS, 2, device=kernels.device))
        self.places = torch.arange(TOKENS * self.ranks, device=kernels.device).int()[:, None].repeat(1, 2)
        self.norm = Norm(torch.ones_like(self.values[0]), 1e-6)

    def all_reduce(self, shots, tokens=TOKENS):
        update = PartialSum(self.values[None, :tokens])
        PeerAllReduce(self.peers, shots)(self.residual[:tokens], update, 1, self.norm, Quant(128))

    def round_trip(self, tokens=TOKENS):
        """Each of a token's two experts returns it unchanged."""
        link, rows = PeerDispatch(self.peers, 2, 1), Activations(self.values[:tokens])
        routing = Routing(*(each[:tokens] for each in self.routing[:2]))
        link.send_tokens(rows, routing, tokens)
        arrived, own = link.receive_tokens(rows, 2, tokens)
        link.send_results(PartialSum(arrived.data, own.topk_weights, self.places[: len(arrived.data)]), own)
        return link.receive_results(routing, WIDTH, tokens)

    def next_turn(self, result, check):
        tensors = result, self.residual, self.values, self.routing.topk_ids, self.turns, self.wrong
        options = dict(CHECK=check, RANKS=self.ranks, WIDTH=WIDTH, num_warps=8)
        self.kernels.launch(_next_turn, (TOKENS,), *tensors, self.rank, **options)

    def cycles(self, count=CYCLES):
        self.next_turn(self.residual, NOTHING)
        for _ in range(count):
            for shots in (1, 2):
                self.all_reduce(shots)
                self.next_turn(self.residual, SUMMED)
            self.next_turn(self.round_trip(), RETURNED)


def replay(ranks, work, replays):
    """The seconds that all ranks take for their graphs of `work`."""
    graphs = [torch.cuda.CUDAGraph() for _ in ranks]
    for rank, graph in zip(ranks, graphs, strict=True):
        with torch.cuda.stream(rank.stream):
            graph.capture_begin()
            work(rank)
            graph.capture_end()
    for count in (1, replays):
        start = time.perf_counter()
        for _ in range(count):
            for rank, graph in zip(ranks, graphs, strict=True):
                with torch.cuda.stream(rank.stream):
                    graph.replay()
        torch.cuda.synchronize()
        if any(rank.peers.gave_up for rank in ranks):
            sys.exit("FAILED: a kernel gave up on its peers.")
    return time.perf_counter() - start


def connect(kernels, count):
    nbytes = memory_bytes(count, WIDTH, kernels.dtype, 2 * count, PROGRAMS)
    memories = torch.zeros(count, nbytes, dtype=torch.uint8, device=kernels.device)
    return [Rank(kernels, memories, rank) for rank in range(count)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--rounds", type=int, default=100_000, help="checked exchanges")
    args = parser.parse_args()
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # or a rank could be queued behind one that waits for it
    device = torch.device("cuda", 0)
    kernels = GpuKernels(torch.bfloat16, device, DeviceProperties.of(device), {})
    with kernels.compiling():
        for count in args.ranks:
            connect(kernels, count)[0].cycles(1)
    for count in args.ranks:
        for rank in connect(kernels, count)[:2]:  # kernels load now, with no patience for peers
            rank.cycles(1)
            rank.all_reduce(1, 1), rank.all_reduce(2, 1), rank.round_trip(1)
        ranks = connect(kernels, count)
        for rank in ranks:
            rank.peers.set_patience(1, fatal=False)
        torch.cuda.synchronize()
        replays = -(-args.rounds // (CYCLES * EXCHANGES))
        seconds, wrong = replay(ranks, Rank.cycles, replays), sum(int(rank.wrong.sum()) for rank in ranks)
        assert all(int(rank.turns[0]) == (1 + replays) * (1 + 3 * CYCLES) for rank in ranks)
        print(f"{count} ranks: {wrong} wrong values in {replays * CYCLES * EXCHANGES:,} exchanges, in {seconds:.1f} s")
        if wrong:
            sys.exit("FAILED")
        ways = {
            "one-shot": lambda rank: rank.all_reduce(1, 1),
            "two-shot": lambda rank: rank.all_reduce(2, 1),
            "dispatch and combine": lambda rank: rank.round_trip(1),
        }
        for name, call in ways.items():
            seconds = replay(ranks, lambda rank, call=call: [call(rank) for _ in range(100)], 10)
            print(f"  {name}, one token: {seconds * 1000:.1f} us", flush=True)


if __name__ == "__main__":
    main()

"""DeepSeek-V4's kernels: small in the interpreter, and with Flash's dimensions on a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from moesaic.kernels.gpu import streams as mixing
from moesaic.kernels.operands import Activations, Buckets, Norm, PartialSum, Quant, Tokens
from moesaic.kernels.reference.compressed import (
    Compression,
    Entries,
    EntryFormat,
    Heads,
    Pooling,
    Recent,
    RunTokens,
    Span,
)
from moesaic.kernels.reference.streams import Mixer
from tests.kernels.rig import FP8_SUM_TOLERANCE, REFERENCE, TOLERANCES, for_reference, mapped
from tests.kernels.test_four_bit import plain, random_weight

SMALL = SimpleNamespace(hidden=160, heads=6, size=96, rope=16, rank=40, window=37, index=32, top_k=5, page=16)
SMALL.groups, SMALL.runs = 2, [(0, 2), (13, 4), (94, 2)]  # start and count
FLASH = SimpleNamespace(hidden=4096, heads=64, size=512, rope=64, rank=1024, window=128, index=128, top_k=512, page=128)
FLASH.groups, FLASH.runs = 8, [(0, 140), (127, 1), (9000, 6), (2040, 20), (17000, 1)]
PACKED = TOLERANCES[torch.float8_e4m3fn]


@pytest.fixture
def sizes(rig):
    return FLASH if rig.kernels.device.type == "cuda" else SMALL


@pytest.fixture
def runs(rig, sizes):
    starts, counts = np.array(sizes.runs).T
    before, pages = np.concatenate([np.arange(count) for count in counts]), (starts + counts).max() // sizes.page + 1
    table = 1 + torch.randperm(len(counts) * pages).view(len(counts), pages)
    rows, positions = np.repeat(np.arange(len(counts)), counts), np.repeat(starts, counts) + before
    tokens = Tokens(*map(rig.integers, (rows, positions, table)), sizes.page)
    return RunTokens(tokens, *map(rig.integers, (before, np.repeat(counts, counts) - 1 - before, 0 * before)))


@pytest.fixture
def rotary(rig, sizes):
    return rig.rotary(max(map(sum, sizes.runs)), sizes.rope, True)


def stored(rig, format, *shape):
    return format.encode(rig.random(int(np.prod(shape)), format.size)).unflatten(0, shape)


def entries_of(rig, runs, ratio, format):
    slots = (runs.tokens.page_table.numel() + 1) * runs.tokens.page_size // ratio
    return Entries(stored(rig, format, slots), ratio, format)


def among_other_columns(values):
    return torch.nn.functional.pad(values, (16, 16), value=torch.nan)[:, 16:-16]


def format_of(rig, size, exact, packed):
    return EntryFormat(size, exact, torch.uint8 if packed else rig.kernels.dtype)


@pytest.mark.parametrize(("streams", "quant", "count"), [(4, Quant(32, True), 3), (3, None, 3), (4, None, 259)])
def test_mix_streams(rig, sizes, monkeypatch, streams, quant, count):
    if sizes is SMALL and count > mixing.FEW_TOKENS:  # the interpreter takes too long for each token
        monkeypatch.setattr(mixing, "FEW_TOKENS", (count := 5) - 1)

    def mixer(gates, kinds):
        weight = rig.random(gates, streams * sizes.hidden, dtype=torch.float32) * (streams * sizes.hidden) ** -0.5
        return Mixer(weight, *(rig.random(size, dtype=torch.float32) for size in (gates, kinds)), 3, 1e-2)

    state, gates = rig.random(count, streams, sizes.hidden), None
    parts, plus = rig.random(2, count, sizes.hidden), rig.random(count, sizes.hidden)
    weights, places = rig.random(count, 2, dtype=torch.float32).relu(), rig.integers(torch.randperm(2 * count))
    updates = None, PartialSum(parts), PartialSum(parts.flatten(0, 1), weights, places.view(count, 2), plus)
    mixers = mixer(streams * (2 + streams), 3), mixer(streams * (2 + streams), 3), mixer(streams, 1)
    for update, each in zip(updates, mixers, strict=True):
        actual, expected, copies = rig.both("mix_streams", state, update, gates, each, rig.norm(sizes.hidden), quant)
        for pair in (state, copies[0]), *zip(actual, expected, strict=True):
            if pair[1] is not None:
                rig.check(*pair)
        gates = actual[2]


@pytest.mark.parametrize(("packed", "quant"), [(False, None), (True, Quant(128, True))])
def test_latent_and_key(rig, sizes, runs, rotary, packed, quant):
    format, positions = format_of(rig, sizes.size, sizes.rope, packed), runs.tokens.positions
    parts, norms = rig.random(2, len(positions), sizes.rank + sizes.size), (rig.norm(sizes.rank), rig.norm(sizes.size))
    actual, expected, _ = rig.both("latent_and_key", parts, norms, rotary, positions, format, quant)
    rig.check(actual[0], expected[0])
    rig.check(format.decode(actual[1]), format.decode(expected[1]), PACKED / 3 * packed)


def test_turn_queries(rig, sizes, runs, rotary):
    queries = rig.random(len(runs.before), sizes.heads, sizes.size)
    rig.check(*rig.both("turn_queries", queries, rotary, runs.tokens.positions)[:2])


@pytest.mark.parametrize("overlaps", [False, True])
def test_compress(rig, sizes, runs, rotary, overlaps):
    """Where groups overlap, there is an indexer's compressor too."""
    ratio, compressions = 4 if overlaps else sizes.page, []
    runs.shared[runs.tokens.rows == 1] = sizes.page * overlaps
    for size, exact in [(sizes.size, sizes.rope), (sizes.index, 0)][: 1 + overlaps]:
        entries, width = entries_of(rig, runs, ratio, format_of(rig, size, exact, overlaps)), size * (1 + overlaps)
        rings = len(sizes.runs) + 1, ratio * (1 + overlaps) + 2, 2 * width
        shapes = rings, (len(runs.before), 2 * width), (ratio, width)
        ring, fresh, bias = (rig.random(*shape, dtype=torch.float32) for shape in shapes)
        ring[0] = torch.nan  # that request has only begun
        pooling = Pooling(bias, Norm(rig.norm(size).weight, 1e-2))
        compressions.append(Compression(Recent(ring, among_other_columns(fresh)), pooling, entries))
    leads, written = (runs.before % ratio == 0).nonzero()[:, 0].int(), slice(sizes.page // ratio, None)
    earlier = [each.entries.cache.clone() for each in compressions]
    copies = mapped(lambda tensor: tensor.to("cpu", copy=True), compressions)
    REFERENCE.compress(copies, *for_reference((runs, leads, rotary)))
    rig.kernels.compress(compressions, runs, leads, rotary)
    for (projected, _, entries), expected, before in zip(compressions, copies, earlier, strict=True):
        assert not torch.equal(entries.cache[written], before[written])  # page 0 takes what the reference discards
        values = (entries.format.decode(each.cache[written]) for each in (entries, expected.entries))
        rig.check(*values, PACKED / 3 * overlaps)
        rings = projected.ring[:-1].cpu(), expected.projected.ring[:-1]
        torch.testing.assert_close(*rings, atol=0, rtol=0, equal_nan=True)


def test_select_entries(rig, sizes, runs):
    """Small integers make every score exact, and many of them ties."""
    format, tokens = format_of(rig, sizes.index, 0, packed=True), runs.tokens
    keys = entries_of(rig, runs, 4, format)
    keys = keys._replace(cache=format.encode(format.decode(keys.cache).round()))
    queries, weights = rig.random(len(tokens.rows), sizes.heads, sizes.index), rig.random(len(tokens.rows), sizes.heads)
    arguments = (
        queries.round(),
        among_other_columns(weights.float().mul(2).round()),
        keys,
        tokens,
        max(map(sum, sizes.runs)) // 4,
        sizes.top_k,
    )
    actual, expected, _ = rig.both("select_entries", *arguments)
    for ours, theirs, position in zip(actual.tolist(), expected.tolist(), tokens.positions.tolist(), strict=True):
        assert sorted(ours[: (position + 1) // 4]) == sorted(theirs[: (position + 1) // 4])


@pytest.mark.parametrize(
    ("kind", "packed", "quant", "sms", "share_of_heads"),
    [
        ("block", False, None, 4, 1),
        ("block", False, Quant(128), 4, 1),
        ("all", False, None, 4096, 1),
        ("chosen", True, None, 4, 1),
        ("chosen", True, Quant(32, True), 512, 1),
        ("block", True, Quant(128), 4096, 2),
        ("all", True, Quant(128, True), 4096, 0.375),
    ],
)
def test_attend_compressed(rig, sizes, runs, rotary, kind, packed, quant, sms, share_of_heads):
    """With SMs to spare, programs share a token's keys, and some get none."""
    rig.kernels.launch.gpu = rig.kernels.launch.gpu._replace(sm_count=sms if sizes is FLASH else sms // 32)
    format, count = format_of(rig, sizes.size, sizes.rope, packed), len(runs.before)
    window = Recent(stored(rig, format, len(sizes.runs) + 1, sizes.window + 2), stored(rig, format, count))
    window.ring[0].view(torch.uint8).fill_(255)  # NaNs, in a request that has only begun
    entries = chosen = None
    if kind != "block":
        entries = entries_of(rig, runs, 4 if kind == "chosen" else sizes.page, format)
        chosen = rig.integers(range(max(map(sum, sizes.runs)) // entries.ratio)).expand(count, -1)
    if kind == "chosen":
        unfinished = chosen >= (runs.tokens.positions[:, None] + 1) // 4
        chosen = (rig.put(torch.rand(chosen.shape)) + unfinished).argsort(1)[:, : sizes.top_k].int()
    all_heads = int(share_of_heads * sizes.heads)
    queries, sinks = rig.random(count, all_heads, sizes.size), 2 + rig.random(all_heads, dtype=torch.float32)
    heads, span = Heads(0.5, sinks, sizes.groups, quant), Span(sizes.window, kind == "block")
    rig.check(*rig.both("attend_compressed", queries, heads, window, span, format, runs, rotary, entries, chosen)[:2])


@pytest.mark.parametrize("kind", ["plain", "fp8", "mxfp4"])
def test_linear_by_group(rig, sizes, kind):
    groups, outputs, depth = (3, 40, 96) if sizes is SMALL else (8, 1024, 4096)
    if kind == "mxfp4":
        weight, exact = random_weight(rig, kind, groups, outputs, depth)
    else:
        weight = exact = rig.weight(groups, outputs, depth, block=(128, 128) if kind == "fp8" else None)
    for count, quant in ((3, None), (19, Quant(32))) if sizes is SMALL else ((1, None), (100, Quant(128)), (777, None)):
        x = Activations(rig.random(groups * count, depth)) if kind == "mxfp4" else rig.rows(groups * count, weight)
        rows = rig.integers(range(groups * count))
        buckets = Buckets(rig.integers([count] * groups), rows.view(groups, count), rows[:, None])
        expected = REFERENCE.linear_by_group(*for_reference((x, exact, buckets)), quant)
        rig.check(rig.kernels.linear_by_group(x, weight, buckets, quant), expected, FP8_SUM_TOLERANCE * (kind == "fp8"))


@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_the_clamp(rig, sizes, kind):
    def limited(weight):
        return weight._replace(format=weight.format._replace(swiglu_limit=0.5))

    for count in (3,) if sizes is SMALL else (3, 2000):
        if kind == "fp8":
            weight = limited(rig.weight(256, sizes.hidden, block=(128, 128)))
            rig.check(*rig.both("gated", rig.rows(count, weight), weight, None)[:2], 2e-3)
        else:
            (weight, exact), x = random_weight(rig, kind, 256, sizes.hidden), rig.random(count, sizes.hidden)
            expected = REFERENCE.gated(plain(x), limited(exact), None)
            rig.check(rig.kernels.gated(Activations(x), limited(weight), None), expected)

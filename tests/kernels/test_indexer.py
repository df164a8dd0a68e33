import numpy as np
import pytest
import torch

from moesaic.attention.kv_splits import cut_kv_splits
from moesaic.kernels.operands import FP8, Activations, KvSplits, Norm, Quant
from moesaic.kernels.reference.rows import quantized
from moesaic.verify.selections import masked_slots
from tests.kernels.rig import FP8_SUM_TOLERANCE, REFERENCE, TOLERANCES, for_reference
from tests.kernels.test_attention import check_prefill, paged


def runs_of(rig, runs, page_size, width, quant):
    """The tokens of runs of (start, count), and index keys that are NaN wherever no token is."""
    starts, counts = np.array(runs).T
    tokens, keys = paged(rig, (starts + counts).tolist(), page_size, width)
    positions = np.concatenate([np.arange(start, start + count) for start, count in runs])
    tokens = tokens._replace(rows=rig.integers(np.repeat(range(len(runs)), counts)), positions=rig.integers(positions))
    return tokens, Activations(keys) if quant is None else quantized(keys, quant)


@pytest.mark.parametrize(
    ("size", "width", "quant", "interleaved"),
    [(24, 32, None, True), (48, 64, Quant(64, True), False), (128, 128, Quant(128), True)],
)
def test_keys_and_queries(rig, size, width, quant, interleaved):
    tokens, keys = runs_of(rig, [(0, 1), (30, 18)], 16, width, quant)
    gains, bias, parts = (rig.random(*shape, dtype=torch.float32) for shape in ([size], [size], [2, 19, size + 5]))
    rotary = rig.rotary(48, 16, interleaved)
    weights, expected, copies = rig.both("index_store", parts + 1, Norm(gains, 1e-6), bias, rotary, tokens, keys)
    rig.check(weights, expected)
    written = ~copies[5].data.float().isnan().any(1)
    assert torch.equal(~keys.data.float().isnan().any(1).cpu(), written)
    rig.check(
        *(
            Activations(each.data.cpu()[written], quant and each.scale.cpu()[written], quant)
            for each in (keys, copies[5])
        )
    )

    *results, _ = rig.both("index_queries", rig.random(2, 19, 5, size), weights, rotary, tokens.positions, keys)
    weighted = (queries.float() * scaled[..., None] for queries, scaled in results)
    rig.check(*weighted, TOLERANCES[FP8] * (quant is not None))


def check_scores(rig, runs, page_size, heads, width, quant, top_k):
    tokens, keys = runs_of(rig, runs, page_size, width, quant)
    count, longest = len(tokens.rows), -(-max(map(sum, runs)) // 16) * 16
    queries, weights = rig.random(count, heads, width, dtype=keys.data.dtype), rig.random(count, heads).float()
    actual, expected, _ = rig.both("index_scores", queries, weights, keys, tokens, top_k, longest)
    last = tokens.positions.cpu()[:, None]
    defined = (torch.arange(longest) <= last) & (last >= top_k)
    rig.check(actual.cpu().where(defined, 0), expected.where(defined, 0), FP8_SUM_TOLERANCE * (quant is not None))
    # A token scored alone gets the same bits as in a team, as deterministic inference needs.
    token = count - 1
    alone = tokens._replace(rows=tokens.rows[token:].clone(), positions=tokens.positions[token:].clone())
    again = rig.kernels.index_scores(queries[token:], weights[token:].clone(), keys, alone, top_k, longest)
    return torch.equal(again[0].cpu()[defined[token]], actual[token].cpu()[defined[token]])


@pytest.mark.parametrize(("page_size", "heads", "quant"), [(1, 5, None), (256, 16, Quant(32))])
def test_scores(rig, page_size, heads, quant):
    check_scores(rig, [(3, 1), (290, 1), (17, 7), (125, 5)], page_size, heads, 32, quant, 20)


@pytest.mark.parametrize(
    ("page_size", "heads", "quant"), [(64, 64, Quant(128)), (16, 64, Quant(128)), (64, 32, None), (128, 32, Quant(128))]
)
def test_scores_at_model_sizes(gpu_rig, page_size, heads, quant):
    runs = [(5, 1), (70_000, 1), (2047, 1), (2048, 1), (2000, 301), (9000, 2), (4090, 13)]
    assert check_scores(gpu_rig, runs, page_size, heads, 128, quant, 2048)


def hard_scores(kind, count, longest, top_k):
    scores = torch.randn(count, longest)
    if kind == "ties":
        return (scores * 2).round()
    if kind == "equal":
        return scores * 0  # of both signs
    if kind == "few columns":  # which defeats the floor, so that the candidates take several rounds
        return scores + 9 * (torch.arange(longest) % (2 * top_k) < top_k // 2)
    return {"random": scores, "negative": scores - 9, "rising": scores.sort().values}[kind]


def check_selection(rig, kind, lengths, top_k):
    count, longest = len(lengths), -(-max(lengths) // 16) * 16
    tokens, _ = paged(rig, lengths, 16, 1)
    scores = hard_scores(kind, count, longest, top_k)
    scores[torch.arange(longest) >= torch.tensor(lengths)[:, None]] = torch.inf
    # The host's positions lag, and its last token is padding.
    known = np.clip(np.array(lengths[:-1]) - 9, 0, top_k - 1)
    kv_splits = KvSplits(*map(rig.integers, cut_kv_splits(np.arange(count - 1), known, count, 5)), {})
    out = rig.integers(np.zeros((count, top_k)))
    _, _, copies = rig.both("select", rig.put(scores), tokens, kv_splits, out)
    assert torch.equal(out.cpu().sort().values, copies[3].sort().values)
    assert torch.equal(out.cpu() < 0, copies[3] < 0)
    assert torch.equal(kv_splits.spans.cpu(), copies[2].spans)
    assert (copies[2].spans[copies[2].of_token[1:-1] - 1, 3] == torch.tensor(lengths[:-1]).clamp(max=top_k)).all()

    # A mask's bits make the same choice.
    mask = rig.integers(np.full((count, -(-longest // 128) * 4), 5))
    _, _, copies = rig.both("select_mask", rig.put(scores), tokens, top_k, mask)
    assert torch.equal(mask.cpu(), copies[3])
    assert torch.equal(masked_slots(copies[3], for_reference(tokens), top_k), out.cpu().sort(descending=True).values)


KINDS = ["random", "ties", "equal", "negative", "rising", "few columns"]


@pytest.mark.parametrize("kind", KINDS)
def test_select(rig, kind):
    check_selection(rig, kind, [1, 13, 14, 50, 1100 if kind == "random" else 170, 1], 13)


@pytest.mark.parametrize("kind", KINDS)
def test_select_at_model_sizes(gpu_rig, kind):
    check_selection(gpu_rig, kind, [1, 2048, 2049, 4096, 4097, 20_001, 131_072, 163_840, 1], 2048)


def test_nan_scores_still_select_distinct_slots_of_the_row(rig):
    tokens, _ = paged(rig, [100, 100], 16, 1)
    scores = torch.where(torch.rand(2, 112) < torch.tensor([[1.0], [0.9]]), torch.nan, torch.randn(2, 112))
    kv_splits = KvSplits(*map(rig.integers, cut_kv_splits(np.arange(2), np.array([15, 15]), 2, 1)), {})
    rig.kernels.select(rig.put(scores), tokens, kv_splits, out := rig.integers(np.full((2, 16), -1)))
    for slots, pages in zip(out.tolist(), tokens.page_table.tolist(), strict=True):
        assert len(set(slots)) == 16 and {slot // 16 for slot in slots} <= set(pages)


def check_attention(rig, lengths, heads, rank, rope, up, value, dtype=None):
    """One more token is padding, and slots that no token selects hold NaN."""
    count, top_k, width = len(lengths), max(lengths), rank + rope
    slots = torch.stack([2 * torch.randperm(2 * top_k)[:top_k] + 1 for _ in range(count + 1)])
    slots[torch.arange(top_k) >= torch.tensor([*lengths, 1])[:, None]] = -1
    kv_cache = rig.random(4 * top_k, width)
    kv_cache[::2] = torch.nan
    kv_cache, slots, queries = (
        kv_cache.to(dtype or kv_cache.dtype),
        rig.integers(slots),
        rig.random(count + 1, heads, width),
    )
    workers = rig.kernels.selected_workers(count + 1, heads, width, kv_cache)
    kv_splits = KvSplits(
        *map(rig.integers, cut_kv_splits(np.arange(count), np.array(lengths) - 1, count + 1, workers)), {}
    )
    out, expected = (
        rig.kernels.empty_activations(count + 1, heads * value, up.format.input_quant),
        REFERENCE.empty_activations(count, heads * value, up.format.input_quant),
    )
    REFERENCE.attend_selected(
        *for_reference((queries[:count], kv_cache, slots[:count], kv_splits, 2 * width**-0.5, up)), expected
    )
    rig.kernels.attend_selected(queries, kv_cache, slots, kv_splits, 2 * width**-0.5, up, out)
    rig.check(out._replace(data=out.data[:count], scale=up.format.input_quant and out.scale[:count]), expected)


def test_attend_selected(rig):
    check_attention(rig, [1, 70, 100], 3, 48, 16, rig.weight(3 * (32 + 96), 48), 96)


@pytest.mark.parametrize(
    ("heads", "block", "dtype"),
    [(128, (128, 128), None), (20, None, None), (16, None, FP8), (64, None, FP8), (128, (128, 128), FP8)],
)
@pytest.mark.parametrize("lengths", [[2048], [1, 63, 64, 65, *range(100, 2048, 50), *[2048] * 40]], ids=["one", "many"])
def test_attend_selected_at_model_sizes(gpu_rig, heads, block, dtype, lengths):
    check_attention(gpu_rig, lengths, heads, 512, 64, gpu_rig.weight(heads * 256, 512, block=block), 128, dtype)


@pytest.mark.parametrize(("heads", "top_k"), [(128, 2048), (20, 100)])
def test_attend_selected_on_flash_mla(gpu_rig, heads, top_k):
    gpu_rig.kernels.mla_library, gpu_rig.kernels.always_mla_library = pytest.importorskip("flash_mla"), True
    check_attention(gpu_rig, [1, 64, 65, top_k], heads, 512, 64, gpu_rig.weight(heads * 256, 512), 128)


def test_masked_prefill(rig):
    check_prefill(rig, [(0, 20), (250, 20)], 128, 1, 1, 32, 48, 16, None, masked=True)


@pytest.mark.parametrize(("size", "value", "quant"), [(128, 128, Quant(128)), (192, 256, None)])
def test_masked_prefill_at_model_sizes(gpu_rig, size, value, quant):
    runs = [(0, 17), (0, 1500), (640, 128), (3000, 1333), (2047, 30)]
    check_prefill(gpu_rig, runs, 2048, 8, 8, size, value, 64, quant, masked=True)

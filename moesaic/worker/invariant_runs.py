"""Deterministic inference: the way that a token attends depends on that token alone.

A prompt's tokens copy their context out of the KV cache, however short their run. Output tokens attend straight from
the cache, also when they are recomputed after a preemption or a recovery.
"""

import numpy as np

from moesaic.attention.metadata import PAGED_RUN_TOKENS
from moesaic.worker.runs import Runs
from moesaic.worker.state import DeviceState


def divide_runs(runs: Runs, state: DeviceState) -> tuple[Runs, np.ndarray]:
    """The same tokens with each run cut where its prompt ends, and which of those runs attend from the KV cache."""
    prompted = np.clip(state.prompt_lengths[runs.rows] - runs.starts, 0, runs.counts)
    # The warm-up's runs belong to no request, and must meet both ways.
    prompted = np.where((runs.rows == state.padding_row) & (runs.counts > PAGED_RUN_TOKENS), runs.counts, prompted)
    if not prompted.any():
        return runs, np.ones(len(runs.rows), bool)
    counts = np.stack([prompted, runs.counts - prompted], 1).ravel()
    halves = Runs(np.repeat(runs.rows, 2), np.stack([runs.starts, runs.starts + prompted], 1).ravel(), counts)
    return halves.take(counts > 0), np.flatnonzero(counts) % 2 == 1

"""One fault of each kind. `benchmarks/transfer_faults.py` is the long run."""

import random

import pytest

from tests.kv.soak import KINDS, RIGHT, Soak

pytest.importorskip("nixl_cu13")


def test_no_fault_loses_a_token_or_a_page(checkpoint, nodes, tmp_path):
    with Soak(tmp_path, nodes, checkpoint("deepseek_v3")) as soak:
        assert set(soak.run(KINDS, random.Random(0), clients=3)) == {RIGHT}
        assert soak.decode.metric("remote_prefill_fallbacks") > 0
        assert "A prompt is computed here" in soak.decode.log

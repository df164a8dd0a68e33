import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "check",
    [
        "compiles",
        "narrow_experts_fit_shared_memory",
        "warm_up_covers_every_step",
        "asks_triton_once_for_a_kernel",
        "steps_fit_their_memory",
    ],
)
def test_the_hopper_path(check):
    pytest.importorskip("triton")
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.offline", check],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]


def test_no_routing_takes_a_wide_job_past_its_memory():
    pytest.importorskip("triton")
    recipes = ["torch-8", "deepep-32", "overlap-144"]
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.wide_memory", *recipes],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    counted = [json.loads(line) for line in done.stdout.splitlines()]
    assert [each["recipe"] for each in counted] == recipes, done.stderr[-4000:]
    # This counts tensors, so it leaves half as much again for what the allocator wastes.
    assert all(each["room_gib"] / 5 < each["peak_gib"] < each["room_gib"] / 1.5 for each in counted), counted

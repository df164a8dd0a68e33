import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "check", ["compiles", "warm_up_covers_every_step", "asks_triton_once_for_a_kernel", "steps_fit_their_memory"]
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

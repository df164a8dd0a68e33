"""The private interfaces of Triton and torch that the GPU path calls. Run these before raising either's version cap."""

import inspect
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")


def launch_twice():
    """Triton makes a kernel's first launch, and we make the later ones. The driver must get the same from both."""
    import triton.language as tl
    from triton.backends.nvidia.driver import CudaLauncher
    from triton.compiler import CompiledKernel

    from moesaic.kernels.gpu.launcher import Launcher, _build_stub
    from tests.kernels.offline import HOPPER, _AbsentCard

    @triton.jit
    def fill(out, value, WIDTH: tl.constexpr, PDL: tl.constexpr):
        tl.store(out + tl.arange(0, WIDTH), value)

    card, launches, out = _AbsentCard(), [], torch.zeros(16, dtype=torch.int32)
    card.launcher_cls = mock.create_autospec(CudaLauncher)
    triton.runtime.driver.set_active(card)

    def load(compiled):
        compiled.module = compiled.function = 123
        compiled._run = lambda *arguments: launches.append(arguments)

    launch = Launcher(HOPPER)
    with (
        mock.patch.object(CompiledKernel, "_init_handles", load),
        mock.patch("moesaic.kernels.gpu.launcher.current_stream", lambda: 0),
    ):
        for _ in range(2):
            launch(fill, (3, 2), out, 7, WIDTH=16)
    tritons, ours = launches
    assert ours[:6] == tritons[:6] and ours[:5] == (3, 2, 1, 0, 123)
    assert ours[6:9] == (None, None, None)  # the launch's metadata and two hooks, all for profilers
    assert tritons[9] is out and ours[9:] == (out.data_ptr(), *tritons[10:])
    [(compiled, _)] = launch._met.values()
    _build_stub(compiled)
    card.launcher_cls.assert_called_once()


def test_a_repeated_launch_passes_what_triton_would():
    done = subprocess.run(
        [sys.executable, "-c", f"from {__name__} import launch_twice; launch_twice()"],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]


def test_tritons_cache_keeps_our_files(monkeypatch, tmp_path):
    from triton.runtime.cache import get_cache_manager

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))  # after the import, as a worker sets it
    get_cache_manager("ab" * 32).put(b"binary", "kernel.cubin")
    path = Path(get_cache_manager("ab" * 32).get_file("kernel.cubin"))
    assert path.is_relative_to(tmp_path) and path.read_bytes() == b"binary"


def test_torch_declares_the_raw_stream_calls():
    """A CPU build lacks the functions, but ships the same declarations."""
    declared = (Path(inspect.getfile(torch)).parent / "_C" / "__init__.pyi").read_text()
    assert "def _cuda_getCurrentRawStream(device: _int) -> _int" in declared
    assert "def _cuda_getDevice() -> _int" in declared


def test_a_launch_tells_apart_all_arguments_for_which_triton_compiles_anew():
    from moesaic.kernels.gpu.launcher import lowered

    floats, big = torch.empty(8), 1 << 31
    kinds = [[floats, floats[4:]], [floats[1:], floats[2:]], [floats.int()], [None], [0.5, 1.0], [1], [0, 16], [2, 17]]
    kinds += [[big, big + 16], [big + 1], [-16], [-1, -3]]
    traits = [set(lowered(alike)[1]) for alike in kinds]
    assert all(len(each) == 1 for each in traits) and len(set.union(*traits)) == len(kinds)

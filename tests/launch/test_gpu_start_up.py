"""The checks that a GPU rank makes before it reads weights. The GPUs, NVML and the mounts are stand-ins."""

import os
import shutil
import sys
import sysconfig
import tempfile
from types import SimpleNamespace

import pytest
import torch

from moesaic.config.errors import ConfigError
from moesaic.config.job import RankPlacement
from moesaic.config.settings import Settings
from moesaic.worker.startup import toolchain
from moesaic.worker.startup.device import claim_device, identify_gpus, ranks_on_device
from moesaic.worker.startup.dispatchers import check_low_latency_build, check_nvlink


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"], "HOME": str(tmp_path / "home")})


@pytest.mark.parametrize(
    ("own", "peer", "index", "sharing"),
    [(["a", "b"], "a", 1, 1), (["b"], "a", 0, 1), (["a"], "a", 0, 2)],
    ids=["all visible", "one visible for each rank", "one card"],
)
def test_ranks_share_a_gpu_only_if_it_is_the_same_one(monkeypatch, own, peer, index, sharing):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(own))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=own[device]))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    store = torch.distributed.HashStore()
    store.set("gpu/0", f"GPU-{peer}")
    this_rank = identify_gpus(RankPlacement(rank=1, local_rank=1, local_size=2), 2, store)
    device = claim_device(SimpleNamespace(settings=Settings(model="m")), this_rank)
    assert (device.index, ranks_on_device(this_rank, device)) == (index, sharing)
    assert ("NCCL_IB_DISABLE" in os.environ) == (sharing > 1)


def test_an_old_driver_is_named(monkeypatch):
    def refuse(device):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", refuse)
    with pytest.raises(ConfigError, match=r"cannot start CUDA.*too old"):
        identify_gpus(RankPlacement(), 1, torch.distributed.HashStore())


def test_deepep_needs_nvlink_to_each_other_gpu_of_the_node(monkeypatch):
    pynvml = pytest.importorskip("pynvml")

    def handle(uuid):
        if uuid == "hidden":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return uuid

    def status(first, second, kind):
        has_it = kind != pynvml.NVML_P2P_CAPS_INDEX_NVLINK or "pcie" not in (first, second)
        return pynvml.NVML_P2P_STATUS_OK if has_it else pynvml.NVML_P2P_STATUS_NOT_SUPPORTED

    def check(*node):
        check_nvlink(RankPlacement(rank=2, local_rank=0, local_size=2, gpus=("hidden", "hidden", *node)))

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", handle)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetP2PStatus", status)
    check("a", "b")
    check("pcie", "pcie")  # one card, shared
    with pytest.raises(ConfigError, match="ranks 2 and 3 have no NVLink between them"):
        check("a", "pcie")
    with pytest.raises(ConfigError, match="not both visible"):
        check("a", "hidden")


def test_a_missing_c_compiler_is_named(tmp_path):
    os.environ["PATH"] = str(tmp_path)
    with pytest.raises(ConfigError, match="neither gcc nor clang"):
        toolchain.check_c_compiler()
    os.environ["CC"] = "absent-cc"
    with pytest.raises(ConfigError, match="CC names absent-cc"):
        toolchain.check_c_compiler()


def test_missing_python_headers_are_named(monkeypatch, tmp_path):
    if not shutil.which("gcc") or not os.path.exists(f"{sysconfig.get_path('include')}/Python.h"):
        pytest.skip("needs gcc and Python's headers")
    toolchain.check_c_compiler()
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: tmp_path)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: tmp_path)
    with pytest.raises(ConfigError, match="python3-dev"):
        toolchain.check_c_compiler()


def test_a_missing_nvrtc_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(ConfigError, match="need NVRTC"):
        toolchain.check_nvrtc()


def test_deep_gemm_without_a_toolkit_is_left_out_unless_it_was_asked_for(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    from moesaic.worker.startup.gpu_kernels import DEEP_GEMM, _load

    (tmp_path / "deep_gemm.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    os.environ["CUDA_HOME"] = str(tmp_path)
    assert _load(DEEP_GEMM, object, False, toolchain.deep_gemm_obstacle()) is None
    with pytest.raises(ConfigError, match=f"there is no {tmp_path}/bin/nvcc"):
        _load(DEEP_GEMM, object, True, toolchain.deep_gemm_obstacle())
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").touch(0o755)
    assert _load(DEEP_GEMM, object, True, toolchain.deep_gemm_obstacle())


def test_compile_caches_leave_a_home_on_the_network(monkeypatch, tmp_path):
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4")]
    monkeypatch.setattr(toolchain.psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    toolchain.localize_compile_caches()
    assert "TRITON_CACHE_DIR" not in os.environ

    mounts += [SimpleNamespace(mountpoint=os.environ["HOME"], fstype=kind) for kind in ("autofs", "nfs4")]
    os.environ["DG_JIT_CACHE_DIR"] = "chosen"
    toolchain.localize_compile_caches()
    folder = tmp_path / f"moesaic-kernels-{os.getuid()}"
    assert (os.environ.pop("TRITON_CACHE_DIR"), os.environ["DG_JIT_CACHE_DIR"]) == (f"{folder}/triton", "chosen")

    folder.chmod(0o777)
    with pytest.raises(ConfigError, match="open to other users"):
        toolchain.localize_compile_caches()


def test_the_deepep_build_that_is_wrong_on_blackwell_is_refused_there(tmp_path, monkeypatch):
    (tmp_path / "tokenspeed_deepep-1.2.1.dist-info").mkdir()
    (tmp_path / "tokenspeed_deepep-1.2.1.dist-info/METADATA").write_text("Name: tokenspeed-deepep\nVersion: 1.2.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    check_low_latency_build((9, 0))
    with pytest.raises(ConfigError, match="Use --deepep-mode normal"):
        check_low_latency_build((10, 0))

"""Kernels compile at start-up. These checks name a missing tool before any weights are read, not after."""

import importlib.util
import logging
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import psutil

from moesaic.config.errors import ConfigError

logger = logging.getLogger("moesaic")

# By the start of their name in /proc/mounts.
NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "panfs", "cifs", "smb", "fuse.")
# Each compile cache's variable, and its default folder.
COMPILE_CACHES = (("TRITON_CACHE_DIR", "~/.triton"), ("DG_JIT_CACHE_DIR", "~/.deep_gemm"))


def check_c_compiler() -> None:
    """Triton builds a Python extension for each kernel's launch. The compiler is looked for as Triton looks."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler or not shutil.which(compiler):
        found = f"CC names {compiler}, which is not one" if compiler else "neither gcc nor clang is on PATH"
        raise ConfigError(f"Triton needs a C compiler, and {found}. Install gcc, or name a compiler in CC.")
    command = [compiler, "-fsyntax-only", "-x", "c", f"-I{sysconfig.get_config_var('INCLUDEPY')}", "-"]
    command += [f"-I{sysconfig.get_path('include')}"]  # the two differ if this Python was moved after its build
    trial = subprocess.run(command, input="#include <Python.h>\n", capture_output=True, text=True, errors="replace")
    if trial.returncode:
        raise ConfigError(
            f"Triton needs Python's C headers, and {compiler} cannot compile Python.h. "
            f"Install them (on Debian, python3-dev and libc6-dev). It said:\n{trial.stderr.strip()}"
        )


def check_nvrtc() -> None:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise ConfigError(
            f"The Hopper kernels need NVRTC, which does not load: {error}. "
            "Install the cuda-bindings whose major version is that of torch.version.cuda."
        ) from None


def deep_gemm_obstacle() -> str:
    """Why an installed DeepGEMM cannot compile, if so. It looks for the toolkit in this order."""
    on_path = shutil.which("nvcc")
    usual = Path(on_path).parents[1] if on_path else "/usr/local/cuda"
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or usual
    nvcc = os.environ.get("DG_JIT_NVCC_COMPILER") or str(Path(toolkit, "bin", "nvcc"))
    if shutil.which(nvcc) or importlib.util.find_spec("deep_gemm") is None:
        return ""
    return f"compiles with nvcc, and there is no {nvcc}. Install the CUDA toolkit, or set CUDA_HOME."


def localize_compile_caches() -> None:
    """Ranks that fill one cache on a network file system crash on each other's files, so move it to a local disk.

    A folder that the user has named stays.
    """
    for variable, default in COMPILE_CACHES:
        if variable == "TRITON_CACHE_DIR" and "TRITON_HOME" in os.environ:
            continue
        if variable not in os.environ and _is_on_network(os.path.expanduser(default)):
            os.environ[variable] = str(_local_folder() / default.removeprefix("~/."))
            logger.info("%s is on a network file system, so %s is %s.", default, variable, os.environ[variable])


def _is_on_network(path: str) -> bool:
    real = Path(os.path.realpath(path))
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    mounts.sort(key=lambda mount: len(mount.mountpoint))  # of two at one place, the later hides the earlier
    return bool(mounts) and mounts[-1].fstype.startswith(NETWORK_FILE_SYSTEMS)


def _local_folder() -> Path:
    root = tempfile.gettempdir()
    folder = Path("/tmp" if _is_on_network(root) else root, f"moesaic-kernels-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:  # the workers run the code that is kept here
        raise ConfigError(
            f"{folder} is open to other users, so compiled kernels cannot be kept there. "
            "Remove it, or set TRITON_CACHE_DIR and DG_JIT_CACHE_DIR to folders on a local disk."
        )
    return folder

"""Launching kernels with programmatic dependent launch (PDL): each starts up while the one before it drains."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language import constexpr
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime.cache import triton_key

from moesaic.kernels.gpu.nvrtc import Shape, Source, compile_source, current_stream, launch, leave_room, load


class DeviceProperties(NamedTuple):
    capability: tuple[int, int]
    sm_count: int
    shared_memory: int  # the most that one block may have

    @staticmethod
    def of(device: torch.device) -> "DeviceProperties":
        gpu: Any = torch.cuda.get_device_properties(device)
        return DeviceProperties((gpu.major, gpu.minor), gpu.multi_processor_count, gpu.shared_memory_per_block_optin)

    @property
    def hopper(self) -> bool:
        return self.capability == (9, 0)


@triton.jit
def await_inputs(PDL: constexpr) -> None:
    """Wait for the kernel before this one, then let the next one start.

    Every kernel calls this before it writes, or reads what its predecessor wrote. Since the next one starts only now,
    whatever came before this kernel is complete for it, and may be read before its own call.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def let_pass(PDL: constexpr) -> None:
    """Let the next kernel start at once. For a short one between two GEMMs, so that memory never stands idle.

    It comes first, and `await_inputs` follows as ever. The next kernel may then start before the previous one ends,
    so it must read nothing of that one's before its own wait.
    """
    if PDL:
        gdc_launch_dependents()


@triton.jit
def await_inputs_alone(PDL: constexpr) -> None:
    """For a kernel that fills the SMs. The next one's programs would crowd onto the first that come free."""
    if PDL:
        gdc_wait()


@triton.jit
def prefetch(pointers: tl.tensor, PDL: constexpr) -> None:
    """Start cache lines on their way to L2."""
    if PDL:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


def hash_the_compiler() -> None:
    """Every look-up in Triton's cache needs this, which takes half a second once. It does not touch the GPU."""
    triton_key()


def _finished(compiled: Any) -> Any:
    return compiled.result() if hasattr(compiled, "result") else compiled


def _build_stub(compiled: Any) -> None:
    """Each signature also needs a stub from the C compiler, which Triton would build one at a time."""
    triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


def lowered(arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The arguments with tensors as addresses, and whatever about each could make Triton compile another kernel."""
    values, traits, tensor = list(arguments), list[Any](), torch.Tensor
    for index, argument in enumerate(arguments):  # an eager step waits on this loop, so the usual traits make no tuple
        kind = type(argument)
        if kind is tensor:
            values[index] = address = argument.data_ptr()
            traits.append((argument.dtype,) if address & 15 else argument.dtype)
        elif kind is int:
            traits.append(3 * (argument >> 31) + (2 if argument == 1 else not argument & 15))
        elif kind is float or argument is None:
            traits.append(kind)
        else:  # a tensor descriptor, whose layout follows from these
            traits.append((argument.base.dtype, *argument.block_shape))
    return values, traits


class Launcher:
    def __init__(self, gpu: DeviceProperties) -> None:
        self.gpu = gpu
        self.free_sms = gpu.sm_count
        self.pdl = gpu.capability >= (9, 0)
        self._compiled: dict[tuple[Any, ...], Any] | None = None
        self._loaded: dict[Source, Any] = {}
        self._wanted: set[Source] = set()
        self._met: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}  # compiled kernels, each with its constants

    @property
    def only_compiles(self) -> bool:
        return self._compiled is not None

    def __call__(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        """Constants come by name. Triton takes longer to look a kernel up than to launch it, so it is asked once.

        Only an idle SM can turn L1 cache into shared memory. So a GEMM can start beside a kernel that `leaves_room`.
        """
        if 0 in grid:
            return
        (values, traits), leaves_room = lowered(arguments), options.pop("leaves_room", False)
        key = id(kernel), *traits, *options, *options.values()
        if self._compiled is not None:
            if key not in self._compiled:
                self._compiled[key] = self._ask(kernel, grid, arguments, options)
        elif met := self._met.get(key):
            compiled, constants = met
            place = *(*grid, 1, 1)[:3], current_stream(), compiled.function, compiled.packed_metadata
            compiled.run(*place, None, None, None, *values, *constants)
        elif (compiled := self._ask(kernel, grid, arguments, options)) is not None:  # the interpreter compiles nothing
            named = options | {"PDL": self.pdl}
            self._met[key] = _finished(compiled), [named[name] for name in kernel.arg_names[len(arguments) :]]
            if leaves_room:
                leave_room(_finished(compiled).function)

    def _ask(self, kernel: Any, grid: tuple[int, ...], arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        pdl_options = {"PDL": self.pdl, "launch_pdl": self.pdl}
        return kernel.run(*arguments, grid=grid, warmup=self.only_compiles, **pdl_options, **options)

    def cuda(self, source: Source, shape: Shape, arguments: Callable[[], Sequence[Any]]) -> None:
        """Launch a kernel written in CUDA C++. Its arguments are made only if it runs."""
        if self.only_compiles:
            self._wanted.add(source)
        elif 0 not in shape.grid:
            if (kernel := self._loaded.get(source)) is None:
                kernel = self._loaded[source] = load(compile_source(source), source)
            launch(kernel, shape, arguments())

    @contextmanager
    def reserving_sms(self, sms: int) -> Iterator[None]:
        """A kernel with a program for every SM takes twice as long when a few SMs are busy with something else."""
        self.free_sms = self.gpu.sm_count - sms
        try:
            yield
        finally:
            self.free_sms = self.gpu.sm_count

    @contextmanager
    def compiling(self, threads: int | None = None) -> Iterator[None]:
        self._compiled = {}
        try:
            with ThreadPoolExecutor(threads or min(len(os.sched_getaffinity(0)), 16)) as pool:
                with triton.AsyncCompileMode(pool):
                    yield
                    sources = list(self._wanted - self._loaded.keys())
                    for source, binary in zip(sources, pool.map(compile_source, sources), strict=True):
                        self._loaded[source] = load(binary, source)
                list(pool.map(_build_stub, set(map(_finished, self._compiled.values()))))
        finally:
            self._compiled = None

"""Runs CUDA kernels and their bindings on the CPU, so that a machine with no GPU tests more than references.

    NORMS = Emulated(["rmsnorm"], ["torch-ext/bindings/norm.cpp", "kernel_src/rowwise/norm.cu", ...])

    with NORMS.running(k):
        k.rmsnorm(x)  # a CPU tensor, through the real binding and kernel

g++ compiles the sources against runtime.h, and a header in this folder replaces the one with the same path in
kernel_src. Outputs and dynamic shared memory start as NaNs. A misaligned access ends the process, as does a
read past an input's storage. It says nothing of speed, of the memory model or of what nvcc does.
"""

import contextlib
import ctypes
import functools
import hashlib
import math
import mmap
import os
import subprocess
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tools import PROJECT_ROOT
from tools.build import flags
from tools.build.errors import BuildError
from tools.build.toolchain import find_toolchain

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("LTX_KERNELS_CACHE") or PROJECT_ROOT / ".cache") / "emulator"
ALWAYS = (
    "tests/emulator/runtime.cpp",
    "tests/emulator/torch_shim.cpp",
    "kernel_src/host/device_facts.cu",
    "torch-ext/bindings/tensor.cpp",
)
ROW_SOURCES = [
    *(f"torch-ext/bindings/{name}.cpp" for name in ("activation", "norm", "rope", "row_layout")),
    *(f"kernel_src/rowwise/{name}.cu" for name in ("elementwise", "norm", "rope", "rope_3d", "reduce_grads")),
    *(f"kernel_src/rowwise/{name}_backward.cu" for name in ("activation", "norm", "rope")),
    "kernel_src/rowwise/plan.cpp",
]
WRAPPED = (
    "device_type_cuda",
    "create_device_guard",
    "get_current_cuda_stream",
    "empty_strided",
    "library_init_impl",
)
SANITIZE = ("-fsanitize=alignment", "-fno-sanitize-recover")


@functools.cache
def _compiler():
    try:
        toolchain = find_toolchain(with_cuda=True)
    except BuildError as error:
        pytest.skip(f"the emulator needs CUDA's headers: {error}")
    return (
        toolchain.host.path,
        *("-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden", "-fno-gnu-unique", "-fno-strict-aliasing"),
        *SANITIZE,
        *flags.defines("cuda", (2, 10)),
        *(f"-I{folder}" for folder in ("tests/emulator", "kernel_src", "torch-ext")),
        *flags.system_include_flags(toolchain, "cuda"),
    )


def _run(*command, stdin=None):
    result = subprocess.run(
        command, input=stdin, cwd=PROJECT_ROOT, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr[:6000]
    return result.stdout


def _cached(suffix, *command, stdin=""):
    """The command's output file, made once for each input."""
    output = CACHE / (hashlib.sha256(repr((command, stdin)).encode()).hexdigest()[:32] + suffix)
    if not output.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        unfinished = output.with_suffix(f".{os.getpid()}")
        _run(*command, "-o", unfinished, stdin=stdin)
        unfinished.replace(output)
    return output


def _compile(text):
    expanded = _run(*_compiler(), "-include", HERE / "runtime.h", "-E", "-xc++", "-", stdin=text)
    return _cached(".o", *_compiler(), "-c", "-xc++-cpp-output", "-", stdin=expanded)


@functools.cache
def _object_of(source):
    return _compile(f'#include "{source}"')


@functools.cache
def _load(sources):
    namespace = "emulated_" + hashlib.sha256(repr(sources).encode()).hexdigest()[:8]
    entry = f'namespace ltx::bindings {{ extern const char kOpNamespace[] = "{namespace}"; }}'
    objects = [_compile(entry), *map(_object_of, (*ALWAYS, *sources))]
    torch_libraries = Path(torch.__file__).parent / "lib"
    binary = _cached(
        ".so",
        *(_compiler()[0], "-shared", *SANITIZE, *objects, f"-L{torch_libraries}", "-ltorch_cpu"),
        *("-Wl,-Bsymbolic", *(f"-Wl,--wrap=aoti_torch_{name}" for name in WRAPPED)),
    )
    return ctypes.CDLL(str(binary)), getattr(torch.ops, namespace)


def _before_a_guard_page(tensor):
    """A copy whose storage ends where nothing can be read."""
    stored = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    if len(stored) == 0 or stored.data_ptr() % 16:
        return tensor
    readable = math.ceil(len(stored) / mmap.PAGESIZE) * mmap.PAGESIZE
    pages = mmap.mmap(-1, readable + mmap.PAGESIZE)
    start = (readable - len(stored)) // 16 * 16
    copy = torch.frombuffer(pages, dtype=torch.uint8, count=len(stored), offset=start).copy_(stored)
    guard = ctypes.c_void_p(copy.data_ptr() - start + readable)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.new_empty(0).set_(copy.untyped_storage(), *layout)


def _with_guard_pages(op):
    if op._schema.is_mutable:
        return op
    return lambda *arguments: op(*tree_map_only(torch.Tensor, _before_a_guard_page, arguments))


@dataclass(frozen=True)
class Emulated:
    ops: list[str]  # of those that the bindings among the sources register
    sources: list[str]

    @contextlib.contextmanager
    def running(self, k, *, reverse=False, prompt=False, arch=90, multiprocessors=4):
        """`reverse` runs blocks, warps and lanes from last to first.

        `prompt` does the work of TMA and tcgen05 when it is issued, and not as late as it can.
        """
        binary, emulated = _load(tuple(self.sources))
        binary.configure_emulator(reverse, prompt, arch, multiprocessors)
        with torch.library._scoped_library(k._ops.ops.name, "IMPL") as library:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                for name in self.ops:
                    op = _with_guard_pages(getattr(emulated, name).default)
                    library.impl(name, op, "CPU", allow_override=True)
            yield

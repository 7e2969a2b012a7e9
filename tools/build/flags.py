"""Compiler and linker flags: the Hub builder's, but for the few that docs/contributing/building.md lists."""

import os

from .manifest import Version
from .toolchain import Cuda, HostCompiler, Toolchain, find_host_compiler, find_torch, require_cuda

_PLACEHOLDER = "_extension"  # for the build id: see native/build_id.cpp
NAME_DEFINE = f"-DTORCH_EXTENSION_NAME={_PLACEHOLDER}"
_HOST_CODE_FLAGS = ("-fPIC", "-fvisibility=hidden", "-fno-gnu-unique")
_BACKEND_DEFINES = {"cpu": ("-DCPU_KERNEL",), "cuda": ("-DUSE_CUDA", "-DCUDA_KERNEL")}


def cxx_flags(standard: int) -> list[str]:
    return [f"-std=c++{standard}", "-O3", "-DNDEBUG", "-Wall", *_HOST_CODE_FLAGS]


def nvcc(host: HostCompiler, cuda: Cuda, standard: int) -> list[str]:
    # Of torch's nvcc flags the Hub builder drops the -D__CUDA_NO_HALF* family and keeps this one.
    return [
        str(cuda.nvcc),
        f"-ccbin={host.path}",
        "--expt-relaxed-constexpr",
        f"-std=c++{standard}",
        "-O3",
        "-DNDEBUG",
        "-DENABLE_FP8",
        "-Xfatbin=-compress-all",
        f"-Xcompiler={','.join(_HOST_CODE_FLAGS)}",
    ]


def nvcc_environment() -> list[str]:
    """The flags that nvcc reads by itself."""
    return [os.environ.get(name, "") for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")]


def defines(backend: str, stable_abi: Version) -> list[str]:
    major, minor = stable_abi
    return [
        *_BACKEND_DEFINES[backend],
        f"-DTORCH_TARGET_VERSION={major << 56 | minor << 48:#018x}",
        "-DPy_LIMITED_API=0x03090000",
    ]


def build_id_flags(build_id: str) -> list[str]:
    return [
        "torch-ext/build_id.cpp",
        f'-DPLACEHOLDER="{_PLACEHOLDER}"',
        f'-DBUILD_ID="{build_id}"',
        f"-Wl,--defsym=PyInit_{build_id}=PyInit_{_PLACEHOLDER}",
        *(f"-Wl,--wrap=aoti_torch_library_init_{kind}" for kind in ("def", "fragment", "impl")),
    ]


def link_flags(cuda: Cuda | None) -> list[str]:
    flags = ["-shared", "-Wl,--push-state,--no-as-needed", "-ltorch", "-Wl,--pop-state"]
    if cuda:
        flags += [f"-L{folder}" for folder in cuda.library_dirs]
        # A private, static runtime lets the binary load beside any torch, a CPU one included.
        flags += ["-lcudart_static", "-Wl,--exclude-libs,ALL", "-ldl", "-lrt", "-pthread"]
    return flags


def system_include_flags(toolchain: Toolchain, backend: str) -> list[str]:
    folders = [str(toolchain.torch.include_dir), str(toolchain.python_include_dir)]
    if backend == "cuda" and toolchain.cuda:
        folders += toolchain.cuda.include_dirs
    return [flag for folder in folders for flag in ("-isystem", folder)]


def nvcc_command() -> list[str]:
    """nvcc and the build's flags, for a tool that compiles kernels alone: add -I, -gencode and files."""
    cuda = require_cuda(find_torch())
    return [
        *nvcc(find_host_compiler(), cuda, standard=17),
        *_BACKEND_DEFINES["cuda"],
        *(f"-L{folder}" for folder in cuda.library_dirs),
    ]

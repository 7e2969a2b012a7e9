"""The backward ops, and each thing that can run them: their references, the emulator and a GPU."""

import contextlib

import pytest

from tests.emulator import ROW_SOURCES, Emulated

NAMES = ["norm", "adaln", "gated_add", "gelu", "geglu", "silu", "swiglu", "rope", "rope_qk"]
KERNELS = Emulated([f"{name}_backward" for name in NAMES], ROW_SOURCES)
ON_A_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@contextlib.contextmanager
def running(k, runner, **options):
    """Gives the device. "reversed" is the emulator with its threads in the other order."""
    if runner in ("emulated", "reversed"):
        with KERNELS.running(k, reverse=runner == "reversed", **options):
            yield "cpu"
    else:
        with k.dispatch.paths.force("backward"):
            yield "cuda" if runner == "cuda" else "cpu"

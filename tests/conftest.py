import fcntl
import gc
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.gpu_checks import is_hopper
from tools.local import load_kernels

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or every collection would walk the libraries and ten thousand tests


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def k():
    """The package, loaded through get_kernel."""
    return load_kernels()


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def fp8_device(device):
    if device == "cuda" and not is_hopper():
        pytest.skip("needs a Hopper GPU")
    return device


@pytest.fixture
def where(k, fp8_device, monkeypatch):
    """A device on which tiny models take our GEMMs, and FP8."""
    for kind in ("GEMM", "JOINT"):
        monkeypatch.setattr(k.dispatch.rules, f"MIN_{kind}_M", 32 if kind == "GEMM" else 17)
        monkeypatch.setattr(k.dispatch.rules, f"MIN_{kind}_OUTPUTS", 1)
    monkeypatch.setattr(k.dispatch.rules, "TUNED_HEAD_DIMS", (16, 64, 128))
    return fp8_device


@pytest.fixture
def require_memory():
    """Large tests take turns, whichever process runs them, and leave the card as they found it."""

    def require(gigabytes):
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < gigabytes * 2**30:
            pytest.skip(f"needs {gigabytes} GB of free GPU memory")

    with Path(__file__).open() as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        yield require
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def without_cudnn_attention():
    """It makes a plan for each new length, which would be most of the time that a stock generate() takes."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    yield
    torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@pytest.fixture
def graph_device(k, device, monkeypatch):
    """As `device`, with a stand-in for CUDA graphs on the CPU."""
    from tests.runtime.generating import replay_on_the_cpu  # slow to import, and the ops' tests do without

    if device == "cpu":
        replay_on_the_cpu(k, monkeypatch)
    return device


@pytest.fixture
def small_buffers(k, monkeypatch):
    """The cache has to grow after a few dozen tokens."""
    monkeypatch.setattr(k.runtime.generation.step, "CAPACITY_STEP", 16)

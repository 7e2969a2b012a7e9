import pytest
import torch

from tests.models.generating import replay_on_the_cpu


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
    if device == "cpu":
        replay_on_the_cpu(k, monkeypatch)
    return device


@pytest.fixture
def small_buffers(k, monkeypatch):
    """The cache has to grow after a few dozen tokens."""
    monkeypatch.setattr(k.integrations.generation.step, "CAPACITY_STEP", 16)

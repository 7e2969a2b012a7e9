import pytest

from tests.models.generating import replay_on_the_cpu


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

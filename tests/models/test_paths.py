"""Which kernel paths a patched model takes, on made-up GPUs: the weights stay on the CPU."""

from types import SimpleNamespace

import pytest
import torch
from transformers.models.llama import modeling_llama

from tests.models.subjects import Llama

LLAMA = Llama()
GPU, OTHER_GPU = torch.device("cuda", 0), torch.device("cuda", 1)


@pytest.fixture
def paths(k, monkeypatch):
    """A Hopper card and an A100, with no choice made."""
    cards = [
        SimpleNamespace(name="Hopper", major=9, minor=0, uuid="first"),
        SimpleNamespace(name="Ampere", major=8, minor=0, uuid="second"),
    ]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: cards[gpu.index])
    monkeypatch.setattr(k.integrations.patching, "_kernel_failure", lambda gpu: None)
    monkeypatch.setattr(k.ops.paths, "_chosen", {})
    monkeypatch.setattr(k.ops.paths, "_majors", {})
    return k.ops.paths


@pytest.fixture
def place(k, paths, monkeypatch):
    """Says where every target's weights are; at first, on `GPU`."""

    def place(*gpus):
        monkeypatch.setattr(k.integrations.patching, "_gpus", lambda found: list(gpus))

    place(GPU)
    return place


@pytest.fixture
def optional_mlp(k, paths, monkeypatch):
    monkeypatch.setitem(paths.PROVEN_ON, "mlp", ())
    monkeypatch.setattr(k.integrations.llama.Mlp, "path", "mlp")


def skipped(k, **options):
    return {(each.kind, each.detail) for each in k.patch(LLAMA.build("cpu"), strict=True, **options).skipped}


@pytest.mark.usefixtures("optional_mlp")
def test_a_patch_needs_its_path_on_every_gpu(k, paths, place):
    off = {("LlamaMLP", "off on this GPU, unless it wins in paths=selftest()")}
    assert skipped(k) == off
    paths.choose(GPU, {"mlp": True})
    assert not skipped(k)
    place(GPU, OTHER_GPU)
    assert skipped(k) == off
    place()
    assert not skipped(k)


@pytest.mark.usefixtures("optional_mlp")
def test_strict_minds_an_objection_only_once_the_path_is_proven(k, paths, place, monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x)
    place()
    assert skipped(k) == {("LlamaMLP", "its class has been modified")}
    paths.PROVEN_ON["mlp"] = (9,)
    with pytest.raises(ValueError, match="mlp cannot be patched: its class has been modified"):
        skipped(k)

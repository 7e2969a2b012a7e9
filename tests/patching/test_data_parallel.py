"""`nn.DataParallel`'s replicas, made by PyTorch's `replicate` with the copy between GPUs mocked."""

import copy
import importlib

import pytest

from tests.models.subjects import Llama, assert_matches, counted, patched_copy
from tests.models.workflows import each_subject

replication = importlib.import_module("torch.nn.parallel.replicate")


@pytest.fixture(autouse=True)
def copies_that_differ(monkeypatch):
    """So that the original's weights give another result than a replica's."""

    def broadcast(tensors, devices, detach=False):
        return [[tensor * 0.9 for tensor in tensors] for _ in devices]

    monkeypatch.setattr(replication, "_broadcast_coalesced_reshape", broadcast)


def replica(model):
    return replication.replicate(model, [0, 1])[1]


@each_subject
@pytest.mark.parametrize("copied", [False, True], ids=["patched", "deep copy"])
def test_a_replica_runs_its_own_weights(k, subject, copied):
    stock = subject.build("cpu")
    ours = patched_copy(k, stock)
    if copied:
        ours, stock = copy.deepcopy(ours), copy.deepcopy(stock)
        for model in (ours, stock):
            model.get_submodule(subject.norm).weight.data.mul_(2)
    assert_matches(subject.run(replica(ours), "cpu"), subject.run(replica(stock), "cpu"))
    assert counted(lambda: subject.run(ours, "cpu"))[1]


def test_a_replica_does_not_generate_with_the_original(k):
    twin = replica(patched_copy(k, Llama().build("cpu")))
    assert twin.generate.__self__ is twin

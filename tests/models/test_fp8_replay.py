"""A small FP8 step waits for Python, so it is replayed as a graph. That must never show in its result."""

import copy
import weakref

import pytest
import torch
from diffusers import LTXConditionPipeline, LTXPipeline

from tests.models.test_fp8_patch import LTX, denoise, fp8_copy, live_fp8_tensors, where  # noqa: F401
from tests.models.test_workflows import add_lora, hook_children, load_other_weights, replace_a_norm
from tools.random_models import ltx_pipeline

pytestmark = pytest.mark.usefixtures("where")


@pytest.fixture
def replays(k, graph_device, monkeypatch):
    """A weak reference to the graph of each replay."""
    graph, seen = k.integrations.graphs.recording.Graph, []
    replay = graph.replay
    monkeypatch.setattr(graph, "replay", lambda self: seen.append(weakref.ref(self)) or replay(self))
    with torch.no_grad():
        yield seen


def launched(model, device, *args, **kwargs):
    """One by one, as on a model's first call."""
    return LTX.run(copy.deepcopy(model), device, *args, **kwargs)


def warm_model(k, device):
    model = fp8_copy(k, LTX.build(device, torch.bfloat16))
    LTX.run(model, device), LTX.run(model, device)
    return model


def test_calls_of_one_shape_are_replayed_on_their_own_inputs(k, device, replays):
    model = fp8_copy(k, LTX.build(device, torch.bfloat16))
    results, expected = [], []
    for gain in (1, 2, 3, 4):
        with model.register_forward_pre_hook(
            lambda _, args, kwargs, gain=gain: (
                args,
                {**kwargs, "hidden_states": gain * kwargs["hidden_states"]},
            ),
            with_kwargs=True,
        ):
            results.append(LTX.run(model, device))
            expected.append(launched(model, device))
    assert len(replays) == 3
    assert all(map(torch.equal, results, expected))
    assert not torch.equal(results[2], results[3])


def test_other_shapes_and_sixteen_bits_are_not(k, device, replays):
    model = warm_model(k, device)
    for length, per_token in ((4, False), (4, True), (3, False)):
        assert torch.equal(
            LTX.run(model, device, length, per_token), launched(model, device, length, per_token)
        )
    k.patch(model)
    LTX.run(model, device), LTX.run(model, device)
    assert len(replays) == 1
    assert replays[0]() is None


def scale_in_place(subject, model, device):
    model.transformer_blocks[0].ff.net[2].weight.data *= 3  # as fuse_lora does: with no trace


def change_an_eps(subject, model, device):
    model.transformer_blocks[1].norm1.eps = 10.0


def swap_a_class(subject, model, device):
    model.time_embed.linear.__class__ = type("Doubled", (torch.nn.Linear,), {"forward": doubled})


def doubled(self, x):
    return 2 * torch.nn.Linear.forward(self, x)


@pytest.mark.parametrize(
    "change",
    [
        add_lora,
        load_other_weights,
        hook_children,
        replace_a_norm,
        scale_in_place,
        change_an_eps,
        swap_a_class,
    ],
)
def test_a_change_takes_effect_at_the_next_call(k, device, replays, change):
    model = warm_model(k, device)
    before = LTX.run(model, device)
    change(LTX, model, device)
    expected = launched(model, device)
    assert not torch.equal(expected, before)
    assert all(torch.equal(LTX.run(model, device), expected) for _ in range(4))


def test_a_hook_runs_at_every_call(k, device, replays):
    model, calls = warm_model(k, device), []
    model.caption_projection.linear_1.register_forward_hook(lambda *_: calls.append(1))
    for _ in range(5):
        LTX.run(model, device)
    assert (len(calls), len(replays)) == (5, 1)


@pytest.mark.parametrize("end", [lambda k, model: k.unpatch(model), lambda k, model: model.half()])
def test_the_graph_goes_with_the_patch_or_the_weights(k, device, replays, end):
    model = warm_model(k, device)
    end(k, model)
    assert replays[0]() is None


def test_a_failed_recording_leaves_the_ordinary_call(k, device, replays, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(k.integrations.graphs.recording.Recorder, "record", fail)
    model = warm_model(k, device)
    assert torch.equal(LTX.run(model, device), launched(model, device))
    assert not replays


@pytest.mark.parametrize("pipeline_class", [LTXPipeline, LTXConditionPipeline])
def test_a_loop_hands_over_to_a_graph_that_ends_with_its_weights(
    k, device, replays, monkeypatch, pipeline_class
):
    pipe = ltx_pipeline("tiny", device, torch.bfloat16, pipeline_class)
    k.patch(pipe, fp8=True, strict=True)
    before = live_fp8_tensors()
    first = denoise(pipe, steps=7)
    assert [graph() is not None for graph in replays] == [True] * 4 + [False] * 2
    others = live_fp8_tensors()
    assert others == before or device == "cpu"  # where the stand-in for a graph holds its intermediates

    replays.clear()
    scale_in_place(LTX, pipe.transformer, device)
    second = denoise(pipe, steps=7)
    assert [graph() is not None for graph in replays] == [True] * 4 + [False] * 3
    assert live_fp8_tensors() == others
    assert not torch.equal(first, second)
    monkeypatch.setattr(k.integrations.choice, "MAX_REPLAYED_WORK", 0)
    assert torch.equal(second, denoise(pipe, steps=7))

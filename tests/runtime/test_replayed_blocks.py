"""A small step in FP8 or with adapters is replayed as a graph. That must never show in its result."""

import copy
import gc
import weakref

import pytest
import torch
from diffusers import LTXAutoBlocks, LTXConditionPipeline, LTXI2VLongMultiPromptPipeline, LTXPipeline

from tests.fused import test_adapters as adapters
from tests.fused.test_precision import LTX, denoise, fp8_copy, scale_after_the_second_step
from tests.models.subjects import Ltx
from tests.models.test_workflows import add_lora, hook_children, load_other_weights, replace_a_norm
from tests.models.workflows import prepare_and_unwrap, without_collector
from tools.random_models import ltx_pipeline, prompt_embeddings

pytestmark = pytest.mark.usefixtures("where")


@pytest.fixture
def replays(k, graph_device, monkeypatch):
    """A weak reference to the graph of each replay."""
    graph, seen = k.runtime.graphs.Graph, []
    replay = graph.replay
    monkeypatch.setattr(graph, "replay", lambda self: seen.append(weakref.ref(self)) or replay(self))
    # PyTorch's kernel copies a gate that fewer than 208 tokens share, and no graph of ours holds that.
    monkeypatch.setattr(
        LTX, "run", lambda model, device, length=3, *others: Ltx.run(LTX, model, device, length + 8, *others)
    )
    with torch.no_grad():
        yield seen


def launched(model, device, *args, **kwargs):
    """One by one, as on a model's first call."""
    return LTX.run(copy.deepcopy(model), device, *args, **kwargs)


def warm_model(k, device):
    model = fp8_copy(k, LTX.build(device, torch.bfloat16))
    for _ in ("launched", "recorded", "replayed"):
        LTX.run(model, device)
    return model


def test_calls_of_one_shape_are_replayed_on_their_own_inputs(k, device, replays):
    model = fp8_copy(k, LTX.build(device, torch.bfloat16))
    results, expected = [], []
    for gain in (1, 2, 3, 4, 5):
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
    model.transformer_blocks[1].attn1.to_v.__class__ = type(
        "Doubled", (torch.nn.Linear,), {"forward": doubled}
    )


def transpose_in_place(subject, model, device):
    weight = model.transformer_blocks[0].attn1.to_v.weight
    weight.data = weight.data.T


def replace_a_method(subject, model, device):
    model.transformer_blocks[1].ff.net[0].gelu = torch.tanh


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
        transpose_in_place,
        replace_a_method,
    ],
)
def test_a_change_takes_effect_at_the_next_call(k, device, replays, change):
    model = warm_model(k, device)
    before = LTX.run(model, device)
    change(LTX, model, device)
    expected = launched(model, device)
    assert not torch.equal(expected, before)
    assert all(torch.equal(LTX.run(model, device), expected) for _ in range(4))


def rescale(model):
    adapters.lora_layers(model)[3].scale_layer(0.25)


def change_an_adapter_in_place(model):
    adapters.lora_layers(model)[2].lora_B["one"].weight.data.view(torch.uint8).bitwise_and_(0xF0)


ADAPTER_CHANGES = {
    "scale": rescale,
    "weights": change_an_adapter_in_place,
    "active": lambda model: adapters.every_layer("set_adapter", "not_active")(LTX, model),
    "disabled": lambda model: adapters.every_layer("enable_adapters", False)(LTX, model),
    "hook": lambda model: (
        adapters.lora_layers(model)[0].lora_A["one"].register_forward_hook(lambda _, x, out: out * 9)
    ),
}


@pytest.mark.parametrize("change", ADAPTER_CHANGES.values(), ids=ADAPTER_CHANGES)
@pytest.mark.parametrize("name", ["several", "stored with a LoRA"])
@pytest.mark.parametrize("fp8", [False, True])
def test_adapters_and_stored_weights_are_replayed_and_followed(k, device, replays, fp8, name, change):
    model, twin = (adapters.patched_then_changed(k, LTX, device, adapters.FUSED[name], fp8=fp8) for _ in "ab")
    results = [LTX.run(model, device) for _ in range(4)]
    assert len(replays) == 2
    assert all(torch.equal(each, results[0]) for each in results)
    change(model), change(twin)
    expected = LTX.run(twin, device)
    assert not torch.equal(expected, results[0])
    assert all(torch.equal(LTX.run(model, device), expected) for _ in range(4))


@pytest.mark.parametrize("name", ["plain", "hot-swapped"])
def test_the_scale_of_a_call_is_followed(k, device, replays, name):
    def run(each, scale):
        return Ltx.run(LTX, each, device, 11, attention_kwargs={"scale": scale})

    model = adapters.patched_then_changed(k, LTX, device, adapters.FUSED[name], fp8=True)
    for scale in (0.5, 0.5, 0.5, 0.5, 2.0):
        assert torch.equal(run(model, scale), run(copy.deepcopy(model), scale))
    assert replays


def test_a_hook_runs_at_every_call(k, device, replays):
    model, calls = warm_model(k, device), []
    model.transformer_blocks[1].attn2.to_k.register_forward_hook(lambda *_: calls.append(1))
    for _ in range(5):
        LTX.run(model, device)
    assert (len(calls), len(replays)) == (5, 2)  # the second is thrown away


@pytest.mark.parametrize("end", [lambda k, model: k.unpatch(model), lambda k, model: model.half()])
def test_the_graph_goes_with_the_patch_or_the_weights(k, device, replays, end):
    model = warm_model(k, device)
    end(k, model)
    assert replays[0]() is None


def test_a_failed_recording_leaves_the_ordinary_call(k, device, replays, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(k.runtime.graphs, "_record", fail)
    model = warm_model(k, device)
    assert torch.equal(LTX.run(model, device), launched(model, device))
    assert not replays


@pytest.mark.parametrize("pipeline_class", [LTXPipeline, LTXConditionPipeline])
def test_one_graph_serves_every_call_and_follows_a_callback(k, device, replays, monkeypatch, pipeline_class):
    def two_calls(pipe):
        return [
            denoise(pipe, steps=5, num_frames=145, callback_on_step_end=scale_after_the_second_step)
            for _ in range(2)
        ]

    pipe = fp8_copy(k, ltx_pipeline("tiny", device, torch.bfloat16, pipeline_class))
    twin, results = copy.deepcopy(pipe), two_calls(pipe)
    assert (len(replays), len({graph() for graph in replays})) == (8, 1)
    monkeypatch.setattr(k.runtime.graphs, "can_replay", lambda device: False)
    assert all(map(torch.equal, results, two_calls(twin)))


def modular(pipe, prompt):
    blocks = LTXAutoBlocks()
    for name in set(blocks.sub_blocks) - {"denoise"}:
        del blocks.sub_blocks[name]
    built = blocks.init_pipeline()
    built.update_components(transformer=pipe.transformer, scheduler=pipe.scheduler)
    return built, {"output": "latents", **prompt}


def long_prompt(pipe, prompt):
    built = LTXI2VLongMultiPromptPipeline(**pipe.components)
    built.encode_prompt = lambda **_: prompt.values()
    return built, {"prompt": "a fox | the sea", "output_type": "latent", "guidance_scale": 3.0}


@pytest.mark.parametrize("build", [modular, long_prompt])
def test_other_pipelines_are_replayed_too(k, device, replays, monkeypatch, build):
    def run():
        sizes = {"height": 256, "width": 256, "num_frames": 25, "num_inference_steps": 6}
        result = pipe(**sizes, **options, generator=torch.Generator(device).manual_seed(0))
        return getattr(result, "frames", result)

    ordinary = ltx_pipeline("tiny", device, torch.bfloat16)
    adapters.inject(LTX, ordinary.transformer)
    pipe, options = build(ordinary, prompt_embeddings(ordinary, tokens=16))
    assert k.patch(pipe, fp8=True, strict=True).models[0].detail == "is patched, in FP8"
    replayed = run()
    assert len(replays) >= 2
    monkeypatch.setattr(k.runtime.graphs, "can_replay", lambda device: False)
    assert torch.equal(replayed, run())


def test_a_function_that_is_replaced_takes_effect_at_the_next_call(k, device, replays, monkeypatch):
    model, linear = warm_model(k, device), torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *arguments: linear(*arguments) / 2)
    assert replays
    assert torch.equal(LTX.run(model, device), launched(model, device))


def test_a_shallow_copy_has_a_graph_of_its_own(k, device, replays):
    model = warm_model(k, device)
    expected, twin = LTX.run(model, device), copy.copy(model)
    twin._modules = {**model._modules, "transformer_blocks": model.transformer_blocks[:1]}
    assert all(torch.equal(LTX.run(twin, device), launched(twin, device)) for _ in range(3))
    assert torch.equal(LTX.run(model, device), expected)


def test_accelerate_leaves_it_recordable(k, device, replays):
    model = prepare_and_unwrap(fp8_copy(k, LTX.build(device, torch.bfloat16)), device, False)
    for _ in range(3):
        LTX.run(model, device)
    assert len(replays) == 1


@pytest.mark.gpu  # the CPU's stand-in for a graph holds the weights
@pytest.mark.parametrize("device", ["cuda"])
def test_a_graph_keeps_no_module_alive_and_its_memory_goes_with_the_weights(k, replays):
    warm_model(k, "cuda")  # cuBLAS keeps a workspace
    gc.collect()
    before, model = torch.cuda.memory_allocated(), warm_model(k, "cuda")
    with without_collector():
        weight = weakref.ref(model.transformer_blocks[1].ff.net[2].weight.untyped_storage())
        del model.transformer_blocks[1]
        assert weight() is None
        for _ in range(3):
            LTX.run(model, "cuda")
        assert replays[-1]() is not None
        del model
        assert torch.cuda.memory_allocated() == before

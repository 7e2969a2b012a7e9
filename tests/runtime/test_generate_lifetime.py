"""What the fast path keeps, for how long, and what it does when things change or fail under it."""

import copy
import functools
import gc
import math
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache

from tests.models.subjects import mark_of
from tests.models.workflows import prepare_and_unwrap, without_collector
from tests.runtime.generating import (
    STEPS,
    Twins,
    cache_name,
    generate,
    kept,
    kept_step,
    left_padding,
    prompt_of,
)


def at_step(step, action):
    """A processor that acts once `step` steps have run, on the default prompt."""

    def processor(input_ids, scores):
        if input_ids.shape[1] == 11 + step:
            action()
        return scores

    return processor


def test_a_graph_serves_the_next_call_if_it_fits(k, graph_device):
    twins, prompt = Twins(k, graph_device), prompt_of(graph_device, length=7)
    with torch.inference_mode():
        first = generate(twins.ours)[1]
    assert twins.latest.replayed_steps == STEPS - 1
    twins.check(prompt)
    assert twins.latest.replayed_steps == STEPS
    assert torch.equal(generate(twins.ours)[1], first)
    for mask, replayed in ((left_padding(prompt), STEPS - 1), (left_padding(prompt).flip(0), STEPS)):
        twins.check(prompt, attention_mask=mask)
        assert twins.latest.replayed_steps == replayed


def scale_in_place(model):
    model.model.layers[0].mlp.down_proj.weight.data.mul_(2)


def replace_data(model):
    weight = model.model.layers[1].self_attn.o_proj.weight
    weight.data = -weight.data


def replace_parameter(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))


def replace_module(model):
    first, second = model.model.layers
    first.mlp, second.mlp = second.mlp, first.mlp


def change_a_setting(model):
    model.model.layers[0].input_layernorm.variance_epsilon = 1.0


def change_frequencies(model):
    model.model.rotary_emb.inv_freq.mul_(2)


def add_a_hook(model):
    model.model.norm.register_forward_hook(lambda module, inputs, output: -output)


CHANGES = [
    scale_in_place,
    replace_data,
    replace_parameter,
    replace_module,
    change_a_setting,
    change_frequencies,
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls(k, graph_device, change):
    twins = Twins(k, graph_device)
    twins.check()
    for model in twins.models:
        change(model)
    twins.check()
    twins.assert_fast()


@pytest.mark.parametrize("change", [*CHANGES, add_a_hook])
def test_a_change_during_a_call(k, graph_device, change):
    twins = Twins(k, graph_device)
    twins.compare(lambda model: generate(model, processors=[at_step(3, lambda: change(model))]))
    if change is scale_in_place:
        twins.assert_fast()
    else:
        twins.assert_ordinary("the model changed during the call", after=3)


def test_a_cache_that_is_changed_during_a_call(k, graph_device):
    def run(model):
        cache = DynamicCache()
        swap = at_step(3, lambda: cache.reorder_cache(torch.tensor([1, 0])))
        return generate(model, processors=[swap], **{cache_name(model): cache})

    twins = Twins(k, graph_device)
    twins.compare(run)
    twins.assert_ordinary("the cache changed during the call", after=3)


def test_unpatch_and_generate_during_a_call(k, graph_device):
    twins = Twins(k, graph_device)
    other = prompt_of(graph_device, length=5)
    twins.compare(lambda model: generate(model, processors=[at_step(3, lambda: generate(model, other))]))
    twins.assert_fast()
    twins.compare(lambda model: generate(model, processors=[at_step(3, lambda: k.unpatch(model))]))
    twins.assert_ordinary("the model changed during the call", after=3)


def test_what_is_kept_holds_no_weights_and_goes_with_them(k, device):
    twins = Twins(k, device)
    generate(twins.ours)
    step = weakref.ref(kept_step(twins.ours))
    memory = weakref.ref(twins.ours.lm_head.weight.untyped_storage())
    twins.ours.to(torch.float64)
    assert (step(), memory()) == (None, None)


def test_a_large_cache_is_not_kept(k, device, monkeypatch):
    monkeypatch.setattr(k.runtime.generation.decoder, "MAX_KEPT_BYTES", 1000)
    twins = Twins(k, device)
    generate(twins.ours)
    assert kept_step(twins.ours) is None


@pytest.mark.parametrize("wrapped", [False, True])
def test_unpatch_frees_everything_and_restores_stock(k, device, wrapped):
    twins = Twins(k, device)
    generate(twins.ours)
    step = weakref.ref(kept_step(twins.ours))
    if wrapped:
        twins.ours.generate = functools.partial(twins.ours.generate)
    k.unpatch(twins.ours)
    assert step() is None
    assert ("generate" in vars(twins.ours)) == wrapped
    assert torch.equal(generate(twins.ours)[1], generate(twins.stock)[1])


def test_a_report_does_not_hold_the_model(k, device):
    twins = Twins(k, device)
    generate(twins.ours)
    report, model, step = twins.report, weakref.ref(twins.ours), weakref.ref(kept_step(twins.ours))
    del twins
    gc.collect()
    assert (model(), step()) == (None, None)
    assert f"took the fast path for {STEPS} steps" in str(report)


def test_a_deep_copy_runs_its_own_weights(k, graph_device):
    twins = Twins(k, graph_device)
    expected = generate(twins.ours)[1]
    twin = copy.deepcopy(twins.ours)
    scale_in_place(twin)
    assert not torch.equal(generate(twin)[1], expected)
    assert kept(twin).latest.fused_steps == STEPS
    assert torch.equal(generate(twins.ours)[1], expected)


def test_a_pickled_model_is_stock_and_can_be_patched_again(k, graph_device):
    twins = Twins(k, graph_device)
    try:
        pickle.dumps(twins.stock)
    except (AttributeError, pickle.PicklingError):
        pytest.skip("beside kernels 0.16, a stock transformers model does not pickle")
    expected = generate(twins.ours)[1]
    pickled = pickle.dumps(twins.ours)
    assert k.__name__.encode() not in pickled
    opened = pickle.loads(pickled)
    assert torch.equal(generate(opened)[1], generate(twins.stock)[1])
    (latest,) = k.patch(opened).generation
    assert torch.equal(generate(opened)[1], expected)
    assert latest.fused_steps == STEPS


def test_an_interrupted_patch_leaves_generate_alone(k, monkeypatch):
    def interrupt(model):
        raise KeyboardInterrupt

    model = Twins(k, "cpu").stock
    monkeypatch.setattr(k.runtime.generation.method, "Weights", interrupt)
    with pytest.raises(KeyboardInterrupt):
        k.patch(model)
    assert not any(map(mark_of, model.modules()))


def fail_once(k, monkeypatch, error):
    step, launches = k.ops.decode, iter(range(1000))
    glu = step.decode_glu

    def failing(*arguments):
        if next(launches) == 1:
            raise error
        return glu(*arguments)

    monkeypatch.setattr(step, "decode_glu", failing)


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_an_error_in_a_step_leaves_the_model_usable(k, graph_device, monkeypatch, error):
    twins = Twins(k, graph_device)
    fail_once(k, monkeypatch, error)
    with pytest.raises(error):
        generate(twins.ours, do_sample=True)
    twins.check(do_sample=True)
    twins.assert_fast()


def test_a_recording_that_runs_out_of_memory_leaves_the_call_without_a_graph(k, graph_device, monkeypatch):
    twins = Twins(k, graph_device)
    fail_once(k, monkeypatch, torch.OutOfMemoryError)
    twins.check()
    assert (twins.latest.reason, twins.latest.fused_steps, twins.latest.replayed_steps) == (None, STEPS, 0)
    twins.check()
    twins.assert_fast()


def test_a_shallow_copy_generates_with_its_own_head(k, graph_device):
    def twin_of(model):
        twin = copy.copy(model)
        twin._modules = dict(model._modules)
        twin.lm_head = copy.deepcopy(model.lm_head)
        twin.lm_head.weight.data.neg_()
        return twin

    twins = Twins(k, graph_device)
    expected, twin = generate(twins.ours)[1], twin_of(twins.ours)
    twins.compare(lambda model: generate(twin if model is twins.ours else twin_of(model)))
    assert kept(twin).latest.fused_steps == STEPS
    assert torch.equal(generate(twins.ours)[1], expected)


def test_a_model_that_has_generated_is_freed_at_once(k, device):
    model = Twins(k, device).ours
    gc.collect()
    generate(model)
    step, weight = weakref.ref(kept_step(model)), weakref.ref(model.lm_head.weight.untyped_storage())
    with without_collector():
        del model
        assert (step(), weight()) == (None, None)


@pytest.mark.parametrize("keep_fp32_wrapper", [False, True])
def test_a_model_that_accelerate_has_prepared_and_unwrapped(k, graph_device, keep_fp32_wrapper):
    twins = Twins(k, graph_device, dtype=torch.bfloat16)
    for model in (twins.ours, twins.stock):
        prepare_and_unwrap(model, graph_device, keep_fp32_wrapper)
    twins.check()
    twins.assert_fast()


def test_a_cache_survives_an_interrupt(k, graph_device):
    twins = Twins(k, graph_device)
    text = generate(twins.stock)[0][:, :16]

    def interrupt():
        raise KeyboardInterrupt

    def resume(model):
        cache = {cache_name(model): DynamicCache()}
        with pytest.raises(KeyboardInterrupt):
            generate(model, processors=[at_step(4, interrupt)], **cache)
        return generate(model, text, **cache)

    twins.compare(resume)
    twins.assert_fast()


def test_no_memory_for_the_buffers(k, graph_device, monkeypatch):
    twins, new_zeros, made = Twins(k, graph_device), torch.Tensor.new_zeros, []

    def room_for_one_layer(self, size, **options):
        if isinstance(size, tuple) and len(size) == 5:
            if made:
                raise torch.OutOfMemoryError
            made.append(size)
        return new_zeros(self, size, **options)

    monkeypatch.setattr(torch.Tensor, "new_zeros", room_for_one_layer)
    twins.check()
    twins.assert_ordinary("no memory")


@pytest.mark.parametrize("warm", [False, True])
def test_two_threads_in_lockstep(k, graph_device, warm):
    twins, barrier = Twins(k, graph_device), threading.Barrier(2, timeout=60)
    prompts = [prompt_of(graph_device), prompt_of(graph_device).flip(1)]
    expected = [generate(twins.ours if warm else copy.deepcopy(twins.ours), each)[1] for each in prompts]

    def wait(input_ids, scores):
        barrier.wait()
        torch.rand(1, device=graph_device)
        return scores

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda prompt: generate(twins.ours, prompt, [wait])[1], prompts))
    assert all(map(torch.equal, results, expected))
    assert (twins.latest.reason, twins.latest.fused_steps) == (None, STEPS)
    assert twins.latest.replayed_steps >= STEPS - 1


@pytest.mark.gpu
def test_another_stream(k):
    twins, stream = Twins(k, "cuda"), torch.cuda.Stream()
    expected = generate(twins.ours)[1]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        assert torch.equal(generate(twins.ours)[1], expected)
    twins.assert_fast()


def memory_in_use(device):
    gc.collect()
    if device == "cuda":
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
    # An earlier test's torch.compile may have left tensors of symbolic size, which have no `nbytes`.
    sizes = [size for each in tensors if type(size := math.prod(each.shape) * each.itemsize) is int]
    return len(sizes), sum(sizes)


def test_a_thousand_calls_do_not_grow_memory(k, device, small_buffers):
    twins = Twins(k, device, num_hidden_layers=1)

    def calls(rounds):
        for call in list(range(50)) * rounds:
            prompt = prompt_of(device, 1 + call // 25, 1 + call % 25 * 2)
            twins.ours.generate(prompt, max_new_tokens=3 + call % 2, return_dict_in_generate=call % 7 == 3)
        twins.assert_fast(3)
        return memory_in_use(device)

    early, late = calls(2), calls(18)
    assert all(after <= before for before, after in zip(early, late, strict=True))


@pytest.mark.parametrize(
    ("options", "is_watched"),
    [
        ({}, False),
        ({"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1, "min_new_tokens": 2}, False),
        ({"prefix_allowed_tokens_fn": lambda *_: [3]}, True),
        ({"logits_processor": [lambda _, scores: scores]}, True),
        ({"stopping_criteria": [lambda ids, *_: ids[:, 0] < 0]}, True),
    ],
    ids=["greedy", "sampling", "callback", "processor", "criterion"],
)
def test_the_model_is_watched_while_users_code_runs_between_steps(k, monkeypatch, options, is_watched):
    twins, looks = Twins(k, "cpu"), []
    monkeypatch.setattr(k.runtime.graph_guard.GraphGuard, "sees_change", lambda _: looks.append(1))
    twins.ours.generate(torch.ones(1, 4, dtype=torch.int64), max_new_tokens=4, **options)
    assert (twins.latest.fused_steps, len(looks)) == (3, 3 * is_watched)

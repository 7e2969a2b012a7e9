"""`patch(fp8=True)`: what runs in FP8, how far it moves the result, and how long its weights live."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
from diffusers import LTXConditionPipeline, LTXPipeline

from tests.models.smollm2 import load_slice
from tests.models.subjects import Llama, Ltx, counted, patched_copy
from tests.models.test_workflows import add_lora, hook_children, load_other_weights, replace_a_norm
from tools.random_models import ltx_pipeline, prompt_embeddings

LTX, LLAMA = Ltx(), Llama("qwen2")
each_subject = pytest.mark.parametrize("subject", [LTX, LLAMA], ids=["ltx", "qwen2"])
# Rounding both factors to three bits moves a product by about 3.7%, and a wrong scale or a lost term by far
# more. The tiny Llama's large weights pass the error on, amplified, through every layer.
LIMITS = {LTX: 0.03, LLAMA: 0.2}
WEIGHTS_OF_A_STEP = 2 * 8


@pytest.fixture
def where(k, fp8_device, monkeypatch):
    """A device on which tiny models take FP8."""
    for kind in ("PRODUCT", "JOINT"):
        monkeypatch.setattr(k.integrations.choice, f"MIN_{kind}_TOKENS", 32)
        monkeypatch.setattr(k.integrations.choice, f"MIN_{kind}_OUTPUTS", 1)
    monkeypatch.setattr(k.integrations.choice, "TUNED_HEAD_SIZES", (16, 64, 128))
    return fp8_device


def distance(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def fp8_copy(k, model):
    twin = copy.deepcopy(model)
    k.patch(twin, fp8=True, strict=True)
    return twin


def fp8_counts(ops):
    return {name: count for name, count in ops.items() if "fp8" in name or name == "quantize"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("per_token", [False, True])
def test_an_ltx_step(k, where, dtype, per_token):
    stock = LTX.build(where, dtype)
    ours = fp8_copy(k, stock)
    result, ops = counted(lambda: LTX.run(ours, where, per_token=per_token))
    assert fp8_counts(ops) == {
        "adaln_fp8": 4,
        "linear_qkv_fp8": 2,
        "attention_fp8": 4,
        "linear_to_fp8": 2,
        "linear_fp8": 8,
    }
    assert result.dtype == dtype
    assert distance(result, LTX.run(stock.float(), where, per_token=per_token)) < LIMITS[LTX]


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_prefill_is_in_fp8_and_decoding_is_not(k, where, family):
    subject = Llama(family)
    stock = subject.build(where, torch.bfloat16)
    ours = fp8_copy(k, stock)
    result, ops = counted(lambda: subject.run(ours, where))
    assert fp8_counts(ops) == {
        "rmsnorm_fp8": 4,
        "linear_qkv_fp8": 2,
        "attention_fp8": 2,
        "linear_glu_fp8": 2,
        "linear_fp8": 4,
    }
    assert distance(result, subject.run(stock.float(), where)) < LIMITS[LLAMA]
    generating = counted(lambda: ours.generate(subject.prompt(where), max_new_tokens=4))[1]
    assert fp8_counts(generating) == fp8_counts(ops)


@each_subject
@pytest.mark.parametrize("change", [add_lora, load_other_weights, hook_children, replace_a_norm])
@torch.no_grad()
def test_a_later_change_takes_effect_and_unpatch_is_exact(k, where, subject, change):
    stock = subject.build(where, torch.bfloat16)
    ours = fp8_copy(k, stock)
    before = subject.run(ours, where)
    for model in (stock, ours):
        change(subject, model, where)
    expected = subject.run(stock, where)
    result = subject.run(ours, where)
    assert distance(result, expected) < LIMITS[subject]
    assert not torch.equal(result, before)
    assert torch.equal(result, subject.run(fp8_copy(k, stock), where))
    k.unpatch(ours)
    assert torch.equal(subject.run(ours, where), expected)


@each_subject
@torch.no_grad()
def test_a_hook_on_any_module_sees_ordinary_tensors(k, where, subject):
    stock = subject.build(where, torch.bfloat16)
    expected, ours, seen = subject.run(stock, where), fp8_copy(k, stock), []
    for name, module in ours.named_modules():
        if ".0" not in name or isinstance(module, torch.nn.ModuleList):
            continue
        seen.clear()
        with module.register_forward_pre_hook(
            lambda _, args, kwargs: seen.append([*args, *kwargs.values()]), with_kwargs=True
        ):
            assert distance(subject.run(ours, where), expected) < LIMITS[subject], name
        assert seen, name
        assert not any(isinstance(each, k.integrations.fp8.Quantized) for each in seen[0]), name


@each_subject
@torch.no_grad()
def test_the_latest_call_decides(k, where, subject):
    model = patched_copy(k, subject.build(where, torch.bfloat16))
    usual = subject.run(model, where)
    assert "run in FP8" in str(k.patch(model, fp8=True))
    assert not torch.equal(subject.run(model, where), usual)
    assert "FP8" not in str(k.patch(model))
    assert torch.equal(subject.run(model, where), usual)


@each_subject
def test_training_does_not_use_it(k, where, subject):
    stock = subject.build(where, torch.bfloat16)
    assert torch.equal(subject.run(fp8_copy(k, stock), where), subject.run(patched_copy(k, stock), where))


@each_subject
@torch.no_grad()
def test_it_compiles_whole(k, where, subject):
    torch.compiler.reset()
    ours = fp8_copy(k, subject.build(where, torch.bfloat16))
    if subject is LLAMA:  # compiled, transformers 5.17 makes a dense mask, which changes sdpa's kernel
        ours.set_attn_implementation("eager")
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for length in (3, 4):
        assert torch.equal(subject.run(compiled, where, length), subject.run(ours, where, length))


def assert_skipped(k, model, device, reason):
    with pytest.raises(ValueError, match=f"^fp8 cannot be used: {reason}"):
        k.patch(model, fp8=True, strict=True)
    assert not counted(lambda: LLAMA.run(model, device))[1]
    with pytest.warns(UserWarning, match=f"FP8 is skipped: {reason}"):
        assert f"FP8 is skipped: {reason}" in str(k.patch(model, fp8=True))
    ops = counted(lambda: LLAMA.run(model, device))[1]
    assert ops
    assert not fp8_counts(ops)


def test_an_fp32_model_is_a_reported_skip(k):
    assert_skipped(k, LLAMA.build("cpu"), "cpu", "it needs linear layers in float16")


def test_a_gpu_without_it_is_a_reported_skip(k, monkeypatch):
    patching = k.integrations.patching
    monkeypatch.setattr(patching, "_gpus", lambda found: [torch.device("cuda")])
    monkeypatch.setattr(patching, "_kernel_failure", lambda gpu: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda gpu: "a card")
    monkeypatch.setattr(k.ops.paths, "major", lambda gpu: 8)
    assert_skipped(k, LLAMA.build("cpu", torch.bfloat16), "cpu", "it needs a Hopper GPU")


def denoise(pipe, steps=3, **extras):
    pipe.set_progress_bar_config(disable=True)
    sizes = {"height": 96, "width": 128, "num_frames": 9, "num_inference_steps": steps}
    generator = torch.Generator().manual_seed(0)
    return pipe(
        **prompt_embeddings(pipe), **sizes, generator=generator, output_type="latent", **extras
    ).frames


def live_fp8_tensors():
    gc.collect()
    return sum(type(each) is torch.Tensor and each.dtype == torch.float8_e4m3fn for each in gc.get_objects())


@pytest.mark.parametrize("pipeline_class", [LTXPipeline, LTXConditionPipeline])
def test_weights_are_made_once_a_pipeline_call(k, where, pipeline_class):
    pipe = ltx_pipeline("tiny", where, torch.bfloat16, pipeline_class)
    stock = denoise(pipe)
    k.patch(pipe.transformer, fp8=True, strict=True)
    made_each_step, ops = counted(lambda: denoise(pipe))
    assert (ops["quantize"], ops["linear_fp8"]) == (0, 3 * 8)

    k.patch(pipe, fp8=True, strict=True), k.patch(pipe, fp8=True)
    for each in (pipe, pipe, copy.deepcopy(pipe)):
        result, ops = counted(lambda each=each: denoise(each))
        assert ops["quantize"] == WEIGHTS_OF_A_STEP
        assert torch.equal(result, made_each_step)
    k.unpatch(pipe)
    assert "progress_bar" not in vars(pipe)
    assert torch.equal(denoise(pipe), stock)


def test_no_weight_outlives_a_call_even_one_that_fails(k, where):
    pipe = ltx_pipeline("tiny", where, torch.bfloat16)
    k.patch(pipe, fp8=True, strict=True)
    others, during = live_fp8_tensors(), []

    def interrupt(*_):
        during.append(live_fp8_tensors())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        denoise(pipe, callback_on_step_end=interrupt)
    assert (during[0] - others, live_fp8_tensors() - others) == (WEIGHTS_OF_A_STEP, 0)

    before = denoise(pipe)
    pipe.transformer.transformer_blocks[0].ff.net[2].weight.data *= 3  # as fuse_lora does: with no trace
    fresh = copy.deepcopy(pipe)
    k.unpatch(fresh), k.patch(fresh.transformer, fp8=True)
    assert not torch.equal(denoise(pipe), before)
    assert torch.equal(denoise(pipe), denoise(fresh))


def test_a_component_that_is_dropped_is_freed(k):
    pipe = ltx_pipeline("tiny", "cpu", torch.bfloat16)
    k.patch(pipe, fp8=True)
    vae = weakref.ref(pipe.vae)
    pipe.vae = None
    gc.collect()
    assert vae() is None


def test_another_thread_and_a_moved_weight_get_nothing_kept(k):
    pipe = ltx_pipeline("tiny", "cpu", torch.bfloat16)
    k.patch(pipe, fp8=True)
    pipe.set_progress_bar_config(disable=True)
    first, second = pipe.transformer.proj_out, pipe.transformer.transformer_blocks[0].attn1.to_q
    fp8_weight, found = k.integrations.fp8_weights.fp8_weight, []
    weight = second.weight
    second.weight = torch.nn.Parameter(weight.to("meta"))  # as an offloaded model is when the loop starts
    with pipe.progress_bar(total=1), torch.no_grad():
        second.weight = weight
        assert fp8_weight(second).values is weight
        thread = threading.Thread(target=lambda: found.append(fp8_weight(first)))
        kept = fp8_weight(first)
        thread.start(), thread.join()
        assert fp8_weight(first) is kept
        assert found[0].values is first.weight


def test_a_users_progress_bar_is_kept_and_a_pickle_is_stock(k):
    pipe = ltx_pipeline("tiny", "cpu", torch.bfloat16)
    k.patch(pipe, fp8=True)
    assert b"ltx_kernels" not in pickle.dumps(pipe)
    assert list(pipe.progress_bar(range(3))) == [0, 1, 2]
    k.unpatch(pipe)

    totals = []
    pipe.progress_bar = own = lambda total: (
        totals.append(total) or LTXPipeline.progress_bar(pipe, total=total)
    )
    k.patch(pipe, fp8=True)
    denoise(pipe, steps=2)
    k.unpatch(pipe)
    assert (totals, pipe.progress_bar) == ([2], own)


@torch.no_grad()
def test_two_real_layers(k, where):
    """Of what the layers add to their input, whose outliers would hide everything else."""

    def update(model, device, dtype):
        x = inputs.to(device, dtype)
        model.norm = torch.nn.Identity()
        return (model.to(device)(inputs_embeds=x).last_hidden_state.float() - x)[:, 1:].cpu()

    stock, inputs = load_slice("cpu")
    exact = update(stock, "cpu", torch.float32)
    reference = update(fp8_copy(k, stock.bfloat16()), "cpu", torch.bfloat16)
    assert distance(reference, exact) < 0.1
    if where == "cuda":
        kernels, ops = counted(lambda: update(fp8_copy(k, stock), "cuda", torch.bfloat16))
        assert (ops["linear_fp8"], ops["attention_fp8"]) == (4, 2)
        assert distance(kernels, exact) < 1.25 * distance(reference, exact)
        assert distance(kernels, reference) < distance(reference, exact)

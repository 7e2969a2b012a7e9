"""`patch(fp8=True)`: what runs in FP8, how far it moves the result, and how long its weights live."""

import copy
import gc
import pickle
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
from diffusers import LTXConditionPipeline, LTXPipeline
from diffusers.hooks import apply_group_offloading
from peft import LoraConfig, inject_adapter_in_model

from tests.models.smollm2 import load_slice
from tests.models.subjects import Llama, Ltx, counted, patched_copy
from tests.models.test_workflows import add_lora, hook_children, load_other_weights, replace_a_norm
from tools.random_models import ltx_pipeline, prompt_embeddings

LTX, LLAMA = Ltx(), Llama("qwen2")
each_subject = pytest.mark.parametrize("subject", [LTX, LLAMA], ids=["ltx", "qwen2"])
# Rounding both factors to three bits moves a GEMM by about 3.7%, and a wrong scale or a lost term by far
# more. The tiny Llama's large weights pass the error on, amplified, through every layer.
LIMITS = {LTX: 0.03, LLAMA: 0.2}


def distance(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def fp8_copy(k, model):
    twin = copy.deepcopy(model)
    k.patch(twin, fp8=True, strict=True)
    return twin


def fp8_counts(ops):
    return {name: count for name, count in ops.items() if "fp8" in name}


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
        "quantize_fp8": 2,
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
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "FP8 is skipped")
        k.patch(stock, fp8=True)
    assert torch.equal(result, subject.run(stock, where))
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
        assert not any(isinstance(each, k.patching.pending.Pending) for each in seen[0]), name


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
    in_fp8 = subject.run(compiled, where)
    k.patch(ours)
    assert not torch.equal(subject.run(compiled, where), in_fp8)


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
    assert_skipped(
        k, LLAMA.build("cpu"), "cpu", "14 of its 14 linear layers are neither float16 nor bfloat16"
    )


def test_a_gpu_without_it_is_a_reported_skip(k, monkeypatch):
    patching = k.patching.plan
    monkeypatch.setattr(patching, "gpus_of", lambda found: [torch.device("cuda")])
    monkeypatch.setattr(patching, "_kernel_failure", lambda gpu: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda gpu: "a card")
    monkeypatch.setattr(k.dispatch.paths, "major", lambda gpu: 8)
    assert_skipped(k, LLAMA.build("cpu", torch.bfloat16), "cpu", "it needs a Hopper GPU")


def denoise(pipe, steps=3, **extras):
    pipe.set_progress_bar_config(disable=True)
    sizes = {"height": 96, "width": 128, "num_frames": 9, "num_inference_steps": steps}
    generator = torch.Generator().manual_seed(0)
    return pipe(**prompt_embeddings(pipe), **sizes | extras, generator=generator, output_type="latent").frames


def live_fp8_tensors():
    gc.collect()
    return sum(type(each) is torch.Tensor and each.dtype == torch.float8_e4m3fn for each in gc.get_objects())


def scale_after_the_second_step(pipe, step, timestep, tensors):
    if step == 1:
        pipe.transformer.transformer_blocks[0].ff.net[2].weight.data *= 30  # as fuse_lora does: with no trace
    return tensors


@pytest.mark.parametrize("pipeline_class", [LTXPipeline, LTXConditionPipeline])
def test_a_weight_that_a_callback_changes_counts_from_the_next_step(k, where, pipeline_class):
    stock = ltx_pipeline("tiny", where, torch.bfloat16, pipeline_class)
    ours, unchanged = fp8_copy(k, stock), denoise(stock, steps=6)
    result, expected = (
        denoise(each, steps=6, callback_on_step_end=scale_after_the_second_step) for each in (ours, stock)
    )
    assert distance(result, expected) < distance(unchanged, expected) / 4


def test_no_fp8_weight_lives_between_steps(k, where):
    pipe, seen = fp8_copy(k, ltx_pipeline("tiny", where, torch.bfloat16)), [live_fp8_tensors()]
    denoise(pipe, callback_on_step_end=lambda *arguments: seen.append(live_fp8_tensors()) or arguments[-1])
    assert seen == seen[:1] * 4
    assert "progress_bar" not in vars(pipe)
    assert k.__name__.encode() not in pickle.dumps(pipe.transformer)


@torch.no_grad()
def test_the_text_under_the_mask_has_no_effect(k, where):
    def inflate(module, inputs, values):
        return torch.where(mask[..., None], values, values * 1e5)

    model, mask = (
        fp8_copy(k, LTX.build(where, torch.bfloat16)),
        torch.arange(12, device=where).expand(2, -1) < 5,
    )
    to_v = model.transformer_blocks[0].attn2.to_v
    with to_v.register_forward_hook(lambda *_: None):
        expected = LTX.run(model, where, encoder_attention_mask=mask)
    with to_v.register_forward_hook(inflate):
        assert torch.equal(LTX.run(model, where, encoder_attention_mask=mask), expected)


def add_dora(subject, model, device):
    inject_adapter_in_model(LoraConfig(target_modules=list(subject.lora_targets), use_dora=True), model)


def offload_leaves(subject, model, device):
    apply_group_offloading(model, torch.device(device), offload_type="leaf_level")


@each_subject
@pytest.mark.parametrize("change", [add_dora, offload_leaves])
def test_fp8_is_not_claimed_for_layers_that_stay_in_sixteen_bits(k, where, subject, change):
    model = subject.build(where, torch.bfloat16)
    change(subject, model, where)
    with pytest.raises(ValueError, match=r"^fp8 cannot be used: (\d+) of its \1 linear layers have"):
        k.patch(model, fp8=True, strict=True)
    assert not counted(lambda: subject.run(model, where))[1]
    with pytest.warns(UserWarning, match="FP8 is skipped"):
        report = k.patch(model, fp8=True)
    assert [entry.detail for entry in report.models] == ["is patched, without FP8"]
    assert "run in FP8" not in str(report)
    assert not fp8_counts(counted(lambda: subject.run(model, where))[1])


def test_a_dora_on_some_layers_is_reported_as_that(k, where):
    model = LTX.build(where, torch.bfloat16)
    inject_adapter_in_model(LoraConfig(target_modules=["to_q"], use_dora=True), model)
    with pytest.warns(UserWarning, match="4 of its 20 linear layers have DoRA"):
        assert "partly in FP8" in str(k.patch(model, fp8=True))
    assert counted(lambda: LTX.run(model, where))[1]["linear_fp8"]


def test_only_the_main_models_get_it(k, where):
    encoder, denoiser = LLAMA.build(where, torch.bfloat16), LTX.build(where, torch.bfloat16)
    report = k.patch(
        SimpleNamespace(components={"text_encoder": encoder, "transformer": denoiser}), fp8=True, strict=True
    )
    assert str(report).startswith("ltx-kernels: transformer (LTXVideoTransformer3DModel) is patched, in FP8.")
    assert fp8_counts(counted(lambda: LTX.run(denoiser, where))[1])
    ops = counted(lambda: LLAMA.run(encoder, where))[1]
    assert ops and not fp8_counts(ops)
    k.patch(SimpleNamespace(components={"text_encoder": encoder}), fp8=True, strict=True)
    assert fp8_counts(counted(lambda: LLAMA.run(encoder, where))[1])


def test_an_unknown_denoiser_is_named_and_its_text_encoder_keeps_sixteen_bits(k):
    encoder = LLAMA.build("cpu", torch.bfloat16)
    pipe = SimpleNamespace(components={"text_encoder": encoder, "transformer": torch.nn.Linear(8, 8)})
    with pytest.raises(ValueError, match=r"^target: transformer \(Linear\) is not covered"):
        k.patch(pipe, strict=True)
    assert not counted(lambda: LLAMA.run(encoder, "cpu"))[1]
    with pytest.warns(UserWarning, match=r"^transformer \(Linear\) is not covered"):
        report = k.patch(pipe, fp8=True)
    assert str(report).startswith("ltx-kernels: transformer (Linear) is not covered")
    assert "FP8" not in str(report)
    ops = counted(lambda: LLAMA.run(encoder, "cpu"))[1]
    assert ops and not fp8_counts(ops)


def test_a_component_that_is_dropped_is_freed(k):
    pipe = ltx_pipeline("tiny", "cpu", torch.bfloat16)
    k.patch(pipe, fp8=True)
    vae = weakref.ref(pipe.vae)
    pipe.vae = None
    gc.collect()
    assert vae() is None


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

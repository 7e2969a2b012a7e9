"""LoRAs and weights stored in 8 bits run in our GEMMs, and whatever else a layer may do is left to it."""

import copy
import gc
import sys

import pytest
import torch
from accelerate import cpu_offload_with_hook
from diffusers.hooks import apply_group_offloading, apply_layerwise_casting
from peft import IA3Config, LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from peft.utils.hotswap import hotswap_adapter_from_state_dict, prepare_model_for_compiled_hotswap

from tests.accuracy import assert_model_accurate
from tests.fused.test_precision import LIMITS, LLAMA, LTX, distance, each_subject
from tests.models.family_subjects import DIFFUSION
from tests.models.subjects import counted

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
pytestmark = pytest.mark.filterwarnings("ignore:Already found a `peft_config`")


def inject(subject, model, name="default", **options):
    """Weights that every dtype holds exactly, and that are the same on every device."""
    options = {"r": 4, "target_modules": list(subject.lora_targets), **options}
    inject_adapter_in_model(LoraConfig(**options), model, name)
    generator = torch.Generator().manual_seed(len(name))
    for full_name, parameter in model.named_parameters():
        if f".{name}." in full_name and "magnitude" not in full_name:
            parameter.data.copy_((torch.randn(parameter.shape, generator=generator) / 16).bfloat16())


def lora_layers(model):
    return [each for each in model.modules() if isinstance(each, LoraLayer)]


def several(subject, model):
    inject(subject, model, "one", r=3)
    inject(subject, model, "second", r=16, target_modules=list(subject.lora_targets[1:4]))
    inject(subject, model, "not_active")
    for layer in lora_layers(model):
        layer.set_adapter(["one", "second"])
        layer.set_scale("one", 0.7)
        layer.set_scale("second", -1.5)


def by_layer(subject, model):
    q, key, v, *_ = subject.lora_targets
    inject(subject, model, rank_pattern={q: 72, v: 1}, alpha_pattern={key: 20}, use_rslora=True)


def in_fp32(subject, model):
    inject(subject, model)
    for layer in lora_layers(model):
        layer.lora_A.float(), layer.lora_B.float()


def hot_swapped(subject, model):
    inject(subject, model)
    weights = {name: -each for name, each in model.state_dict().items() if "lora_" in name}
    weights = {name: each.abs() if "lora_A" in name else each for name, each in weights.items()}
    prepare_model_for_compiled_hotswap(model, target_rank=16)
    config = LoraConfig(r=4, lora_alpha=3, target_modules=list(subject.lora_targets))
    hotswap_adapter_from_state_dict(model, weights, "default", config)


def stored(storage):
    def store(subject, model):
        apply_layerwise_casting(model, storage, model.dtype, ("norm", "embed", "^proj_", "head"))

    return store


def both(*changes):
    return lambda subject, model: [change(subject, model) for change in changes]


def every_layer(method, *arguments):
    return lambda subject, model: [getattr(layer, method)(*arguments) for layer in lora_layers(model)]


def with_options(**options):
    return lambda subject, model: inject(subject, model, **options)


FUSED = {
    "plain": inject,
    "rank 384": with_options(r=384, lora_alpha=32),
    "several": several,
    "by layer": by_layer,
    "some layers": lambda subject, model: inject(
        subject, model, target_modules=list(subject.lora_targets[::2])
    ),
    "fp32": in_fp32,
    "hot-swapped": hot_swapped,
    "idle dropout": both(with_options(lora_dropout=0.5), lambda subject, model: model.eval()),
    "e4m3": stored(E4M3),
    "e5m2": stored(E5M2),
    "stored with a LoRA": both(several, stored(E4M3)),
}
each_fused = pytest.mark.parametrize("change", FUSED.values(), ids=FUSED)


def changed(subject, device, dtype, change, model=None):
    model = subject.build(device, torch.bfloat16) if model is None else model
    if dtype == torch.float32:
        model.float()
    change(subject, model)
    return model


def patched_then_changed(k, subject, device, change, **options):
    model = subject.build(device, torch.bfloat16)
    k.patch(model, strict=True, **options)
    return changed(subject, device, None, change, model)


def layers_called(subject, model, device):
    """The result, and how often PyTorch ran a linear layer of a block."""
    calls, run = [], torch.nn.Module._wrapped_call_impl
    blocks = next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    inside = {id(each) for each in blocks.modules() if isinstance(each, torch.nn.Linear)}

    def trace(frame, event, argument):
        if event == "call" and frame.f_code is run.__code__ and id(frame.f_locals["self"]) in inside:
            calls.append(1)

    sys.setprofile(trace)
    try:
        return counted(lambda: subject.run(model, device)), len(calls)
    finally:
        sys.setprofile(None)


@each_subject
@each_fused
@pytest.mark.parametrize("is_ours", [True, False], ids=["our GEMM", "PyTorch's"])
@torch.no_grad()
def test_it_gives_the_stock_result_and_calls_no_layer(k, where, monkeypatch, subject, change, is_ours):
    if not is_ours:
        monkeypatch.setattr(k.dispatch.rules, "takes_our_gemm", lambda *_: False)
    stock, wide = (changed(subject, where, dtype, change) for dtype in (torch.bfloat16, torch.float32))
    ours = patched_then_changed(k, subject, where, change)
    weights = {
        name: (each.data_ptr(), each.dtype)
        for name, each in ours.named_parameters()
        if "layers" in name or "blocks" in name
    }
    (result, ops), calls = layers_called(subject, ours, where)
    expected = subject.run(stock, where)
    assert_model_accurate(result, expected, subject.run(wide, where))
    assert (calls, ops["linear_qkv"]) == (0, 2 * is_ours)
    assert not is_ours or ops["pack_lora"] or ops["widen"]
    assert weights.items() <= {
        (name, (each.data_ptr(), each.dtype)) for name, each in ours.named_parameters()
    }
    assert "called as they are" not in str(k.patch(ours, strict=True))
    k.unpatch(ours)
    assert torch.equal(subject.run(ours, where), expected)


@each_subject
@each_fused
@torch.no_grad()
def test_in_fp8(k, where, subject, change):
    ours = changed(subject, where, torch.bfloat16, change)
    assert k.patch(ours, fp8=True, strict=True).models[0].detail == "is patched, in FP8"
    (result, ops), calls = layers_called(subject, ours, where)
    assert (calls, ops["linear_qkv_fp8"]) == (0, 2)
    assert (
        distance(result, subject.run(changed(subject, where, torch.float32, change), where)) < LIMITS[subject]
    )


@torch.no_grad()
def test_in_fp8_a_small_adapter_keeps_its_effect(k, where):
    """It is a few percent of the output, and would drown if it were merged before the weight is rounded."""

    def effect(model, dtype):
        layer, x = model.transformer_blocks[0].ff, inputs.to(dtype)
        before = layer(x).float()
        inject(LTX, model, target_modules=["net.2"], lora_alpha=1)
        return layer(x).float() - before

    stock = LTX.build(where, torch.float16)
    inputs = torch.randn(2, 60, stock.proj_in.out_features, device=where)
    ours = copy.deepcopy(stock)
    k.patch(ours, fp8=True, strict=True)
    assert distance(effect(ours, torch.float16), effect(stock.float(), torch.float32)) < 0.1


@torch.no_grad()
def test_e4m3_weights_feed_the_fp8_gemm_as_they_are(k, where, monkeypatch):
    widen, sizes = k.ops.weights.widen, []
    monkeypatch.setattr(
        k.ops.weights,
        "widen",
        lambda tensors, dtype: sizes.extend(each.dim() for each in tensors) or widen(tensors, dtype),
    )
    LTX.run(patched_then_changed(k, LTX, where, stored(E4M3), fp8=True), where)
    assert sizes == [2, 1] * 4  # the text's K and V, which stay in 16 bits


@each_subject
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    "idle", [every_layer("merge"), every_layer("enable_adapters", False)], ids=["merged", "off"]
)
def test_a_merged_or_disabled_adapter_launches_nothing(k, where, subject, idle, fp8):
    def ops_after(change):
        return counted(lambda: subject.run(patched_then_changed(k, subject, where, change, fp8=fp8), where))[
            1
        ]

    assert ops_after(both(inject, idle)) == ops_after(both())


def hook_an_adapter(subject, model):
    for layer in lora_layers(model):
        layer.lora_B["default"].register_forward_hook(lambda module, inputs, output: output * 3)


def ia3(subject, model):
    config = IA3Config(
        target_modules=list(subject.lora_targets), feedforward_modules=[], init_ia3_weights=False
    )
    inject_adapter_in_model(config, model)


def offload_leaves(subject, model):
    apply_group_offloading(model, next(model.parameters()).device, offload_type="leaf_level")


CALLED = {
    "DoRA": with_options(use_dora=True),
    "a bias": with_options(lora_bias=True),
    "dropout is active": both(with_options(lora_dropout=0.5), lambda subject, model: model.train()),
    "not a LoRA": ia3,
    "have hooks": both(inject, hook_an_adapter),
    "leaf offload": both(inject, offload_leaves),
    "still merged": both(inject, every_layer("merge"), every_layer("enable_adapters", False)),
}


@each_subject
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize("reason", CALLED)
@torch.no_grad()
def test_what_is_unknown_is_called_and_reported(k, device, subject, reason):
    def run(model):
        torch.manual_seed(3)
        return subject.run(model, device)

    stock, ours = (
        torch.manual_seed(2) and changed(subject, device, torch.float32, CALLED[reason]) for _ in "ab"
    )
    line = next(each for each in str(k.patch(ours, strict=True)).splitlines() if "called as they are" in each)
    assert reason in line
    torch.testing.assert_close(run(ours), run(stock), rtol=1e-4, atol=1e-4)


def spoil(part, change):
    def run(subject, model):
        weight = getattr(lora_layers(model)[1], part)["default"].weight
        weight.data = change(weight.data)

    return both(inject, run)


def on_the_cpu(subject, model):
    if next(model.parameters()).is_cpu:
        pytest.skip("needs two devices")
    spoil("lora_B", torch.Tensor.cpu)(subject, model)


def wider_and_uncast(subject, model):
    in_fp32(subject, model)
    for layer in lora_layers(model):
        layer.cast_input_dtype_enabled = False


@each_subject
@pytest.mark.parametrize(
    "change",
    [
        spoil("lora_A", lambda weight: weight[:, :-8].contiguous()),
        spoil("lora_A", lambda weight: weight[:-1]),
        spoil("lora_B", lambda weight: weight[:-8]),
        spoil("lora_B", torch.Tensor.float),
        on_the_cpu,
        wider_and_uncast,
    ],
    ids=["K", "rank", "N", "dtype", "device", "uncast"],
)
@torch.no_grad()
def test_an_adapter_that_does_not_fit_gives_the_stock_error(k, where, subject, change):
    with pytest.raises(RuntimeError) as stock:
        subject.run(changed(subject, where, torch.bfloat16, change), where)
    with pytest.raises(RuntimeError) as ours:
        subject.run(patched_then_changed(k, subject, where, change), where)
    assert str(ours.value) == str(stock.value)


@each_subject
@torch.no_grad()
def test_a_weight_that_the_casting_hook_would_round_is_left_to_it(k, subject):
    def widened(subject, model):
        for each in model.parameters():
            each.data = each.data.float() * 1.01

    stock, ours = (changed(subject, "cpu", torch.float32, both(stored(E4M3), widened)) for _ in "ab")
    k.patch(ours)
    for _ in range(2):
        torch.testing.assert_close(subject.run(ours, "cpu"), subject.run(stock, "cpu"), rtol=1e-4, atol=1e-4)


@each_subject
@pytest.mark.parametrize("change", [several, hot_swapped])
@torch.no_grad()
def test_it_compiles_whole(k, where, subject, change):
    torch.compiler.reset()
    ours = changed(subject, where, torch.bfloat16, change)
    k.patch(ours, strict=True)
    if subject is LLAMA:  # compiled, transformers 5.17 makes a dense mask, which changes sdpa's kernel
        ours.set_attn_implementation("eager")
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert torch.equal(subject.run(compiled, where), subject.run(ours, where))
        every_layer("scale_layer", 0.5)(subject, ours)


@pytest.mark.parametrize("subject", DIFFUSION, ids=repr)
@torch.no_grad()
def test_every_family_gains(k, where, subject):
    change = both(inject, stored(E4M3))
    stock, wide = (changed(subject, where, dtype, change) for dtype in (torch.bfloat16, torch.float32))
    ours = patched_then_changed(k, subject, where, change)
    result, ops = counted(lambda: subject.run(ours, where))
    assert ops["pack_lora"] and ops["widen"]
    assert_model_accurate(result, subject.run(stock, where), subject.run(wide, where))


def offload_model(model):
    return cpu_offload_with_hook(model, "cuda")[1].offload


def offload_blocks(model, **options):
    apply_group_offloading(model, torch.device("cuda"), num_blocks_per_group=1, **options)
    return lambda: None


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("change", [both(), both(inject, stored(E4M3))], ids=["plain", "stored with a LoRA"])
@pytest.mark.parametrize(
    "offload",
    [offload_model, offload_blocks, lambda model: offload_blocks(model, use_stream=True)],
    ids=["model", "blocks", "streamed"],
)
@torch.no_grad()
def test_offloaded_blocks_take_our_gemms_and_leave_nothing_behind(k, where, offload, change, fp8):
    def left_by(model):
        gc.collect()
        before, finish = torch.cuda.memory_allocated(), offload(model)
        results = [LTX.run(model, "cuda", 11).cpu() for _ in range(4)]  # long enough to be recorded
        ops = counted(lambda: LTX.run(model, "cuda", 11).cpu())[1]
        finish()
        return results, ops, torch.cuda.memory_allocated() - before

    resident, stock, ours = (changed(LTX, "cpu", torch.bfloat16, change) for _ in "abc")
    for model in (resident, ours):
        k.patch(model, fp8=fp8, strict=True)
    expected = LTX.run(resident.cuda(), "cuda", 11).cpu()
    stocks = left_by(stock)[2]
    results, ops, left = left_by(ours)
    assert all(torch.equal(each, expected) for each in results)
    assert ops["linear_qkv_fp8" if fp8 else "linear_qkv"] == 2
    assert left <= stocks

"""What holds for each further family: the stock result on our ops, whatever users do to the model."""

import copy

import pytest
import torch
from accelerate import cpu_offload
from peft import LoraConfig, inject_adapter_in_model

from tests.accuracy import assert_model_accurate
from tests.gpu_checks import is_hopper
from tests.models.family_subjects import (
    DIFFUSION,
    DIT,
    EVERY_FAMILY,
    FALCON,
    FLUX,
    FLUX2,
    GEMMA,
    LTX2,
    QWEN_EDIT,
    QWEN_IMAGE,
    SD15,
    SDXL,
    VACE,
    WAN,
    WAN_I2V,
    Ltx2,
    ops_of_a_match,
)
from tests.models.subjects import assert_matches, counted, patched_copy

each_family = pytest.mark.parametrize("subject", EVERY_FAMILY, ids=repr)
each_diffusion_model = pytest.mark.parametrize("subject", DIFFUSION, ids=repr)
either_order = pytest.mark.parametrize("patch_first", [False, True], ids=["before", "after"])

GEMMS = {"linear", "linear_qkv", "attention"}
# The ops that run in every dtype, and those that a GPU takes in 16 bits alone.
OPS = {
    FLUX: ({"adaln", "norm_rope_qk", "gated_add"}, GEMMS),
    LTX2: ({"adaln", "rmsnorm"}, {*GEMMS, "linear_kv", "wide_norm_rope"}),
    Ltx2("ltx2", rope_type="interleaved"): ({"adaln", "rope", "norm_rope_qk"}, GEMMS),
    **dict.fromkeys((WAN, WAN_I2V, VACE), ({"adaln", "rmsnorm"}, {*GEMMS, "linear_kv", "wide_norm_rope"})),
    **dict.fromkeys((QWEN_IMAGE, QWEN_EDIT), ({"adaln", "norm_rope_qk"}, GEMMS)),
    FLUX2: ({"adaln", "norm_rope_qk", "gated_add"}, {*GEMMS, "linear_glu"}),
    DIT: ({"adaln"}, GEMMS),
    SD15: ({"layernorm"}, {*GEMMS, "linear_kv", "linear_glu"}),
    SDXL: ({"layernorm"}, {*GEMMS, "linear_kv", "linear_glu"}),
    FALCON: ({"rope_qk", "gelu"}, {"attention"}),
    GEMMA: ({"adaln"}, set()),
}


@pytest.fixture
def where(k, device, monkeypatch):
    """A device on which tiny models reach our products."""
    for kind in ("GEMM", "JOINT"):
        monkeypatch.setattr(k.dispatch.rules, f"MIN_{kind}_M", 32)
        monkeypatch.setattr(k.dispatch.rules, f"MIN_{kind}_OUTPUTS", 1)
    # cuDNN would round fp32 convolutions to TF32, and take seconds to plan them.
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    return device


@pytest.mark.parametrize("subject", OPS, ids=repr)
@torch.no_grad()
def test_fp32_matches_stock(k, where, subject):
    stock = subject.build(where)
    ours = patched_copy(k, stock)
    result, ops = counted(lambda: subject.run(ours, where))
    assert_matches(result, subject.run(stock, where))
    assert set(ops) >= OPS[subject][0]


@pytest.mark.parametrize("subject", OPS, ids=repr)
@torch.no_grad()
def test_bf16_is_as_accurate_as_stock(k, where, subject):
    stock = subject.build(where, torch.bfloat16)
    ours = patched_copy(k, stock)
    result, ops = counted(lambda: subject.run(ours, where))
    assert_model_accurate(result, subject.run(stock, where), subject.run(stock.float(), where))
    if where == "cpu" or is_hopper():
        assert set(ops) >= set.union(*OPS[subject])


def add_lora(subject, model):
    torch.manual_seed(2)
    config = LoraConfig(r=4, target_modules=list(subject.lora_targets), init_lora_weights=False)
    inject_adapter_in_model(config, model)


def offload(subject, model):
    cpu_offload(model, execution_device=torch.device("cpu"))


@each_family
@either_order
@pytest.mark.parametrize("change", [add_lora, offload])
@torch.no_grad()
def test_a_change_and_then_unpatch(k, subject, change, patch_first):
    stock, ours = subject.build("cpu"), subject.build("cpu")
    change(subject, stock)
    expected = subject.run(stock, "cpu")
    if patch_first:
        k.patch(ours, strict=True)
    change(subject, ours)
    if not patch_first:
        k.patch(ours, strict=True)
    result, ops = counted(lambda: subject.run(ours, "cpu"))
    assert_matches(result, expected)
    assert ops.total() >= 4

    k.unpatch(ours)
    result, ops = counted(lambda: subject.run(ours, "cpu"))
    assert not ops
    assert torch.equal(result, expected)


def use_custom_processors(model):
    for module in model.modules():
        if hasattr(module, "processor"):

            class Halving(type(module.processor)):
                def __call__(self, attn, hidden_states, *args, **kwargs):
                    return super().__call__(attn, hidden_states / 2, *args, **kwargs)

            module.set_processor(Halving())


@each_diffusion_model
@torch.no_grad()
def test_a_custom_processor(k, subject):
    after = ops_of_a_match(k, subject, use_custom_processors)
    assert after and not after["attention"]

    model = subject.build("cpu")
    use_custom_processors(model)
    expected = subject.run(model, "cpu")
    assert {entry.detail for entry in k.patch(model).skipped} == {"custom processor Halving"}
    result, before = counted(lambda: subject.run(model, "cpu"))
    assert_matches(result, expected)
    assert before == after


@each_family
@pytest.mark.parametrize("checkpointing", [False, True])
def test_every_parameter_gets_the_stock_gradient(k, subject, checkpointing):
    def gradients(model):
        if checkpointing:
            (getattr(model, "enable_gradient_checkpointing", None) or model.gradient_checkpointing_enable)()
        torch.manual_seed(2)  # DiT drops labels at random
        subject.run(model.train(), "cpu").sin().mean().backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    stock = subject.build("cpu")
    torch.testing.assert_close(gradients(patched_copy(k, stock)), gradients(stock), rtol=1e-3, atol=1e-6)


@each_family
@torch.no_grad()
def test_autocast(k, subject):
    stock = subject.build("cpu")
    ours = patched_copy(k, stock)
    with torch.autocast("cpu", torch.bfloat16):
        results = [subject.run(model, "cpu") for model in (ours, stock)]
    assert_model_accurate(*results, subject.run(stock, "cpu"))


@each_family
@torch.no_grad()
def test_fp64_runs_none_of_our_ops(k, subject):
    in_fp32 = {"layernorm"} if subject in (WAN_I2V, VACE) else set()  # these narrow their norms' inputs
    if subject in (DIT, LTX2, SD15, SDXL, WAN_I2V, VACE):  # the others widen their timesteps too
        in_fp32 |= {"timestep_embedding", "rope_tables"} if subject is LTX2 else {"timestep_embedding"}
    assert set(ops_of_a_match(k, subject, lambda model: model.double())) == in_fp32


@each_family
@torch.no_grad()
def test_a_deep_copy_uses_its_own_weights(k, subject):
    stock = subject.build("cpu")
    original = patched_copy(k, stock)
    before, usual = counted(lambda: subject.run(original, "cpu"))
    twin = copy.deepcopy(original)
    for model in (twin, stock):
        model.load_state_dict({name: weight * 0.9 for name, weight in model.state_dict().items()})
    result, ops = counted(lambda: subject.run(twin, "cpu"))
    assert ops == usual
    assert_matches(result, subject.run(stock, "cpu"))
    assert torch.equal(subject.run(original, "cpu"), before)


@pytest.mark.parametrize("subject", [each for each in EVERY_FAMILY if each is not SD15], ids=repr)
@torch.no_grad()
def test_compiles_whole(k, subject):
    torch.compiler.reset()
    stock = subject.build("cpu")
    compiled = torch.compile(patched_copy(k, stock), fullgraph=True, backend="aot_eager")
    assert_matches(subject.run(compiled, "cpu"), subject.run(stock, "cpu"))


@each_diffusion_model
@torch.no_grad()
def test_fp8_runs_the_blocks_products(k, subject):
    stock = subject.build("cpu", torch.bfloat16)
    ours = copy.deepcopy(stock)
    assert "run in FP8" in k.patch(ours, fp8=True, strict=True).note
    result, ops = counted(lambda: subject.run(ours, "cpu"))
    assert ops["linear_fp8"] and ops["linear_qkv_fp8"]
    assert not (ops["linear"] or ops["linear_qkv"] or ops["linear_glu"])
    expected = subject.run(stock.float(), "cpu")
    assert (result - expected).norm() < 0.05 * expected.norm()


def test_fp8_is_not_claimed_where_the_gemms_are_pytorchs(k):
    with pytest.warns(UserWarning, match="FP8 is skipped"):
        report = k.patch(FALCON.build("cpu", torch.bfloat16), fp8=True)
    assert "run in FP8" not in report.note

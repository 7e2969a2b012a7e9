"""`patch(int8=...)`: what runs in 8 bits, how far that moves the result, and what the report says."""

import copy
import gc
import weakref

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.fused.test_adapters import FUSED, changed, layers_called
from tests.fused.test_precision import distance
from tests.gpu_checks import gpu_half, is_hopper, require_tensor_cores
from tests.models.family_subjects import DIT, FLUX, FLUX2, LTX2, QWEN_EDIT, QWEN_IMAGE, VACE, WAN, WAN_I2V
from tests.models.smollm2 import load_slice
from tests.models.subjects import Llama, Ltx, counted, patched_copy
from tests.models.vision import load_attention_inputs
from tests.ops.int8_checks import reference
from tests.runtime.test_replayed_blocks import replays  # noqa: F401
from tools.random_models import ltx_transformer


class WideLtx(Ltx):
    def build(self, device, dtype=torch.float32):
        heads = {"num_attention_heads": 2, "attention_head_dim": 64, "cross_attention_dim": 128}
        return ltx_transformer("tiny", device, dtype, **heads)


class LongLlama(Llama):
    def prompt(self, device, length=3):
        """Twice as long, since a causal query sees half of it."""
        return super().prompt(device, 2 * length)


LTX = WideLtx()
LLAMA = LongLlama(
    "qwen2", hidden_size=128, num_attention_heads=2, num_key_value_heads=1, intermediate_size=192
)
each_subject = pytest.mark.parametrize("subject", [LTX, LLAMA], ids=["ltx", "qwen2"])
# The tiny Llama's large weights pass an error on, amplified, through every layer.
LIMITS = {LTX: 0.015, LLAMA: 0.08}


@pytest.fixture
def where(k, device, monkeypatch):
    """A device on which tiny models take INT8. Their text is too short for 8-bit attention."""
    rules = k.dispatch.rules
    least = {
        "GEMM_M": 32,
        "JOINT_M": 17,
        "GEMM_OUTPUTS": 1,
        "JOINT_OUTPUTS": 1,
        "INT8_QUERIES": 20,
        "INT8_KEYS": 20,
    }
    for name, value in least.items():
        monkeypatch.setattr(rules, f"MIN_{name}", value)
    with torch.no_grad():
        yield device


@pytest.fixture
def half(device):
    return gpu_half() if device == "cuda" else torch.bfloat16


def int8_copy(k, model, int8=True, **options):
    twin = copy.deepcopy(model)
    k.patch(twin, int8=int8, strict=True, **options)
    return twin


def counts_of(ops):
    return {name: count for name, count in ops.items() if name.endswith("8")}


GEMMS = {
    LTX: {"adaln_int8": 4, "linear_qkv_int8": 2, "linear_int8": 10, "quantize_int8": 2},
    LLAMA: {
        "rmsnorm_int8": 4,
        "linear_qkv_int8": 2,
        "linear_glu_int8": 2,
        "linear_int8": 4,
        "quantize_int8": 2,
    },
}


@each_subject
@pytest.mark.parametrize("int8", [True, "linear", "attention"])
def test_each_value_runs_what_it_names(k, where, half, subject, int8):
    stock = subject.build(where, half)
    ours = copy.deepcopy(stock)
    note = k.patch(ours, int8=int8, strict=True).note
    result, ops = counted(lambda: subject.run(ours, where))
    gemms, attention = (
        {} if int8 == "attention" else GEMMS[subject],
        {} if int8 == "linear" else {"attention_int8": 2},
    )
    assert counts_of(ops) == {**gemms, **attention}
    assert ("Large GEMMs run in INT8" in note, "attention runs in 8 bits" in note) == (
        bool(gemms),
        bool(attention),
    )
    assert distance(result, subject.run(stock.float(), where)) < LIMITS[subject]


@each_subject
def test_an_mlps_hidden_rows_are_freed_before_its_last_gemm(k, where, half, subject, monkeypatch):
    def quantize(x):
        hidden.append(weakref.ref(x.untyped_storage()))
        return own_quantize(x)

    def linear(*operands):
        assert all(each() is None for each in hidden)
        return own_linear(*operands)

    format, hidden = k.ops.quantized.INT8, []
    own_quantize, own_linear = format.quantize, format.linear
    monkeypatch.setattr(format, "quantize", quantize)
    monkeypatch.setattr(format, "linear", linear)
    subject.run(int8_copy(k, subject.build(where, half)), where)
    assert len(hidden) == 2


def test_attention_combines_with_fp8(k, where, fp8_device):
    stock = LTX.build(where, torch.bfloat16)
    ours = int8_copy(k, stock, "attention", fp8=True)
    result, ops = counted(lambda: LTX.run(ours, where))
    assert (ops["attention_int8"], ops["linear_qkv_fp8"], ops["linear_int8"]) == (2, 2, 0)
    assert distance(result, LTX.run(stock.float(), where)) < 0.03


def test_it_is_more_accurate_than_fp8(k, where, fp8_device):
    stock = LLAMA.build(where, torch.float16)
    in_int8, in_fp8 = (
        LLAMA.run(int8_copy(k, stock, each, fp8=not each), where) for each in ("linear", False)
    )
    exact = LLAMA.run(stock.float(), where)
    assert distance(in_int8, exact) < distance(in_fp8, exact) / 2.5


@pytest.mark.parametrize(
    "subject", [FLUX, FLUX2, LTX2, QWEN_IMAGE, QWEN_EDIT, WAN, WAN_I2V, VACE, DIT], ids=repr
)
@pytest.mark.filterwarnings("ignore:.* is skipped")
def test_every_diffusion_transformer_gets_it(k, where, half, subject):
    stock = subject.build(where, half)
    ours = copy.deepcopy(stock)
    k.patch(ours, int8=True)
    result, ops = counted(lambda: subject.run(ours, where))
    assert ops["linear_int8"] and ops["linear_qkv_int8"] and ops["attention_int8"]
    assert distance(result, subject.run(stock.float(), where)) < 0.03


@each_subject
@pytest.mark.parametrize("change", FUSED.values(), ids=FUSED)
def test_with_adapters_and_stored_weights(k, where, subject, change):
    require_tensor_cores(where, torch.bfloat16)
    ours = changed(subject, where, torch.bfloat16, change)
    assert k.patch(ours, int8="linear", strict=True).models[0].detail == "is patched, in INT8"
    (result, ops), calls = layers_called(subject, ours, where)
    assert (calls, ops["linear_qkv_int8"]) == (0, 2)
    assert (
        distance(result, subject.run(changed(subject, where, torch.float32, change), where)) < LIMITS[subject]
    )


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("major", [7, 8])
def test_a_card_whose_other_gemms_are_pytorchs_takes_it(k, where, monkeypatch, major):
    monkeypatch.setattr(k.dispatch.paths, "major", lambda gpu: major)
    stock = changed(LTX, where, torch.float16, FUSED["plain"], LTX.build(where, torch.float16))
    with k.dispatch.arch.force({7: 75, 8: 80}[major]):
        ours = int8_copy(k, stock)
        result, ops = counted(lambda: LTX.run(ours, where))
    assert (ops["linear_qkv_int8"], ops["attention_int8"], ops["attention"]) == (2, 2, 0)
    assert distance(result, LTX.run(stock.float(), where)) < LIMITS[LTX]


def test_short_attention_and_decoding_keep_sixteen_bits(k, where, half, monkeypatch):
    model = int8_copy(k, LLAMA.build(where, half))
    prefill = counts_of(counted(lambda: LLAMA.run(model, where))[1])
    assert counts_of(counted(lambda: model.generate(LLAMA.prompt(where), max_new_tokens=4))[1]) == prefill
    monkeypatch.setattr(k.dispatch.rules, "MIN_INT8_KEYS", 22)
    assert counts_of(counted(lambda: LLAMA.run(model, where))[1]) == GEMMS[LLAMA]


@each_subject
def test_training_does_not_use_it_and_the_latest_call_decides(k, where, half, subject):
    stock = subject.build(where, half)
    ours, plain = int8_copy(k, stock), patched_copy(k, stock)
    with torch.enable_grad():
        assert torch.equal(subject.run(ours, where), subject.run(plain, where))
    assert not torch.equal(subject.run(ours, where), subject.run(plain, where))
    k.patch(ours)
    assert torch.equal(subject.run(ours, where), subject.run(plain, where))


def test_a_short_step_is_replayed_on_the_current_weights(k, where, half, replays):  # noqa: F811
    model = int8_copy(k, LTX.build(where, half))
    results = [LTX.run(model, where, 11) for _ in range(3)]
    assert len(replays) == (where == "cpu" or is_hopper())
    assert torch.equal(results[0], results[2])
    model.transformer_blocks[0].ff.net[2].weight.data *= 30
    assert torch.equal(LTX.run(model, where, 11), LTX.run(copy.deepcopy(model), where, 11))


def test_no_weight_is_kept(k, where, half):
    def live_int8_tensors():
        gc.collect()
        return sum(type(each) is torch.Tensor and each.dtype == torch.int8 for each in gc.get_objects())

    model, before = int8_copy(k, LLAMA.build(where, half)), live_int8_tensors()
    LLAMA.run(model, where)
    assert live_int8_tensors() == before


def test_it_compiles_whole(k, where, half):
    torch.compiler.reset()
    ours = int8_copy(k, LTX.build(where, half))
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for length in (3, 4):
        assert torch.equal(LTX.run(compiled, where, length), LTX.run(ours, where, length))


@pytest.mark.parametrize(
    ("subject", "int8", "name", "reason"),
    [
        (Llama(), "linear", "INT8", "2 of its 14 linear layers have a K that is no multiple of 64"),
        (Ltx(), "attention", "8-bit attention", "4 of its 4 attention layers have a head_dim other than"),
    ],
)
def test_what_stays_in_sixteen_bits_is_reported(k, where, half, subject, int8, name, reason):
    model = subject.build(where, half)
    with pytest.raises(ValueError, match=f"^int8 cannot be used: {reason}"):
        k.patch(model, int8=int8, strict=True)
    assert not counted(lambda: subject.run(model, where))[1]
    with pytest.warns(UserWarning, match=f"^{name} is skipped: {reason}"):
        assert reason in str(k.patch(model, int8=int8))
    ops = counted(lambda: subject.run(model, where))[1]
    assert (ops["linear_int8"], ops["attention_int8"]) == (2 * (int8 == "linear"), 0)


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (TypeError, {"int8": 1}),
        (TypeError, {"int8": None}),
        (ValueError, {"int8": "gemm"}),
        (ValueError, {"int8": True, "fp8": True}),
        (ValueError, {"int8": "linear", "fp8": True}),
    ],
)
def test_a_wrong_value_or_combination_is_named(k, error, options):
    model = LLAMA.build("cpu", torch.bfloat16)
    with pytest.raises(error, match=r"^int8 must be"):
        k.patch(model, **options)
    assert not counted(lambda: LLAMA.run(model, "cpu"))[1]


@pytest.mark.parametrize("int8", ["linear", True])
def test_two_real_layers(k, where, int8):
    """Of what the layers add to their input, whose outliers would hide everything else."""

    def update(model, device, dtype):
        x = inputs.to(device, dtype)
        model.norm = torch.nn.Identity()
        return (model.to(device)(inputs_embeds=x).last_hidden_state.float() - x)[:, 1:].cpu()

    stock, inputs = load_slice("cpu")
    exact = update(stock, "cpu", torch.float32)
    on_the_cpu = update(int8_copy(k, stock.bfloat16(), int8), "cpu", torch.bfloat16)
    assert distance(on_the_cpu, exact) < 0.04
    if where == "cuda" and gpu_half() == torch.bfloat16:
        kernels, ops = counted(lambda: update(int8_copy(k, stock, int8), "cuda", torch.bfloat16))
        assert (ops["linear_int8"], ops["attention_int8"]) == (4, 2 * (int8 is True))
        assert distance(kernels, exact) < 1.25 * distance(on_the_cpu, exact)
        assert distance(kernels, on_the_cpu) < 1.25 * distance(on_the_cpu, exact)


def test_real_attention_inputs(k, device, half):
    for layer in load_attention_inputs(device):
        heads = [each.to(half) for each in layer]
        exact = scaled_dot_product_attention(*(each.float().transpose(1, 2) for each in heads)).transpose(
            1, 2
        )
        result = k.attention(*heads, int8=True)
        assert distance(result, exact) < 0.02
        if device == "cuda" and is_hopper():
            assert distance(result, reference(k, *heads)) < distance(result, exact) / 3

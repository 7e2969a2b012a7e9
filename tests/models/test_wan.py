"""Wan's launches, its modulation in fp32, and its optional arguments and config branches."""

import pytest
import torch
from diffusers.models.transformers.transformer_wan import WanAttention, WanAttnProcessor

from tests.accuracy import assert_model_accurate
from tests.models.autoencoders import PeakMemory
from tests.models.family_subjects import VACE, WAN, WAN_I2V, Wan, counts_in_bf16, ops_of_a_match
from tests.models.subjects import assert_matches, counted, patched_copy
from tests.models.workflows import add_lora
from tests.ops.probes import Calls

LAYERS = 2
# Of a block. The plain GEMMs are both attentions' outputs, the queries for the text, and the MLP.
BLOCK = {"linear_qkv": 1, "wide_norm_rope": 2, "linear_kv": 1, "rmsnorm": 2, "attention": 2, "linear": 5}
EMBEDDINGS = {"product": 7, "activation": 3}  # with the patches' and the final projection


@pytest.fixture(autouse=True)
def without_gradients(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # it would round fp32 convolutions to TF32
    with torch.no_grad():
        yield


def in_all_layers(**ops):
    return {"timestep_embedding": 1} | {name: LAYERS * count for name, count in {**BLOCK, **ops}.items()}


def test_one_sample_has_its_gates_in_the_gemms(k):
    counts = counts_in_bf16(k, WAN, batch=1)
    assert counts.kernels == {**in_all_layers(layernorm=1), "adaln": 2 * LAYERS + 1}
    assert counts.fallbacks == EMBEDDINGS


@pytest.mark.parametrize("extras", [{"batch": 2}, {"batch": 1, "per_token": True}], ids=str)
def test_other_modulations_have_their_gates_in_the_next_norm(k, extras):
    counts = counts_in_bf16(k, WAN, **extras)
    assert counts.kernels == {**in_all_layers(adaln=1, add_adaln=2), "adaln": LAYERS + 1}
    assert counts.fallbacks == EMBEDDINGS


@pytest.mark.parametrize("subject", [WAN, WAN_I2V, VACE], ids=repr)
@pytest.mark.parametrize("batch", [1, 2])
def test_bf16_beside_fp32_parameters(k, where, subject, batch):
    counts = counts_in_bf16(k, subject, where, batch=batch)
    assert counts.kernels["linear_qkv"] and not counts.fallbacks["norm"]


def test_a_modulation_per_token_beside_fp32_parameters(k, where):
    assert counts_in_bf16(k, WAN, where, per_token=True).kernels["add_adaln"] == 2 * LAYERS


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_shared_modulation_is_not_rounded_to_16_bits(k, dtype):
    embedding, table = torch.randn(1, 1, 6, 64).to(dtype), torch.randn(6, 64)
    terms = k.fused.modulations_in_fp32(embedding, table)
    assert {each.dtype for term in terms for each in term[:2]} == {dtype}
    sums = torch.stack([term.values.float() + term.table.float() for term in terms], dim=2)
    torch.testing.assert_close(sums, embedding.float() + table, rtol=2**-16, atol=2**-24)


@pytest.mark.parametrize("has_lora", [False, True])
def test_gradients_beside_fp32_parameters(k, has_lora):
    def gradient(model):
        with torch.enable_grad():
            loss = WAN.run(model.train(), "cpu", batch=1).float().sin().mean()
            found = torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])
        return torch.cat([each.float().flatten() for each in found])

    stock = WAN.build("cpu", torch.bfloat16)
    if has_lora:
        add_lora(WAN, stock, "cpu")
    assert_model_accurate(gradient(patched_copy(k, stock)), gradient(stock), gradient(stock.float()))


def test_the_image_has_an_attention_of_its_own(k):
    ops = ops_of_a_match(k, WAN_I2V)
    assert (ops["attention"], ops["linear_kv"], ops["rmsnorm"]) == (3 * LAYERS, 2 * LAYERS, 5 * LAYERS)


def test_vace_runs_fused_throughout(k):
    counts = counts_in_bf16(k, VACE, batch=1, control_hidden_states_scale=torch.tensor([0.5, 2]).bfloat16())
    assert counts.kernels["attention"] == 4 * LAYERS
    assert counts.kernels["linear"] == 2 * 5 * LAYERS + 3  # a projection into the control, and two out of it
    assert not counts.fallbacks


@pytest.mark.parametrize(
    ("subject", "extras"),
    [
        (WAN, {"per_token": True}),
        (WAN, {"per_token": True, "batch": 1, "return_dict": False}),
        (WAN, {"attention_kwargs": {"scale": 0.5}}),
        (Wan("wan", cross_attn_norm=False), {}),
        (Wan("wan", patch_size=(2, 1, 2)), {"length": 4}),
        (Wan("wan", num_attention_heads=1), {}),
    ],
    ids=str,
)
def test_options(k, subject, extras):
    assert ops_of_a_match(k, subject, **extras)["attention"] == 2 * LAYERS


@pytest.mark.parametrize("subject", [WAN, WAN_I2V, VACE], ids=repr)
def test_fused_projections(k, subject):
    ops = ops_of_a_match(k, subject, lambda model: model.fuse_qkv_projections())
    assert ops["attention"] == ops_of_a_match(k, subject)["attention"]
    assert not (ops["linear_qkv"] or ops["linear_kv"])


def test_the_tables_are_laid_out_once_a_step(k):
    ours = patched_copy(k, WAN.build("cpu"))
    with Calls() as calls:
        WAN.run(ours, "cpu")
    tables = [args[1] for function, args in calls.seen if function.__name__.startswith("rope.")]
    assert len(tables) == 2 * LAYERS and all(each is tables[0] for each in tables)
    assert tables[0].shape == (1, 36, 1, 32)


def test_tables_changed_in_place_by_a_hook(k):
    def scramble(module, inputs, tables):
        for table in tables:
            table.mul_(torch.linspace(0.5, 1, 64))

    assert ops_of_a_match(k, WAN, lambda model: model.rope.register_forward_hook(scramble))["rope"] == 4


def test_a_hook_on_a_norm_sees_fp32(k):
    ours, seen = patched_copy(k, WAN.build("cpu", torch.bfloat16)), []
    for norm in (ours.blocks[1].norm1, ours.blocks[1].norm2, ours.norm_out):
        norm.register_forward_hook(
            lambda module, inputs, output: seen.append((inputs[0].dtype, output.dtype))
        )
    WAN.run(ours, "cpu")
    assert seen == [(torch.float32, torch.float32)] * 3


@pytest.mark.parametrize(
    ("options", "inputs", "is_ours"),
    [
        ({}, {"attention_mask": (2, 1, 1, 24)}, True),
        ({}, {"encoder_hidden_states": (2, 9, 32)}, False),
        (
            {"is_cross_attention": True},
            {"encoder_hidden_states": (2, 9, 32), "attention_mask": (2, 1, 1, 9)},
            True,
        ),
        ({"is_cross_attention": True}, {"encoder_hidden_states": (1, 9, 32)}, False),
        (
            {"is_cross_attention": True, "added_kv_proj_dim": 32},
            {"encoder_hidden_states": (2, 300, 32)},
            False,
        ),
    ],
)
def test_other_calls_of_the_attention(k, options, inputs, is_ours):
    stock, x = WanAttention(32, 2, 16, processor=WanAttnProcessor(), **options), torch.randn(2, 24, 32)
    ours, inputs = patched_copy(k, stock), {name: torch.randn(shape) for name, shape in inputs.items()}
    result, ops = counted(lambda: ours(x, **inputs))
    assert_matches(result, stock(x, **inputs))
    assert bool(ops["attention"]) == is_ours


def test_self_attention_holds_q_k_v_and_one_more(k):
    """Neither the norm's result nor both rotated tensors are alive beside those."""
    model = patched_copy(k, Wan("wan", ffn_dim=8).build("cpu", torch.bfloat16))
    block, width = model.blocks[0], model.blocks[0].scale_shift_table.shape[-1]
    x, text, temb = (torch.randn(1, rows, width).bfloat16() for rows in (1024, 4, 6))
    rope = model.rope(torch.empty(1, 1, 4, 32, 32))
    with PeakMemory() as memory:
        block(x, text, temb, rope)
    assert memory.peak < 4.5 * x.nbytes


def test_an_mlp_holds_neither_its_blocks_input_nor_the_stock_tables(k):
    """It holds its hidden rows, the residual, the norm's result, and a half of each table."""
    model = patched_copy(k, Wan("wan", ffn_dim=1024).build("cpu", torch.bfloat16))
    inputs = torch.randn(1, model.config.in_channels, 4, 32, 32), torch.ones(1), torch.randn(1, 4, 32)
    inputs, rows = [each.bfloat16() for each in inputs], 1024
    tables = sum(each.nbytes for each in model.rope(inputs[0]))
    with PeakMemory() as memory:
        model(*inputs)
    width = model.scale_shift_table.shape[-1]
    assert memory.peak < 2 * rows * (1024 + 2 * width) + tables


@pytest.mark.parametrize(
    "options", [{}, {"stride": 1}, {"padding": 1}, {"groups": 2}, {"dilation": 2}, {"bias": False}], ids=str
)
def test_patches_are_embedded_as_their_convolution_does(k, device, options):
    conv = torch.nn.Conv3d(4, 16, (1, 2, 3), **{"stride": (1, 2, 3), **options}, device=device)
    video = torch.randn(2, 4, 3, 7, 10, device=device)
    assert_matches(k.fused.patch_embedding.embed_patches(conv, video), conv(video).flatten(2).mT)

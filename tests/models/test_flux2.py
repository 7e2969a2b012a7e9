"""FLUX.2's launches, its packed layers, klein's KV cache, and its other arguments."""

import pytest
import torch
from diffusers.models.transformers import transformer_flux2

from tests.models.family_subjects import FLUX2, Flux2, counts_in_bf16, ops_of_a_match
from tests.models.subjects import assert_matches, counted, patched_copy
from tests.models.workflows import add_lora

DOUBLE, SINGLE, TOKENS = 2, 2, FLUX2.text_tokens + 36


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("subject", [FLUX2, Flux2("flux2-klein")], ids=repr)
def test_it_runs_fused_throughout(k, subject):
    counts = counts_in_bf16(k, subject)
    assert counts.kernels == {
        "adaln": 4 * DOUBLE + SINGLE + 1,
        "linear_qkv": 2 * DOUBLE + SINGLE,
        "norm_rope_qk": 2 * DOUBLE + SINGLE,
        "attention": DOUBLE + SINGLE,
        "linear_glu": 2 * DOUBLE + SINGLE,
        "linear": 4 * DOUBLE + 2 * SINGLE,
        "gated_add": SINGLE,
        "timestep_embedding": 2 if subject is FLUX2 else 1,  # klein has no guidance
    }
    assert counts.fallbacks == {"product": 1, "activation": 1}  # for the final norm's modulation


def test_a_lora_is_shared_out_among_a_packed_layers_gemms(k):
    ops = ops_of_a_match(k, FLUX2, lambda model: add_lora(FLUX2, model, "cpu"))
    assert ops["linear_qkv"] == ops["linear_glu"] == 2 * DOUBLE + SINGLE


def test_a_packed_layer_with_a_bias(k):
    stock = transformer_flux2.Flux2SingleTransformerBlock(128, 2, 64, bias=True)
    ours, inputs = patched_copy(k, stock), [torch.randn(2, 36, 128), None, torch.randn(2, 384)]
    result, ops = counted(lambda: ours(*inputs))
    assert_matches(result, stock(*inputs))
    assert ops["linear_qkv"] == ops["linear_glu"] == 1


def test_a_packed_layer_stays_one_gemm_where_that_is_pytorchs(k, monkeypatch):
    monkeypatch.setattr(k.dispatch.rules, "MIN_CPU_M", 10**6)
    counts = counts_in_bf16(k, FLUX2)
    assert counts.kernels["swiglu"] == counts.kernels["norm_rope_qk"] == 2 * DOUBLE + SINGLE
    assert counts.fallbacks["product"] == 12 * DOUBLE + 2 * SINGLE + 1


def test_another_gate_function(k):
    def replace(model):
        for module in model.modules():
            if isinstance(module, transformer_flux2.Flux2SwiGLU):
                module.gate_fn = torch.nn.Tanh()

    ops = ops_of_a_match(k, FLUX2, replace)
    assert ops["linear_qkv"] == 2 * DOUBLE + SINGLE and not (ops["linear_glu"] or ops["swiglu"])


def test_fused_projections(k):
    ops = ops_of_a_match(k, FLUX2, lambda model: model.fuse_qkv_projections())
    assert (ops["linear_qkv"], ops["norm_rope_qk"]) == (SINGLE, 2 * DOUBLE + SINGLE)


@pytest.mark.parametrize(
    ("extras", "is_ours"),
    [
        ({"attention_mask": torch.arange(2 * TOKENS).view(2, 1, 1, TOKENS) % 3 > 0}, True),
        ({"attention_mask": torch.ones(TOKENS, TOKENS).tril().bool()}, False),
        ({"unknown": 1}, False),
        ({"kv_cache_mode": "extract", "num_ref_tokens": 12}, False),  # the usual processors ignore these
    ],
)
def test_arguments_of_the_attentions(k, extras, is_ours):
    assert bool(ops_of_a_match(k, FLUX2, joint_attention_kwargs=extras)["attention"]) == is_ours


def test_a_single_block_that_joins_and_splits_the_streams(k):
    stock = FLUX2.build("cpu").single_transformer_blocks[0]
    inputs = [torch.randn(2, 36, 128), torch.randn(2, 20, 128), torch.randn(2, 384)]
    assert_matches(*(each(*inputs, split_hidden_states=True) for each in (patched_copy(k, stock), stock)))


def test_a_joint_attention_with_no_text(k):
    stock, x = transformer_flux2.Flux2Attention(32, 2, 16), torch.randn(2, 24, 32)
    assert_matches(patched_copy(k, stock)(x), stock(x))


def test_a_single_block_saturates_in_fp16(k):
    block = transformer_flux2.Flux2SingleTransformerBlock(128, 2, 64, bias=True).half()
    block.attn.to_out.bias[0] = 30000
    x, modulation = torch.randn(2, 36, 128).half(), torch.ones(2, 384).half()
    x[:, :, 0] = 60000
    assert patched_copy(k, block)(x, None, modulation).max() == 65504


def use_kv_processors(model):
    for block in model.transformer_blocks:
        block.attn.set_processor(transformer_flux2.Flux2KVAttnProcessor())
    for block in model.single_transformer_blocks:
        block.attn.set_processor(transformer_flux2.Flux2KVParallelSelfAttnProcessor())


@pytest.mark.parametrize("patch_first", [False, True], ids=["before", "after"])
def test_the_kv_cache_passes_between_stock_and_patched(k, patch_first):
    stock, ours = FLUX2.build("cpu"), FLUX2.build("cpu")
    if patch_first:
        k.patch(ours, strict=True)
    use_kv_processors(stock), use_kv_processors(ours)
    k.patch(ours, strict=True)
    assert_matches(FLUX2.run(ours, "cpu"), FLUX2.run(stock, "cpu"))

    extract = {"kv_cache_mode": "extract", "num_ref_tokens": 12}
    first, ops = counted(lambda: FLUX2.call(ours, "cpu", **extract))
    expected = FLUX2.call(stock, "cpu", **extract)
    assert_matches(first.sample, expected.sample)
    assert ops["attention"] == 2 * (DOUBLE + SINGLE)

    later, ops = counted(
        lambda: FLUX2.run(ours, "cpu", 2, kv_cache=expected.kv_cache, kv_cache_mode="cached")
    )
    assert_matches(later, FLUX2.run(stock, "cpu", 2, kv_cache=first.kv_cache, kv_cache_mode="cached"))
    assert ops["attention"] == DOUBLE + SINGLE


def test_a_modulation_per_token_in_bf16(k, where):
    counts = counts_in_bf16(k, FLUX2, where, use_kv_processors, kv_cache_mode="extract", num_ref_tokens=12)
    assert counts.kernels["attention"] == 2 * (DOUBLE + SINGLE)


@pytest.mark.parametrize("axes", [(16, 16, 16, 16), (8, 24, 16, 16)], ids=str)
@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16])
def test_the_rotary_tables_are_stocks_bit_for_bit(k, device, axes, dtype):
    stock = FLUX2.build(device)
    stock.pos_embed.axes_dim = axes
    ours, ids = patched_copy(k, stock).pos_embed, torch.randint(512, (300, 4), device=device).to(dtype)
    assert k.patching.marks.mark_of(ours) is not None
    assert all(map(torch.equal, ours(ids), stock.pos_embed(ids)))

"""Qwen-Image's launches, its text mask, its two modulations, and its other arguments and config branches."""

import pytest
import torch
from diffusers import QwenImageControlNetModel
from diffusers.models.attention_dispatch import attention_backend
from diffusers.models.transformers.transformer_qwenimage import QwenImageTransformerBlock

from tests.models.autoencoders import PeakMemory
from tests.models.family_subjects import QWEN_EDIT, QWEN_IMAGE, QwenImage, counts_in_bf16, ops_of_a_match
from tests.models.subjects import assert_matches, counted, patched_copy
from tests.ops.probes import Calls

LAYERS = 2
STREAM = {"adaln": 2, "linear_qkv": 1, "norm_rope_qk": 1, "linear": 3}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def block_inputs(dtype=torch.float32):
    image, text, temb = (torch.randn(shape, dtype=dtype) for shape in [(2, 36, 128), (2, 20, 128), (2, 128)])
    return [image, text, None, temb]


@pytest.mark.parametrize("subject", [QWEN_IMAGE, QWEN_EDIT], ids=repr)
def test_it_runs_fused_throughout(k, subject):
    counts = counts_in_bf16(k, subject)
    expected = {name: 2 * LAYERS * count for name, count in STREAM.items()}
    outside = {"timestep_embedding": 1, "rmsnorm": 1, "adaln": expected["adaln"] + 1}
    assert counts.kernels == {**expected, "attention": LAYERS, **outside}
    # The layers that make each stream's modulation, and the final norm's, have a row for each sample.
    assert counts.fallbacks == {"product": 2 * LAYERS + 1, "activation": 2 * LAYERS + 1}


@pytest.mark.parametrize("subject", [QWEN_IMAGE, QWEN_EDIT], ids=repr)
def test_one_sample_with_a_short_prompt(k, where, subject):
    assert counts_in_bf16(k, subject, where, batch=1).kernels["attention"] == LAYERS


def test_the_images_mlp_does_not_hold_attentions_output(k):
    """The text's share of it is a view. The MLP holds the residual, its norm, and four times their width."""
    block = patched_copy(k, QWEN_IMAGE.build("cpu")).transformer_blocks[0]
    image, text, temb = (torch.randn(shape) for shape in [(1, 512, 128), (1, 4, 128), (1, 128)])
    with PeakMemory() as memory:
        block(image, text, None, temb)
    assert memory.peak < 6.5 * image.nbytes


def test_masked_text_has_no_effect(k):
    ours = patched_copy(k, QWEN_IMAGE.build("cpu"))
    before = QWEN_IMAGE.run(ours, "cpu")

    def scramble(module, inputs, text):
        text[:, 2::3] *= -3

    ours.txt_in.register_forward_hook(scramble)
    assert torch.equal(QWEN_IMAGE.run(ours, "cpu"), before)


@pytest.mark.parametrize(
    ("subject", "extras"),
    [
        (QWEN_IMAGE, {"encoder_hidden_states_mask": None}),
        (QWEN_IMAGE, {"encoder_hidden_states_mask": torch.arange(40).view(2, 20) % 2}),
        (QWEN_IMAGE, {"encoder_hidden_states_mask": torch.zeros(2, 20)}),
        (QWEN_IMAGE, {"controlnet_block_samples": [torch.linspace(-1, 1, 128)]}),
        (QWEN_IMAGE, {"attention_kwargs": {"scale": 0.5}}),
        (QWEN_EDIT, {"batch": 1}),
        (
            QwenImage("qwen-image", use_layer3d_rope=True, use_additional_t_cond=True),
            {"additional_t_cond": torch.tensor([0, 1])},
        ),
    ],
)
def test_options(k, subject, extras):
    ops = ops_of_a_match(k, subject, **extras)
    assert (ops["attention"], ops["norm_rope_qk"]) == (LAYERS, 2 * LAYERS)


def test_an_unknown_argument_runs_the_stock_processor(k):
    assert counts_in_bf16(k, QWEN_IMAGE, attention_kwargs={"unknown": 1}).fallbacks["attention"] == LAYERS


def test_a_chosen_attention_backend_is_kept(k):
    with attention_backend("_native_math"):
        ops = ops_of_a_match(k, QWEN_IMAGE)
    assert ops["norm_rope_qk"] and not ops["attention"]


def test_the_tables_are_laid_out_once_a_step(k):
    ours = patched_copy(k, QWEN_IMAGE.build("cpu"))
    with Calls() as calls:
        QWEN_IMAGE.run(ours, "cpu")
    assert sum(function is torch.ops.aten.view_as_real.default for function, _ in calls.seen) == 2


def test_tables_changed_in_place_by_a_hook(k):
    def turn(module, inputs, tables):
        tables[0].mul_(1j)

    ops = ops_of_a_match(k, QWEN_IMAGE, lambda model: model.pos_embed.register_forward_hook(turn))
    assert ops["norm_rope_qk"] == 2 * LAYERS


def test_any_token_may_take_the_second_modulation(k):
    stock, inputs = QWEN_EDIT.build("cpu").transformer_blocks[0], block_inputs()
    inputs[3], index = torch.randn(4, 128), torch.randint(-1, 3, (2, 36))
    assert_matches(
        patched_copy(k, stock)(*inputs, modulate_index=index), stock(*inputs, modulate_index=index)
    )


@pytest.mark.parametrize(("qk_norm", "attentions"), [("rms_norm", 1), ("layer_norm", 1), (None, 0)])
def test_a_block_without_rope_and_with_other_norms(k, qk_norm, attentions):
    stock, inputs = QwenImageTransformerBlock(128, 2, 64, qk_norm=qk_norm), block_inputs()
    ours = patched_copy(k, stock)
    result, ops = counted(lambda: ours(*inputs))
    assert_matches(result, stock(*inputs))
    assert ops["attention"] == attentions


def test_both_streams_saturate_in_fp16(k):
    block, inputs = QWEN_IMAGE.build("cpu", torch.float16).transformer_blocks[0], block_inputs(torch.float16)
    for modulation, mlp, x in ((block.img_mod, block.img_mlp, 0), (block.txt_mod, block.txt_mlp, 1)):
        modulation[1].bias[5 * 128], mlp.net[2].bias[0], inputs[x][:, :, 0] = 8, 30000, 60000
    assert [each.max() for each in patched_copy(k, block)(*inputs)] == [65504, 65504]


def test_a_controlnet(k):
    stock = QwenImageControlNetModel.from_transformer(QWEN_IMAGE.build("cpu"), LAYERS, 64, 2).eval()
    for layer in stock.controlnet_blocks:
        layer.reset_parameters()  # they start at zero
    inputs = {
        "hidden_states": torch.randn(2, 36, 16),
        "controlnet_cond": torch.randn(2, 36, 16),
        "encoder_hidden_states": torch.randn(2, 20, 32),
        "timestep": torch.tensor([0.25, 0.5]),
        "img_shapes": [(1, 6, 6)] * 2,
        "return_dict": False,
    }
    ours = patched_copy(k, stock)
    result, ops = counted(lambda: ours(**inputs))
    assert_matches(result, stock(**inputs))
    assert ops["attention"] == LAYERS

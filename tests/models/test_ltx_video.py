import weakref

import pytest
import torch
from diffusers import (
    LTXConditionPipeline,
    LTXImageToVideoPipeline,
    LTXPipeline,
    LTXVideoTransformer3DModel,
    attention_backend,
)
from PIL import Image

from tests.accuracy import assert_model_accurate
from tests.gpu_checks import is_hopper
from tests.models.subjects import Ltx, assert_matches, counted, patched_copy
from tools.random_models import LTX_SIZES, ltx_pipeline, prompt_embeddings

LTX = Ltx()


@pytest.mark.parametrize("per_token", [False, True])
def test_a_step_runs_on_fused_ops_and_matches_stock(k, device, per_token):
    stock = LTX.build(device)
    ours = patched_copy(k, stock)
    result, ops = counted(lambda: LTX.run(ours, device, per_token=per_token))
    assert_matches(result, LTX.run(stock, device, per_token=per_token))
    assert (ops["norm_rope_qk"], ops["rmsnorm"]) == (2, 4)
    # A model this small keeps PyTorch's products on a GPU, and the norms take the residuals.
    expected = [5, 0, 0, 2, 10] if device == "cpu" else [1, 4, 2, 0, 0]
    assert [ops[name] for name in ("adaln", "add_adaln", "gated_add", "linear_qkv", "linear")] == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("per_token", [False, True])
@torch.no_grad()
def test_half_precision_is_as_close_to_fp32_as_stock(k, device, dtype, per_token):
    stock = LTX.build(device, dtype)
    results = [LTX.run(model, device, per_token=per_token) for model in (patched_copy(k, stock), stock)]
    assert_model_accurate(*results, LTX.run(stock.float(), device, per_token=per_token))


@pytest.mark.gpu
@pytest.mark.parametrize("size", ["2b", "13b"])
@torch.no_grad()
def test_true_widths(k, size):
    with torch.device("cuda"):
        config = {**LTX_SIZES[size], "num_layers": 2, "in_channels": 8, "caption_channels": 32}
        stock = LTXVideoTransformer3DModel(**config).bfloat16().eval()
    ours = patched_copy(k, stock)
    result, ops = counted(lambda: LTX.run(ours, "cuda", length=29))
    if is_hopper():
        assert (ops["attention"], ops["linear_qkv"], ops["linear"]) == (4, 2, 10)
    assert_model_accurate(
        result, LTX.run(stock, "cuda", length=29), LTX.run(stock.float(), "cuda", length=29)
    )
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    assert torch.equal(LTX.run(compiled, "cuda", length=29), result)


def test_a_chosen_attention_backend_is_kept(k):
    ours = patched_copy(k, LTX.build("cpu"))
    expected, ops = counted(lambda: LTX.run(ours, "cpu"))
    assert ops["attention"] == 4
    with attention_backend("_native_math"):
        result, ops = counted(lambda: LTX.run(ours, "cpu"))
    assert (ops["attention"], ops["norm_rope_qk"]) == (0, 2)
    assert_matches(result, expected)


def test_block_norms_with_weights_and_another_activation(k, device):
    config = {**LTX_SIZES["tiny"], "norm_elementwise_affine": True, "activation_fn": "gelu"}
    stock = LTXVideoTransformer3DModel(**config).to(device)
    for block in stock.transformer_blocks:
        torch.nn.init.normal_(block.norm1.weight), torch.nn.init.normal_(block.norm2.weight)
    assert_matches(LTX.run(patched_copy(k, stock), device), LTX.run(stock, device))


def test_positions_that_differ_between_samples(k, device):
    stock = LTX.build(device)
    coords = torch.rand(2, 3, 60, device=device) * 100
    expected = LTX.run(stock, device, video_coords=coords)
    assert_matches(LTX.run(patched_copy(k, stock), device, video_coords=coords), expected)


def test_the_rope_module_still_returns_the_stock_tables(k, device):
    stock = LTX.build(device)
    arguments = (torch.zeros(2, 24, 8, device=device), 2, 3, 4, (0.32, 32, 32))
    torch.testing.assert_close(
        patched_copy(k, stock).rope(*arguments), stock.rope(*arguments), rtol=0, atol=0
    )


@pytest.mark.parametrize("pipeline_class", [LTXPipeline, LTXImageToVideoPipeline, LTXConditionPipeline])
def test_pipelines(k, device, pipeline_class):
    pipe = ltx_pipeline("tiny", device, torch.float32, pipeline_class)
    pipe.set_progress_bar_config(disable=True)
    image = (
        {} if pipeline_class is LTXPipeline else {"image": Image.effect_noise((96, 64), 60).convert("RGB")}
    )

    def video():
        sizes = {"height": 64, "width": 96, "num_frames": 9, "num_inference_steps": 2}
        generator = torch.Generator().manual_seed(0)
        return pipe(
            **prompt_embeddings(pipe), **image, **sizes, generator=generator, output_type="latent"
        ).frames

    expected = video()
    report = k.patch(pipe, strict=True)
    parts = {"transformer", "vae"} if k.dispatch.paths.takes("vae", pipe.device) else {"transformer"}
    assert {entry.name.partition(".")[0] for entry in report.patched} == parts
    result, ops = counted(video)
    assert_matches(result, expected)
    assert ops["norm_rope_qk"] == 4
    k.unpatch(pipe)
    assert torch.equal(video(), expected)


def test_compiled_blocks(k, device):
    torch.compiler.reset()
    stock = LTX.build(device)
    ours = patched_copy(k, stock)
    ours.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        for length in (2, 3):
            assert_matches(LTX.run(ours, device, length), LTX.run(stock, device, length))


@torch.no_grad()
def test_a_hook_gets_the_stock_tables(k, device):
    stock, seen = LTX.build(device), []
    for model in (patched_copy(k, stock), stock):
        model.transformer_blocks[1].attn1.register_forward_pre_hook(
            lambda _, args, kwargs: seen.append(kwargs["image_rotary_emb"]), with_kwargs=True
        )
        LTX.run(model, device)
    torch.testing.assert_close(*seen, rtol=0, atol=0)


@torch.no_grad()
def test_the_stock_tables_are_freed_where_the_stock_code_makes_them(k, monkeypatch):
    def noting(tables):
        made.extend(weakref.ref(each.untyped_storage()) for each in tables)
        return without_repeats(tables)

    family, model, made, are_alive = k.models.diffusers.ltx_video, patched_copy(k, LTX.build("cpu")), [], []
    without_repeats = family.without_repeats
    monkeypatch.setattr(family, "without_repeats", noting)
    monkeypatch.setattr(family, "tables_of_grid", lambda *_: None)
    model.transformer_blocks[1].attn1.register_forward_pre_hook(
        lambda *_: are_alive.extend(each() is not None for each in made)
    )
    LTX.run(model, "cpu")
    assert are_alive == [False, False]

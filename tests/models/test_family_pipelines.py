"""Wan, Qwen-Image and FLUX.2 from prompt embeddings to pixels, through diffusers' own pipelines."""

import diffusers
import pytest
import torch
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus
from PIL import Image
from transformers import BatchFeature, CLIPVisionConfig, CLIPVisionModel

from tests.models.family_subjects import FLUX2, QWEN_EDIT, QWEN_IMAGE, VACE, WAN, WAN_I2V, Flux2, Wan
from tests.models.subjects import assert_matches

STEPS, HEIGHT, WIDTH = 2, 64, 96
VIDEO = {"num_frames": 5}
SMALL_VAE = {
    "base_dim": 4,
    "z_dim": 4,
    "dim_mult": [1, 1, 1, 1],
    "num_res_blocks": 1,
    "latents_mean": [0.0] * 4,
    "latents_std": [1.0] * 4,
}


def picture():
    pixels = torch.randint(256, (HEIGHT, WIDTH, 3), dtype=torch.uint8)
    return Image.fromarray(pixels.numpy())


def prompts(tokens=24):
    return {f"{prefix}prompt_embeds": torch.randn(1, tokens, 32) for prefix in ("", "negative_")}


def assemble(cls, subject, vae, **others):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    parts = {"transformer": subject.build("cpu"), "vae": vae.eval(), "scheduler": scheduler}
    return cls(text_encoder=None, tokenizer=None, **parts, **others)


def wan(cls, subject, **others):
    return assemble(cls, subject, diffusers.AutoencoderKLWan(**SMALL_VAE), **others)


def wan_text_to_video():
    return wan(diffusers.WanPipeline, WAN), {**prompts(), **VIDEO}


def wan_with_two_experts():
    second = Wan("wan", num_layers=1).build("cpu")
    return wan(diffusers.WanPipeline, WAN, transformer_2=second, boundary_ratio=0.5), {**prompts(), **VIDEO}


def wan_image_to_video():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    encoder = CLIPVisionModel(CLIPVisionConfig(image_size=16, patch_size=4, **sizes)).eval()
    pipe = wan(diffusers.WanImageToVideoPipeline, WAN_I2V, image_encoder=encoder)
    pixels = BatchFeature({"pixel_values": torch.randn(1, 3, 16, 16)})
    pipe.image_processor = lambda images, return_tensors: pixels
    return pipe, {"image": picture(), **prompts(512), **VIDEO}


def wan_with_a_timestep_per_token():
    pipe = wan(diffusers.WanImageToVideoPipeline, WAN, expand_timesteps=True)
    return pipe, {"image": picture(), **prompts(), **VIDEO}


def vace():
    video, mask = [picture() for _ in range(5)], [Image.new("L", (WIDTH, HEIGHT), 255)] * 5
    inputs = {"video": video, "mask": mask, "reference_images": [picture()], "conditioning_scale": [0.5, 2]}
    return wan(diffusers.WanVACEPipeline, VACE), {**inputs, **prompts(), **VIDEO}


def qwen(cls, subject, **others):
    masks = {f"{prefix}prompt_embeds_mask": torch.arange(24)[None] < 17 for prefix in ("", "negative_")}
    pipe = assemble(cls, subject, diffusers.AutoencoderKLQwenImage(**SMALL_VAE), **others)
    return pipe, {**prompts(), **masks}


def qwen_image():
    return qwen(diffusers.QwenImagePipeline, QWEN_IMAGE)


def qwen_image_edit():
    pipe, inputs = qwen(diffusers.QwenImageEditPlusPipeline, QWEN_EDIT, processor=None)
    return pipe, {"image": picture(), **inputs}


def flux2(cls, subject):
    vae = diffusers.AutoencoderKLFlux2(
        block_out_channels=(8,) * 4, layers_per_block=1, latent_channels=4, norm_num_groups=2
    )
    return assemble(cls, subject, vae), {"image": picture(), "prompt_embeds": torch.randn(1, 24, 32)}


def flux2_dev():
    return flux2(diffusers.Flux2Pipeline, FLUX2)


def flux2_klein():
    pipe, inputs = flux2(diffusers.Flux2KleinPipeline, Flux2("flux2-klein"))
    return pipe, {**inputs, **prompts()}


def flux2_klein_with_a_kv_cache():
    return flux2(diffusers.Flux2KleinKVPipeline, Flux2("flux2-klein"))


# The attentions of all blocks, in all steps, with the negative prompt's.
ATTENTIONS = {
    wan_text_to_video: 4 * STEPS * 2,
    wan_with_two_experts: (4 + 2) * 2,
    wan_image_to_video: 6 * STEPS * 2,
    wan_with_a_timestep_per_token: 4 * STEPS * 2,
    vace: 8 * STEPS * 2,
    qwen_image: 2 * STEPS * 2,
    qwen_image_edit: 2 * STEPS * 2,
    flux2_dev: 4 * STEPS,
    flux2_klein: 4 * STEPS * 2,
    flux2_klein_with_a_kv_cache: 8 + 4,
}


@pytest.mark.parametrize("build", ATTENTIONS)
def test_a_pipeline_gives_the_stock_pixels(k, monkeypatch, build):
    def run():
        options = {"height": HEIGHT, "width": WIDTH, "num_inference_steps": STEPS, "output_type": "pt"}
        return pipe(**inputs, **options, generator=torch.Generator().manual_seed(0), return_dict=False)[0]

    # It would enlarge the reference image to a megapixel.
    monkeypatch.setattr(pipeline_qwenimage_edit_plus, "VAE_IMAGE_SIZE", HEIGHT * WIDTH)
    pipe, inputs = build()
    pipe.set_progress_bar_config(disable=True)
    expected = run()
    report = k.patch(pipe, strict=True)
    denoisers = [name for name in ("transformer", "transformer_2") if getattr(pipe, name, None) is not None]
    assert sorted(each.name for each in report.models) == denoisers
    with report.counting() as counts:
        assert_matches(run(), expected)
    assert counts.kernels["attention"] == ATTENTIONS[build]

    k.unpatch(pipe)
    assert torch.equal(run(), expected)

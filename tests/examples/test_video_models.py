"""generate_video.py on tiny checkpoints of LTX-2 and Wan, saved as the published ones are."""

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.ltx2 import LTX2TextConnectors
from diffusers.pipelines.ltx2.vocoder import LTX2Vocoder
from PIL import Image
from scripts import figure, read_video, run_here
from transformers import (
    AutoConfig,
    Gemma3ForConditionalGeneration,
    GemmaTokenizer,
    T5Tokenizer,
    UMT5Config,
    UMT5EncoderModel,
)

from tests.models.test_family_pipelines import SMALL_VAE
from tools.random_models import family_model

SCRIPT = "generate_video.py"
WORDS = ("<pad>", "</s>", "<unk>", "▁", "▁fox")


def transformer(name, **config):
    return family_model(name, "cpu", torch.float32, tiny=True, **config)


def wan(cls=diffusers.WanPipeline, **others):
    return cls(
        tokenizer=T5Tokenizer(vocab=[(word, 0.0) for word in WORDS], extra_ids=0),
        text_encoder=UMT5EncoderModel(UMT5Config(vocab_size=len(WORDS), d_model=32, d_ff=32, num_layers=1)),
        vae=diffusers.AutoencoderKLWan(**SMALL_VAE),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        **{"transformer": transformer("wan"), **others},
    )


def ltx2():
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = {**small, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 8}
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config={**small, "image_size": 16}, mm_tokens_per_image=1
    )
    connector = {
        "num_attention_heads": 1,
        "attention_head_dim": 32,
        "num_layers": 1,
        "num_learnable_registers": 4,
    }
    sizes = {
        f"{kind}_connector_{name}": value for kind in ("video", "audio") for name, value in connector.items()
    }
    return diffusers.LTX2Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKLLTX2Video(
            latent_channels=8,
            spatial_compression_ratio=32,
            temporal_compression_ratio=8,
            block_out_channels=(8, 16, 32, 64),
            decoder_block_out_channels=(16, 32, 64),
            layers_per_block=(1,) * 5,
            decoder_layers_per_block=(1,) * 4,
        ),
        audio_vae=diffusers.AutoencoderKLLTX2Audio(
            base_channels=8, latent_channels=2, num_res_blocks=1, mel_bins=16
        ),
        text_encoder=Gemma3ForConditionalGeneration(config),
        tokenizer=GemmaTokenizer(),
        connectors=LTX2TextConnectors(caption_channels=32, text_proj_in_factor=2, **sizes),
        transformer=transformer("ltx2"),
        vocoder=LTX2Vocoder(in_channels=32, hidden_channels=32),
    )


CHECKPOINTS = {
    "wan": (wan, (5, 48, 64), 16),
    "two experts": (lambda: wan(transformer_2=transformer("wan"), boundary_ratio=0.5), (5, 48, 64), 16),
    "vace": (lambda: wan(diffusers.WanVACEPipeline, transformer=transformer("wan-vace")), (5, 48, 64), 16),
    "wan from an image": (
        lambda: wan(diffusers.WanImageToVideoPipeline, transformer=transformer("wan", in_channels=12)),
        (5, 48, 64),
        16,
    ),
    "ltx2": (ltx2, (9, 64, 96), 24),
    "ltx2 from an image": (ltx2, (9, 64, 96), 24),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_it_draws_what_the_stock_pipeline_does(tmp_path, name):
    build, (frames, height, width), own_fps = CHECKPOINTS[name]
    build().save_pretrained(tmp_path / "model")
    arguments = ["--model", tmp_path / "model", "--num-frames", frames, "--height", height, "--width", width]
    arguments += ["--steps", 2, "--device", "cpu", "--warmup-iterations", 0, "--output", tmp_path / "out.mp4"]
    if name.endswith("image"):
        Image.fromarray(np.full((20, 30, 3), 99, np.uint8)).save(tmp_path / "first.png")
        arguments += ["--image", tmp_path / "first.png"]
    output = run_here(SCRIPT, *arguments, "--compare").succeeded()
    video, fps = read_video(tmp_path / "out.mp4")
    assert (video.shape, fps) == ((frames, height, 2 * width, 3), own_fps)
    assert "is patched" in output and "is not covered" not in output
    assert "PSNR         infinite" in output or figure(output, "PSNR") > 60


def test_an_image_that_is_missing_or_not_wanted_is_named(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "first.png")
    for cls, image, words in (
        ("WanPipeline", ["--image", tmp_path / "first.png"], "takes none"),
        ("WanImageToVideoPipeline", [], "needs one"),
    ):
        (tmp_path / "model_index.json").write_text(f'{{"_class_name": "{cls}"}}')
        run_here(SCRIPT, "--model", tmp_path, *image, "--output", tmp_path / "out.mp4").assert_blames(
            "--image", words
        )


def test_another_kind_of_checkpoint_is_named(tmp_path):
    (tmp_path / "model_index.json").write_text('{"_class_name": "FluxPipeline"}')
    result = run_here(SCRIPT, "--model", tmp_path, "--output", tmp_path / "out.mp4")
    result.assert_blames("--model", "is a FluxPipeline")

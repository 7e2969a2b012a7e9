"""What differs between the video models: their pipelines, the sizes that they take, and their defaults."""

import argparse
import importlib.util
from collections.abc import Mapping
from typing import Any, NamedTuple

from .checkpoints import Checkpoint, CheckpointError
from .options import UsageError, summary


class VideoModel(NamedTuple):
    name: str
    from_text: str | None  # diffusers' pipeline class, if there is one
    from_image: str | None
    pixels_per_token: int
    frames_per_token: int  # after the first
    defaults: Mapping[str, float]  # by flag
    call_arguments: Mapping[str, float]
    is_ltx: bool = True  # Wan takes no frame rate, and wants its VAE in fp32


LTX = VideoModel(
    "LTX-Video", "LTXPipeline", "LTXImageToVideoPipeline", 32, 8,
    {"num_frames": 161, "height": 512, "width": 704, "steps": 50, "guidance_scale": 3.0, "fps": 25},
    # For the VAEs of 0.9.1 and later, which take the last denoising step themselves.
    {"decode_timestep": 0.05, "decode_noise_scale": 0.025},
)  # fmt: skip
LTX2 = VideoModel(
    "LTX-2", "LTX2Pipeline", "LTX2ImageToVideoPipeline", 32, 8,
    {"num_frames": 121, "height": 512, "width": 768, "steps": 30, "guidance_scale": 3.0, "fps": 24}, {},
)  # fmt: skip
WAN = VideoModel(
    "Wan", "WanPipeline", None, 16, 4,
    {"num_frames": 81, "height": 480, "width": 832, "steps": 50, "guidance_scale": 5.0, "fps": 16}, {}, False,
)  # fmt: skip
OTHER_WANS = {
    "WanImageToVideoPipeline": WAN._replace(from_text=None, from_image="WanImageToVideoPipeline"),
    "WanVACEPipeline": WAN._replace(from_text="WanVACEPipeline"),
}
# Wan 2.2's 5B model takes text or an image, and has a VAE of its own.
WAN_5B = WAN._replace(
    from_image="WanImageToVideoPipeline", pixels_per_token=32, defaults={**WAN.defaults, "fps": 24}
)
# diffusers finds that these are missing only after the weights have loaded.
PACKAGES = {"LTX2ImageToVideoPipeline": "av", "WanImageToVideoPipeline": "ftfy", "WanVACEPipeline": "ftfy"}


def model_of(checkpoint: Checkpoint) -> VideoModel:
    from diffusers import DiffusionPipeline

    try:
        index: Any = DiffusionPipeline.load_config(checkpoint.location)
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot load {checkpoint.description}: {summary(error)}") from error
    name = str(index.get("_class_name"))
    if name.startswith("LTX"):
        return LTX2 if name.startswith("LTX2") else LTX
    if name == WAN.from_text or name in OTHER_WANS:
        return WAN_5B if index.get("expand_timesteps") else OTHER_WANS.get(name, WAN)
    raise CheckpointError(f"{checkpoint.description} is a {name}, and not LTX-Video, LTX-2 or Wan")


def _check_grid(model: VideoModel, flag: str, value: int, step: int, offset: int) -> None:
    """A pipeline would round a frame count down in silence."""
    if value <= 0 or value % step != offset:
        below = max(value - (value - offset) % step, offset or step)
        rule = f"a multiple of {step}" + (f" plus {offset}" if offset else "")
        raise UsageError(flag, f"{model.name} needs {rule}, got {value}; try {below} or {below + step}")


def complete_arguments(args: argparse.Namespace, model: VideoModel) -> str:
    """Fills in the model's defaults, checks the flags against it, and returns its pipeline's class."""
    vars(args).update({name: value for name, value in model.defaults.items() if getattr(args, name) is None})
    _check_grid(model, "--height", args.height, model.pixels_per_token, 0)
    _check_grid(model, "--width", args.width, model.pixels_per_token, 0)
    _check_grid(model, "--num-frames", args.num_frames, model.frames_per_token, 1)
    if args.steps == 1 and model.is_ltx and not args.random_weights:
        raise UsageError(
            "--steps", f"must be at least 2: with one step, {model.name}'s schedule divides by zero"
        )
    pipeline = model.from_text if args.image is None else model.from_image
    if pipeline is None:
        raise UsageError("--image", f"this checkpoint {'needs one' if args.image is None else 'takes none'}")
    if (package := PACKAGES.get(pipeline)) and not importlib.util.find_spec(package):
        raise UsageError("--model", f"{pipeline} needs `pip install {package}`")
    if pipeline == "WanVACEPipeline" and args.batch_size > 1:
        raise UsageError("--batch-size", "must be 1 for VACE")
    return pipeline

"""Generates videos with LTX-Video, LTX-2 or Wan, and reports the time and the peak memory."""

import argparse
import math
import statistics
import sys
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from examples import mp4, options
from examples.checkpoints import Checkpoint, find_checkpoint
from examples.options import UsageError, number, summary
from examples.runtime import (
    Runtime,
    advice_if_out_of_memory,
    choose_runtime,
    duration,
    load_kernels,
    show,
    show_setup,
)
from examples.video_models import LTX, LTX2, VideoModel, complete_arguments, model_of

DEFAULT_MODEL = "Lightricks/LTX-Video"
DEFAULT_PROMPT = (
    "A red fox trots through fresh snow at the edge of a pine forest at dawn. The camera tracks it from the "
    "side at ground level. Its breath steams in the low golden light, and powder lifts from its paws."
)
DEFAULT_NEGATIVE_PROMPT = "worst quality, inconsistent motion, blurry, jittery, distorted"

WARMUP_STEPS = 2


def picture(path: str) -> Image.Image:
    try:
        return Image.open(path).convert("RGB")
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {summary(error)}") from error


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    options.add_model_flags(parser, DEFAULT_MODEL, ("tiny", "2b", "13b"))
    default = "default: %(default)s"

    video = parser.add_argument_group(
        "video", "Sizes, steps, guidance and frame rate default to the model's own."
    )
    video.add_argument("--prompt", default=DEFAULT_PROMPT, help="long, literal descriptions work best")
    video.add_argument("--negative-prompt", default=DEFAULT_NEGATIVE_PROMPT, help=default)
    video.add_argument("--image", type=picture, help="a file with the first frame")
    video.add_argument("--num-frames", type=int, help="a multiple of 8 plus 1; for Wan, of 4 plus 1")
    for side in ("--height", "--width"):
        video.add_argument(side, type=int, help="a multiple of 32; for most Wan models, of 16")
    video.add_argument("--steps", type=number(int, 1), help="denoising steps")
    video.add_argument("--guidance-scale", type=number(float, 1), help="1 turns guidance off")
    video.add_argument("--fps", type=number(int, 1, 1000))
    options.add_seed_flag(video)
    video.add_argument(
        "--output",
        type=Path,
        default=Path("video.mp4"),
        help=f"a batch writes video-0.mp4, video-1.mp4 and so on, from consecutive seeds ({default})",
    )

    lora = parser.add_argument_group("LoRA")
    lora.add_argument("--lora", metavar="SOURCE", help="a .safetensors file, a folder or a Hub repo id")
    lora.add_argument("--lora-scale", type=number(float, -100, 100), default=1.0, help=default)

    precision = parser.add_argument_group("precision")
    precision.add_argument("--fp8", action="store_true", help="large GEMMs in FP8, on Hopper")
    precision.add_argument(
        "--int8",
        nargs="?",
        const=True,
        default=False,
        choices=("linear", "attention"),
        help="large GEMMs in INT8 and long attention in 8 bits, or one of the two",
    )
    precision.add_argument(
        "--compare", action="store_true", help="run the stock model too, and write it to the left of ours"
    )

    options.add_benchmark_flags(parser)
    memory = parser.add_argument_group("memory")
    memory.add_argument("--cpu-offload", action="store_true", help="keep only the model in use on the GPU")
    memory.add_argument("--vae-tiling", action="store_true", help="decode the frames tile by tile")
    memory.add_argument(
        "--low-memory",
        action="store_true",
        help="both of the above, and the transformer's weights rounded to 8 bits: for a 24 GB card",
    )
    options.add_runtime_flags(parser, cpu_dtype="float32")
    return parser


def load_lora(pipe: Any, source: str, scale: float) -> None:
    path = Path(source)
    place, name = (str(path.parent), path.name) if path.is_file() else (source, None)
    try:
        pipe.load_lora_weights(place, weight_name=name, adapter_name="lora", use_safetensors=True)
        pipe.set_adapters("lora", scale)  # it raises if the file had nothing for this model
    except Exception as error:  # the classes differ between the Hub, safetensors, diffusers and PEFT
        raise UsageError("--lora", f"cannot load {source}: {summary(error)}") from error
    show("LoRA", f"{source}, at {scale:g}")


def transformers_of(pipe: Any) -> list[Any]:
    return [
        part for name, part in pipe.components.items() if name.startswith("transformer") and part is not None
    ]


def load_pipeline(args: argparse.Namespace, runtime: Runtime, checkpoint: Checkpoint | None) -> Any:
    import diffusers

    cls, offloads = (
        getattr(diffusers, args.pipeline),
        args.cpu_offload or (args.low_memory and runtime.on_gpu),
    )
    if checkpoint is None:
        from tools.random_models import ltx_pipeline

        show("Model", f"LTX-Video {args.random_weights} with random weights: no prompt, and noise as output")
        pipe = ltx_pipeline(args.random_weights, "cpu" if offloads else runtime.device, runtime.dtype, cls)
    else:
        show("Model", checkpoint.description)
        vae_dtype = runtime.dtype if args.kind.is_ltx else torch.float32
        pipe = checkpoint.load(cls, dtype={"vae": vae_dtype, "default": runtime.dtype})
    if args.lora is not None:
        load_lora(pipe, args.lora, args.lora_scale)
    for transformer in (
        transformers_of(pipe) if args.low_memory else ()
    ):  # after the LoRA, which stays in 16 bits
        transformer.enable_layerwise_casting(torch.float8_e4m3fn, runtime.dtype)
    pipe.vae.enable_slicing()  # a batch then needs no more memory to decode than one video
    if args.vae_tiling or args.low_memory:
        pipe.vae.enable_tiling()
    if offloads:
        pipe.enable_model_cpu_offload(device=runtime.device)
        return pipe
    return pipe.to(runtime.device)


def prompt_arguments(pipe: Any, args: argparse.Namespace) -> dict[str, Any]:
    if not args.random_weights and args.batch_size == 1:  # VACE takes no list
        return {"prompt": args.prompt, "negative_prompt": args.negative_prompt}
    if not args.random_weights:
        return {
            "prompt": [args.prompt] * args.batch_size,
            "negative_prompt": [args.negative_prompt] * args.batch_size,
        }
    from tools.random_models import prompt_embeddings

    return {name: torch.cat([value] * args.batch_size) for name, value in prompt_embeddings(pipe).items()}


def generate(
    pipe: Any, args: argparse.Namespace, runtime: Runtime, steps: int, label: str
) -> tuple[Tensor, list[float]]:
    """Returns `[videos, frames, 3, height, width]` in [0, 1], and the clock at the end of each step."""
    step_ends = []

    def on_step_end(*_: object) -> dict[str, Tensor]:
        step_ends.append(runtime.clock())
        return {}

    kind: VideoModel = args.kind
    generators = [torch.Generator().manual_seed(args.seed + index) for index in range(args.batch_size)]
    extras = {"frame_rate": args.fps} if kind.is_ltx else {}
    if args.image is not None:
        extras["image"] = args.image
    pipe.set_progress_bar_config(desc=label, unit="step")
    output = pipe(
        **prompt_arguments(pipe, args),
        num_frames=args.num_frames,
        height=args.height,
        width=args.width,
        num_inference_steps=steps,
        guidance_scale=args.guidance_scale,
        generator=generators if args.batch_size > 1 else generators[0],
        callback_on_step_end=on_step_end,
        output_type="pt",
        **kind.call_arguments,
        **extras,
    )
    return output.frames, step_ends


def generate_and_report(pipe: Any, args: argparse.Namespace, runtime: Runtime) -> Tensor:
    for _ in range(args.warmup_iterations):
        generate(pipe, args, runtime, WARMUP_STEPS, "Warming up")
    runtime.reset_peak_memory()
    start = runtime.clock()
    videos, step_ends = generate(pipe, args, runtime, args.steps, "Denoising")
    end = runtime.clock()

    print()
    show("Time", f"{duration(end - start)}, of which {duration(end - step_ends[-1])} to decode")
    # The first step's time includes encoding the prompt.
    if step_times := [later - earlier for earlier, later in pairwise(step_ends)]:
        show("Step", f"{duration(statistics.median(step_times))} (median)")
    show("Throughput", f"{args.batch_size * args.num_frames / (end - start):.1f} frames/s")
    show("Peak memory", runtime.peak_memory())
    return videos


def check_precision(args: argparse.Namespace, runtime: Runtime) -> None:
    for flag in ("fp8", "int8", "compare"):
        if getattr(args, flag) and not args.patch:
            raise UsageError(f"--{flag}", "needs the kernels that --no-optimized-kernels turns off")
        if getattr(args, flag) and flag != "compare" and runtime.dtype == torch.float32:
            raise UsageError(f"--{flag}", "needs --dtype bfloat16 or float16")
    if args.fp8 and args.int8 not in (False, "attention"):
        raise UsageError("--int8", "must be `--int8 attention` beside --fp8: a GEMM has one format")


def side_by_side(stock: Tensor, patched: Tensor) -> Tensor:
    """Also reports how far apart the two are."""
    error = (stock.float() - patched.float()).square().mean().item()
    show("PSNR", f"{-10 * math.log10(error):.1f} dB" if error else "infinite: the two are the same")
    return torch.cat([stock, patched], dim=-1)


def main(args: argparse.Namespace) -> None:
    runtime = choose_runtime(args)
    if args.cpu_offload and not runtime.on_gpu:
        raise UsageError("--cpu-offload", "needs a GPU to offload from")
    check_precision(args, runtime)
    paths = mp4.output_paths(args.output, args.batch_size)
    write = mp4.find_writer()
    kernels = load_kernels(args.kernels_repo) if args.patch else None
    checkpoint = None if args.random_weights else find_checkpoint(args.model, "model_index.json")
    args.kind = LTX if checkpoint is None else model_of(checkpoint)
    args.pipeline = complete_arguments(args, args.kind)

    show_setup(runtime, args)
    show("Video", f"{args.batch_size} x {args.num_frames} frames of {args.width} x {args.height}")
    if args.kind is LTX2:
        show("Note", "the sound is not written")
    with advice_if_out_of_memory("--low-memory", "try it, or fewer or smaller frames"):
        pipe = load_pipeline(args, runtime, checkpoint)
        for transformer in transformers_of(pipe) if args.compile else ():
            transformer.compile_repeated_blocks()
        if args.compare:
            print("\nThe stock model, on the left:", flush=True)
            stock = generate_and_report(pipe, args, runtime).cpu()
        if kernels is not None:
            print(f"\n{kernels.patch(pipe, fp8=args.fp8, int8=args.int8)}\n", flush=True)
        videos = generate_and_report(pipe, args, runtime).cpu()
    if args.compare:
        videos = side_by_side(stock, videos)

    if videos.isnan().any():
        raise UsageError("--dtype", f"the model gave NaNs in {runtime.dtype_name}, so nothing was written")
    for path, video in zip(paths, videos, strict=True):
        write(path, (video.float() * 255).round().byte().permute(0, 2, 3, 1).numpy(), args.fps)
        show("Wrote", path)


if __name__ == "__main__":
    options.run(make_parser(), main)
